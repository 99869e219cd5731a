"""The judge of a reduction. Passes propose smaller specimens; this keeps the smallest that fails in the same way.

Each pass only ever proposes something simpler (fewer calls, smaller sizes, plainer layouts, dtypes, arguments and
values), so a reduction ends. A proposal that comes out right says what the failure needs.
"""

import enum
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from difftest.aten import InvalidCall
from difftest.inputs import NotRunnable, prepare, validate
from difftest.inputs.resizing import Resizer
from difftest.inputs.tensors import storage_of
from difftest.oracle.judge.elements import same_bits
from difftest.program import Program, format_program
from difftest.results import FINDINGS
from difftest.results.outcomes import Outcome
from difftest.results.symptoms import Symptom
from difftest.results.verdicts import FAULTLESS
from difftest.triage.earlier import follow
from difftest.triage.patterns import NONE, UNTOLD, pattern
from difftest.triage.specimen import Focus, Specimen, called_after, carried

_FLAKY_TRIES = 3
# Past this size, a draw costs more than a compilation.
_MANY_ELEMENTS = 2**17


class Prober(Protocol):
    device: str

    def run(self, specimen: Specimen) -> Outcome: ...

    def intermediates(self, specimen: Specimen) -> dict[str, Any]: ...


class Answer(enum.Enum):
    SAME = enum.auto()
    RIGHT = enum.auto()
    OTHER = enum.auto()
    """It fails, in another way."""
    INVALID = enum.auto()


class OutOfTime(Exception):
    pass


class Reducer:
    def __init__(self, prober: Prober, specimen: Specimen, outcome: Outcome, theme: str, deadline: float) -> None:
        self.prober, self.best, self.outcome, self.deadline = prober, specimen, outcome, deadline
        self.symptom = Symptom.of(outcome)
        self.needs: dict[str, str] = {}
        """By topic."""
        self.strict = True
        """Whether the pattern of wrong values must stay in sight. It is what tells two faults in one operator apart."""
        self.loose = False
        """Whether any pattern will do."""
        self.compilations = 0
        self.pattern, self._theme = pattern(outcome), theme
        self._tries = _FLAKY_TRIES if outcome.flaky else 1
        self._answers: dict[tuple[str, bool, bool], Answer] = {}
        self._other_faults: set[str] = set()

    def runnable(self, program: Program | None) -> Program | None:
        """The program as the workers will run it, or None if its shapes or arguments are invalid."""
        if program is None or not program.calls:
            return None
        try:
            validate(program)
            program = prepare(program, self.prober.device, None, None).program
        except (InvalidCall, NotRunnable, RuntimeError):
            return None
        return program if _is_consistent(program) or not _is_consistent(self.best.program) else None

    def attempt(
        self,
        program: Program | None,
        topic: str = "",
        need: str = "",
        known: Mapping[str, Tensor] | None = None,
        earlier: Sequence[Program] | None = None,
    ) -> Answer:
        """Try a changed program on values carried over. If it is right, the failure has the `need`.

        The calls before it are the `earlier` ones, or else follow the change.
        """
        program = self.runnable(program)
        if program is None or topic in self._other_faults:
            return Answer.INVALID
        followed = [
            follow(call, self.best.program, program) for call in (self.best.earlier if earlier is None else earlier)
        ]
        before = tuple(call for call in followed if call is not None)
        if len(before) < len(followed):
            return Answer.INVALID
        text = format_program(called_after(before, program))
        if text == format_program(self.best.whole):
            return Answer.INVALID
        key = (text, self.strict, self.loose)
        if self._answers.get((text, True, False)) in (Answer.RIGHT, Answer.INVALID):
            self._answers[key] = self._answers[text, True, False]
        if key not in self._answers:
            self.compilations += 1
            specimens = carried(self.best, program, known or {}, self._focus(), self._theme)
            self._answers[key] = self._first(replace(each, earlier=before) for each in _distinct(specimens))
        answer = self._answers[key]
        if answer is Answer.OTHER and self.strict and topic:
            self._other_faults.add(topic)
        self.note(topic, need if answer is Answer.RIGHT else "")
        return answer

    def attempt_start(self, program: Program | None) -> Answer:
        """Try the program without its last calls. They shape the pattern of wrong values, so that may change."""
        self.loose = True
        try:
            answer = self.attempt(program)
        finally:
            self.loose = False
        if answer is Answer.SAME:
            self.pattern = pattern(self.outcome)
        return answer

    def note(self, topic: str, need: str) -> None:
        if topic and need:
            self.needs[topic] = need
        else:
            self.needs.pop(topic, None)

    def attempt_values(self, changes: Mapping[str, Tensor]) -> Answer:
        return self._first([self.best.with_values(changes)])

    def _first(self, specimens: Iterable[Specimen]) -> Answer:
        answers = set()
        try:
            for count, specimen in enumerate(specimens, 1):
                for _ in range(self._tries):
                    if time.monotonic() > self.deadline:
                        raise OutOfTime
                    outcome = self.prober.run(specimen)
                    answers.add(self._judge(outcome, specimen))
                    if Answer.SAME in answers:
                        self.best, self.outcome = specimen, outcome
                        return Answer.SAME
                is_costly = outcome.verdict in ("crash", "timeout") or specimen.elements > _MANY_ELEMENTS
                if outcome.fatal or (is_costly and count > 1):
                    break
        except RuntimeError:  # the forward call that gives a backward its saved tensors rejects the arguments
            pass
        return next((answer for answer in (Answer.OTHER, Answer.RIGHT) if answer in answers), Answer.INVALID)

    def _judge(self, outcome: Outcome, specimen: Specimen) -> Answer:
        if outcome.verdict not in FINDINGS:
            return Answer.RIGHT if outcome.verdict in FAULTLESS else Answer.INVALID
        if not self.symptom.resembles(Symptom.of(outcome)) or not specimen.fails_last(outcome):
            return Answer.OTHER
        if outcome.flaky and self._tries == 1:
            return Answer.OTHER
        found = pattern(outcome)
        if found == self.pattern or self.pattern == UNTOLD or self.loose:
            return Answer.SAME
        return Answer.SAME if not self.strict and (found == UNTOLD or self.pattern == NONE) else Answer.OTHER

    def _focus(self) -> Focus | None:
        worst, subject, program = self.outcome.worst, self.outcome.subject, self.best.program
        if worst is None or subject is None:
            return None
        names = program.outputs if subject["role"] == "output" else [name for name, _ in program.inputs]
        name = next(iter(names[subject["position"] :]), "")
        shape = tuple(getattr(self.best.shapes.names.get(name), "shape", ()))
        return Focus(shape, tuple(worst["index"])) if len(shape) == len(worst["index"]) else None


def _is_consistent(program: Program) -> bool:
    """Whether its shapes obey the operators' rules. Some kernels, such as batch norm's, do not check them."""
    try:
        resizer = Resizer(program)
        same = resizer.resize({}) if resizer.shapes.complete else None
    except (InvalidCall, RuntimeError, IndexError, AttributeError, ZeroDivisionError):
        return False
    return same is not None and same[0].inputs == program.inputs


def _distinct(specimens: Iterable[Specimen]) -> Iterable[Specimen]:
    seen: list[Specimen] = []
    for specimen in specimens:
        pairs = (zip(specimen.inputs, earlier.inputs, strict=True) for earlier in seen)
        if not any(all(itertools.starmap(_same, each)) for each in pairs):
            seen.append(specimen)
            yield specimen


def _same(first: Tensor, second: Tensor) -> bool:
    return same_bits(storage_of(first), storage_of(second))
