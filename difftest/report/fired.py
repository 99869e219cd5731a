"""In how many cases each pass fired, for the report and the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from difftest.report.wording import counted
from difftest.results import FINDINGS
from difftest.results.fired import united
from difftest.store import StoredRun


@dataclass(frozen=True)
class Firing:
    backend: str
    name: str
    is_own: bool
    cases: int
    wrong: int
    """Those of the cases that have a finding."""

    @property
    def sentence(self) -> str:
        """For one of the user's own."""
        if not self.cases:
            return f"Your pass {self.name} NEVER FIRED on {self.backend}, so this run says nothing about it."
        wrong = f", {self.wrong:,} of them with a finding" if self.wrong else ""
        return f"Your pass {self.name} fired in {counted(self.cases, 'case')} on {self.backend}{wrong}."


def fired_by_case(run: StoredRun) -> dict[tuple[str, str], list[str] | None]:
    """By case and backend, over the profiles."""
    found: dict[tuple[str, str], list[str] | None] = {}
    for result in run.results:
        found[result.case, result.backend] = united([found.get((result.case, result.backend)), result.fired])
    return found


def firings(run: StoredRun) -> dict[str, list[Firing]]:
    """For each backend that can tell, all its passes: the user's own first, then the most frequent."""
    failing = {(result.case, result.backend) for result in run.results if result.verdict in FINDINGS}
    cases, wrong = ({backend: Counter[str]() for backend in run.backends} for _ in range(2))
    for (case, backend), names in fired_by_case(run).items():
        cases[backend].update(names or ())
        wrong[backend].update(names or () if (case, backend) in failing else ())

    def ranked(backend: str) -> list[Firing]:
        own, counts = run.passes.get(backend, {}), cases[backend]
        found = (Firing(backend, n, own.get(n, False), counts[n], wrong[backend][n]) for n in {*own, *counts})
        return sorted(found, key=lambda each: (not each.is_own, -each.cases, each.name))

    return {backend: passes for backend in run.backends if run.results and (passes := ranked(backend))}


def own_passes(found: Mapping[str, Sequence[Firing]]) -> list[Firing]:
    """Those that never fired come first."""
    return sorted((each for passes in found.values() for each in passes if each.is_own), key=lambda e: e.cases > 0)
