"""Writes the man pages and completion scripts from the command's own parsers: `python man/generate.py`."""

from __future__ import annotations

import argparse
import functools
import re
import sys
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's tfd, not an installed one

from tfd.cli._parser import COMMANDS, SUMMARY, command_parser, main_parser

EXIT_STATUSES = {
    "0": "Success, also when the reader of standard output stops early.",
    "1": "Missing or damaged data, a key or feature that is not there, or a failure of the system.",
    "2": "Wrong usage.",
    "130": "Interrupted.",
}
DIFF_STATUSES = EXIT_STATUSES | {"0": "Nothing differs.", "1": "The datasets differ.", "2": "Any error."}
ENVIRONMENT = {
    "TFD_RETRY_SECONDS": "For how long a failing request to a server is repeated. The default is 120.",
    "TFD_CACHE_DIR": "Where an index goes when the data's directory is read-only or remote. "
    "The default is the user's cache directory. tfd prebuild writes there only for remote data.",
    "TMPDIR": "Where a remote output waits until it is complete.",
    "FSSPEC_*": "fsspec's options for URLs, as in FSSPEC_S3_ENDPOINT_URL.",
}
PATH_METAVARS = ("PATH", "INPUT", "FILE", "OUT", "DIR", "PATH:KEY:FEATURE")
# Bash makes three words of --option=value, and shtab expects two.
BASH_ENTRY = """
_tfd() {
  local words=("${COMP_WORDS[@]:0:COMP_CWORD}") word="${COMP_WORDS[COMP_CWORD]#=}" each
  local COMP_WORDS=()
  for each in "${words[@]}"; do [[ $each == = ]] || COMP_WORDS+=("$each"); done
  local COMP_CWORD=${#COMP_WORDS[@]}
  COMP_WORDS+=("$word")
  _shtab_tfd
}
complete -o bashdefault -F _tfd tfd
"""


def roff(text: str) -> str:
    """Escape text so that it can be copied from the page into a shell."""
    return text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")


def definitions(entries: dict[str, str]) -> str:
    return "\n".join(f".TP\n.B {roff(term)}\n{roff(meaning)}" for term, meaning in entries.items())


def examples(entries: dict[str, str]) -> str:
    return "\n".join(
        f".PP\n{roff(purpose)}:\n.PP\n.RS 4\n.nf\n{roff(line)}\n.fi\n.RE" for purpose, line in entries.items()
    ).removeprefix(".PP\n")


def references(names: list[str]) -> str:
    return ",\n".join(f".BR {roff(name)} (1)" for name in names)


def page(parser: argparse.ArgumentParser, summary: str, sections: dict[str, str]) -> str:
    synopsis = f".B {parser.prog}\n{roff(str(parser.usage).removeprefix(parser.prog).strip())}"
    parser.prog = parser.prog.replace(" ", "-")
    parser.epilog = None
    # argparse wraps to the terminal, and differently from one Python to the next. Leave wrapping to man.
    parser.formatter_class = functools.partial(argparse.HelpFormatter, width=100_000)
    manpage = Manpage(parser)
    manpage.date, manpage.source, manpage.manual, manpage.description = "", "tfd", "tfd manual", summary
    for heading, content in {"synopsis": synopsis, **sections}.items():
        manpage.add_section(heading, "=", content)
    lines = [line for line in str(manpage).splitlines() if line]
    return "\n".join(lines) + "\n"


def pages() -> dict[str, str]:
    """Every page, by file name."""
    statuses = definitions(EXIT_STATUSES)
    overview = {
        "commands": definitions({name: command.summary for name, command in COMMANDS.items()}),
        "examples": examples(dict(next(iter(command.examples.items())) for command in COMMANDS.values())),
        "exit status": statuses,
        "environment": definitions(ENVIRONMENT),
        "see also": references([f"tfd-{name}" for name in COMMANDS]),
    }
    result = {"tfd.1": page(main_parser(), SUMMARY, overview)}
    for name, command in COMMANDS.items():
        sections = {
            "examples": examples(command.examples),
            "exit status": definitions(DIFF_STATUSES) if name == "diff" else statuses,
            "see also": references(["tfd"]),
        }
        result[f"tfd-{name}.1"] = page(command_parser(name), command.summary, sections)
    return result


def completions() -> dict[str, str]:
    """The script of each shell, by file name in tfd/cli."""
    root = argparse.ArgumentParser(prog="tfd")
    root.add_argument("--version", action="version", help="print the version")
    commands = root.add_subparsers()
    for name, command in COMMANDS.items():
        parser = commands.add_parser(
            name, help=command.summary, parents=[command_parser(name)], add_help=False
        )
        for action in parser._actions:
            action.help = re.split(r"; | \(default", action.help)[0]
            if action.metavar in PATH_METAVARS:
                action.complete = shtab.FILE
    # In zsh, "--option=" also accepts the value as the next word.
    zsh = re.sub(r'(--[a-z-]+)(}?"?\[.*\]:)', r"\1=\2", shtab.complete(root, "zsh"))
    # Complete every path, not only the first. No operand may follow such a list.
    zsh = re.sub(r'"\(\*\):(.*\n)(  ":.*\n)?', r'"*:\1', zsh)
    zsh = zsh.replace("== eval ]]", "== (eval|file) ]]")  # Let `source` load it too.
    return {"completion.bash": shtab.complete(root, "bash") + BASH_ENTRY, "completion.zsh": zsh}


if __name__ == "__main__":
    here = Path(__file__).parent
    for folder, files in (here, pages()), (here.parent / "tfd/cli", completions()):
        for file_name, text in files.items():
            (folder / file_name).write_text(text, encoding="ascii")
