"""Error bounds that travel with the reference's values.

A bound says how far a correct backend's value may lie from the reference's:

- 0: it must be the same; at a value that is not finite, the same one of NaN, inf and -inf.
- positive: within that distance; at a value that is not finite, any value that is not finite.
- inf (`OPEN`): anything, as after an overflow or in uninitialised memory.
"""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from difftest.oracle.arithmetic import all_finite
from difftest.oracle.scans import any_of, is_equal, is_finite, is_greater, is_nan, not_finite, taken

OPEN = math.inf
NOT_FINITE = 1.0
# The integers that hold the bits of an element, by its size.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Ledger:
    """Keeps bounds in a shadow of each storage, so that views and in-place writes carry them without any rule."""

    def __init__(self) -> None:
        self._shadows = WeakIdKeyDictionary()

    def get(self, tensor: Tensor) -> Tensor | None:
        """None where the whole storage is exact."""
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None:
            return None
        view = _view(shadow, tensor)
        return view.amax(-1) if tensor.is_complex() else view

    def set(self, tensor: Tensor, bound: Tensor | float | None) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            if bound is None:
                return
            slots = storage.nbytes() // tensor.element_size() * (2 if tensor.is_complex() else 1)
            self._shadows[storage] = torch.zeros(slots, dtype=torch.float64, device=tensor.device)
        view = _view(self._shadows[storage], tensor)
        bounds = torch.as_tensor(0.0 if bound is None else bound, dtype=torch.float64, device=tensor.device)
        bounds = (bounds[..., None] if tensor.is_complex() else bounds).expand(view.shape)
        once = tuple(slice(0, 1) if step == 0 else slice(None) for step in view.stride())
        view[once] = bounds[once]

    def widen(self, tensor: Tensor, extra: Tensor) -> None:
        self.set(tensor, plus(self.get(tensor), extra))

    def leave_open(self, tensor: Tensor, where: Tensor) -> None:
        self.widen(tensor, torch.where(where, OPEN, 0.0).double().expand(tensor.shape))

    def clone(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        self.set(copy, self.get(tensor))
        return copy


def _view(shadow: Tensor, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        strides = [2 * step for step in tensor.stride()]
        return shadow.as_strided((*tensor.shape, 2), (*strides, 1), 2 * tensor.storage_offset())
    return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def distance(moved: Tensor, value: Tensor) -> Tensor:
    """The bound at `value` that admits `moved`."""
    if not (value.is_floating_point() or value.is_complex()):
        return torch.where(moved == value, 0.0, (moved.double() - value.double()).abs().clamp(min=1))
    gap = moved - value
    gap = gap.abs() if gap.is_complex() else gap.abs_()
    if all_finite(gap):
        return gap
    places = not_finite(gap)
    moved, value = taken(places, moved, value)
    same = is_equal(moved, value) | (is_nan(moved) & is_nan(value))
    neither = ~(is_finite(moved) | is_finite(value))
    gap[places] = gap[places].nan_to_num_(OPEN, OPEN).masked_fill_(neither, NOT_FINITE).masked_fill_(same, 0.0)
    return gap


def shifted(value: Tensor, bound: Tensor, sign: int) -> Tensor:
    """The value at one end of what its bound admits."""
    if value.dtype == torch.bool:
        return value | (bound > 0) if sign > 0 else value & (bound == 0)
    if not (value.is_floating_point() or value.is_complex()):
        limits = torch.iinfo(value.dtype)
        moved = value + sign * bound.ceil().clamp(max=limits.max // 2).to(value.dtype)
        return moved.masked_fill(bound == OPEN, limits.max if sign > 0 else limits.min)
    moved = torch.add(value, bound, alpha=sign)
    if all_finite(moved):
        return moved
    places = not_finite(moved)
    value, bound = taken(places, value, bound)
    ends, finite, is_open = moved[places], is_finite(value), is_equal(bound, OPEN)
    loose = ~finite & is_greater(bound, 0)
    # An open value may be NaN, and may be finite.
    for where, end in (
        (loose & is_nan(value), sign * math.inf),
        (loose & ~is_nan(value), math.nan),
        (is_open & finite, math.nan if sign > 0 else -math.inf),
        (is_open & ~finite, sign),
    ):
        if any_of(where):
            ends.masked_fill_(where, end)
    moved[places] = ends
    return moved


def rounding(value: Tensor, relative: float, absolute: float) -> Tensor:
    """The error of rounding. NaN and infinity do not round."""
    return value.abs().nan_to_num_(-math.inf, -math.inf).mul_(relative).add_(absolute).clamp_(min=0)


def open_on_overflow(value: Tensor, bound: Tensor | None, largest: float) -> Tensor | None:
    """A finite value that may not fit is infinite in one correct backend and finite in another."""
    if not value.numel() or not (value.is_floating_point() or value.is_complex()):
        return bound
    reach = value.abs().nan_to_num_(0.0, 0.0)
    if bound is not None:
        reach += bound
    if reach.max() <= largest:
        return bound
    return torch.where(reach > largest, OPEN, torch.zeros_like(reach) if bound is None else bound)


def flushing(value: Tensor, below: float) -> Tensor | None:
    """The error of reading or writing subnormal numbers as zero."""
    if not below or not (value.is_floating_point() or value.is_complex()):
        return None
    size = value.abs()
    if not size.numel() or size.amin() >= below:
        return None
    lost = torch.where(size < below, size, 0.0)
    return lost if any_of(lost) else None


def unspecified_bits(value: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The bound of computed floats read as `dtype`: open where it holds a zero's sign or any part of a NaN."""
    if not value.is_floating_point() or dtype.is_complex:
        return None
    marks = torch.zeros_like(value).masked_fill_(value == 0, -0.0)
    marks.view(BITS[value.element_size()]).masked_fill_(value.isnan(), -1)
    return torch.where(marks.view(BITS[dtype.itemsize]) != 0, OPEN, 0.0).double()
