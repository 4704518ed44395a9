"""`tfd completion`: a script for bash or zsh, made from the parsers."""

from __future__ import annotations

import argparse
import re
import shlex
import sys

from tfd.cli._parser import COMMANDS, command_parser

_PATH_METAVARS = ("PATH", "INPUT", "FILE", "OUT", "DIR", "PATH:KEY:FEATURE")

# An empty reply falls back on file names. Bash makes three words of --option=value.
_BASH = """\
_tfd() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} words=
    COMPREPLY=()
    if [[ $current == = ]]; then
        current=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD-2]}
    fi
    if ((COMP_CWORD == 1)); then
        words=%s
    else
        case "${COMP_WORDS[1]} $previous $current" in
%s
            *) return ;;
        esac
    fi
    compopt +o default 2>/dev/null
    COMPREPLY=($(compgen -W "$words" -- "$current"))
}
complete -o default -F _tfd tfd
"""

# The last lines let it be either sourced or saved as _tfd in a folder of $fpath.
_ZSH = """\
#compdef tfd
_tfd() {
    if ((CURRENT == 2)); then
        local -a subcommands=(
%s
        )
        _describe command subcommands || compadd -- --help --version
        return
    fi
    shift words
    ((CURRENT--))
    case $words[1] in
%s
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _tfd "$@"
else
    compdef _tfd tfd
fi
"""


def run(args: argparse.Namespace) -> None:
    sys.stdout.write(_bash() if args.shell == "bash" else _zsh())


def _arguments(command: str) -> list[argparse.Action]:
    return command_parser(command)._actions


def _bash() -> str:
    cases = []

    def offer(patterns: list[str], words: list[str] | None) -> None:
        action = "return" if words is None else f"words={shlex.quote(' '.join(words))}"
        cases.append(f"            {' | '.join(patterns)}) {action} ;;")

    for command in COMMANDS:
        arguments = _arguments(command)
        for option in arguments:
            if option.option_strings and option.nargs is None:
                values = None if option.metavar in _PATH_METAVARS else list(option.choices or ())
                offer([f"'{command} {flag} '*" for flag in option.option_strings], values)
        offer([f"'{command} '*' -'*"], [flag for option in arguments for flag in option.option_strings])
        for operand in arguments:
            if not operand.option_strings and operand.choices:
                offer([f"'{command} '*"], list(operand.choices))
    return _BASH % (shlex.quote(" ".join([*COMMANDS, "--help", "--version"])), "\n".join(cases))


def _zsh_specs(argument: argparse.Action) -> list[str]:
    """Return what `_arguments` needs to know of one argument."""
    action = "_files" if argument.metavar in _PATH_METAVARS else " "
    value = f":{argument.dest}:" + (f"({' '.join(argument.choices)})" if argument.choices else action)
    if not argument.option_strings:
        return [f"*{value}"] if argument.choices or action == "_files" else []
    summary = re.sub(r"[][\\:]", r"\\\g<0>", re.split(r"; | \(default", argument.help or "")[0])
    if argument.nargs == 0:
        return [f"{flag}[{summary}]" for flag in argument.option_strings]
    value = f":{value}" if argument.nargs == "?" else value
    return [f"{flag}{'=' if flag[1] == '-' else '+'}[{summary}]{value}" for flag in argument.option_strings]


def _zsh() -> str:
    indent = " " * 12
    commands = [indent + shlex.quote(f"{name}:{command.summary}") for name, command in COMMANDS.items()]
    cases = []
    for command in COMMANDS:
        specs = [shlex.quote(spec) for argument in _arguments(command) for spec in _zsh_specs(argument)]
        cases.append(f" \\\n{indent}".join([f"        {command}) _arguments -S", *specs]) + " ;;")
    return _ZSH % ("\n".join(commands), "\n".join(cases))
