"""The verdict of a simulated device: all of its candidates must be right, and no stand-in may make a finding."""

from collections.abc import Callable
from dataclasses import replace

from difftest.backend.protocol import Backend, HasFeatures
from difftest.backend.simulation import SimulatedRun, Simulates
from difftest.results.combining import worst_of
from difftest.results.outcomes import Outcome
from difftest.results.verdicts import FAULTLESS, STAND_IN, STRUCTURAL


def simulator_of(backend: Backend) -> Simulates | None:
    is_simulated = isinstance(backend, HasFeatures) and "simulated" in backend.features
    return backend if is_simulated and isinstance(backend, Simulates) else None


def _inconclusive(outcome: Outcome, why: str) -> Outcome:
    reason = f"a stand-in of the simulation may explain it, since {why}: {outcome.reason}"
    return replace(outcome, verdict="inconclusive", reason=reason, kind=STAND_IN, where=None, blame=None)


def _doubted(backend: Simulates, run: SimulatedRun, attempt: Callable[[], Outcome], wrong: Outcome) -> Outcome:
    if run.uses_eager and wrong.worst is not None and wrong.max_ulp == 0:
        return _inconclusive(wrong, "eager gives the same, and its CPU kernels stand in for the library's")
    for doubt in sorted(run.doubts):
        backend.simulate(SimulatedRun(run.candidate, doubt))
        if attempt().verdict in FAULTLESS:
            return _inconclusive(wrong, f"it is right if {doubt}")
    return wrong


def simulated(backend: Simulates, attempt: Callable[[], Outcome], tries_all: bool = True) -> Outcome:
    """The worst outcome of the candidates, up to the first that fails. The backend is left running that one."""
    found: list[Outcome] = []
    count = 1
    while len(found) < count and all(outcome.verdict in FAULTLESS for outcome in found):
        backend.simulate(run := SimulatedRun(len(found)))
        outcome, count = attempt(), max(count, run.candidates) if tries_all else 1
        if outcome.verdict == "mismatch" and outcome.kind not in STRUCTURAL:
            outcome = _doubted(backend, run, attempt, outcome)
            backend.simulate(run)
        if outcome.verdict != "match" and run.candidates > 1:
            outcome.candidate = run.candidate
            if found:
                outcome.reason = f"with the autotuner's candidate {run.candidate + 1} of {count}, {outcome.reason}"
        found.append(outcome)
    return worst_of(found)
