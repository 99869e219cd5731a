"""A lane: one worker for each backend, taking one case at a time through every draw."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from difftest.program import Program
from difftest.program.models import Compilable, ModelFile
from difftest.registry import is_bundled
from difftest.results import INTERNAL, Result
from difftest.results.combining import combined, is_lasting, may_have_corrupted, weakness
from difftest.results.fired import matching, united
from difftest.results.outcomes import Outcome, WorkerLost, bad_model, skipped
from difftest.results.times import Times
from difftest.results.verdicts import JUDGED, NOT_FIRED
from difftest.runner.draws import Crew, Draws, answer
from difftest.runner.limits import Memory, Short
from difftest.runner.model_draws import ModelDraws
from difftest.settings import EAGER, Settings
from difftest.worker.plan import Plan, Source
from difftest.worker.requests import TRIVIAL, Compile, Release, Request, Time

Sink = Callable[[Sequence[Result], Mapping[tuple[str, str], str]], None]
# Told when a case has ended: the backends whose results another run would repeat.
Witness = Callable[[str, Program, Collection[str]], None]


@dataclass(kw_only=True)
class Lane(Crew):
    settings: Settings
    device: str
    memory: Memory
    witness: Witness | None = None
    floors: dict[str, Times] = field(default_factory=dict)
    """Each backend's timing of a trivial op. Only eager's side, if it cannot run that op."""
    simulated: Collection[str] = ()
    """The backends that only pretend to be a device. They are never timed."""
    model: str | None = None
    """The file that its workers have last run."""
    unprofiled: set[str] = field(default_factory=set)
    """The backends whose workers have died or hung under the GPU's profiler."""
    screens: Collection[str] = ()
    """The backends in which a pass of `settings.fired` could fire."""

    def run(self, case: str, program: Compilable, done: Collection[tuple[str, str, str]], sink: Sink) -> None:
        """Give the sink each result of the case that is not `done`, a profile at a time."""
        # A model's file may have changed anything in its processes.
        path = program.path if isinstance(program, ModelFile) else None
        for worker in self.workers.values() if self.model not in (None, path) and not self.settings.in_process else ():
            worker.stop()
        self.model = path
        for label in self.workers if self.settings.timing and path is None else ():
            if label not in self.simulated and any((case, label, each) not in done for each in self.settings.values):
                self._find_floor(label)
        _CaseRun(self, case, program, done, sink).run()
        with self.quiet.working():
            self.draw_file.unlink(missing_ok=True)
            for worker in self.workers.values():
                worker.recycle()

    def with_device_times(self, label: str, times: Times, request: Request[Times | Outcome]) -> Times:
        """Within `quiet.timing`. Whatever goes wrong under the profiler is no verdict on the backend."""
        if self.device != "cuda" or label in self.unprofiled:
            return times
        timed = answer(lambda: self.workers[label].call(request))
        if isinstance(timed, Times):
            return replace(times, device=timed)
        if timed.verdict in ("crash", "timeout"):
            self.unprofiled.add(label)
        return times

    def _find_floor(self, label: str) -> None:
        """Between cases, since a worker holds one compiled program at a time."""
        if label not in self.floors:
            timed: Times | Outcome | None = answer(lambda: self.call(label, Compile(TRIVIAL)))
            if timed is None:
                with self.quiet.timing():
                    timed = answer(lambda: self.workers[label].call(Time(TRIVIAL, against_eager=True)))
                    if isinstance(timed, Times):
                        timed = self.with_device_times(label, timed, Time(TRIVIAL, against_eager=True, on_device=True))
            if not isinstance(timed, Times) and label != EAGER:
                self._find_floor(EAGER)
                timed = self.floors[EAGER].eager_alone()
            self.floors[label] = timed if isinstance(timed, Times) else Times()


def _cites_others(found: Mapping[str, Outcome], wanted: Collection[str]) -> bool:
    """Whether a reason depends on what the backends that were not asked would have given."""
    eager_is_wrong = EAGER in wanted and EAGER in found and found[EAGER].verdict == "mismatch"
    return eager_is_wrong or any(outcome.suspect for outcome in found.values())


class _CaseRun:
    def __init__(
        self, lane: Lane, case: str, program: Compilable, done: Collection[tuple[str, str, str]], sink: Sink
    ) -> None:
        self._lane, self._case, self._program, self._done, self._sink = lane, case, program, done, sink
        self._draws = ModelDraws(lane, program) if isinstance(program, ModelFile) else Draws(lane, program)
        self._ended = self._draws.ended
        self._speed: dict[str, Times | None] = dict.fromkeys(lane.simulated)
        self._plan = Plan()
        self._fired: dict[str, list[str] | None] = {}
        self._doubtful: set[str] = set()
        self._retried: set[str] = set()
        self._tainted: set[str] = set()

    def run(self) -> None:
        lane = self._lane
        planned = answer(self._draws.plan)
        if isinstance(planned, Outcome):
            self._end_all(planned)
        else:
            self._plan = planned
        if self._plan.refusal:
            self._end_all(skipped(self._plan.refusal))
        with contextlib.ExitStack() as admitted:
            try:
                admitted.enter_context(lane.memory.admit(0 if self._ended else self._plan.memory, lane.workers))
            except Short as short:
                self._end_all(self._too_large(short.free))
            for profile in lane.settings.values if self._screened() else ():
                wanted = [label for label in lane.workers if (self._case, label, profile) not in self._done]
                if wanted:
                    self._profile(profile, wanted)
            if lane.witness is not None and isinstance(self._program, Program):
                with lane.quiet.working():
                    lane.witness(self._case, self._program, lane.workers.keys() - self._doubtful)
            for label in self._speed if lane.device == "cuda" or lane.settings.full_size else ():
                with contextlib.suppress(WorkerLost):
                    lane.call(label, Release())
        for label in self._tainted:
            lane.workers[label].stop()

    def _screened(self) -> bool:
        """Whether `--fired` keeps the case. One that kills a worker first is kept, since the pass may be the cause."""
        lane, slots = self._lane, list(itertools.product(self._lane.workers, self._lane.settings.values))
        is_begun = any((self._case, *slot) in self._done for slot in slots)
        if not lane.settings.fired or is_begun or any(o.kind or o.transient for o in self._ended.values()):
            return True
        for label in () if self._ended else lane.screens:
            fired = answer(functools.partial(lane.call, label, self._draws.screening()))
            if isinstance(fired, Outcome):
                return True
            self._fired[label] = fired
            if matching(lane.settings.fired, fired):
                return True
        left_out = [Result(self._case, *s, "skipped", kind=NOT_FIRED, fired=self._fired.get(s[0])) for s in slots]
        with lane.quiet.working():
            self._sink(left_out, {})
        return False

    def _too_large(self, free: int) -> Outcome:
        size = f"{self._plan.elements:,} elements need about {self._plan.memory / 2**30:,.1f} GiB to check"
        reason = f"too large: {size}, and {free / 2**30:,.1f} are free"
        if isinstance(self._program, ModelFile):
            return bad_model(f"{self._program.path}: {reason}", transient=True)
        return skipped(reason, transient=True)

    def _end_all(self, outcome: Outcome) -> None:
        self._ended |= dict.fromkeys(self._lane.workers.keys() - self._ended.keys(), outcome)

    def _doubt(self, label: str, outcome: Outcome) -> None:
        """Every result rests on eager's worker, though a crash of eager's that recurs costs the others nothing."""
        if not is_lasting(outcome):
            is_own = label != EAGER or outcome.recurred
            self._doubtful |= {label} if is_own else set(self._lane.workers)

    def _draw(self, source: Source, wanted: list[str]) -> dict[str, Outcome] | Outcome:
        lane = self._lane
        found = self._draws.run(source, [label for label in wanted if label != EAGER])
        if isinstance(found, dict) and len(wanted) < len(lane.workers) and _cites_others(found, wanted):
            found = self._draws.run(source, [label for label in lane.workers if label != EAGER])
        if not isinstance(found, dict):
            self._doubt(EAGER, found)
            return found
        if not lane.settings.in_process:
            self._tainted |= {label for label, outcome in found.items() if may_have_corrupted(outcome)}
        for label, outcome in found.items():
            self._doubt(label, outcome)
        errors = {label for label in wanted if label in found and found[label].verdict == "error"} - self._retried
        errors = {label for label in errors if is_bundled(lane.workers[label].spec)}
        if errors and lane.witness is not None:
            # Mismatches and crashes have been rerun already. An error too must recur before it is cached.
            self._retried |= errors
            again = self._draws.run(source, sorted(errors - {EAGER}))
            for label in errors:
                if not isinstance(again, dict) or label not in again or again[label].verdict != "error":
                    self._doubtful |= set(lane.workers) if label == EAGER else {label}
        return found

    def _profile(self, profile: str, wanted: list[str]) -> None:
        lane = self._lane
        seen: dict[str, list[Outcome]] = {label: [] for label in lane.workers}
        refusals: list[Outcome] = []
        for index in range(self._plan.draws.get(profile, 0)):
            if all(label in self._ended for label in wanted):
                break
            found = self._draw((profile, index), wanted)
            if isinstance(found, dict):
                for label, outcome in found.items():
                    if outcome.fatal:
                        self._ended[label] = outcome
                    else:
                        seen[label].append(outcome)
            elif found.kind == INTERNAL:
                self._end_all(found)
            else:
                refusals.append(found)
        # A draw that eager rejects is no valid input. The profile is skipped only if it has no other.
        ended = {label: [outcome] for label, outcome in self._ended.items()}
        outcomes = {label: combined(seen[label] + ended.get(label, []) or refusals) for label in wanted}
        eager_works = EAGER not in self._ended and all(outcome.verdict in JUDGED for outcome in seen[EAGER])
        self._time(outcomes, eager_works)
        for label, outcome in (*self._ended.items(), *outcomes.items()):
            self._doubt(label, outcome)
        weak = weakness(seen[EAGER])
        results = [self._result(label, profile, outcome, weak) for label, outcome in outcomes.items()]
        with lane.quiet.working():
            self._sink(results, {(self._case, label): o.code for label, o in outcomes.items() if o.code})

    def _result(self, label: str, profile: str, outcome: Outcome, weak: str | None) -> Result:
        """With the fields that only the coordinator knows."""
        lane, plan, result = self._lane, self._plan, outcome.result()
        result.case, result.backend, result.values, result.mode = self._case, label, profile, self._program.mode
        result.device, result.dtype = lane.device, lane.settings.dtype
        result.seed, result.threads = lane.settings.seed, lane.settings.threads
        result.fired = united([result.fired, self._fired.get(label)])
        result.simulated = label in lane.simulated
        result.ran_as = result.ran_as or plan.ran_as
        result.scaled, result.elements, result.budget = plan.scaled, plan.elements, plan.budget
        if result.verdict in JUDGED:
            result.weak = weak
            if (times := self._speed.get(label)) is not None:
                times.fill(result, lane.floors.get(label, Times()))
        return result

    def _time(self, outcomes: dict[str, Outcome], eager_works: bool) -> None:
        labels = [label for label, o in outcomes.items() if o.verdict in JUDGED and label not in self._speed]
        self._speed |= dict.fromkeys(labels)
        if not labels or not self._lane.settings.timing:
            return
        with self._lane.quiet.timing():
            for label in labels:
                call = self._lane.workers[label].call
                timed = answer(functools.partial(call, self._draws.timing(eager_works)))
                if isinstance(timed, Outcome):
                    self._doubtful.add(label)
                    if timed.verdict == "crash" and eager_works and label != EAGER:  # eager ran in that process too
                        timed = answer(functools.partial(call, self._draws.timing(against_eager=False)))
                if isinstance(timed, Times):
                    request = self._draws.timing(timed.eager is not None, on_device=True)
                    self._speed[label] = self._lane.with_device_times(label, timed, request)
                elif outcomes[label].verdict != "mismatch":
                    outcomes[label] = timed
