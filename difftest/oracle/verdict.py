"""The verdict on one run of one backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import chunks
from difftest.oracle import structure
from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.diagnosis import Diagnosis, diagnose, uniform_scale
from difftest.oracle.elements import Block, blocks, divergence, largest_finite, passes, same_bits
from difftest.oracle.expected import Distribution, Expected, Observation, Positions, Reference, Statistics, Unordered
from difftest.oracle.positions import accept_ties, sample_problem
from difftest.oracle.reference import reference as compute_reference

SEVERITY = ("match", "imprecise", "mismatch")
# A sloppy sum is allowed large errors, but they do not line up as one factor. These are the largest factors, less 1,
# that rounding a shared divisor explains.
_SUMMED_SCALE = {torch.float16: 2**-8, torch.bfloat16: 2**-6, torch.float32: 2**-8, torch.float64: 2**-22}
# TF32 rounds each operand on its own, so narrow arithmetic explains no uniform scale of an f32 result.
_NARROW_SCALE = {torch.float32: 0.0}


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


@dataclass
class Pair:
    """A tensor from the backend, lined up with what is expected of it."""

    label: str
    got: Tensor
    expected: Expected
    eager: Tensor | None


def pairs(seen: Observation, reference: Reference, eager: Observation | None = None) -> Iterator[Pair]:
    for n, (got, expected) in enumerate(zip(seen.outputs, reference.outputs, strict=True)):
        yield _lined_up(Pair(f"output {n}", got, expected, eager.outputs[n] if eager else None))
    for n, expected in reference.written.items():
        got, before = seen.inputs[n], reference.inputs[n]
        theirs = structure.as_declared(eager.inputs[n], before) if eager else None
        yield _lined_up(
            Pair(f"the input {reference.program.inputs[n][0]}", structure.as_declared(got, before), expected, theirs)
        )


def _lined_up(pair: Pair) -> Pair:
    expected, device = pair.expected, pair.got.device
    if isinstance(rule := expected.rule, Positions):
        got = pair.got.to(rule.source.device)
        # Where eager and the backend choose different ties, they do not diverge.
        eager = None if pair.eager is None else accept_ties(rule, got, pair.eager.to(got.device))
        return Pair(
            pair.label, pair.got, replace(expected, value=accept_ties(rule, got, expected.value).to(device)), eager
        )
    if isinstance(rule, Statistics):
        return replace(pair, got=pair.got.to(expected.dtype))
    if isinstance(rule, Unordered):
        value, order = expected.value.sort(rule.dim)
        bound = None if expected.bound is None else expected.bound.gather(rule.dim, order)
        eager = None if pair.eager is None else pair.eager.sort(rule.dim).values
        return Pair(pair.label, pair.got.sort(rule.dim).values, replace(expected, value=value, bound=bound), eager)
    return pair


def judge(
    seen: Observation, reference: Reference, eager: Observation | None = None, keeps_layout: bool = False
) -> Judgement:
    """Eager is only measured against, and gives the layout. Its errors earn a backend nothing."""
    if problem := next(structure.form_problems(seen, reference), None):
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


def _measured(found: list[Pair]) -> tuple[Judgement, bool]:
    """A match with its figures, and whether every element is within its allowance."""
    within, error = True, 0.0
    for pair in found:
        for block in blocks(pair.got, pair.expected):
            within = within and not block.wrong.any()
            error = max(error, largest_finite(block.error / block.spacing))
    judgement = Judgement("match", ref_max_ulp=error)
    if all(pair.eager is not None for pair in found):
        figures = [divergence(pair.got, pair.eager, pair.expected) for pair in found if pair.eager is not None]
        judgement.max_abs, judgement.max_rel, judgement.max_ulp = map(
            max, zip((0.0,) * 3, *figures, (0.0,) * 3, strict=True)
        )
    return judgement, within


def _explained(figures: Judgement, seen: Observation, reference: Reference, sound: list[Pair]) -> Judgement:
    """Find the least lossy arithmetic that explains the errors. If none does, they are a mismatch."""
    dtypes = [expected.dtype for expected in reference.outputs]

    def under(arithmetic: Arithmetic) -> list[Pair]:
        looser = compute_reference(reference.program, reference.inputs, sound[0].got.device, dtypes, arithmetic)
        return [replace(pair, eager=same.eager) for pair, same in zip(pairs(seen, looser), sound, strict=True)]

    def all_pass(candidates: list[Pair]) -> bool:
        return all(passes(pair.got, pair.expected) for pair in candidates)

    failing = [n for n, pair in enumerate(sound) if not passes(pair.got, pair.expected)]
    for pair in (sound[n] for n in failing):
        if _saturates(pair) or (reference.has_sums and _is_scaled(pair, _SUMMED_SCALE)):
            return _described(figures, "mismatch", [pair])
    careless = under(Arithmetic.CARELESS)
    if all_pass(careless):
        if all(pair.expected.dtype == torch.float16 for pair in sound):  # too coarse to tell these causes apart
            return _described(figures, "imprecise", sound, f"{Arithmetic.NARROW.value}, or a less accurate algorithm")
        cause = Arithmetic.FLUSHING if all_pass(under(Arithmetic.FLUSHING)) else Arithmetic.CARELESS
        return _described(figures, "imprecise", sound, cause.value)
    failing = [n for n, pair in enumerate(careless) if not passes(pair.got, pair.expected)]
    cause = Arithmetic.BFLOAT if all(_is_bfloat(careless[n].got) for n in failing) else Arithmetic.NARROW
    narrow = under(cause)
    if all(passes(narrow[n].got, narrow[n].expected) for n in failing):
        if all(_looks_rounded(sound[n], careless[n].expected, narrow[n].expected) for n in failing):
            return _described(figures, "imprecise", [careless[n] for n in failing], cause.value)
        return _described(figures, "mismatch", sound)
    worst = next(n for n in failing if not passes(narrow[n].got, narrow[n].expected))
    # If narrow arithmetic explains nearly all of the errors, the rest are the ones to look at.
    few, many = (diagnose(pair.got, pair.expected) for pair in (narrow[worst], careless[worst]))
    assert few is not None and many is not None
    return _described(figures, "mismatch", [(narrow if 100 * few.count < many.count else careless)[worst]])


def _saturates(pair: Pair) -> bool:
    """No rounding turns an infinity into the largest finite number."""
    dtype = pair.expected.dtype
    return dtype.is_floating_point and any(
        (block.wrong & (block.got.abs() == torch.finfo(dtype).max) & block.wanted.to(dtype).isinf()).any()
        for block in blocks(pair.got, pair.expected)
    )


def _is_scaled(pair: Pair, limits: dict[torch.dtype, float]) -> bool:
    factor = uniform_scale(pair.got, pair.expected) if pair.expected.dtype in limits else None
    return factor is not None and abs(factor - 1) > limits[pair.expected.dtype]


def _is_bfloat(got: Tensor) -> bool:
    if got.dtype not in (torch.float16, torch.float32, torch.float64):
        return False
    return all(
        torch.equal(got[at].nan_to_num(0, 0, 0).bfloat16().to(got.dtype), got[at].nan_to_num(0, 0, 0))
        for at in chunks(got.shape)
    )


def _looks_rounded(sound: Pair, careless: Expected, narrow: Expected) -> bool:
    """Whether errors that narrow arithmetic is large enough for also have its pattern."""
    got, dtype = sound.got, careless.dtype
    if not is_inexact(dtype) or narrow.bound is None:
        return True
    if _is_scaled(sound, _NARROW_SCALE):
        return False

    # Rounding errors are widespread, or else graded: some elements are only just worse than a sound backend's.
    wrong = nearly = 0
    for block in blocks(got, sound.expected):
        wrong += int(block.wrong.sum())
        nearly += int((~block.wrong & (block.error > block.allowance - block.spacing) & (block.error > 0)).sum())
    if 10 * nearly >= wrong or 20 * wrong >= got.numel():
        return True

    # Narrow arithmetic also leaves its mark on the other elements that are as much at risk as the wrong ones.
    def risks() -> Iterator[tuple[Block, Tensor]]:
        for strict, loose in zip(blocks(got, careless), blocks(got, narrow), strict=True):
            counts = (loose.allowance < strict.wanted.abs() * 2**20) & strict.wanted.isfinite()
            yield strict, torch.where(counts, loose.allowance / strict.spacing, math.nan)

    least = min(float(risk.nan_to_num(math.inf).where(block.wrong, math.inf).min()) for block, risk in risks())
    peers = marked = 0
    for block, risk in risks():
        off = block.error > (block.spacing / 2 if torch.finfo(dtype).bits == 16 else block.allowance)
        peers += int((risk >= least).sum())
        marked += int(((risk >= least) & off).sum())
    return 50 * marked >= peers


def _described(figures: Judgement, verdict: str, candidates: list[Pair], cause: str | None = None) -> Judgement:
    pair, diagnosis = next((pair, found) for pair in candidates if (found := diagnose(pair.got, pair.expected)))
    kind = _kind(diagnosis, cause)
    reason = f"{pair.label}: {diagnosis.describe(pair.eager)}"
    if kind is not None:
        reason += f"; likely cause: {kind}"
    if pair.eager is not None and same_bits(pair.got[diagnosis.worst], pair.eager[diagnosis.worst]):
        reason += "; eager is wrong in the same way"
    elif pair.eager is not None and verdict == "mismatch" and not passes(pair.eager.to(pair.got.device), pair.expected):
        reason += "; eager also departs from the reference"
    worst = {"tensor": pair.label, "index": list(diagnosis.worst), "value": f"{diagnosis.got:.4g}"}
    return replace(figures, verdict=verdict, reason=reason, kind=kind and kind.split(",")[0], worst=worst)


def _kind(diagnosis: Diagnosis, cause: str | None) -> str | None:
    if cause in (None, Arithmetic.FLUSHING.value):
        return cause or diagnosis.kind
    if diagnosis.kind in ("overflow", "spurious NaN"):
        return "overflow, in an intermediate"
    return diagnosis.kind if diagnosis.kind == "flushed subnormals" else cause
