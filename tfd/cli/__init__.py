"""The `tfd` command: runs one subcommand and turns its outcome into messages and an exit status."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Sequence

from tfd.cli import _console as console
from tfd.cli._parser import COMMANDS, parse
from tfd.errors import Error

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Help and wrong usage raise `SystemExit`."""
    args = parse(sys.argv[1:] if argv is None else argv)
    console.set_encoding()
    try:
        with console.plain_warnings():
            if hasattr(args, "paths"):
                from tfd.cli._source import locate_inputs  # Not for --help, which should be quick.

                args.paths = locate_inputs(args, args.paths)
            pkgutil.resolve_name(f"tfd.cli._commands.{COMMANDS[args.command].run}")(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, `head` for one, has all that it wants.
        return 0
    except console.Failure as failure:
        for line in failure.args:
            console.note(line)
        return failure.status
    except (Error, OSError) as error:
        console.error(error)
        return COMMANDS[args.command].error_status
    except MemoryError as error:
        console.error(error if str(error) else MemoryError("Out of memory. Allow the process more."))
        return COMMANDS[args.command].error_status
    except KeyboardInterrupt:
        return 130
    finally:
        console.drain()
    return 0
