"""Fixtures for the tests of loops."""

import gc

import pytest

from tests.support.orders import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def small_heap():
    """Finding a zip or a cycle searches the heap, which other tests have filled."""
    gc.freeze()
    yield
    gc.unfreeze()
