"""Counts and means over a run's results, for the report and the terminal."""

from collections import Counter
from dataclasses import dataclass, field

from difftest.report.speedups import Mean, worst_results
from difftest.report.wording import counted
from difftest.results import VERDICTS, CaseRecord, Result
from difftest.store import StoredRun


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    speed: Mean = field(default_factory=Mean)
    max_ulp: float | None = None

    def add(self, result: Result, case: CaseRecord) -> None:
        self.verdicts[result.verdict] += 1
        self.speed.add(result, case)
        if result.max_ulp is not None:
            self.max_ulp = max(self.max_ulp or 0.0, result.max_ulp)

    @property
    def speedup(self) -> float | None:
        return self.speed.speedup

    @property
    def worst(self) -> str:
        return max(self.verdicts, key=VERDICTS.index, default="skipped")


def kernel_counts(run: StoredRun) -> list[str]:
    """For each backend whose kernels were looked at, how many were judged, over all modes and profiles."""
    judged, unjudged = Counter[str](), Counter[str]()
    for result in run.results:
        if result.kernels_judged is not None:
            judged[result.backend] += result.kernels_judged
            unjudged[result.backend] += result.kernels_unjudged or 0
    return [
        f"{name}: {counted(judged[name], 'kernel')} judged, {unjudged[name]:,} not judged"
        for name in run.backends
        if name in judged
    ]


def by_backend(run: StoredRun) -> dict[str, Tally]:
    tallies = {name: Tally() for name in run.backends}
    for result in worst_results(run.results).values():
        tallies[result.backend].add(result, run.cases[result.case])
    return tallies
