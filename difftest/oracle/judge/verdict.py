"""The verdict on one run of one backend."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from difftest.aten import resolve
from difftest.inputs.tensors import copy_of, storage_of
from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.expected import Distribution, Observation, Reference
from difftest.oracle.judge import structure
from difftest.oracle.judge.diagnosis import Diagnosis, diagnose
from difftest.oracle.judge.elements import blocks, divergence, passes, same_bits
from difftest.oracle.judge.error_profile import error_profile
from difftest.oracle.judge.pairs import Pair, pairs
from difftest.oracle.judge.patterns import is_bfloat, is_blank, is_no_rounding, is_widespread, looks_rounded
from difftest.oracle.reference.compute import reference as compute_reference
from difftest.oracle.rules.positions import sample_problem
from difftest.oracle.scans import any_of


@dataclass
class Judgement:
    verdict: str
    reason: str | None = None
    kind: str | None = None
    worst: dict[str, Any] | None = None
    """The worst wrong element: `tensor`, `index` and the text of its `value`."""
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    ref_max_ulp: float | None = None
    error_profile: dict[str, Any] | None = None


def judge(
    seen: Observation, reference: Reference, eager: Observation | None = None, keeps_layout: bool = False
) -> Judgement:
    """Eager is only measured against, and gives the layout. Its errors earn a backend nothing."""
    if problem := next(structure.form_problems(seen, reference), None):
        if "dtype" not in problem and _is_right_once_flushed(seen, reference):
            cause = Arithmetic.FLUSHING.value
            return Judgement("imprecise", f"{problem}; likely cause: {cause}", cause)
        return Judgement("mismatch", problem, "dtype" if "dtype" in problem else "shape")
    if eager is not None and next(structure.form_problems(eager, reference), None):
        eager = None
    found = list(pairs(seen, reference, eager))
    judgement, within = _measured(found)
    if not within:
        judgement = _explained(judgement, seen, reference, found)
    if judgement.verdict == "mismatch":
        return judgement
    for pair in found:
        rule, device = pair.expected.rule, pair.expected.value.device
        if isinstance(rule, Distribution) and (problem := sample_problem(rule, pair.got.to(device), pair.expected)):
            return replace(judgement, verdict="mismatch", reason=f"{pair.label}: {problem}", kind="distribution")
    if problem := next(structure.memory_problems(seen, reference), None):
        return replace(judgement, verdict="mismatch", reason=problem, kind="mutation", worst=None)
    if (
        keeps_layout
        and eager is not None
        and (problem := next(structure.layout_problems(seen, eager, reference), None))
    ):
        kind = "aliasing" if "storage" in problem else "strides"
        return replace(judgement, verdict="mismatch", reason=problem, kind=kind, worst=None)
    return judgement


def _is_right_once_flushed(seen: Observation, reference: Reference) -> bool:
    """For a result such as that of `nonzero`, whose shape depends on whether a subnormal counts as zero."""
    if not any(torch.Tag.dynamic_output_shape in resolve(call.op).tags for call in reference.program.calls):
        return False
    inputs = [copy_of(tensor) for tensor in reference.inputs]
    for values in (storage_of(tensor) for tensor in inputs if tensor.is_floating_point()):
        values.masked_fill_(values.abs() < torch.finfo(values.dtype).tiny, 0)
    dtypes, device = [expected.dtype for expected in reference.outputs], reference.outputs[0].value.device
    flushed = compute_reference(reference.program, inputs, device, dtypes, Arithmetic.FLUSHING)
    return not any(structure.form_problems(seen, flushed)) and all(
        passes(pair.got, pair.expected) for pair in pairs(seen, flushed)
    )


def _measured(found: list[Pair]) -> tuple[Judgement, bool]:
    """A match with its figures, and whether every element is within its allowance."""
    within, error = True, 0.0
    for pair in found:
        for block in blocks(pair.got, pair.expected):
            within = within and not any_of(block.wrong)
            error = max(error, float((block.error / block.spacing).max()))
    judgement = Judgement("match", ref_max_ulp=error)
    if all(pair.eager is not None for pair in found):
        # Where the backend is right, a NaN that only eager has is eager's affair.
        figures = [divergence(p.got, p.eager, p.expected, finite=within) for p in found if p.eager is not None]
        judgement.max_abs, judgement.max_rel, judgement.max_ulp = map(max, zip((0.0,) * 3, *figures, strict=True))
    return judgement, within


def _explained(figures: Judgement, seen: Observation, reference: Reference, sound: list[Pair]) -> Judgement:
    """Find the least lossy arithmetic that explains the errors. If none does, they are a mismatch."""
    dtypes = [expected.dtype for expected in reference.outputs]

    @functools.cache
    def under(arithmetic: Arithmetic) -> list[Pair]:
        looser = compute_reference(reference.program, reference.inputs, sound[0].got.device, dtypes, arithmetic)
        return [replace(pair, eager=same.eager) for pair, same in zip(pairs(seen, looser), sound, strict=True)]

    def failing(candidates: list[Pair], among: Iterable[int]) -> list[int]:
        return [n for n in among if not passes(candidates[n].got, candidates[n].expected)]

    wrong = failing(sound, range(len(sound)))
    certain = [n for n in wrong if is_no_rounding(sound[n], reference.has_sums)]
    certain = certain and failing(under(Arithmetic.FLUSHING), certain)
    # A step function of a flushed subnormal is zero, and so is a remainder that wraps. Narrow sums are not all zero.
    blank = [n for n in wrong if is_blank(sound[n])]
    if certain := certain or (blank and failing(under(Arithmetic.CARELESS), blank)):
        return _described(figures, "mismatch", [sound[n] for n in certain])
    cause = Arithmetic.BFLOAT if all(is_bfloat(sound[n].got) for n in wrong) else Arithmetic.NARROW
    # f16 is too coarse to tell a careless algorithm from a narrow one, and the second is far more common.
    is_f16 = all(sound[n].expected.dtype == torch.float16 for n in wrong)
    if is_f16 and all(is_widespread(sound[n]) for n in wrong) and not failing(under(cause), wrong):
        return _described(figures, "imprecise", sound, cause.value)
    careless = under(Arithmetic.CARELESS)
    left = failing(careless, wrong)
    if not left:
        flushes = not is_f16 and not failing(under(Arithmetic.FLUSHING), wrong)
        return _described(figures, "imprecise", sound, (Arithmetic.FLUSHING if flushes else Arithmetic.CARELESS).value)
    narrow = under(cause)
    if unexplained := failing(narrow, left):
        # If narrow arithmetic explains nearly all of the errors, the rest are the ones to look at.
        few, many = narrow[unexplained[0]], careless[unexplained[0]]
        return _described(figures, "mismatch", [few if 100 * _count_wrong(few) < _count_wrong(many) else many])
    if all(looks_rounded(sound[n], careless[n].expected, narrow[n].expected) for n in left):
        return _described(figures, "imprecise", [careless[n] for n in left], cause.value)
    return _described(figures, "mismatch", sound)


def _count_wrong(pair: Pair) -> int:
    return sum(int(block.wrong.sum()) for block in blocks(pair.got, pair.expected))


def _described(figures: Judgement, verdict: str, candidates: list[Pair], cause: str | None = None) -> Judgement:
    pair, diagnosis = next((pair, found) for pair in candidates if (found := diagnose(pair.got, pair.expected)))
    kind = _kind(diagnosis, cause)
    reason = f"{pair.label}: {diagnosis.describe(pair.eager)}"
    if kind is not None:
        reason += f"; likely cause: {kind}"
    if pair.eager is not None and same_bits(pair.got[diagnosis.worst], pair.eager[diagnosis.worst]):
        reason += "; eager is wrong in the same way"
    worst = {"tensor": pair.label, "index": list(diagnosis.worst), "value": f"{diagnosis.got:.4g}"}
    figures = replace(figures, error_profile=error_profile(pair) if verdict == "mismatch" else None)
    return replace(figures, verdict=verdict, reason=reason, kind=kind and kind.split(",")[0], worst=worst)


def _kind(diagnosis: Diagnosis, cause: str | None) -> str | None:
    if cause in (None, Arithmetic.FLUSHING.value):
        return cause or diagnosis.kind
    if diagnosis.kind in ("overflow", "spurious NaN"):
        return "overflow, in an intermediate"
    return diagnosis.kind if diagnosis.kind == "flushed subnormals" else cause
