"""A lane: one worker for each backend, taking one case at a time through every draw."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.program import Program
from difftest.runner.draws import Draws, answer, internal
from difftest.runner.gates import Memory, Quiet
from difftest.runner.messages import INTERNAL, InternalFault, Outcome, Plan, WorkerLost, failure
from difftest.runner.outcomes import combined, weakness
from difftest.runner.processes import Worker
from difftest.runner.settings import EAGER, Settings
from difftest.store import COMPARED, Result

Sink = Callable[[Sequence[Result], Mapping[tuple[str, str], str]], None]


@dataclass
class Lane:
    workers: dict[str, Worker]
    """By label, eager first."""
    settings: Settings
    device: str
    exhibit: Path
    quiet: Quiet
    memory: Memory

    def call(self, label: str, method: str, *args: Any) -> Any:
        with self.quiet.working():
            return self.workers[label].call(method, *args)

    def run(self, case: str, program: Program, done: Collection[tuple[str, str, str]], sink: Sink) -> None:
        """Give the sink each result of the case that is not `done`, a profile at a time."""
        _CaseRun(self, case, program, done, sink).run()
        self.exhibit.unlink(missing_ok=True)
        for worker in self.workers.values():
            worker.recycle()


class _CaseRun:
    def __init__(
        self, lane: Lane, case: str, program: Program, done: Collection[tuple[str, str, str]], sink: Sink
    ) -> None:
        self._lane, self._case, self._program, self._done, self._sink = lane, case, program, done, sink
        self._draws = Draws(lane, program)
        self._ended = self._draws.ended
        self._speed: dict[str, dict[str, Any]] = {}
        self._plan = Plan()

    def run(self) -> None:
        lane = self._lane
        try:
            self._plan = lane.call(EAGER, "plan", self._program)
        except InternalFault as fault:
            self._end_all(internal(fault))
        except WorkerLost as lost:
            self._end_all(failure("skipped", f"torch cannot work out the program's shapes: {lost}"))
        if self._plan.refusal:
            self._end_all(failure("skipped", self._plan.refusal))
        elif self._plan.memory > lane.memory.capacity:
            need, room = (amount / 2**30 for amount in (self._plan.memory, lane.memory.capacity))
            size = f"{self._plan.facts['elements']:,} elements"
            self._end_all(
                failure("skipped", f"too large: {size} need about {need:,.1f} GiB to check, and {room:,.1f} are free")
            )
        with lane.memory.reserve(0 if self._ended else self._plan.memory):
            for profile in lane.settings.values:
                wanted = [label for label in lane.workers if (self._case, label, profile) not in self._done]
                if wanted:
                    self._profile(profile, wanted)
            for label in self._speed if lane.device == "cuda" or lane.settings.full_size else ():
                with contextlib.suppress(WorkerLost):
                    lane.call(label, "release")

    def _end_all(self, outcome: Outcome) -> None:
        self._ended |= dict.fromkeys(self._lane.workers.keys() - self._ended.keys(), outcome)

    def _profile(self, profile: str, wanted: list[str]) -> None:
        lane = self._lane
        seen: dict[str, list[Outcome]] = {label: [] for label in lane.workers}
        refusals: list[Outcome] = []
        for index in range(self._plan.draws.get(profile, 0)):
            if all(label in self._ended for label in wanted):
                break
            found = self._draws.run((profile, index), [label for label in wanted if label != EAGER])
            if isinstance(found, dict):
                for label, outcome in found.items():
                    if outcome.fatal:
                        self._ended[label] = outcome
                    else:
                        seen[label].append(outcome)
            elif found.fields.get("kind") == INTERNAL:
                self._end_all(found)
            else:
                refusals.append(found)
        # A draw that eager rejects is no valid input. The profile is skipped only if it has no other.
        ended = {label: [outcome] for label, outcome in self._ended.items()}
        outcomes = {label: combined(seen[label] + ended.get(label, []) or refusals) for label in wanted}
        self._time(outcomes)
        settings, weak = lane.settings, weakness(seen[EAGER])
        common = {"device": lane.device, "dtype": settings.dtype, "seed": settings.seed, "threads": settings.threads}
        results = []
        for label, outcome in outcomes.items():
            fields: dict[str, Any] = common | self._plan.facts | outcome.fields
            if outcome.verdict in COMPARED:
                fields |= {"weak": weak, **self._speed.get(label, {})}
            results.append(Result(self._case, label, profile, outcome.verdict, **fields))
        self._sink(results, {(self._case, label): outcome.code for label, outcome in outcomes.items() if outcome.code})

    def _time(self, outcomes: dict[str, Outcome]) -> None:
        labels = [label for label, o in outcomes.items() if o.verdict in COMPARED and label not in self._speed]
        self._speed |= {label: {} for label in labels}
        if not labels or not self._lane.settings.timing:
            return
        eager_works = EAGER not in self._ended and (EAGER not in outcomes or outcomes[EAGER].verdict in COMPARED)
        with self._lane.quiet.timing():
            for label in labels:
                time = functools.partial(self._lane.workers[label].call, "time", self._program)
                timed = answer(functools.partial(time, eager_works))
                if timed.verdict == "crash" and eager_works and label != EAGER:
                    timed = answer(functools.partial(time, False))  # eager ran in that process too
                if timed.verdict == "match":
                    self._speed[label] = timed.fields
                elif outcomes[label].verdict != "mismatch":
                    outcomes[label] = timed
