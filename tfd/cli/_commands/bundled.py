"""`tfd completion` and `tfd install-skill`: the commands that hand out files of the package."""

from __future__ import annotations

import argparse
import os
from importlib import resources

from tfd._storage.atomic import AtomicFile
from tfd._version import __version__
from tfd.cli import _console as console


def run_completion(args: argparse.Namespace) -> None:
    console.raw((resources.files("tfd.cli") / f"completion.{args.shell}").read_bytes())


def run_install_skill(args: argparse.Namespace) -> None:
    guide = (resources.files("tfd") / "skill" / "SKILL.md").read_text(encoding="utf-8")
    folder = os.path.join(os.path.expanduser(args.dir), "tfd")
    if folder.startswith("~"):
        raise console.UsageFailure(f"there is no home directory for {args.dir}; name a directory with --dir")
    os.makedirs(folder, exist_ok=True)
    with AtomicFile(os.path.join(folder, "SKILL.md")) as output:
        output.file.write(guide.replace("{{version}}", __version__).encode())
    console.line(f"Skill installed to {output.path} (tfd v{__version__})")
