"""Verdicts by operator and by model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from difftest.report.problems import Problem
from difftest.report.summary import Tally
from difftest.results import FINDINGS, VERDICTS, CaseRecord, Result
from difftest.store import StoredRun

Worst = Mapping[tuple[str, str], Result]


@dataclass
class Row:
    name: str
    cells: dict[str, Tally]
    """By backend."""

    @property
    def failures(self) -> int:
        return sum(cell.verdicts[verdict] for cell in self.cells.values() for verdict in FINDINGS)

    @property
    def worst(self) -> str:
        return max((cell.worst for cell in self.cells.values() if cell.verdicts), key=VERDICTS.index, default="match")


def _table(run: StoredRun, worst: Worst, counts_under: Callable[[CaseRecord, Result], Iterable[str]]) -> list[Row]:
    """The worst rows first."""
    rows: dict[str, Row] = {}
    backends = run.backends
    for result in worst.values():
        for name in counts_under(run.cases[result.case], result):
            if name not in rows:
                rows[name] = Row(name, {backend: Tally() for backend in backends})
            rows[name].cells[result.backend].add(result, run.cases[result.case])
    return sorted(rows.values(), key=lambda row: (-VERDICTS.index(row.worst), -row.failures, row.name))


def by_op(run: StoredRun, worst: Worst, problems: Sequence[Problem]) -> list[Row]:
    """A chain counts under each of its operators, but once triaged, its failure only under those that it needs."""
    guilty: dict[tuple[str, str], set[str]] = {}
    for problem in problems:
        for member in problem.results:
            ops = problem.finding.ops if problem.finding else run.cases[member].ops
            guilty.setdefault((member, problem.backend), set()).update(ops)
    return _table(run, worst, lambda case, r: guilty.get((case.id, r.backend), set()) & set(case.ops) or case.ops)


def by_model(run: StoredRun, worst: Worst) -> list[Row]:
    return _table(run, worst, lambda case, _: case.models)


def whole_models(run: StoredRun, worst: Worst) -> list[tuple[CaseRecord, list[Result | None]]]:
    """Each model that was checked, in each mode, with a result for each backend. The worst first."""
    models = (case for case in run.cases.values() if case.file is not None)
    rows = [(case, [worst.get((case.id, backend)) for backend in run.backends]) for case in models]
    return sorted(rows, key=lambda row: -max((VERDICTS.index(r.verdict) for r in row[1] if r), default=0))
