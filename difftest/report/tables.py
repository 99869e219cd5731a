"""Verdicts by operator and by model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from difftest.report.problems import Problem
from difftest.report.summary import Tally
from difftest.store import FINDINGS, VERDICTS, Result, StoredRun


@dataclass
class Row:
    name: str
    cells: dict[str, Tally]
    """By backend."""
    cases: int = 0

    @property
    def failures(self) -> int:
        return sum(cell.verdicts[verdict] for cell in self.cells.values() for verdict in FINDINGS)

    @property
    def worst(self) -> str:
        return max((cell.worst for cell in self.cells.values() if cell.verdicts), key=VERDICTS.index, default="match")


def _ranked(rows: Mapping[str, Row]) -> list[Row]:
    return sorted(rows.values(), key=lambda row: (-VERDICTS.index(row.worst), -row.failures, row.name))


def _row(rows: dict[str, Row], name: str, backends: Sequence[str]) -> Row:
    if name not in rows:
        rows[name] = Row(name, {backend: Tally() for backend in backends})
    return rows[name]


def by_op(run: StoredRun, worst: Mapping[tuple[str, str], Result], problems: Sequence[Problem]) -> list[Row]:
    """A chain counts under each of its operators, but once triaged, its failure only under those that it needs."""
    guilty: dict[tuple[str, str], set[str]] = {}
    for problem in problems:
        for member in problem.results:
            ops = problem.finding.ops if problem.finding else run.cases[member].ops
            guilty.setdefault((member, problem.backend), set()).update(ops)
    rows: dict[str, Row] = {}
    backends = run.backends
    for case in run.cases.values():
        results = [worst[case.id, backend] for backend in backends if (case.id, backend) in worst]
        for op in case.ops if results else ():
            row = _row(rows, op, backends)
            row.cases += 1
            for result in results:
                needed = guilty.get((case.id, result.backend), set()) & set(case.ops)
                if op in needed or not needed:
                    row.cells[result.backend].add(result)
    return _ranked(rows)


def by_model(run: StoredRun, worst: Mapping[tuple[str, str], Result]) -> list[Row]:
    rows: dict[str, Row] = {}
    backends = run.backends
    for case in run.cases.values():
        results = [worst[case.id, backend] for backend in backends if (case.id, backend) in worst]
        for model in case.models if results else ():
            row = _row(rows, model, backends)
            row.cases += 1
            for result in results:
                row.cells[result.backend].add(result)
    return _ranked(rows)
