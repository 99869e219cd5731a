"""The verdict on one run of one backend."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from difftest.aten import resolve
from difftest.aten.dtypes import FP8
from difftest.inputs.tensors import copies, storage_of
from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.expected import Distribution, Observation, Positions, Reference
from difftest.oracle.judge import structure
from difftest.oracle.judge.diagnosis import Diagnosis, diagnose
from difftest.oracle.judge.elements import blocks, divergence, passes, same_bits
from difftest.oracle.judge.error_profile import error_profile
from difftest.oracle.judge.pairs import Pair, pairs
from difftest.oracle.judge.patterns import (
    is_bfloat,
    is_blank,
    is_no_rounding,
    is_widespread,
    looks_rounded,
    needs_flips,
)
from difftest.oracle.reference import again
from difftest.oracle.rules.positions import sample_problem
from difftest.oracle.scans import any_of
from difftest.results.outcomes import Outcome
from difftest.results.records import Spread, Worst
from difftest.results.verdicts import Explanation, Kind, Verdict

_EXPLANATIONS: dict[Arithmetic, Explanation] = {
    Arithmetic.FLUSHING: "flushed subnormals",
    Arithmetic.CARELESS: "a less accurate algorithm",
    Arithmetic.NARROW: "narrow accumulator or intermediates",
    Arithmetic.BFLOAT: "rounded to bf16",
}


def judge(
    seen: Observation,
    reference: Reference,
    eager: Observation | None = None,
    keeps_layout: bool = False,
    eager_ulp: float | None = None,
) -> Outcome:
    """Eager is only measured against, and gives the layout. Its errors earn a backend nothing.

    If eager is known to match this reference, `eager_ulp` is its largest error. The same bits are not measured again.
    """
    if problem := next(structure.form_problems(seen, reference), None):
        if problem.kind == "shape" and _is_right_once_flushed(seen, reference):
            reason = f"{problem.text}; likely cause: {Arithmetic.FLUSHING.value}"
            return Outcome("imprecise", reason, "flushed subnormals", subject=problem.subject)
        return _structural(Outcome("mismatch"), problem)
    if eager is not None and next(structure.form_problems(eager, reference), None):
        eager = None
    if problem := next(structure.input_problems(seen, reference, eager), None):
        return _structural(Outcome("mismatch"), problem)
    found = list(pairs(seen, reference, eager))
    if eager_ulp is not None and all(map(_is_as_in_eager, found)):
        outcome, within = Outcome("match", ref_max_ulp=eager_ulp, max_abs=0.0, max_rel=0.0, max_ulp=0.0), True
    else:
        outcome, within = _measured(found)
    if not within:
        outcome = _explained(outcome, seen, reference, found)
    if outcome.verdict == "mismatch":
        return outcome
    problems = [_sample_problems(found), structure.memory_problems(seen, reference)]
    if keeps_layout and eager is not None:
        problems.append(structure.layout_problems(seen, eager, reference))
    problem = next(itertools.chain(*problems), None)
    return outcome if problem is None else _structural(outcome, problem)


def _structural(figures: Outcome, problem: structure.Problem) -> Outcome:
    found = replace(figures, verdict="mismatch", reason=problem.text, kind=problem.kind, subject=problem.subject)
    return replace(found, worst=None, spread=None)


def _sample_problems(found: list[Pair]) -> Iterator[structure.Problem]:
    for pair in found:
        rule, device = pair.expected.rule, pair.expected.value.device
        if isinstance(rule, Distribution) and (problem := sample_problem(rule, pair.got.to(device), pair.expected)):
            yield structure.Problem("distribution", f"{pair.label}: {problem}", pair.subject)


def _is_right_once_flushed(seen: Observation, reference: Reference) -> bool:
    """For a result such as that of `nonzero`, whose shape depends on whether a subnormal counts as zero."""
    if not any(torch.Tag.dynamic_output_shape in resolve(call.op).tags for call in reference.program.calls):
        return False
    inputs = copies(reference.inputs)
    for values in (storage_of(tensor) for tensor in inputs if tensor.is_floating_point() and tensor.dtype not in FP8):
        values.masked_fill_(values.abs() < torch.finfo(values.dtype).tiny, 0)
    flushed = again(replace(reference, inputs=inputs), reference.outputs[0].value.device, Arithmetic.FLUSHING)
    return not any(structure.form_problems(seen, flushed)) and all(
        passes(pair.got, pair.expected) for pair in pairs(seen, flushed)
    )


def _is_as_in_eager(pair: Pair) -> bool:
    # Eager's indices have been lined up with the backend's, so they are no longer those that were judged.
    if pair.eager is None or pair.eager.dtype != pair.got.dtype or isinstance(pair.expected.rule, Positions):
        return False
    return same_bits(pair.got, pair.eager)


def _measured(found: list[Pair]) -> tuple[Outcome, bool]:
    """A match with its figures, and whether every element is within its allowance."""
    within, error = True, 0.0
    for pair in found:
        for block in blocks(pair.got, pair.expected):
            within = within and not any_of(block.wrong)
            error = max(error, float((block.error / block.spacing).amax()))
    outcome = Outcome("match", ref_max_ulp=error)
    if all(pair.eager is not None for pair in found):
        # Where the backend is right, a NaN that only eager has is eager's affair.
        figures = [divergence(p.got, p.eager, p.expected, finite=within) for p in found if p.eager is not None]
        outcome.max_abs, outcome.max_rel, outcome.max_ulp = map(max, zip((0.0,) * 3, *figures, strict=True))
    return outcome, within


def _explained(figures: Outcome, seen: Observation, reference: Reference, sound: list[Pair]) -> Outcome:
    """Find the least lossy arithmetic that explains the errors. If none does, they are a mismatch."""

    @functools.cache
    def under(arithmetic: Arithmetic) -> list[Pair]:
        looser = again(reference, sound[0].got.device, arithmetic)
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
        return _described(figures, "imprecise", sound, cause)
    careless = under(Arithmetic.CARELESS)
    left = failing(careless, wrong)
    if not left:
        flushes = not is_f16 and not failing(under(Arithmetic.FLUSHING), wrong)
        return _described(figures, "imprecise", sound, (Arithmetic.FLUSHING if flushes else Arithmetic.CARELESS))
    only_gradients = all(sound[n].subject["role"] == "gradient" for n in wrong)
    if only_gradients and (large := [sound[n] for n in left if needs_flips(sound[n])]):
        return _described(figures, "mismatch", large)
    narrow = under(cause)
    if unexplained := failing(narrow, left):
        # If narrow arithmetic explains nearly all of the errors, the rest are the ones to look at.
        few, many = narrow[unexplained[0]], careless[unexplained[0]]
        return _described(figures, "mismatch", [few if 100 * _count_wrong(few) < _count_wrong(many) else many])
    if all(looks_rounded(sound[n], careless[n].expected, narrow[n].expected) for n in left):
        return _described(figures, "imprecise", [careless[n] for n in left], cause)
    return _described(figures, "mismatch", sound)


def _count_wrong(pair: Pair) -> int:
    return sum(int(block.wrong.sum()) for block in blocks(pair.got, pair.expected))


def _described(figures: Outcome, verdict: Verdict, candidates: list[Pair], cause: Arithmetic | None = None) -> Outcome:
    pair, diagnosis = next((pair, found) for pair in candidates if (found := diagnose(pair.got, pair.expected)))
    kind, words = _kind(diagnosis, cause)
    reason = f"{pair.label}: {diagnosis.describe(pair.eager)}"
    if kind is not None:
        reason += f"; likely cause: {words or kind}"
    if pair.eager is not None and same_bits(pair.got[diagnosis.worst], pair.eager[diagnosis.worst]):
        reason += "; eager is wrong in the same way"
    return replace(
        figures,
        verdict=verdict,
        reason=reason,
        kind=kind,
        subject=pair.subject,
        worst=Worst(tensor=pair.label, index=list(diagnosis.worst), value=f"{diagnosis.got:.4g}"),
        spread=Spread(wrong=diagnosis.count, total=diagnosis.total, tail=diagnosis.is_tail),
        error_profile=error_profile(pair) if verdict == "mismatch" else None,
    )


def _kind(diagnosis: Diagnosis, cause: Arithmetic | None) -> tuple[Kind | None, str | None]:
    """The kind, and longer words for it if there are any."""
    if cause is None:
        return diagnosis.kind, None if diagnosis.factor is None else f"scale, by {diagnosis.factor:.7g}"
    if cause is not Arithmetic.FLUSHING and diagnosis.kind in ("overflow", "spurious NaN"):
        return "overflow", "overflow, in an intermediate"
    return (
        ("flushed subnormals", None) if diagnosis.kind == "flushed subnormals" else (_EXPLANATIONS[cause], cause.value)
    )
