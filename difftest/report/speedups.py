"""Geometric means of speedups, and which results count in them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from difftest.results import PASSED, VERDICTS, CaseRecord, Result
from difftest.store import StoredRun


def speedup_of(result: Result, case: CaseRecord) -> float | None:
    """What a mean takes. A program goes by the GPU's own time where that is known, and a model by its whole call."""
    return result.kernel_speedup if result.kernel_speedup and case.file is None else result.speedup


def left_out_as(result: Result) -> str | None:
    """Why a timed result counts in no mean: `wrong`, `inconclusive`, `view`, `cpu` or `overhead`. None if it counts."""
    if result.verdict not in PASSED:
        # It may have skipped some of the work.
        return "inconclusive" if result.verdict == "inconclusive" else "wrong"
    if result.executed_as == "view":
        return "view"
    if result.cpu_nodes:
        return "cpu"
    return "overhead" if result.overhead_only else None


@dataclass
class Mean:
    cases: int = 0
    weight: int = 0
    """The cases, or for a model the calls that they stand for."""
    cached: int = 0
    """How many of the cases were timed by an earlier run."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Timed cases that do not count, by `left_out_as`."""
    _logarithms: float = 0.0

    def add(self, result: Result, case: CaseRecord, weight: int = 1) -> None:
        if not (speedup := speedup_of(result, case)):
            return
        if why := left_out_as(result):
            self.left_out[why] += 1
            return
        self.cases += 1
        self.cached += result.cached
        self.weight += weight
        self._logarithms += weight * math.log(speedup)

    @property
    def speedup(self) -> float | None:
        return math.exp(self._logarithms / self.weight) if self.weight else None


def worst_results(results: Iterable[Result]) -> dict[tuple[str, str], Result]:
    """For each case and backend, the result of the value profile that went worst."""
    worst: dict[tuple[str, str], Result] = {}
    for result in results:
        key = (result.case, result.backend)
        if key not in worst or VERDICTS.index(result.verdict) > VERDICTS.index(worst[key].verdict):
            worst[key] = result
    return worst


def _grouped(run: StoredRun, weights: Callable[[CaseRecord], Mapping[str, int]]) -> dict[str, dict[str, Mean]]:
    """A case counts once, and not at all if any of its profiles went wrong."""
    groups: dict[str, dict[str, Mean]] = {}
    for result in worst_results(run.results).values():
        case = run.cases[result.case]
        for name, weight in weights(case).items() if result.speedup else ():
            if name not in groups:
                groups[name] = {backend: Mean() for backend in run.backends}
            groups[name][result.backend].add(result, case, weight)
    return dict(sorted(groups.items()))


def speedups_by_backend(run: StoredRun) -> dict[str, Mean]:
    return _grouped(run, lambda _: {"": 1}).get("") or {backend: Mean() for backend in run.backends}


def speedups_by_op(run: StoredRun) -> dict[str, dict[str, Mean]]:
    """By operator, then backend. A program of several operators goes by its title."""
    return _grouped(run, lambda c: {c.ops[0] if len(c.ops) == 1 else c.title: 1} if c.file is None else {})


def speedups_of_whole_models(run: StoredRun) -> dict[str, dict[str, Mean]]:
    """By title, then backend."""
    return _grouped(run, lambda case: {} if case.file is None else {case.title: 1})


def speedups_by_model(run: StoredRun) -> dict[str, dict[str, Mean]]:
    """By model, then backend. Each case weighs as many times as the model calls it, and at least once."""
    return _grouped(run, lambda case: {model: max(calls, 1) for model, calls in case.models.items()})
