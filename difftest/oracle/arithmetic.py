"""Number formats, and the ways in which a backend may compute. All of the oracle's constants for rounding are here."""

import cmath
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from difftest.aten.dtypes import promoted, workable
from difftest.inputs.domains import is_inexact


class Arithmetic(Enum):
    """Each allows all that the ones before it allow. Only the first gives `match`; the value explains the others."""

    SOUND = "f32 or wider inside each call"
    FLUSHING = "flushed subnormals"
    CARELESS = "a less accurate algorithm, such as one long running sum or a cheap approximation"
    NARROW = "narrow accumulator or intermediates"
    BFLOAT = "rounded to bf16"


@dataclass(frozen=True)
class Precision:
    """What one call may lose under one arithmetic."""

    unit: float
    """The relative error of one rounding."""
    fine_unit: float
    """The same under sound arithmetic, for what even a narrow backend keeps wide, such as coordinates."""
    sum_unit: float
    """The same for the additions of a sum."""
    largest: float
    smallest: float
    """The absolute error of an underflow."""
    flush_below: float
    roundings: tuple[float, float, float]
    """How many roundings an addition or product, a quotient or root, and any other function may cost."""
    longest_run: float
    """The most terms that a sum adds up one after another."""
    careless: bool
    stored_unit: float = 0.0
    stored_smallest: float = 0.0
    """The relative and absolute error of rounding to the call's own dtype."""
    stored_largest: float = math.inf
    on_gpu: bool = False
    """Whether its convolutions and matmuls are those of a GPU's libraries."""


def precision(arithmetic: Arithmetic, dtype: torch.dtype) -> Precision:
    """For a call whose narrowest floating dtype is `dtype`."""
    dtype = workable(dtype)
    stored = torch.finfo(dtype)
    return replace(
        _working(arithmetic, dtype),
        stored_unit=stored.eps / 2,
        stored_smallest=stored.tiny * stored.eps,
        stored_largest=stored.max,
    )


def _working(arithmetic: Arithmetic, dtype: torch.dtype) -> Precision:
    stored = torch.finfo(dtype)
    wide = torch.finfo(promoted(dtype, torch.float32))
    # In f64 the reference rounds as much as the backend does.
    unit = wide.eps if wide.bits == 64 else wide.eps / 2
    if arithmetic is Arithmetic.SOUND:
        return Precision(unit, unit, unit, wide.max, wide.tiny * wide.eps, 0.0, (2, 4, 8), 4096, False)
    if arithmetic is Arithmetic.FLUSHING:
        return Precision(unit, unit, unit, wide.max, wide.tiny, wide.tiny, (2, 4, 8), 4096, False)
    if arithmetic is Arithmetic.CARELESS:
        return Precision(unit, unit, unit, wide.max, wide.tiny, wide.tiny, (4, 16, 128), math.inf, True)
    # One step down from f32 is TF32, which has f16's digits and f32's range.
    digits = {64: torch.finfo(torch.float32), 32: torch.finfo(torch.float16)}.get(stored.bits, stored)
    narrow = torch.finfo(torch.bfloat16) if arithmetic is Arithmetic.BFLOAT else digits
    limits = digits if stored.bits == 64 else stored
    smallest = max(limits.tiny * limits.eps, wide.tiny)
    # TF32 accumulates in f32, and rounding to bf16 does not make an accumulator narrower.
    sum_unit = unit if stored.bits == 32 else digits.eps / 2
    return Precision(narrow.eps / 2, unit, sum_unit, limits.max, smallest, limits.tiny, (1.25, 2, 3), math.inf, True)


def narrowest_of(dtypes: Iterable[torch.dtype | None]) -> torch.dtype | None:
    """The floating dtype that sets a call's precision. Nothing computes in 8 bits, so those count as f32."""
    floats = [workable(dtype) for dtype in dtypes if dtype and is_inexact(dtype)]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The reference's dtype."""
    return promoted(dtype, torch.float64) if is_inexact(dtype) else dtype


def compared_as(dtype: torch.dtype) -> torch.dtype:
    """A dtype with many more digits, in which to keep and compare a finished reference."""
    if is_inexact(dtype) and torch.finfo(dtype).bits <= 16:
        return promoted(dtype, torch.float32)
    return widened(dtype)


def kept(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A finished reference for `dtype`. It stays in f64 if f32 would turn a finite element into an infinity."""
    value = value.resolve_conj().resolve_neg()
    narrow = value.to(compared_as(dtype))
    fits = narrow is value or all_finite(narrow) or torch.equal(narrow.isinf(), value.isinf())
    return narrow if fits else value


def ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each magnitude, which is f32 or f64 and not negative."""
    limits = torch.finfo(dtype)
    bits, exponent = (torch.int32, 0xFF << 23) if magnitude.dtype == torch.float32 else (torch.int64, 0x7FF << 52)
    power = magnitude.clamp(limits.tiny, limits.max).view(bits).bitwise_and_(exponent).view(magnitude.dtype)
    return power.mul_(limits.eps)


def all_finite(tensor: Tensor) -> bool:
    """Quicker than `isfinite().all()`, at the price of a rare False when the sum overflows."""
    return not is_inexact(tensor.dtype) or cmath.isfinite(tensor.to(workable(tensor.dtype)).sum().item())
