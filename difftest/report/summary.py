"""Counts and means over a run's results, for the report and the terminal."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from difftest.store import VERDICTS, CaseRecord, Result, StoredRun


def severity(result: Result) -> int:
    return VERDICTS.index(result.verdict)


def title(case: CaseRecord) -> str:
    return case.title


def worst_results(results: Iterable[Result]) -> dict[tuple[str, str], Result]:
    """For each case and backend, the result of the value profile that went worst."""
    worst: dict[tuple[str, str], Result] = {}
    for result in results:
        key = (result.case, result.backend)
        if key not in worst or severity(result) > severity(worst[key]):
            worst[key] = result
    return worst


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    speedups: list[float] = field(default_factory=list)
    max_ulp: float | None = None

    def add(self, result: Result) -> None:
        self.verdicts[result.verdict] += 1
        # A view does no work, and a wrong result may have skipped some.
        if result.speedup and result.verdict != "mismatch" and result.executed_as != "view":
            self.speedups.append(result.speedup)
        if result.max_ulp is not None:
            self.max_ulp = max(self.max_ulp or 0.0, result.max_ulp)

    @property
    def speedup(self) -> float | None:
        return statistics.geometric_mean(self.speedups) if self.speedups else None

    @property
    def worst(self) -> str:
        return max(self.verdicts, key=VERDICTS.index, default="skipped")


def by_backend(run: StoredRun) -> dict[str, Tally]:
    tallies = {name: Tally() for name in run.backends}
    for result in worst_results(run.results).values():
        tallies[result.backend].add(result)
    return tallies
