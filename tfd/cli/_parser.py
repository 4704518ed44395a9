"""The subcommands, their arguments and their help. `make man` generates man pages and completion from it."""

from __future__ import annotations

import argparse
import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from tfd._version import __version__
from tfd.cli import _console as console

SUMMARY = "read any record of a TFRecord or tar dataset, without TensorFlow"
DESCRIPTION = (
    "Inspect TFRecord and tar datasets, plain or compressed, look records up by key, build their indexes "
    "and convert tar to TFRecord. "
    "Data goes to standard output; progress, warnings and errors go to standard error."
)


class Argument:
    """What to pass to `add_argument`, kept so that several subcommands can share it."""

    def __init__(self, *names: str, **options: Any) -> None:
        self.names = names
        self.options = options


class Subcommand(NamedTuple):
    run: str  # "module:function" in `_commands/`, which is imported only when it runs
    summary: str
    operands: str
    description: str
    arguments: Sequence[Argument]
    examples: dict[str, str]  # what it does -> the command line
    error_status: int = 1


def _ray_address(text: str) -> str:
    """Check an address. Refuse a path, which would otherwise be left out of the data unseen."""
    host, _, port = text.rpartition(":")
    is_host_and_port = port.isdigit() and host and "/" not in host
    if is_host_and_port or text in ("", "auto", "local") or text.startswith("ray://"):
        return text
    raise argparse.ArgumentTypeError(
        f"{text!r} is not HOST:PORT, ray://HOST:PORT, auto or local; without an address, put --ray last"
    )


def _features(help: str) -> Argument:
    return Argument(
        "--features", type=lambda text: text.split(","), action="extend", metavar="NAME,...", help=help
    )


def _flag(*names: str, help: str) -> Argument:
    return Argument(*names, action="store_true", help=help)


def _count(*names: str, help: str, least: int = 1, default: int | None = None) -> Argument:
    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"expected a whole number of {least} or more, got {text!r}")
        return int(text)

    return Argument(*names, type=convert, default=default, metavar="N", help=help)


def _position_or_range(text: str) -> int | slice:
    if not re.fullmatch(r"-?\d{1,18}|(-?\d{1,18})?:(-?\d{1,18})?", text):
        raise argparse.ArgumentTypeError(
            f"expected a position such as 7 or a range such as 7:10, got {text!r}"
        )
    return slice(*(int(end) if end else None for end in text.split(":"))) if ":" in text else int(text)


def _json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object. The text may hold a credential, so no message repeats it."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object of fsspec's options")
    return value


_STORAGE_OPTIONS = Argument(
    "--storage-options",
    type=_json_object,
    metavar="JSON",
    help='fsspec\'s options for URLs, such as {"anon": true}; they add to its configuration files and '
    "FSSPEC_* variables, which are the better place for a secret",
)
_PATHS = Argument(
    "paths",
    nargs="+",
    metavar="PATH",
    help="a data file, directory or URL, a glob, a brace range such as s-{00..15}.tfrecord, or name@N",
)
_PATHS_OR_STDIN = Argument(
    "paths", **{**_PATHS.options, "help": _PATHS.options["help"] + "; or - for TFRecord on standard input"}
)
_KEY_FEATURE = Argument(
    "--key",
    dest="key_feature",
    metavar="NAME",
    help="the feature that holds each TFRecord record's key (default: key)",
)
_RAY = Argument(
    "--ray",
    nargs="?",
    const="",
    type=_ray_address,
    metavar="ADDRESS",
    help="do each file as a task on the Ray cluster at ADDRESS, whose nodes must see the same paths; "
    "--workers then limits the tasks in flight (default: $RAY_ADDRESS, a cluster running here, or a new one)",
)
_KEY_RULE = Argument(
    "--key-rule",
    choices=["last_dot", "first_dot"],
    help="where a tar member's name splits into key and feature: a.seg.png is key a.seg with last_dot "
    "(the default, except in stats and diff), and key a with first_dot, as in WebDataset",
)
_ON_CORRUPT = Argument(
    "--on-corrupt",
    choices=["raise", "skip"],
    default="raise",
    help="stop at a damaged record (raise, the default), or warn and go on to the next good one (skip)",
)
_INDEX_OPTIONS = [
    _KEY_FEATURE,
    Argument("--index-file", metavar="FILE", help="where the index is kept (default: beside the data)"),
    _ON_CORRUPT,
]
_OUTPUT_DIR = Argument(
    "-o",
    "--output-dir",
    metavar="DIR",
    help="save images in DIR, which is made if need be (default: the current directory)",
)

COMMANDS = {
    "list": Subcommand(
        run="records:run_list",
        summary="list the features of the first record",
        operands="PATH...",
        description="Print the name and type of each feature in the first record. "
        "Builds no index. Reads only that record and, for tar, the headers of its archive.",
        arguments=[_PATHS_OR_STDIN, _KEY_FEATURE, _KEY_RULE, _ON_CORRUPT],
        examples={"See what a dataset holds": "tfd list train/"},
    ),
    "extract": Subcommand(
        run="lookup:run_extract",
        summary="print the record with a given key and save its images",
        operands="PATH... KEY",
        description="Print every feature of one record. JPEG, PNG and GIF values are saved as "
        "KEY_FEATURE_N.EXT instead, replacing any file of that name. A slash in the key or the feature name "
        "is written as %2F, so the file is always in the output directory. Builds the index if need be.",
        arguments=[
            _PATHS,
            Argument("key", metavar="KEY", help="the record's key; put -- first if it starts with a dash"),
            _OUTPUT_DIR,
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "Print a record and save its images in out/": "tfd extract train/*.tfrecord cat-007 -o out",
            "Look it up by another feature": "tfd extract train/ 7 --key id",
        },
    ),
    "get": Subcommand(
        run="lookup:run_get",
        summary="print one feature of the record with a given key",
        operands="[PATH]... PATH:KEY:FEATURE",
        description="Print the first value of one feature, or save it if it is an image, as "
        "tfd extract does. The path, the key and the feature name may all contain colons. "
        "Builds the index if need be.",
        arguments=[
            Argument(
                "specs",
                nargs="+",
                metavar="PATH:KEY:FEATURE",
                help="the data, the record's key and the feature's name; more paths may come before it",
            ),
            _flag(
                "--raw",
                help="write only the value to standard output: bytes as stored, a number as a line of text",
            ),
            _OUTPUT_DIR,
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "Print a label": "tfd get train/:cat-007:label",
            "Copy a value to a file": "tfd get 'train/*.tfrecord:cat-007:image' --raw > cat.png",
        },
    ),
    "prebuild": Subcommand(
        run="prebuild:run",
        summary="build the index ahead of training",
        operands="PATH...",
        description="Scan the data and write one index for all of it, beside the data or to --index-file, so "
        "that readers of the same files open at once. An index that is up to date is left alone. "
        "Records without a key are indexed by position. An index of tar archives serves both key rules. "
        "A prepared TFDS directory gets an index for each split and, if it is RLDS, one of the steps too.",
        arguments=[
            _PATHS,
            _count(
                "-w",
                "--workers",
                help="threads to scan with (default: chosen from the number of CPUs, and printed)",
            ),
            *_INDEX_OPTIONS,
            Argument(
                "--column",
                action="append",
                metavar="NAME",
                help="also cache this feature for Dataset.column; json:KEY takes a key of a JSON field, "
                "and NAME=HEADER a media file's header, as in flac=duration; may be repeated",
            ),
            Argument(
                "--lengths",
                action="append",
                metavar="NAME",
                help="also cache this feature's lengths for Dataset.lengths and pack; NAME=DTYPE and "
                "NAME:KEY stand for pack's dtype and item; may be repeated",
            ),
            _flag("--force", help="rebuild even if the index is up to date"),
            _flag(
                "--prune",
                help="then remove superseded indexes, and the indexes and cached columns of deleted or "
                "rewritten files, from the data's directories and the cache",
            ),
            _RAY,
        ],
        examples={
            "Index a dataset": "tfd prebuild train/*.tfrecord",
            "Index a TFDS dataset's splits and steps": "tfd prebuild bridge_dataset/1.0.0",
            "Index a read-only one by its id feature": "tfd prebuild train/ --key id --index-file id.index",
        },
    ),
    "convert": Subcommand(
        run="convert:run",
        summary="convert tar to TFRecord, or compress, decompress or reshard TFRecord",
        operands="INPUT...",
        description="Write foo.tfrecord for each foo.tar or foo.tar.gz, with one record for each sample: a "
        "feature named key, and a bytes feature for each extension. A TFRecord file is copied "
        "record for record, plain or with --compression. An output appears only when it is "
        "complete. One that already holds its archive's samples is skipped, and any other file of that name "
        "is replaced. A bad archive does not stop the others, but makes the exit status 1. "
        "With --shards or --shuffle, all the inputs become one set of shards in DIR, "
        "and no file is replaced.",
        arguments=[
            Argument(
                "paths",
                nargs="+",
                metavar="INPUT",
                help="a tar archive or TFRecord file, a directory or URL, a glob, "
                "or a brace range such as s-{00..15}.tar",
            ),
            Argument(
                "-o",
                "--output-dir",
                metavar="DIR",
                help="write into DIR, a URL or a directory that is made if need be "
                "(default: beside each archive)",
            ),
            _flag(
                "-d",
                "--delete",
                help="remove each archive once its output is synced, read back and compared; "
                "one with a file that no record holds is kept",
            ),
            _count(
                "-w",
                "--workers",
                help="archives to convert at once (default: one for each CPU, from 2 to 16)",
            ),
            Argument(
                "--compression",
                choices=["none", "gzip", "zlib", "zstd", "bzip2", "xz"],
                default="none",
                help="how to compress the outputs; TensorFlow reads only gzip and zlib (default: none)",
            ),
            _count("--shards", help="write N shards with equal numbers of records, give or take one"),
            _flag(
                "--shuffle", help="shuffle the records of all inputs; without --shards, into as many files"
            ),
            _count("--seed", least=0, help="the seed of --shuffle (default: 0)"),
            Argument("--name", help="name the shards NAME-00000-of-00008.tfrecord and so on (default: data)"),
            _RAY,
            _KEY_RULE,
        ],
        examples={
            "Convert a directory of archives": "tfd convert shards/ -o records/",
            "Decompress a TFRecord file for fast random access": "tfd convert a.tfrecord.gz",
            "Shuffle a dataset into 64 shards": "tfd convert train/ -o mixed/ --shards 64 --shuffle",
            "Replace WebDataset shards": "tfd convert 'shards/*.tar.gz' --key-rule first_dot --delete",
        },
    ),
    "info": Subcommand(
        run="info:run",
        summary="count a dataset's files, records and keys, and show its schema",
        operands="PATH...",
        description="Print the format, size and record count of a dataset, its key feature and where its "
        "index is. Then print the schema that its first records suggest: the type and shape of each feature, "
        "or a tar dataset's field names. Records that are not Examples have none. "
        "Builds the index if need be. For a prepared TFDS directory, print its splits, their counts and its "
        "features from the metadata alone, and build no index.",
        arguments=[
            _PATHS,
            _flag("--json", help="print one JSON object, with a count for each file"),
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "Describe a dataset": "tfd info train/",
            "See a TFDS dataset's splits and features": "tfd info ~/tensorflow_datasets/mnist/3.0.1",
            "Count its records in a script": "tfd info train/ --json | jq .records",
        },
    ),
    "stats": Subcommand(
        run="stats:run",
        summary="count missing features, NaNs and duplicates, and summarize each feature",
        operands="PATH...",
        description="Read every record of a TFRecord, tar or prepared TFDS dataset. Print how many repeat a "
        "key or a whole record, which features the data is sorted by, and each feature's range, quantiles, "
        "lengths and common values. Items of JSON members and sizes of images are features too. Counts are "
        "exact. Past 32,768 different values, quantiles, histograms and common values are marked as "
        "approximate. Builds the index if need be.",
        arguments=[
            _PATHS,
            _flag("--json", help="print one JSON object, as tfd.stats returns it"),
            Argument(
                "-o", "--output", metavar="FILE", help="write an HTML page with each feature's histogram"
            ),
            _count("--sample", help="read only N records, drawn uniformly; all figures are then of those"),
            _count("--seed", least=0, default=0, help="the seed of --sample (default: 0)"),
            Argument("--split", help="for TFDS, a split or a slice of one (default: train, or the first)"),
            Argument(
                "--ray",
                **_RAY.options
                | {"help": "read on the Ray cluster at ADDRESS, whose nodes must see the same paths"},
            ),
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "Check a dataset": "tfd stats train/",
            "Count NaNs in a sample": "tfd stats train/ --sample 10000 --json | jq .features.label.nan",
        },
    ),
    "keys": Subcommand(
        run="lookup:run_keys",
        summary="print every key",
        operands="PATH...",
        description="Print each distinct key on a line of its own. Builds the index if need be.",
        arguments=[
            _PATHS,
            _flag("-0", "--null", help="end each key with a NUL byte, for keys that contain line breaks"),
            _flag("--duplicates", help="print only the keys that more than one record has"),
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "See the first few keys": "tfd keys train/ | head",
            "Count the repeated ones": "tfd keys train/ --duplicates | wc -l",
        },
    ),
    "cat": Subcommand(
        run="records:run_cat",
        summary="print records as JSON Lines",
        operands="PATH...",
        description="Print each record, in order, as one JSON object that maps feature names to arrays of "
        'values. Bytes that are not UTF-8 become {"base64": "..."}; NaN and the infinities become '
        '{"float": "NaN"}, "Infinity" and "-Infinity". The feature lists of a SequenceExample are under '
        "__feature_lists__, and a record of any other type is under __raw__. A tar sample has its key "
        "under __key__. Builds no index, except for --at.",
        arguments=[
            _PATHS_OR_STDIN,
            _count("-n", "--limit", least=0, help="stop after N records"),
            Argument(
                "--at",
                type=_position_or_range,
                metavar="N[:M]",
                help="print the record at position N, counted from 0, or those from N up to but not "
                "including M; either end may be left out, and --at=-3: gives the last three",
            ),
            _features("print only these features, feature lists or tar fields"),
            *_INDEX_OPTIONS,
            _KEY_RULE,
        ],
        examples={
            "Print three records": "tfd cat train/ -n 3",
            "Print two features of ten records": "tfd cat train/ --at 5000:5010 --features key,label",
            "Read standard input": "tfd cat - -n 1 < train.tfrecord.gz",
            "Count the labels": "tfd cat train/ | jq '.label[0]' | sort | uniq -c",
        },
    ),
    "show": Subcommand(
        run="show:run",
        summary="write an HTML page of the first samples",
        operands="PATH...",
        description="Write one self-contained page with the first samples of a TFRecord, tar or prepared "
        "TFDS dataset: thumbnails, text, numbers and the schema. Long values are cut short. The page has no "
        "scripts and loads nothing. Without Pillow, only small images are shown. Builds no index.",
        arguments=[
            _PATHS_OR_STDIN,
            _count("-n", "--limit", default=20, help="the number of samples (default: 20)"),
            Argument(
                "-o",
                "--output",
                metavar="FILE",
                help="the file to write (default: standard output, or tfd-show.html if that is a terminal)",
            ),
            Argument("--split", help="for TFDS, a split or a slice of one (default: train, or the first)"),
            _KEY_FEATURE,
            _KEY_RULE,
            _ON_CORRUPT,
        ],
        examples={
            "Look at a dataset": "tfd show train/ -o samples.html",
            "Look at three robot episodes": "tfd show bridge_dataset/1.0.0 -n 3 > episodes.html",
        },
    ),
    "verify": Subcommand(
        run="integrity:run_verify",
        summary="check every checksum, and the index against the data",
        operands="PATH...",
        description="Check each record's CRCs, each tar header and each compressed trailer, and compare any "
        "index with the data. Print every damaged place, with its keys where an index tells them, and exit "
        "with 1 if there is one. Builds no index. A plain tar's member data has no checksum to check.",
        arguments=[
            _PATHS,
            _flag("--json", help="print one JSON object"),
            _count("-w", "--workers", help="threads to read with"),
            *_INDEX_OPTIONS[:2],
        ],
        examples={
            "Check a dataset after copying it": "tfd verify train/",
            "List the damaged files": "tfd verify train/ --json | jq -r '.problems[].path' | uniq",
        },
    ),
    "diff": Subcommand(
        run="diff:run",
        summary="compare two datasets, by key or by content",
        operands="PATH PATH",
        description="Count the records that the second dataset adds, removes, changes and keeps the same, "
        "with examples of their keys and the features that differ. The formats, and the order of records and "
        "of features, do not matter. Builds the indexes if need be. "
        "The exit status is 0 if nothing differs, 1 if something does, and 2 for any error.",
        arguments=[
            Argument("paths", nargs=2, metavar="PATH", help="a data file, directory, URL or quoted glob"),
            Argument(
                "--by",
                choices=["key", "content"],
                default="key",
                help="pair records by key, and read no TFRecord record whose checksum is unchanged (the "
                "default); or read everything, and find the records that both hold under any key or none",
            ),
            _features("compare only these features or tar fields"),
            Argument("--split", action="append", help="for TFDS, the split; give it twice for one of each"),
            _count("-n", "--limit", least=0, default=5, help="examples of each kind (default: 5)"),
            _flag("--json", help="print one JSON object"),
            _KEY_FEATURE,
            _KEY_RULE,
        ],
        examples={
            "See what changed": "tfd diff v1/ v2/",
            "Find test images in the training set": "tfd diff test/ train/ --by content --features image",
        },
        error_status=2,
    ),
    "repair": Subcommand(
        run="integrity:run_repair",
        summary="copy every intact record of a damaged file",
        operands="PATH -o OUT",
        description="Copy each intact record or whole sample of one file to OUT, finding the way again "
        "after damage, and print what was lost. The input is never changed. OUT is compressed if its suffix "
        "says so, and appears only when it is complete. The exit status is 0 once OUT is written.",
        arguments=[
            Argument("paths", nargs=1, metavar="PATH", help="one TFRecord file or tar archive"),
            Argument(
                "-o", "--output", required=True, metavar="OUT", help="the file to write, or - for stdout"
            ),
            _flag("--force", help="replace OUT if it exists"),
            _flag("--json", help="print one JSON object"),
        ],
        examples={"Save what is left of a shard": "tfd repair train-00003.tfrecord -o saved.tfrecord"},
    ),
    "completion": Subcommand(
        run="bundled:run_completion",
        summary="print a completion script for bash or zsh",
        operands="SHELL",
        description="Print a script with which the shell completes subcommands, options and their values. "
        "Load it from the shell's start-up file; in zsh, after compinit.",
        arguments=[Argument("shell", choices=["bash", "zsh"], metavar="SHELL", help="bash or zsh")],
        examples={
            "Install it for bash": "tfd completion bash > ~/.local/share/bash-completion/completions/tfd",
            "Install it for zsh, with ~/.zfunc in $fpath": "tfd completion zsh > ~/.zfunc/_tfd",
        },
    ),
    "install-skill": Subcommand(
        run="bundled:run_install_skill",
        summary="install the usage guide for coding assistants",
        operands="",
        description="Write the bundled guide, stamped with this version, to DIR/tfd/SKILL.md, replacing an "
        "older one. It covers reading, writing, converting, and prebuilding before training.",
        arguments=[
            Argument(
                "--dir",
                default="~/.claude/skills",
                metavar="DIR",
                help="the folder of skills, which is made if need be (default: ~/.claude/skills)",
            ),
        ],
        examples={
            "Install the guide for yourself": "tfd install-skill",
            "Install it for one project": "tfd install-skill --dir .claude/skills",
        },
    ),
}


class _Formatter(argparse.HelpFormatter):
    """Wraps prose, and leaves indented text (the examples) as it is."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n  " in text else textwrap.fill(text, width, break_on_hyphens=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with a usage error, without the credentials in any words that argparse repeats."""
        from tfd._storage.urls import redacted

        message = re.sub(r"\{\s*[\"'].*", "{...}", message, flags=re.DOTALL)
        super().error(console.escape(re.sub(r"\w+://\S+", lambda found: redacted(found[0]), message)))


def command_parser(name: str) -> argparse.ArgumentParser:
    """Return the parser of one subcommand."""
    command = COMMANDS[name]
    examples = "".join(f"\n  # {purpose}\n  {line}" for purpose, line in command.examples.items())
    parser = _Parser(
        prog=f"tfd {name}",
        usage=f"tfd {name} [OPTION]... {command.operands}".rstrip(),
        description=command.description,
        epilog=f"examples:{examples}",
        formatter_class=_Formatter,
    )
    shared = [_STORAGE_OPTIONS] if "PATH" in command.operands or "INPUT" in command.operands else []
    for argument in (*command.arguments, *shared):
        parser.add_argument(*argument.names, **argument.options)
    parser.set_defaults(command=name, storage_options=None, key_feature=None, key_rule=None)
    return parser


def main_parser() -> argparse.ArgumentParser:
    """Return the parser of what comes before a subcommand's own arguments."""
    commands = "".join(f"\n  {name:<15}{command.summary}" for name, command in COMMANDS.items())
    parser = _Parser(
        prog="tfd",
        usage="tfd [--version] COMMAND [ARGUMENT]...",
        description=DESCRIPTION,
        epilog=f"commands:{commands}\n\nRun 'tfd COMMAND --help' for a command's options.",
        formatter_class=_Formatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands below")
    parser.add_argument("--version", action="version", version=f"tfd {__version__}", help="print the version")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result's `command` names the subcommand."""
    if not argv:
        main_parser().error(f"name a command: {', '.join(COMMANDS)}")
    if argv[0] not in COMMANDS and not argv[0].startswith("-"):
        import difflib  # Only for a mistake, since start-up should be quick.

        if close := difflib.get_close_matches(argv[0].lower(), COMMANDS, n=1):
            main_parser().error(f"{argv[0]!r} is not a command. Did you mean '{close[0]}'?")
    parser = command_parser(main_parser().parse_args(argv[:1]).command)
    # Intermixed parsing lets options stand among the paths. It rules out argparse's own subparsers, and
    # older Pythons lose a "--" in it.
    return parser.parse_args(argv[1:]) if "--" in argv else parser.parse_intermixed_args(argv[1:])
