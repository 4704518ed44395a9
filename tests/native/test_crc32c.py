"""Every CRC-32C version against published vectors and the crc32c package."""

import platform
import random
import shutil
import subprocess
import sys
from pathlib import Path

import crc32c
import pytest

from tests import support
from tfd import _core

# RFC 3720 appendix B.4, and the check value of the CRC catalogue.
VECTORS = [
    (b"", 0x00000000),
    (b"abc", 0x364B3FB7),
    (b"123456789", 0xE3069283),
    (bytes(32), 0x8A9136AA),
    (b"\xff" * 32, 0x62A8AB43),
    (bytes(range(32)), 0x46DD794E),
    (bytes(range(31, -1, -1)), 0x113FDB5C),
]
DATA = random.Random(0).randbytes(120_000)
SHORT, LONG = 3 * 256, 3 * 4096  # the block sizes of the interleaved streams
EDGES = [SHORT, 2 * SHORT, LONG, LONG + SHORT, 2 * LONG, 2 * LONG + 2 * SHORT, 110_000]
LENGTHS = [*range(SHORT + 40), *(edge + delta for edge in EDGES for delta in range(-17, 18))]
SPANS = [(start, length) for start in range(9) for length in LENGTHS]

versions = pytest.mark.parametrize("version", [_core.crc32c, _core.crc32c_table], ids=["chosen", "table"])


@versions
def test_published_vectors(version):
    assert [version(data) for data, _ in VECTORS] == [crc for _, crc in VECTORS]


@versions
def test_every_length_and_alignment(version):
    view = memoryview(DATA)
    for start, length in SPANS:
        part = view[start : start + length]
        assert version(part) == crc32c.crc32c(part), (start, length)


@versions
def test_continues_from_an_earlier_crc(version):
    for split in [0, 1, 7, SHORT, LONG - 1, LONG, 50_001, len(DATA)]:
        assert version(DATA[split:], version(DATA[:split])) == crc32c.crc32c(DATA)


def test_masking():
    assert _core.masked_crc32c(b"") == 0xA282EAD8
    assert _core.masked_crc32c(b"abc") == 0x21F1576E
    assert _core.masked_crc32c(b"123456789") == 0xC78AB0E5
    assert _core.masked_crc32c(bytes(32)) == 0x0FD7FFFA
    for length in range(300):
        assert _core.masked_crc32c(DATA[:length]) == support.masked_crc(DATA[:length])


def test_the_reference_framing_gives_tensorflows_bytes():
    assert support.frame(b"abc") == bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")


def test_takes_buffers_and_refuses_text():
    assert _core.crc32c(bytearray(b"abc")) == _core.crc32c(memoryview(b"abc")) == 0x364B3FB7
    with pytest.raises(TypeError):
        _core.crc32c("abc")


def test_hardware_is_used_where_there_is_some():
    if not crc32c.hardware_based:
        pytest.skip("this CPU has no CRC instructions")
    # AVX-512 needs a recent compiler too. The test below checks the choice of this machine's GCC.
    assert _core.CRC32C_IMPLEMENTATION in (
        ["avx512", "sse4.2"] if platform.machine() == "x86_64" else ["armv8"]
    )


def best_here():
    flags = set(Path("/proc/cpuinfo").read_text().split()) if sys.platform == "linux" else set()
    needs = {"avx512": {"avx512bw", "vpclmulqdq"}, "sse4.2": {"sse4_2"}, "armv8": {"crc32"}, "table": set()}
    return next(name for name, needed in needs.items() if needed <= flags)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Compiles the static driver for an architecture, once."""
    folder = tmp_path_factory.mktemp("crc32c")

    def build(arch):
        compiler = f"{arch}-linux-gnu-gcc"
        include = support.ROOT / "tfd" / "_native"
        if sys.platform != "linux" or not shutil.which(compiler) or not include.is_dir():
            pytest.skip(f"needs Linux, {compiler} and the kernel's source")
        if not (folder / arch).exists():
            source = Path(__file__).with_name("crc32c_driver.c")
            subprocess.run(
                [compiler, "-O2", "-static", "-I", include, source, "-o", folder / arch], check=True
            )
        return folder / arch

    return build


@pytest.mark.parametrize(
    "arch, cpu, name",
    [
        ("aarch64", "cortex-a53", "armv8"),
        ("x86_64", "Nehalem", "sse4.2"),
        ("x86_64", "qemu64", "table"),
        (platform.machine(), None, best_here()),  # qemu has no AVX-512.
    ],
)
def test_summing_and_copying_under_emulation_and_here(driver, tmp_path, arch, cpu, name):
    if cpu and not shutil.which(f"qemu-{arch}"):
        pytest.skip(f"needs qemu-{arch} (qemu-user)")
    data, cases = DATA, []
    rng = random.Random(1)
    for start, length in SPANS:
        seed = rng.choice([0, rng.getrandbits(32)])
        cases.append((start, length, seed, crc32c.crc32c(DATA[start : start + length], seed)))
    for vector, crc in VECTORS:
        cases.append((len(data), len(vector), 0, crc))
        data += vector
    (tmp_path / "data").write_bytes(data)
    done = subprocess.run(
        [*([f"qemu-{arch}", "-cpu", cpu] if cpu else []), driver(arch), tmp_path / "data"],
        input="".join(f"{start} {length} {seed}\n" for start, length, seed, _ in cases),
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.splitlines() == [name, *(f"{crc} {crc} {crc}" for *_, crc in cases)]
