"""Which failing results have one cause.

The smallest unexplained failure is reduced and blamed. What is left of it is what that cause needs, and so it explains
every failure with the same symptom that has all of that. One that lacks any of it is reduced in its turn, and joins an
earlier finding only if it comes down to the same thing.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from difftest.aten import InvalidCall
from difftest.aten.tables import base_name
from difftest.inputs import NotRunnable, prepare
from difftest.program import Program, parse_program
from difftest.results import FINDINGS, CaseRecord, Result, Verdict
from difftest.results.blame import Blame
from difftest.results.symptoms import Symptom
from difftest.results.verdicts import STRUCTURAL
from difftest.store import StoredRun
from difftest.triage.features import THEME_TRAITS, outline, traits, value_traits
from difftest.triage.passes import SMALL
from difftest.triage.patterns import UNTOLD, compatible, pattern
from difftest.triage.reducer import Reducer

# An error message of this length says more about its cause than the operator does.
_TELLING_MESSAGE = 60


@dataclass
class Failure:
    """One way in which one backend fails on one case."""

    case: CaseRecord
    result: Result
    program: Program
    symptom: Symptom
    pattern: str
    theme: str
    ops: list[str]
    traits: list[str]

    @property
    def kind(self) -> tuple[str, Verdict, str, str | None]:
        return self.result.backend, self.symptom.verdict, self.symptom.sort, self.result.known

    @property
    def look(self) -> str:
        """Failures that look alike in every way are not reduced twice."""
        return hashlib.sha256(repr((self.pattern, self.theme, self.ops, self.traits)).encode()).hexdigest()[:12]


def failures(run: StoredRun) -> list[Failure]:
    """The worst and then the smallest first."""
    found: dict[tuple[str, str, str, str], Failure] = {}
    for failure in _failures(run):
        # Special values show again what ordinary ones do.
        found.setdefault((failure.case.id, *failure.kind[:3]), failure)

    def order(f: Failure) -> tuple[int, int, int, int]:
        return FINDINGS.index(f.symptom.verdict), len(f.program.calls), len(f.traits), f.result.elements or 0

    return sorted(found.values(), key=order)


def _failures(run: StoredRun) -> Iterator[Failure]:
    for result in sorted(run.results, key=lambda result: result.values != "normal"):
        if result.verdict not in FINDINGS:
            continue
        case = run.cases[result.case]
        theme = (result.draw or "ordinary").partition(" in ")[0]
        if case.file is not None:
            # Until it is reduced, a model is like nothing but itself in its other mode.
            ops, stage = [f"{case.name} {case.file}"], str(result.where and result.where["stage"])
            yield Failure(case, result, Program((), (), ()), Symptom.of(result), pattern(result), theme, ops, [stage])
            continue
        program = parse_program(case.program)
        try:
            prepared = prepare(program, result.device, result.dtype, None).dense()
            runnable = (prepared.resized if (result.call or 0) > program.times_called else prepared).program
            has = traits(runnable) | set(THEME_TRAITS.get(theme, ()))
        except (InvalidCall, NotRunnable):  # another torch made the run
            runnable, has = program, set()
        ops = sorted({base_name(call.op) for call in runnable.calls})
        symptom = Symptom.of(result)
        yield Failure(case, result, program, symptom, pattern(result), theme, ops, sorted(has))


@dataclass
class Cause:
    """Stored in a finding, so its fields are plain."""

    sort: str
    pattern: str
    ops: list[str]
    outline: list[str]
    traits: list[str]
    least: int
    """The elements that it needs, if they are many."""
    themes: list[str] = field(default_factory=list)
    looks: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, reducer: Reducer, finished: bool) -> "Cause":
        reduced, program = reducer.best, reducer.best.program
        has = traits(reduced.whole) | {trait for name in reduced.free for trait in value_traits(reduced.values[name])}
        ops = sorted({base_name(call.op) for call in program.calls})
        is_large = finished and any(spec.numel > SMALL for _, spec in program.inputs)
        least = reduced.elements if is_large else 0
        return cls(reducer.symptom.sort, reducer.pattern, ops, outline(program), sorted(has), least)

    @classmethod
    def unreduced(cls, failure: Failure) -> "Cause":
        return cls(failure.symptom.sort, failure.pattern, failure.ops, failure.ops, failure.traits, 0)

    def explains(self, failure: Failure) -> bool:
        """For a failure of the same backend, verdict and sort."""
        return failure.look in self.looks or (
            compatible(self.pattern, failure.pattern)
            and failure.theme in self.themes
            and set(self.ops) <= set(failure.ops)
            and set(self.traits) <= set(failure.traits)
            and (failure.result.elements or 0) >= self.least
        )

    def learn(self, failure: Failure) -> None:
        """A failure that was reduced to this cause."""
        self.themes = sorted({*self.themes, failure.theme})
        self.looks.append(failure.look)
        if self.pattern == UNTOLD:
            self.pattern = failure.pattern

    def is_same(self, blame: Blame, other: "Cause", theirs: Blame, verdict: Verdict) -> bool:
        """For two reductions of the same backend, verdict and sort."""
        if blame.stage != theirs.stage or not compatible(self.pattern, other.pattern):
            return False
        if blame.culprit and theirs.culprit and blame.culprit != theirs.culprit:
            return False
        alike = self.traits == other.traits and bool(self.least) == bool(other.least)
        if blame.culprit and theirs.culprit:
            return verdict != "mismatch" or self.sort in STRUCTURAL or _needs(self) == _needs(other)
        if verdict == "error":
            return self.outline == other.outline or len(self.sort) >= _TELLING_MESSAGE
        return alike and self.outline == other.outline


def _needs(cause: Cause) -> list[str]:
    """Its traits, but for arguments, whose names belong to an operator."""
    return [trait for trait in cause.traits if "." not in trait]
