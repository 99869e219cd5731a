"""In how many cases each pass fired, for the report and the terminal."""

from dataclasses import dataclass

from difftest.results import FINDINGS
from difftest.store import StoredRun


@dataclass(frozen=True)
class Firing:
    name: str
    is_own: bool
    cases: int
    wrong: int
    """Those of the cases that have a finding."""


def firings(run: StoredRun) -> dict[str, list[Firing]]:
    """For each backend that can tell, all its passes: the user's own first, then the most frequent."""
    passes = run.passes
    cases: dict[str, dict[str, set[str]]] = {backend: {name: set() for name in passes[backend]} for backend in passes}
    wrong: dict[str, set[str]] = {backend: set() for backend in run.backends}
    for result in run.results:
        for name in result.fired or ():
            cases.setdefault(result.backend, {}).setdefault(name, set()).add(result.case)
        if result.verdict in FINDINGS:
            wrong[result.backend].add(result.case)

    def ranked(backend: str) -> list[Firing]:
        own = passes.get(backend, {})
        found = (Firing(n, own.get(n, False), len(ids), len(ids & wrong[backend])) for n, ids in cases[backend].items())
        return sorted(found, key=lambda each: (not each.is_own, -each.cases, each.name))

    return {backend: ranked(backend) for backend in run.backends if cases.get(backend)}
