"""`difftest report`."""

from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.progress import print_summary
from difftest.cli.terminal import say
from difftest.errors import UsageError
from difftest.report import write_junit, write_report, write_summary
from difftest.store import StoredRun, merge, read_run, write_results
from difftest.store.database import DATABASE_FILE
from difftest.store.export import write_comparison_json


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


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The folders of runs. Several are merged.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: the run's folder.")] = None,
) -> None:
    """Write a run's HTML report, results.jsonl and files for CI again."""
    if out is None and len(runs) > 1:
        raise UsageError("give --out DIR for the merged report")
    folder = out or runs[0]
    if (folder / DATABASE_FILE).exists() and [path.resolve() for path in runs] != [folder.resolve()]:
        raise UsageError(f"{folder} holds a run of its own, whose report would be overwritten: give another --out")
    merged = merge([read_run(path) for path in runs])
    print_summary(merged)
    say(f"Report: {publish(merged, folder)}")
