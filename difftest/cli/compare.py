"""`difftest compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from difftest.ci.compare import compare_runs
from difftest.ci.pairing import parse_pairs
from difftest.cli.ending import PairOption
from difftest.cli.progress import print_comparison
from difftest.cli.terminal import Status, say
from difftest.report import write_comparison
from difftest.store import read_run
from difftest.store.export import write_comparison_json


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The folder of the earlier run.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The folder of the later run.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write comparison.html and comparison.json there.")
    ] = None,
    pair: PairOption = None,
    diff: Annotated[bool, typer.Option("--diff", help="Print every difference of the generated code.")] = False,
) -> None:
    """Show what broke, was fixed, or changed code, accuracy or speed between two runs. Regressions give status 1."""
    old = new if old.resolve() == new.resolve() else old
    comparison = compare_runs(read_run(old), read_run(new), str(old), str(new), parse_pairs(pair or ()))
    if as_json:
        print(json.dumps(comparison.to_json(), allow_nan=False))
    else:
        print_comparison(comparison, diff)
    if out is not None:
        write_comparison_json(out, comparison)
        page = write_comparison(comparison, out)
        if not as_json:
            say(f"Report: {page}")
    raise typer.Exit(Status.FOUND if comparison.regressions else Status.OK)
