"""Batching never rounds an integer."""

import numpy as np
import pytest

import tfd
from tfd.wds.filters import default_collation_fn


@pytest.mark.parametrize("wrap", [lambda number: number, lambda number: np.array([number])])
@pytest.mark.parametrize("large, small", [(2**63 + 1, 5), (2**53 + 1, 0.5)])
def test_rounding_is_refused(wrap, large, small):
    with pytest.raises(tfd.SchemaError, match=f"would round {large}"):
        default_collation_fn([(wrap(large),), (wrap(small),)])
    assert default_collation_fn([(wrap(3),), (wrap(small),)])[0].ravel().tolist() == [3, small]
