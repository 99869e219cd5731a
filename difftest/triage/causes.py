"""What makes two failures one cause.

A cause's id is a digest of the evidence, so it is the same in every run and shard that finds that evidence. In doubt
the evidence is narrow: a bug that is listed twice costs less than one that hides behind another.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from difftest.results import Verdict
from difftest.results.blame import Blame
from difftest.results.symptoms import VALUES
from difftest.triage.patterns import compatible

NAN, INFINITY, HUGE, SUBNORMAL = "a NaN", "an infinity", "a huge value", "a subnormal"
# An error message of this length says more about its cause than the operator does.
_TELLING_MESSAGE = 60
# One fault of one piece of code shows with any of these.
_ALIKE = {
    HUGE: INFINITY,
    **dict.fromkeys(["8-bit integers", "i16", "i32"], "integers"),
    **dict.fromkeys(["broadcast", "strided with gaps", "overlapping itself", "at a storage offset"], "transposed"),
}
# These say how a piece of code was reached, and not what is wrong with it.
_WAYS_IN = ("training", "a constant")
_OVERLOAD = re.compile(r"\b(aten\.\w+)\.\w+")
# A compiler registers one rewrite many times over, as in `_sfdp_pattern_14_half_inference`.
_NUMBERED = re.compile(r"\b(\w+?)_(\d+)(?:_\w+)?\b")
_PASSES = ("graph-pass", "hlo-pass", "optimizer")


@dataclass
class Signature:
    """What a reduction left of a failure, and so what its cause needs. It is stored in a finding."""

    sort: str
    pattern: str
    ops: list[str]
    outline: list[str]
    traits: list[str]
    least: int
    """The elements that it needs, if they are many."""
    themes: list[str] = field(default_factory=list)
    looks: list[str] = field(default_factory=list)
    message: str = ""
    """The essence of an error's words."""
    origin: str | None = None
    """The line that raised it."""

    @property
    def needs_special_values(self) -> bool:
        return not {NAN, INFINITY, HUGE, SUBNORMAL}.isdisjoint(self.traits)

    def shows(self, pattern: str) -> bool:
        """Where special values bring out a fault, they decide what the wrong values look like."""
        return self.needs_special_values or compatible(self.pattern, pattern)


def compiler_of(backend: str) -> str:
    """The backend without its variants."""
    return backend if ":" in backend else backend.partition("+")[0]


def variants_of(backend: str) -> set[str]:
    return set(backend.removeprefix(compiler_of(backend)).split("+")[1:])


def is_generators_own(blame: Blame) -> bool:
    """Whether the fault may lie in code that a compiler has once for the CPU and once for a GPU."""
    return blame.stage in ("codegen", "unknown")


def families(names: Iterable[str]) -> set[str]:
    """What numbered patterns are called without their numbers."""
    return {found[1] for name in names for found in _NUMBERED.finditer(name)}


def guilty_families(blame: Blame) -> set[str]:
    return families([blame.culprit]) if blame.culprit and blame.stage in _PASSES else set()


def _evidence(verdict: Verdict, blame: Blame, signature: Signature) -> tuple[object, ...]:
    # Generated code for several calls is more than that of the one whose lowering brings the failure.
    culprit = blame.culprit if blame.stage != "codegen" or len(signature.ops) == 1 else None
    culprit = culprit and _OVERLOAD.sub(r"\1", culprit)
    if verdict == "error":
        is_telling = signature.origin or len(signature.message or signature.sort) >= _TELLING_MESSAGE
        where = signature.origin or culprit or (blame.stage, None if is_telling else signature.outline)
        return where, signature.message or signature.sort
    if culprit and (family := guilty_families(blame)):
        # The patterns of a family match different graphs, but put the same kernel in their place.
        if signature.sort == "strides" or signature.needs_special_values:
            return signature.sort, sorted(family), signature.pattern
        culprit = _NUMBERED.sub(r"\1_\2", culprit)
    if signature.sort == "strides":
        return signature.sort, blame.stage, (culprit or blame.cure) if blame.stage in _PASSES else None
    needs = sorted({_ALIKE.get(trait, trait) for trait in signature.traits})
    if culprit:
        own = [need for need in needs if "." not in need and need not in _WAYS_IN]  # arguments belong to an operator
        return signature.sort, culprit, own if signature.sort == VALUES else None
    # A pass looks for particular operators.
    program = signature.ops if blame.stage in _PASSES else signature.outline
    return signature.sort, blame.stage, blame.cure, program, needs, bool(signature.least)


def cause_id(backend: str, verdict: Verdict, blame: Blame, signature: Signature, simulated: bool = False) -> str:
    is_shared = blame.is_shared and signature.sort != "strides" and not signature.origin
    owner = "torch" if is_shared else compiler_of(backend)
    on_gpu = simulated and is_generators_own(blame) and not signature.origin
    evidence = (owner, on_gpu, verdict, *_evidence(verdict, blame, signature))
    stem = re.sub(
        r"[^a-z0-9]+", "-", f"{owner.partition(':')[0]} {signature.sort if verdict == 'mismatch' else verdict}"
    )
    return f"{stem}-{hashlib.sha256(repr(evidence).encode()).hexdigest()[:8]}"
