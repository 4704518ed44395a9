import sys

import pytest


@pytest.fixture(autouse=True)
def no_accelerator_left():
    """An Accelerator changes what every later loader of its process does."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
