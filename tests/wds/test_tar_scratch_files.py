"""The scratch file that holds the targets of links, when a forked child reads it too."""

import os
import random
import tarfile

import pytest

import tfd.wds as wds

PAYLOADS = [random.Random(n).randbytes(3000) for n in range(12)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_move_the_parent_s_position(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for n, payload in enumerate(PAYLOADS):
            (tmp_path / f"{n}.x").write_bytes(payload)
            os.link(tmp_path / f"{n}.x", tmp_path / f"link{n}.x")
        for name in (f"{prefix}{n}.x" for prefix in ("", "link") for n in range(12)):
            archive.add(tmp_path / name, name)
    samples = (sample["x"] for sample in wds.tarfile_samples([tmp_path / "a.tar"]))
    assert [next(samples) for _ in range(13)] == [*PAYLOADS, PAYLOADS[0]]
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if list(samples) == PAYLOADS[1:] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert list(samples) == PAYLOADS[1:]
