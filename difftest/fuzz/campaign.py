"""The programs of a fuzzing run, in an order that its seed and its results decide. Nothing here imports torch."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from difftest.errors import UsageError
from difftest.fuzz.planning import Plan, Planner, Wishes
from difftest.fuzz.requests import Generate
from difftest.fuzz.steering import Steering, kernel_kinds
from difftest.processes.workers import Worker
from difftest.program import Program, case_id, format_row, parse_program
from difftest.results import Result
from difftest.results.outcomes import InternalFault, WorkerLost
from difftest.settings import EAGER
from difftest.sources import Case
from difftest.store import StoredRun

# A program is steered by the results of all but this many before it, however many jobs there are. So the same seed
# gives the same programs.
LAG = 32
_MOST_DUDS = 50


@dataclass
class _Open:
    """A program whose results have not steered yet."""

    program: Program
    results: list[Result] = field(default_factory=list)
    kinds: dict[str, set[str]] = field(default_factory=dict)
    """Of its kernels, by backend."""


class Campaign:
    def __init__(
        self,
        wishes: Wishes,
        steering: Steering,
        generator: Worker,
        scratch: Path,
        slots: int,
        warn: Callable[[str], None],
    ) -> None:
        """`steering` is what earlier campaigns have learnt, and `slots` how many results a program gets."""
        self._steering, self._slots, self._warn = steering, slots, warn
        self._faults: set[str] = set()
        self._generator, self._scratch = generator, scratch
        self._ran: set[str] = set()
        self._open: dict[str, _Open] = {}
        self._planner = Planner(wishes, steering)
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._ran)

    def resume(self, stored: StoredRun) -> list[tuple[str, Program]]:
        """Take up a stored run. Returns its programs that still lack results."""
        for record in (stored.considered or stored.cases).values():
            self._admit(record.id, parse_program(record.program))
            if record.passed_over is not None:
                self.add([Result(record.id, EAGER, "", "skipped", fired=record.passed_over)] * self._slots, {})
        self.add(stored.results, stored.code)
        return [(case, each.program) for case, each in self._open.items() if len(each.results) < self._slots]

    def add(self, results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
        kinds = {key: kernel_kinds(text) for key, text in code.items()}
        with self._changed:
            for result in results:
                self._open[result.case].results.append(result)
            for (case, backend), found in kinds.items():
                self._open[case].kinds[backend] = found
            self._changed.notify_all()

    def learnt(self) -> Steering:
        """At the end, from every program that has all its results."""
        with self._changed:
            for case in [case for case, each in self._open.items() if len(each.results) >= self._slots]:
                self._steer_by(case)
        return self._steering

    def _steer_by(self, case: str) -> None:
        done = self._open.pop(case)
        self._steering.note_results(done.program, done.results, set().union(*done.kinds.values()))

    def _admit(self, case: str, program: Program) -> None:
        with self._changed:
            self._open[case] = _Open(program)
        self._ran.add(case)
        self._steering.note_tried(program)

    def next(self, keep: Callable[[Case], None]) -> tuple[str, Program]:
        """One caller at a time. `keep` gets the case before it is run."""
        number = len(self)
        with self._changed:
            while len(self._open) > LAG:
                case, oldest = next(iter(self._open.items()))
                while len(oldest.results) < self._slots:
                    self._changed.wait()
                self._steer_by(case)
        for attempt in range(_MOST_DUDS):
            plan = self._planner.plan(number, attempt)
            found = plan if isinstance(plan, Program) else self._generated(plan)
            if found is not None and (case := case_id(found)) not in self._ran:
                op, args = format_row(found) or (None, None)
                keep(Case(case, found, f"fuzz:{number}", op, args, synthetic=True))
                self._admit(case, found)
                return case, found
        raise UsageError(f"after {number:,} programs, no new valid one can be made from this selection")

    def _generated(self, plan: Plan) -> Program | None:
        self._scratch.unlink(missing_ok=True)
        try:
            return plan.program(self._generator.call(Generate(plan.order, self._scratch)), self._steering)
        except WorkerLost:
            return parse_program(self._scratch.read_text()) if self._scratch.exists() else None
        except InternalFault as fault:
            # Stopping would also stop every resumed run, since it would come to the same key.
            if str(fault) not in self._faults:
                self._faults.add(str(fault))
                self._warn(f"{fault}\nThat fault of difftest cost one program, and fuzzing goes on. Please report it.")
            return None
