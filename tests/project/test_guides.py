"""`tfd install-skill`, and the samples of the guide and the README."""

import glob
import re
import shlex
from pathlib import Path

import pytest

import tfd
from tfd.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.mark.parametrize("options, folder", [([], "home/.claude/skills"), (["--dir", "a/b"], "a/b")])
def test_install_stamps_and_replaces(tmp_path, capsys, options, folder):
    path = tmp_path / folder / "tfd" / "SKILL.md"
    assert main(["install-skill", *options]) == 0
    path.write_text("older")
    assert main(["install-skill", *options]) == 0
    guide = path.read_text()
    assert guide.startswith("---\nname: tfd\n") and f'version: "{tfd.__version__}"' in guide
    assert "{{" not in guide
    assert f"{folder}/tfd/SKILL.md" in capsys.readouterr().out
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_install_into_a_file_fails(capsys):
    Path("taken").touch()
    assert main(["install-skill", "--dir", "taken"]) == 1
    assert "taken" in capsys.readouterr().err


def arguments(line):
    """Those of a `tfd` line, up to any pipe or redirection, with unquoted globs expanded."""
    for word in shlex.split(line, comments=True)[1:]:
        if word in ("|", ">"):
            return
        yield from (f" {word}" in line and sorted(glob.glob(word))) or [word]


GUIDES = [
    f"docs/guides/{name}.md"
    for name in ("reading", "batches", "training", "choosing", "streaming", "datasets")
]


@pytest.mark.parametrize(
    "name", ["tfd/skill/SKILL.md", "README.md", "docs/index.md", "docs/start/from-tf-data.md", *GUIDES]
)
def test_samples_run_in_order(name):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE)
    namespace, commands = {"__name__": "__main__"}, 0
    for language, code in blocks:
        if language == "python":
            exec(compile(code, f"a sample of {name}", "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program = shlex.split(line, comments=True)[:1]
            assert program in ([], ["tfd"], ["make"], ["pip"]), f"cannot run: {line}"
            if program == ["tfd"]:
                assert main(list(arguments(line))) == int("# exits with 1 if they differ" in line), line
                commands += 1
    assert any(value is tfd for value in namespace.values()) and (commands or name.startswith("docs/"))
