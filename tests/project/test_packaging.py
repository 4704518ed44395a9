"""Installs tfd from the wheel of `make wheel` and from a git URL, and uses it away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest

from tests.support import ROOT
from tfd._version import __version__

pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    environment = {**os.environ, **variables}
    for name in "PYTHONPATH", "MAKEFLAGS":
        environment.pop(name, None)
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def copy_source(folder):
    """Copy the working tree, without what git ignores, and return the names of the files."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    names = {name for name in listed.split("\0") if (ROOT / name).is_file()}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return names


def check_sdist(sdist, source_names):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert source_names - names == {".gitignore"}
    assert not [name for name in names if name.endswith(("_core.c", ".so"))]


def check_installed_files(prefix):
    pages = {page.name for page in (prefix / "share/man/man1").iterdir()}
    assert "tfd.1" in pages
    assert pages == {page.name for page in ROOT.glob("man/*.1")}
    (package,) = prefix.glob("lib/*/site-packages/tfd")
    for pattern in ("py.typed", "*.pyi", "*.py", "*.md", "completion.*"):
        installed = {path.relative_to(package) for path in package.rglob(pattern)}
        assert installed == {path.relative_to(ROOT / "tfd") for path in (ROOT / "tfd").rglob(pattern)}


def install_and_use(folder, *arguments, **variables):
    """Install into a new environment with pip's `arguments`, and run the README there."""
    prefix = folder / "environment"

    def use(*command):
        return run(*command, cwd=folder, PATH=str(prefix / "bin"))

    venv.create(prefix, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", prefix / "bin/python"
    run(*pip, "install", "--no-compile", *arguments, cwd=folder, **variables)
    check_installed_files(prefix)
    assert use("tfd", "--version") == f"tfd {__version__}\n"

    readme = (ROOT / "README.md").read_text()
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", readme)
    commands = re.findall(r"(?m)^tfd .*", "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", readme)))
    assert examples and commands
    use("python", "-c", "".join(examples))
    use("/bin/sh", "-ec", "\n".join(commands))


# One test, because each process that needed the wheel would compile the kernel again.
@pytest.mark.skipif(sys.platform != "linux", reason="auditwheel needs Linux")
def test_the_wheel_runs_the_readme_without_a_compiler(tmp_path):
    source = tmp_path / "source"
    names = copy_source(source)
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=source, TFD_BUILD_FLAGS="-O0")
    check_sdist(source / f"dist/tfd-{__version__}.tar.gz", names)
    (wheel,) = source.glob(f"dist/tfd-{__version__}-*-manylinux*.whl")
    install_and_use(tmp_path, "--only-binary", ":all:", wheel, PATH="")


def test_an_install_from_a_git_url_runs_the_readme(tmp_path):
    copy_source(source := tmp_path / "source")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message", "Snapshot"]:
        run(*git, *command, cwd=source)
    install_and_use(tmp_path, f"git+{source.as_uri()}", TFD_BUILD_FLAGS="-O0")
