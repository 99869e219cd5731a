"""The judge of a reduction. Passes propose smaller specimens; this keeps the smallest that fails in the same way.

Each pass only ever proposes something simpler (fewer calls, smaller sizes, plainer layouts, dtypes, arguments and
values), so a reduction ends. A proposal that comes out right says what the failure needs. A compilation costs about a
second, so no program is compiled twice, and a change that has lost the failure once is not tried again.
"""

import enum
import itertools
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from difftest.inputs import prepare, validate
from difftest.inputs.drawing import constants_of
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
from difftest.triage.validity import if_valid

_FLAKY_TRIES = 3
# Past this size, a draw costs more than a compilation.
_MANY_ELEMENTS = 2**17
# What is wrong whatever the values.
FORMS = ("strides", "dtype", "aliasing", "absent gradient")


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


@dataclass
class _Tried:
    """What one program gave. Its failures are judged again as the reduction grows less strict."""

    failures: list[tuple[Specimen, Outcome]] = field(default_factory=list)
    was_right: bool = False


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
        self.is_static = self.symptom.sort in FORMS or (outcome.verdict, outcome.phase) == ("error", "compiling")
        """Whether the failure was settled when the program was compiled, so that other values are not worth a try."""
        self._tries = _FLAKY_TRIES if outcome.flaky else 1
        self._tried: dict[str, _Tried] = {}
        self._lost: dict[Hashable, Answer] = {}
        self._other_faults: set[str] = set()
        self._known: tuple[Specimen, dict[int, dict[str, Any]]] = specimen, {}
        self._compiled: Specimen | None = None

    def runnable(self, program: Program | None) -> Program | None:
        """The program as the workers will run it, or None if its shapes or arguments are invalid."""

        def prepared(proposed: Program) -> Program:
            validate(proposed)
            return prepare(proposed, self.prober.device, None, None).program

        ready = if_valid(prepared, program) if program is not None and program.calls else None
        return ready if ready is None or _is_consistent(ready) or not _is_consistent(self.best.program) else None

    def intermediates(self, call: int = -1) -> dict[str, Any]:
        """Eager's results in the best specimen's last call, or in an earlier one."""
        if self._known[0] is not self.best:
            self._known = self.best, {}
        if call not in self._known[1]:
            self._known[1][call] = self.prober.intermediates(self.best.each_call[call])
        return self._known[1][call]

    def attempt(
        self,
        program: Program | None,
        topic: str = "",
        need: str = "",
        earlier: Mapping[int, Program] | None = None,
        change: Hashable = None,
    ) -> Answer:
        """Try a changed program on values carried over. If it is right, the failure has the `need`.

        The calls before it follow the change. `earlier` has those to keep, by their number, if not all as they are.
        A `change` names what is tried, where no topic does.
        """
        change = change or (topic and (topic, need))
        program = self.runnable(program)
        if program is None or topic in self._other_faults:
            return Answer.INVALID
        answer = self._lost.get(change) if change else None
        if answer is None or (answer is Answer.OTHER and self.loose):
            tried = self._trial(program, earlier)
            if tried is None:
                return Answer.INVALID
            answer = self._conclude(tried)
        if change and (answer is Answer.RIGHT or (answer is Answer.OTHER and not self.strict)):
            self._lost[change] = answer
        if answer is Answer.OTHER and self.strict and topic:
            self._other_faults.add(topic)
        self.note(topic, need if answer is Answer.RIGHT else "")
        return answer

    def attempt_start(self, program: Program | None, change: Hashable = None) -> Answer:
        """Try the program without its last calls. They shape the pattern of wrong values, so that may change."""
        self.loose = True
        try:
            answer = self.attempt(program, change=change)
        finally:
            self.loose = False
        if answer is Answer.SAME:
            self.pattern = pattern(self.outcome)
        return answer

    def was_right(self, change: Hashable) -> bool:
        return self._lost.get(change) is Answer.RIGHT

    def look(self, program: Program | None) -> Outcome | None:
        """How a program that is no simpler fails, if it has the symptom."""
        tried = self._trial(ready, None, most=1) if (ready := self.runnable(program)) else None
        return next((o for each, o in tried.failures if self._has_symptom(o, each)), None) if tried else None

    def note(self, topic: str, need: str) -> None:
        if topic and need:
            self.needs[topic] = need
        else:
            self.needs.pop(topic, None)

    def attempt_values(
        self, changes: Mapping[str, Tensor], earlier: Sequence[Mapping[str, Tensor]] | None = None
    ) -> Answer:
        specimen = if_valid(self.best.with_values, changes, earlier)
        return self._conclude(self._run([specimen])) if specimen else Answer.INVALID

    def _trial(self, program: Program, earlier: Mapping[int, Program] | None, most: int | None = None) -> _Tried | None:
        """None if an earlier call cannot follow, or if nothing has changed."""
        best = self.best
        kept = dict(enumerate(best.earlier)) if earlier is None else earlier
        before = {n: call for n in kept if (call := if_valid(follow, kept[n], best.program, program))}
        if len(before) < len(kept):
            return None
        text = format_program(called_after(list(before.values()), program))
        if text == format_program(best.whole):
            return None
        # Earlier calls may differ in their values alone.
        text += str(list(before) if earlier is not None and len(before) < len(best.earlier) else "")
        if text not in self._tried:
            # The values that one compilation has seen would stand in for the earlier calls that are being dropped.
            most = 1 if self.is_static or len(before) < len(best.earlier) else most or (2 if before else None)
            self._tried[text] = self._run(itertools.islice(self._specimens(program, before), most))
        return self._tried[text]

    def _specimens(self, program: Program, before: Mapping[int, Program]) -> Iterator[Specimen]:
        """They end where a rule finds that the program has no valid inputs."""

        def ways(number: int, call: Program, focus: Focus | None) -> Iterator[Specimen]:
            old = self.best.each_call[number]
            results = self.intermediates(number) if dict(call.inputs).keys() - old.values.keys() else {}
            known = {name: value for name, value in results.items() if isinstance(value, Tensor)}
            found = carried(old, call, known, focus, self._theme)
            return iter(lambda: if_valid(next, found, None), None)

        values = [each.values for n, call in before.items() for each in itertools.islice(ways(n, call, None), 1)]
        for specimen in _distinct(ways(-1, program, self._focus())) if len(values) == len(before) else ():
            yield replace(specimen, earlier=tuple(before.values()), earlier_values=tuple(values))

    def _run(self, specimens: Iterable[Specimen]) -> _Tried:
        """Up to the first that fails in the same way."""
        tried = _Tried()
        for count, specimen in enumerate(specimens, 1):
            for _ in range(self._tries):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                self.compilations += _compiles_again(self._compiled, specimen)
                outcome = self.prober.run(specimen)
                self._compiled = None if outcome.fatal else specimen
                tried.was_right |= outcome.verdict in FAULTLESS
                if outcome.verdict in FINDINGS:
                    tried.failures.append((specimen, outcome))
                    if self._is_same(outcome, specimen):
                        return tried
            is_costly = outcome.verdict in ("crash", "timeout") or specimen.elements > _MANY_ELEMENTS
            if outcome.fatal or (is_costly and count > 1):
                break
        return tried

    def _conclude(self, tried: _Tried) -> Answer:
        for specimen, outcome in tried.failures:
            if self._is_same(outcome, specimen):
                self.best, self.outcome = specimen, outcome
                return Answer.SAME
        return Answer.OTHER if tried.failures else Answer.RIGHT if tried.was_right else Answer.INVALID

    def _has_symptom(self, outcome: Outcome, specimen: Specimen) -> bool:
        is_steady = not outcome.flaky or self._tries > 1
        return is_steady and self.symptom.resembles(Symptom.of(outcome)) and specimen.fails_last(outcome)

    def _is_same(self, outcome: Outcome, specimen: Specimen) -> bool:
        found = pattern(outcome)
        is_alike = found == self.pattern or self.pattern == UNTOLD or self.loose
        may_be = not self.strict and (found == UNTOLD or self.pattern == NONE)
        return self._has_symptom(outcome, specimen) and (is_alike or may_be)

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
    resizer = if_valid(Resizer, program)
    same = if_valid(resizer.resize, {}) if resizer and resizer.shapes.complete else None
    return same is not None and same[0].inputs == program.inputs


def _compiles_again(last: Specimen | None, specimen: Specimen) -> bool:
    if last is None or specimen.earlier or format_program(last.whole) != format_program(specimen.whole):
        return True
    constants = constants_of(last.program, last.inputs)
    return not all(same_bits(old, specimen.values[name]) for name, old in constants.items())


def _distinct(specimens: Iterable[Specimen]) -> Iterable[Specimen]:
    seen: list[Specimen] = []
    for specimen in specimens:
        pairs = (zip(specimen.inputs, earlier.inputs, strict=True) for earlier in seen)
        if not any(all(itertools.starmap(_same, each)) for each in pairs):
            seen.append(specimen)
            yield specimen


def _same(first: Tensor, second: Tensor) -> bool:
    return same_bits(storage_of(first), storage_of(second))
