"""`difftest report`."""

from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.fuzz import write_programs
from difftest.cli.progress import print_summary
from difftest.cli.terminal import Status, complain, say
from difftest.errors import UsageError
from difftest.report import write_junit, write_report, write_summary
from difftest.store import StoredRun, merge, read_run, write_results
from difftest.store.database import DATABASE_FILE, holds_own_run, write_copy
from difftest.store.export import write_comparison_json
from difftest.store.merging import conflicts, missing_shards
from difftest.triage.findings import FOLDER, copy_findings, read_findings


def publish(run: StoredRun, folder: Path) -> Path:
    """Write the run's results in the order of its cases, its files for CI and its report. Returns the report's path."""
    order = {name: position for position, name in enumerate([*run.cases, *run.backends])}
    run.results.sort(key=lambda result: (order[result.case], order[result.backend], result.values))
    write_results(folder, run.cases, run.results)
    write_junit(run, folder)
    write_summary(run, folder)
    if (comparison := run.comparison) is not None:
        write_comparison_json(folder, comparison)
    return write_report(run, folder)


def _refuse_stale_findings(merged: StoredRun, folder: Path) -> None:
    """Those of an earlier merger would pass for this one's, in the report and in triage."""
    if not (folder / DATABASE_FILE).exists() or not read_findings(folder):
        return
    if found := conflicts(read_run(folder).identity, merged.identity):
        raise UsageError(
            f"{folder / FOLDER} is from a run that differs in {'; '.join(found)}. Remove it, or give another --out."
        )


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The folders of runs. Several are merged.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: the run's folder.")] = None,
) -> None:
    """Write a run's HTML report, results.jsonl and files for CI again, or merge runs or shards into one run."""
    if out is None and len(runs) > 1:
        raise UsageError("give --out DIR for the merged report")
    folder = out or runs[0]
    in_place = [path.resolve() for path in runs] == [folder.resolve()]
    if not in_place and holds_own_run(folder):
        raise UsageError(f"{folder} holds a run of its own, whose report would be overwritten: give another --out")
    parts = [read_run(path) for path in runs]
    merged = merge(parts)
    missing = None if in_place else missing_shards(merged.identity)
    if not in_place:
        _refuse_stale_findings(merged, folder)
        merged.meta["notes"] = list(dict.fromkeys([*merged.notes, *([missing] if missing else [])]))
        write_copy(merged, folder)
        copy_findings(runs, folder)
        if "fuzz" in merged.identity:
            write_programs(merged.cases.values(), folder)
    print_summary(merged)
    say(f"Report: {publish(merged, folder)}")
    for path, part in zip(runs, parts, strict=True):
        if part.missing:
            complain(f"{path} is unfinished: it lacks {part.missing:,} results")
    for note in merged.notes:
        complain(note)
    if missing:
        raise typer.Exit(Status.USAGE)
