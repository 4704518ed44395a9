"""The man pages and completion scripts are what the parsers generate, and man can show the pages."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tfd.cli._parser import COMMANDS

MAN = Path(__file__).parents[2] / "man"
NAMES = ["tfd.1", *(f"tfd-{name}.1" for name in COMMANDS)]


@pytest.mark.parametrize("columns, epoch", [("40", "0"), ("200", "2000000000")])
def test_pages_are_up_to_date(monkeypatch, columns, epoch):
    monkeypatch.setenv("COLUMNS", columns)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
    script = runpy.run_path(str(MAN / "generate.py"))
    files = [*MAN.glob("*.1"), *MAN.parent.glob("tfd/cli/completion.*")]
    generated = script["pages"]() | script["completions"]()
    assert {file.name: file.read_text() for file in files} == generated, "run `python man/generate.py`"


@pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")
@pytest.mark.parametrize("name", NAMES)
def test_page_renders_cleanly(name):
    command = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n", MAN / name]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    for heading in ("NAME", "SYNOPSIS", "DESCRIPTION", "OPTIONS", "EXAMPLES", "EXIT STATUS", "SEE ALSO"):
        assert heading in done.stdout.splitlines() or (name, heading) == ("tfd-completion.1", "OPTIONS")
    if entry := COMMANDS.get(name.removeprefix("tfd-").removesuffix(".1")):
        assert all(line in done.stdout for line in entry.examples.values())
