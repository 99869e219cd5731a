"""A run's failures, and what can be said of their causes without an experiment.

The worst and smallest unexplained failure is reduced and blamed. What is left of it is what that cause needs: its
signature. A failure that no signature explains is reduced in its turn.
"""

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from difftest.aten import InvalidCall
from difftest.aten.tables import base_name
from difftest.inputs import NotRunnable, prepare
from difftest.program import Program, parse_program
from difftest.results import FINDINGS, CaseRecord, Result, Verdict
from difftest.results.blame import Blame
from difftest.results.symptoms import VALUES, Symptom, essence
from difftest.settings import EAGER
from difftest.triage.causes import Signature, compiler_of, families, guilty_families, variants_of
from difftest.triage.features import THEME_TRAITS, outline, traits, upstream, value_traits
from difftest.triage.passes import SMALL
from difftest.triage.patterns import UNTOLD, pattern
from difftest.triage.reducer import Reducer
from difftest.triage.specimen import Specimen


@dataclass(eq=False)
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
    upstream: set[str]
    """Those of its operators that lead to what is wrong."""

    @property
    def key(self) -> tuple[str, str, Verdict, str]:
        return self.case.id, self.result.backend, self.symptom.verdict, self.symptom.sort

    @property
    def order(self) -> tuple[int, ...]:
        """New before known, the worst and then the smallest first, and a compiler before its variants."""
        result, size = self.result, (len(self.program.calls), len(self.traits), self.result.elements or 0)
        plainness = (result.backend != EAGER, len(variants_of(result.backend)), result.simulated)
        return result.known is not None, self.symptom.severity, *plainness, *size

    @functools.cached_property
    def look(self) -> str:
        """Failures that look alike in every way are not reduced twice."""
        return hashlib.sha256(repr((self.pattern, self.theme, self.ops, self.traits)).encode()).hexdigest()[:12]

    @functools.cached_property
    def twin(self) -> str:
        """It is equal for backends that fail on one case in just the same way, down to the wrong value."""
        result = self.result
        return repr((self.case.id, result.verdict, self.symptom.sort, result.draw, result.subject, result.worst))

    @functools.cached_property
    def message(self) -> str:
        return essence(self.result.message or "") if self.result.verdict == "error" else ""

    def raises_as(self, signature: Signature) -> bool:
        """Whether the same line raises the same words."""
        origin = self.result.origin
        return origin is not None and (origin, self.message) == (signature.origin, signature.message)

    def name_for(self, ops: Sequence[str]) -> str:
        """The id of a finding that starts from this failure, and comes down to these calls."""
        last = base_name(ops[-1]) if ops else self.case.name or "a model"
        stem = re.sub(r"[^a-z0-9]+", "-", f"{self.result.backend.partition(':')[0]} {last}".lower()).strip("-")
        return f"{stem}-{hashlib.sha256(repr((self.key[0], self.key[1:])).encode()).hexdigest()[:6]}"


def failures(cases: Mapping[str, CaseRecord], results: Iterable[Result]) -> list[Failure]:
    """Those on ordinary values first."""
    failing = sorted((r for r in results if r.verdict in FINDINGS), key=lambda result: result.values != "normal")
    return [_failure(cases[result.case], result) for result in failing]


def _failure(case: CaseRecord, result: Result) -> Failure:
    about = (Symptom.of(result), pattern(result), (result.draw or "ordinary").partition(" in ")[0])
    if case.file is not None:
        # Until it is reduced, a model is like nothing but itself in its other mode.
        ops, stage = [f"{case.name} {case.file}"], str(result.where and result.where["stage"])
        return Failure(case, result, Program((), (), ()), *about, ops, [stage], set(ops))
    program = parse_program(case.program)
    try:
        prepared = prepare(program, result.device, result.dtype, None).dense()
        runnable = (prepared.resized if (result.call or 0) > program.times_called else prepared).program
        has, leading = traits(runnable) | set(THEME_TRAITS.get(about[2], ())), upstream(runnable, result.subject)
    except (InvalidCall, NotRunnable):  # another torch made the run
        runnable, has, leading = program, set(), set()
    ops = sorted({base_name(call.op) for call in runnable.calls})
    return Failure(case, result, program, *about, ops, sorted(has), leading)


def specimen_traits(specimen: Specimen) -> set[str]:
    return traits(specimen.whole) | {trait for name in specimen.free for trait in value_traits(specimen.values[name])}


def unreduced(failure: Failure) -> Signature:
    found = Signature(failure.symptom.sort, failure.pattern, failure.ops, failure.ops, failure.traits, 0)
    found.message, found.origin = failure.message, failure.result.origin
    return found


def signature_of(failure: Failure, reducer: Reducer, finished: bool) -> Signature:
    found, reduced, program = unreduced(failure), reducer.best, reducer.best.program
    found.pattern, found.traits = reducer.pattern, sorted(specimen_traits(reduced))
    found.ops, found.outline = sorted({base_name(call.op) for call in program.calls}), outline(program)
    if found.ops != failure.ops:  # the calls that were dropped have shaped the failure's pattern
        found.pattern = pattern(reducer.outcome)
    found.least = reduced.elements if finished and any(spec.numel > SMALL for _, spec in program.inputs) else 0
    return found


def learn(signature: Signature, failure: Failure) -> None:
    """A failure that was reduced to it."""
    signature.themes = sorted({*signature.themes, failure.theme})
    signature.looks.append(failure.look)
    if signature.pattern == UNTOLD and signature.ops == failure.ops:
        signature.pattern = failure.pattern


def fits_values(signature: Signature, failure: Failure, are_seen: bool = False) -> bool:
    """Whether the failure's values are of a kind that brings out the cause. Traits name only some such kinds."""
    is_named = are_seen and signature.needs_special_values
    return signature.sort != VALUES or is_named or failure.theme in signature.themes


def is_evident(signature: Signature, failure: Failure) -> bool:
    """Whether a failure with its symptom has all that the cause needs, and no operator that could be guilty instead."""
    if signature.sort == "strides":
        return set(signature.ops) <= failure.upstream
    return (
        signature.ops == failure.ops
        and signature.shows(failure.pattern)
        and fits_values(signature, failure)
        and set(signature.traits) <= set(failure.traits)
        and (failure.result.elements or 0) >= signature.least
        and signature.origin in (None, failure.result.origin)
    )


def is_of_its_family(blame: Blame, signature: Signature, failure: Failure) -> bool:
    """Whether a pattern like the guilty one has fired, and has done the same to strides or to special values."""
    has_fired = bool(guilty_families(blame) & families(failure.result.fired or ()))
    is_special = signature.needs_special_values and failure.theme in THEME_TRAITS
    is_alike = signature.sort == "strides" or (is_special and signature.pattern == failure.pattern != UNTOLD)
    return has_fired and is_alike and len(failure.upstream.intersection(signature.ops)) > 1


def may_share_cause(first: Failure, second: Failure) -> bool:
    """Whether the second had better wait until the first is explained."""
    if first.twin == second.twin:
        return True
    if compiler_of(first.result.backend) != compiler_of(second.result.backend):
        return False
    if first.result.origin is not None:
        return (first.result.origin, first.message) == (second.result.origin, second.message)
    return first.symptom.resembles(second.symptom) and first.upstream <= second.upstream
