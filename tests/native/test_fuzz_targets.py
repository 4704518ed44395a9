"""The fuzz targets on their seeds, on seeded mutations of them, and on what fuzzing has found."""

import random
import re

import pytest

from fuzz.seeds import seeds
from fuzz.targets import TARGETS
from tests.support import ROOT
from tests.support.protobuf import cases
from tfd import _core

pytestmark = pytest.mark.filterwarnings("ignore::tfd.DataWarning")

FINDINGS = {
    # A column with no storage yet was offset from a null pointer.
    "example": ["0a250a0c0a036b657912051a030a01070a150a016112101a0e0a0cffffffffffffffffff01ac02"],
}


@pytest.mark.parametrize("name", cases(TARGETS, disputed={"example"}))
def test_a_target_finds_no_fault(name):
    rng, inputs = random.Random(name), seeds()[name]
    assert inputs
    for data in [*inputs, *map(bytes.fromhex, FINDINGS.get(name, ()))]:
        TARGETS[name](data)
        telling = [at for at, byte in enumerate(data) if byte]
        for _ in range(60):
            changed = bytearray(data)
            for at in rng.sample(telling, 2):
                changed[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, changed[at] ^ 1])
            TARGETS[name](bytes(changed[: rng.choice([len(data), rng.randrange(len(data))])]))


def test_make_fuzz_runs_every_target():
    (listed,) = re.findall(r"FUZZ_TARGETS \?= (.*)", (ROOT / "Makefile").read_text().replace("\\\n", ""))
    assert set(listed.split()) == set(TARGETS) == set(seeds())


def test_the_example_target_notices_a_wrong_parse(monkeypatch):
    monkeypatch.setattr(_core, "example_features", lambda payload: {})
    with pytest.raises(AssertionError):
        TARGETS["example"](seeds()["example"][0])
