"""Counts and means over a run's results, for the report and the terminal."""

from collections import Counter
from dataclasses import dataclass, field

from difftest.report.speedups import Mean, worst_results
from difftest.results import VERDICTS, Result
from difftest.store import StoredRun


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    speed: Mean = field(default_factory=Mean)
    max_ulp: float | None = None

    def add(self, result: Result) -> None:
        self.verdicts[result.verdict] += 1
        self.speed.add(result)
        if result.max_ulp is not None:
            self.max_ulp = max(self.max_ulp or 0.0, result.max_ulp)

    @property
    def speedup(self) -> float | None:
        return self.speed.speedup

    @property
    def worst(self) -> str:
        return max(self.verdicts, key=VERDICTS.index, default="skipped")


def by_backend(run: StoredRun) -> dict[str, Tally]:
    tallies = {name: Tally() for name in run.backends}
    for result in worst_results(run.results).values():
        tallies[result.backend].add(result)
    return tallies
