"""One draw of a program, through eager, the reference and the other backends."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from difftest.processes.workers import Worker
from difftest.program import Program
from difftest.results.combining import note_agreement
from difftest.results.outcomes import InternalFault, Outcome, WorkerLost, skipped
from difftest.results.records import Way
from difftest.results.times import Times
from difftest.runner.limits import Quiet
from difftest.settings import EAGER
from difftest.worker.plan import Plan, Source
from difftest.worker.requests import Check, Expect, MakePlan, Reply, Request, RunEager, Screen, Time

# A way of sharing that has failed for this many draws in a row is one that the machine refuses.
_MOST_FAILURES = 3


def answer(call: Callable[[], Reply]) -> Reply | Outcome:
    """The reply, or the outcome of there being none."""
    try:
        return call()
    except (InternalFault, WorkerLost) as error:
        return error.outcome


@dataclass
class Crew:
    """One worker for each backend."""

    workers: Mapping[str, Worker]
    """By label, eager first."""
    quiet: Quiet
    draw_file: Path
    """Where eager's worker leaves a draw for the others."""
    dynamic: Collection[str] = ()
    """The backends that get further calls, at other sizes."""
    ways: dict[Way, int] = field(default_factory=dict)
    """The ways of sharing a draw that are tried before a file, in order, each with its latest failures in a row."""

    def call(self, label: str, request: Request[Reply]) -> Reply:
        with self.quiet.working():
            return self.workers[label].call(request)


class Draws:
    def __init__(self, crew: Crew, program: Program, rerun: bool = True) -> None:
        self._crew, self._program, self._rerun = crew, program, rerun
        self.ended: dict[str, Outcome] = {}
        """The backends that can run no more of this program's draws."""
        self._prepared: bytes | None = None

    def plan(self) -> Plan | Outcome:
        """Or the reason why the case cannot run."""
        try:
            plan = self._crew.call(EAGER, MakePlan(self._program, resized=bool(self._crew.dynamic)))
        except WorkerLost as lost:
            return skipped(f"torch cannot work out the program's shapes: {lost}", transient=True)
        self._prepared = plan.prepared
        return plan

    def screening(self) -> Request[list[str] | None]:
        return Screen(self._program)

    def timing(self, against_eager: bool, on_device: bool = False) -> Request[Times | Outcome]:
        return Time(self._program, against_eager, on_device)

    def run(self, source: Source, others: list[str]) -> dict[str, Outcome] | Outcome:
        """Each backend's outcome, or the reason why this draw tests nothing."""
        ways = self._crew.ways
        for way in [way for way, failures in ways.items() if failures < _MOST_FAILURES]:
            found = self._run(source, others, way)
            if isinstance(found, dict) or not found.not_shared:
                ways[way] = 0
                return found
            ways[way] += 1
        return self._run(source, others, "file")

    def _run(self, source: Source, others: list[str], way: Way) -> dict[str, Outcome] | Outcome:
        crew, program = self._crew, self._program
        others = [label for label in others if label not in self.ended]
        resized = any(label in crew.dynamic for label in others)
        expect = Expect(program, source, crew.draw_file if others else None, resized, way)
        eager = None if EAGER in self.ended else self._guarded(EAGER, RunEager(program, source, resized))
        if eager is not None and eager.verdict == "skipped":
            return eager
        try:
            judged = crew.call(EAGER, expect)
        except InternalFault as fault:
            return fault.outcome
        except WorkerLost as lost:
            # Eager may have corrupted its process without dying at once. A new one shows whether the reference can run.
            judged = answer(lambda: crew.call(EAGER, expect))
            # If the reference alone runs out of memory, that says nothing against eager.
            if judged is None or judged.signal != "SIGKILL":
                eager = eager or lost.outcome
            if judged is not None and judged.verdict != "skipped":
                judged = skipped(f"no reference: in f64, {judged.reason}", transient=True)
        if judged is not None and judged.verdict == "skipped":
            if eager is not None and eager.verdict in ("crash", "timeout"):
                self.ended[EAGER] = eager
            return judged
        outcomes = {}
        for label in others:
            outcomes[label] = self._guarded(label, Check(program, crew.draw_file, self._prepared))
            if outcomes[label].not_shared:
                crew.workers[label].stop()  # reading memory that is gone may have cost it the device
                return outcomes[label]
        if (own := eager or judged) is not None:
            outcomes[EAGER] = own
        note_agreement(outcomes, {label: worker.spec.name for label, worker in crew.workers.items()})
        return outcomes

    def _guarded(self, label: str, request: Request[Reply]) -> Reply | Outcome:
        """The worker's answer, or the outcome of its death. A crash is tried again in a new process."""
        outcome = answer(lambda: self._crew.call(label, request))
        if self._rerun and isinstance(outcome, Outcome) and outcome.verdict == "crash":
            again = answer(lambda: self._crew.call(label, request))
            outcome.recurred = isinstance(again, Outcome) and again.verdict == "crash"
            outcome.flaky = not outcome.recurred
        return outcome
