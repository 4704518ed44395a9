"""Running jobs while telling of each, in the lines that scripts written for tfd-utils look for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from tfd._tools.convert import batch
from tfd._tools.convert.archive import Converted, Job

_Print = Callable[[str], None]


def run_and_report(
    jobs: Sequence[Job],
    workers: int | None,
    say: _Print,
    complain: _Print,
    warn: _Print,
    converter: batch.Converter | None = None,
) -> list[str]:
    """Run the jobs, and return the archives that failed."""
    workers = batch.worker_count(workers, len(jobs))
    alone = workers <= 1
    if not alone:
        say(f"Using {workers} {'Ray tasks' if converter else 'worker processes'} for {len(jobs)} file(s)...")
    done, skipped, failed = 0, 0, []
    hints: list[str] = []
    with contextlib.closing(batch.run(jobs, workers, converter)) as outcomes:
        for job in jobs:
            name = job.source.name
            if alone:
                say(f"Converting {name} -> {job.output} ...")
            outcome = next(outcomes)
            if not isinstance(outcome, Converted):
                complain(f"  ERROR: {outcome}" if alone else f"  ERROR {name}: {outcome}")
                failed.append(job.source.text)
                continue
            done += 1
            skipped += outcome.skipped
            count = f"{outcome.records} records"
            if alone:
                say(f"  Skipped: already converted, {count}." if outcome.skipped else f"  Wrote {count}.")
                if outcome.deleted:
                    say(f"  Deleted {job.source}")
            else:
                ending = " (skipped: already converted)" * outcome.skipped + " + deleted" * outcome.deleted
                say(f"  [{done}/{len(jobs)}] {name} -> {count}{ending}")
            for message in batch.warnings_about(job, outcome, hints):
                warn(message)
    say("")
    say(f"Done: {done}/{len(jobs)} converted." + (f" {skipped} already finished." if skipped else ""))
    if failed:
        complain(f"{len(failed)} file(s) failed:")
        for source in failed:
            complain(f"  {source}")
    return failed
