"""States that 0.2 saved under defaults that have changed resume, given the changelog's argument."""

import itertools
import json

import pytest

import tfd
from tests.support import ROOT
from tests.support.old_defaults import listed, views
from tests.support.orders import alone, restored  # noqa: F401

SAVED = json.loads((ROOT / "tests/data/defaults-0.2/states.json").read_text())
ADVICE = {
    "mix": "resample=False",
    "slice of a mix": "allow_overlap=True",
    "split": "rescale=False",
    "repeated keys": 'on_duplicate="last"',
    "on": "call that column key",
    "eos": "eos={",
    "frames": r"shape=\(\)",
    "select": "astype",
}


@pytest.mark.parametrize("case", SAVED)
def test_a_state_resumes_with_the_argument_that_the_error_names(tmp_path, case):
    make, old, new = views(tmp_path)[case]
    with pytest.raises(tfd.Error, match=ADVICE[case]):
        restored(tfd.Loader(make(**old), 4, seed=3), SAVED[case]["state"])
    loader = restored(tfd.Loader(make(**new), 4, seed=3), SAVED[case]["state"])
    assert listed(itertools.islice(loader, 2)) == SAVED[case]["next"]
