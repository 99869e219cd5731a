"""One draw of a program, through eager, the reference and the other backends."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from difftest.program import Program
from difftest.results.combining import note_agreement
from difftest.results.outcomes import INTERNAL, OUT_OF_MEMORY, InternalFault, Outcome, Source, WorkerLost, failure
from difftest.settings import EAGER

if TYPE_CHECKING:
    from difftest.runner.lane import Lane


def internal(fault: InternalFault) -> Outcome:
    outcome = failure("skipped", f"{INTERNAL}: {str(fault).strip().splitlines()[-1]}", kind=INTERNAL)
    outcome.code = str(fault)
    return outcome


def answer(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except InternalFault as fault:
        return internal(fault)
    except WorkerLost as lost:
        return failure(lost.verdict, str(lost))


class Draws:
    def __init__(self, lane: "Lane", program: Program, rerun: bool = True) -> None:
        self._lane, self._program, self._rerun = lane, program, rerun
        self.ended: dict[str, Outcome] = {}
        """The backends that can run no more of this program's draws."""

    def run(self, source: Source, others: list[str]) -> dict[str, Outcome] | Outcome:
        """Each backend's outcome, or the reason why this draw tests nothing."""
        lane = self._lane
        others = [label for label in others if label not in self.ended]
        path = lane.draw_file if others else None
        eager = None if EAGER in self.ended else self._guarded(EAGER, "run_eager", source)
        if eager is not None and eager.verdict == "skipped":
            return eager
        try:
            judged = lane.call(EAGER, "expect", self._program, source, path)
        except InternalFault as fault:
            return internal(fault)
        except WorkerLost as lost:
            # Eager may have corrupted its process without dying at once. A new one shows whether the reference can run.
            judged = self._guarded(EAGER, "expect", source, path, rerun=False)
            # If the reference alone runs out of memory, that says nothing against eager.
            if judged is None or OUT_OF_MEMORY not in judged.fields["reason"]:
                eager = eager or failure(lost.verdict, str(lost))
            if judged is not None and judged.verdict != "skipped":
                judged = failure("skipped", f"no reference: in f64, {judged.fields['reason']}")
        if judged is not None and judged.verdict == "skipped":
            if eager is not None and eager.verdict in ("crash", "timeout"):
                self.ended[EAGER] = eager
            return judged
        outcomes = {label: self._guarded(label, "check", lane.draw_file) for label in others}
        if eager or judged:
            outcomes[EAGER] = eager or judged
        note_agreement(outcomes, {label: worker.spec.name for label, worker in lane.workers.items()})
        return outcomes

    def _guarded(self, label: str, method: str, *args: Any, rerun: bool = True) -> Any:
        """The worker's answer, or the outcome of its death. A crash is tried again in a new process."""
        outcome = answer(lambda: self._lane.call(label, method, self._program, *args))
        if rerun and self._rerun and outcome is not None and outcome.verdict == "crash":
            again = self._guarded(label, method, *args, rerun=False)
            outcome.fields["flaky"] = again is None or again.verdict != "crash"
        return outcome
