"""Quick measures of how far apart two tensors are."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from difftest.aten.dtypes import FP8, promoted
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import chunks
from difftest.oracle.arithmetic import all_finite, ulp
from difftest.oracle.reference.measured import FLOOR
from difftest.oracle.sizes import sample, typical

# Anything this far below zero is an attention mask, and says nothing about the size of its neighbours.
_MASK = -(2.0**13)
# One run understates the spread more often than the eight of a measured allowance do.
_SIGMAS = 8.0
_CHUNK = 2**16


def _sizes(values: Tensor) -> Tensor:
    sizes = values.abs()
    if not values.is_complex() and not values.min() > _MASK:
        sizes.masked_fill_(values <= _MASK, 0.0)
    return sizes if all_finite(sizes) else sizes.nan_to_num_(0.0, 0.0)


def scale_of(tensor: Tensor) -> float:
    """The size of its typical element."""
    if not is_inexact(tensor.dtype) or not tensor.numel():
        return 0.0
    some = sample(tensor, tensor)[0]
    return typical(_sizes(some.to(promoted(some.dtype, torch.float64))))


def _root_mean_square(tensor: Tensor, dims: tuple[int, ...]) -> Tensor:
    count = math.prod(tensor.shape[dim] for dim in dims)
    found: Tensor = torch.linalg.vector_norm(tensor, dim=dims, keepdim=True) / math.sqrt(count)
    return found


@dataclass(frozen=True)
class Spread:
    """The size of rounding errors, by the first and by the last dimension, from one run that has them."""

    parts: list[Tensor]
    overall: float

    @classmethod
    def between(cls, noisy: Tensor, exact: Tensor) -> "Spread":
        error = torch.atleast_1d((noisy - exact).abs().nan_to_num_(0.0, 0.0))
        every = tuple(range(error.dim()))
        overall = _root_mean_square(error, every)
        parts = [overall] if error.dim() < 2 else [_root_mean_square(error, d) for d in (every[-1:], every[:-1])]
        # A row and a column that are both noisy meet in an element that is noisier than either.
        return cls([(part / overall).nan_to_num_(1.0).clamp_(min=1.0) for part in parts], float(overall))

    def allowance(self, index: tuple[slice, ...], shape: torch.Size) -> Tensor:
        return _SIGMAS * self.overall * math.prod(part.expand(shape)[index] for part in self.parts)  # type: ignore[return-value]


def distance(
    got: Tensor,
    wanted: Tensor,
    dtype: torch.dtype,
    *,
    other: Tensor | None = None,
    spread: Spread | None = None,
    least: float = 0.0,
    anyway: bool = False,
) -> float | None:
    """The largest error, in the dtype's epsilons of the element's size. None if one is not near, unless `anyway`.

    An element is near within one ULP and the floor of a measured allowance, or if it equals that of `other`. A small
    element counts as the mean magnitude of its row or its tensor, or as `least`.
    """
    if got.shape != wanted.shape:
        return None
    got, wanted = torch.atleast_1d(got), torch.atleast_1d(wanted).to(got.device)
    other = None if other is None else torch.atleast_1d(other).to(got.device)
    if not is_inexact(dtype):
        is_same = torch.equal(got, wanted) or (other is not None and bool(((got == wanted) | (got == other)).all()))
        return 0.0 if is_same else None
    if dtype in FP8:  # one step of these is no small error
        same = got.double() == wanted.to(dtype).double()
        if other is not None:
            same |= got.double() == other.double()
        if not (anyway or (same | (got.isnan() & wanted.isnan())).all()):
            return None
    limits, working = torch.finfo(dtype), promoted(dtype, torch.float32)
    floor, scale, worst = FLOOR[max(16, limits.bits)], max(scale_of(wanted), least, limits.tiny), 0.0
    for index in chunks(got.shape, _CHUNK):
        new, old = got[index].to(working), wanted[index].to(working)
        error, sizes = (new - old).abs(), _sizes(old)
        if not all_finite(error):
            same = (new == old) | (new.isnan() & old.isnan()) | (new == wanted[index].to(got.dtype).to(working))
            error = error.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0.0)
        sizes = torch.maximum(old.abs().nan_to_num_(0.0, 0.0), sizes.mean(-1, keepdim=True).clamp_(min=scale))
        relative = float((error / sizes).max())
        if relative > floor and not anyway:
            allowance = ulp(old.abs().nan_to_num_(0.0, 0.0), dtype).add_(sizes, alpha=floor)
            allowance = allowance if spread is None else allowance + spread.allowance(index, got.shape)
            if other is not None:
                error.masked_fill_((got[index] == other[index]) | (new.isnan() & other[index].isnan()), 0.0)
            if not (error <= allowance).all():
                return None
            relative = float((error / sizes).max())
        worst = max(worst, relative)
    return worst / limits.eps


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """In the 2-norm, over the elements that should be finite and are no mask. Infinite if one of them is not."""
    errors = sizes = 0.0
    got, wanted = torch.atleast_1d(got), torch.atleast_1d(wanted).to(got.device)
    for index in chunks(got.shape):
        new, old = (each[index].to(promoted(each.dtype, torch.float64)) for each in (got, wanted))
        counts = old.isfinite() & (old.real > _MASK)
        errors += float((new - old).abs().nan_to_num_(math.inf, math.inf)[counts].square().sum())
        sizes += float(old.abs()[counts].square().sum())
    return math.sqrt(errors / sizes) if sizes else math.inf if errors else 0.0
