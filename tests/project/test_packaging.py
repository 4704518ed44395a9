"""Installs tfd the ways users do, into a new environment, and uses it away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest

from tests.support import ROOT
from tfd._version import __version__

pytestmark = pytest.mark.slow


USE = """
import sys, tfd
from tfd.pb2 import Example

assert tfd.__file__.startswith(sys.prefix), tfd.__file__
example = Example()
example.features.feature["key"].bytes_list.value.append(b"first")
with tfd.TFRecordWriter("data.tfrecord") as writer:
    writer.write(example)
assert tfd.TFRecordRandomAccess("data.tfrecord")["first"] == example
print(tfd.__version__)
"""


def run(*command, cwd):
    environment = {**os.environ, "TFD_BUILD_FLAGS": "-O0"}
    environment.pop("PYTHONPATH", None)
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, without what git ignores."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            copy = tmp_path / "source" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    return tmp_path / "source"


def install_and_use(requirement, folder):
    prefix = folder / "environment"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=folder)

    assert run(python, "-c", USE, cwd=folder).strip() == __version__
    assert run(prefix / "bin" / "tfd", "keys", "data.tfrecord", cwd=folder) == "first\n"

    pages = {page.name for page in (prefix / "share" / "man" / "man1").iterdir()}
    assert "tfd.1" in pages
    assert pages == {page.name for page in ROOT.glob("man/*.1")}
    (package,) = prefix.glob("lib/*/site-packages/tfd")
    for pattern in ("py.typed", "*.pyi", "*.py"):
        installed = {path.relative_to(package) for path in package.rglob(pattern)}
        assert installed == {path.relative_to(ROOT / "tfd") for path in (ROOT / "tfd").rglob(pattern)}


def test_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(("_core.c", ".so"))]
    (wheel,) = tmp_path.glob("*.whl")
    install_and_use(wheel, tmp_path)


def test_the_sdist_holds_all_that_the_makefile_needs(source, tmp_path):
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, cwd=source)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert files - {name.partition("/")[2] for name in archive.getnames()} == {".gitignore"}


def test_install_from_git(source, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run(*git, "init", "--quiet", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--quiet", "--message", "Snapshot", cwd=source)
    install_and_use(f"git+{source.as_uri()}", tmp_path)
