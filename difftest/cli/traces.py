"""`difftest traces`."""

import gc
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from difftest.cli import selection as select
from difftest.cli.terminal import complain, print_table, say
from difftest.sources import Case
from difftest.sources.loading import collection_paused
from difftest.sources.summary import Summary, summarise

_MOST_CASES_LISTED = 30
_LONGEST_DESCRIPTION = 200


def traces(
    traces: select.TracesOption = None,
    op: select.OpOption = None,
    model: select.ModelOption = None,
    case: select.CaseOption = None,
    limit: select.LimitOption = None,
    skip_invalid: select.SkipInvalidOption = False,
    seed: select.SeedOption = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check and summarise traces, without running them. A few cases are listed with their ids."""
    with collection_paused():
        chosen = select.choose(traces, op, model, case, limit, seed, skip_invalid)
        summary = summarise(chosen.cases)
        gc.freeze()  # the cases live until the command exits, so no later collection needs to walk them
    for problem in chosen.problems:
        complain(f"left out {problem}")
    if as_json:
        print(json.dumps(asdict(summary) | {"invalid": [asdict(problem) for problem in chosen.problems]}))
        return
    if summary.cases <= _MOST_CASES_LISTED:
        _list_cases(chosen.cases)
    else:
        _list_operators(summary)
    say(_totals(summary, len(chosen.problems)))


def _list_cases(cases: Sequence[Case]) -> None:
    print_table(["case", "first read at", "call"], [[case.id, case.origin, _describe(case)] for case in cases])


def _describe(case: Case) -> str:
    names = ", ".join(filter(None, [case.program.name, *case.aliases]))
    calls = ", ".join(call.op for call in case.program.calls) if case.op is None else f"{case.op} {case.args}"
    text = f"{names}: {calls}" if names else calls
    return text if len(text) <= _LONGEST_DESCRIPTION else text[: _LONGEST_DESCRIPTION - 3] + "..."


def _list_operators(summary: Summary) -> None:
    rows = [[op, f"{use.cases:,}", f"{use.rows:,}", f"{use.models:,}"] for op, use in summary.by_op.items()]
    print_table(["operator", "cases", "rows", "models"], rows, numeric=True)


def _totals(summary: Summary, invalid: int) -> str:
    cases = _counted(summary.cases, "case") + (f" ({summary.synthetic:,} synthetic)" if summary.synthetic else "")
    parts = [_counted(summary.rows, "row"), cases, _counted(summary.ops, "op"), _counted(summary.models, "model")]
    return ", ".join(parts) + (f"; {_counted(invalid, 'bad row')} left out" if invalid else "")


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
