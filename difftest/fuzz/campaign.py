"""The programs of a fuzzing run, in an order that its seed and its verdicts decide. Nothing here imports torch."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from difftest.errors import UsageError
from difftest.fuzz.requests import Generate
from difftest.fuzz.steering import Steering
from difftest.processes.workers import Worker
from difftest.program import Mode, Program, case_id, format_row, parse_program
from difftest.results import FINDINGS, CaseRecord, Result
from difftest.results.outcomes import InternalFault, WorkerLost
from difftest.sources import Case

# A program is steered by the verdicts of all but this many before it, however many jobs there are. So the same seed
# gives the same programs.
LAG = 32
_MOST_DUDS = 50


@dataclass(frozen=True)
class Wishes:
    seed: int | str
    seeds: Sequence[Program]
    ops: Sequence[str]
    own_seeds: bool
    """Whether the user chose the seeds, and so wants more programs made from them."""
    modes: Sequence[Mode] = ("eval",)
    """Programs take them in turn."""


class Campaign:
    def __init__(
        self, wishes: Wishes, generator: Worker, scratch: Path, slots: int, warn: Callable[[str], None]
    ) -> None:
        """`slots` is how many results a program gets."""
        self._wishes, self._slots, self._warn = wishes, slots, warn
        self._faults: set[str] = set()
        self._generator, self._scratch = generator, scratch
        self._steering = Steering()
        self._order: list[tuple[str, Program]] = []
        self._counts: Counter[str] = Counter()
        self._failing: dict[str, set[str]] = {}
        self._judged = 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._order)

    def resume(self, cases: Mapping[str, CaseRecord], results: Sequence[Result]) -> list[tuple[str, Program]]:
        """Take up a stored run. Returns its programs that still lack results."""
        for record in cases.values():
            self._admit(record.id, parse_program(record.program))
            self._counts[record.id] = 0 if record.passed_over is None else self._slots
        self.add(results)
        return [(case, program) for case, program in self._order if self._counts[case] < self._slots]

    def add(self, results: Sequence[Result]) -> None:
        with self._changed:
            for result in results:
                self._counts[result.case] += 1
                if result.verdict in FINDINGS:
                    self._failing[result.case].add(result.backend)
            self._changed.notify_all()

    def _admit(self, case: str, program: Program) -> None:
        self._failing[case] = set()
        self._order.append((case, program))
        self._steering.note_tried(program)

    def next(self, keep: Callable[[Case], None]) -> tuple[str, Program]:
        """One caller at a time. `keep` gets the case before it is run."""
        number = len(self._order)
        while self._judged < number - LAG:
            case, program = self._order[self._judged]
            with self._changed:
                while self._counts[case] < self._slots:
                    self._changed.wait()
            self._steering.note_verdicts(program, self._failing[case])
            self._judged += 1
        for attempt in range(_MOST_DUDS):
            found = self._generated(f"{self._wishes.seed} {number} {attempt}")
            found = found and replace(found, mode=self._wishes.modes[number % len(self._wishes.modes)])
            if found is not None and (case := case_id(found)) not in self._failing:
                op, args = format_row(found) or (None, None)
                keep(Case(case, found, f"fuzz:{number}", op, args, synthetic=True))
                self._admit(case, found)
                return case, found
        raise UsageError(f"after {number:,} programs, no new valid one can be made from this selection")

    def _generated(self, key: str) -> Program | None:
        wishes = self._wishes
        seed = random.Random(key).choice(wishes.seeds)
        self._scratch.unlink(missing_ok=True)
        try:
            seeded = 0.5 if wishes.own_seeds else 0.15
            return self._generator.call(Generate(key, self._steering, seed, seeded, wishes.ops, self._scratch))
        except WorkerLost:
            return parse_program(self._scratch.read_text()) if self._scratch.exists() else None
        except InternalFault as fault:
            # Stopping would also stop every resumed run, since it would come to the same key.
            if str(fault) not in self._faults:
                self._faults.add(str(fault))
                self._warn(f"{fault}\nThat fault of difftest cost one program, and fuzzing goes on. Please report it.")
            return None
