"""Error bounds that travel with the reference's values.

A bound says how far a correct backend's value may lie from the reference's:

- 0: it must be the same; at a value that is not finite, the same one of NaN, inf and -inf.
- positive: within that distance; at a value that is not finite, any value that is not finite.
- inf (`OPEN`): anything, as in uninitialised memory.

An element may also have escapes: those of inf, -inf and NaN that it may be instead, as after an overflow. Its bound is
then `OPEN`, and only what asks for its `radius` and its `escapes` knows better.
"""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from difftest.aten.dtypes import workable
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.exemptions import NAN_OR_INFINITY, OVERFLOW, Exemption
from difftest.oracle.scans import any_of, is_equal, is_finite, is_greater, is_nan, not_finite, taken

OPEN = math.inf
NOT_FINITE = 1.0
# The bit that stands for each.
ESCAPES = {math.inf: 1, -math.inf: 2, math.nan: 4}
ANY_ESCAPE = 7


class Ledger:
    """Keeps bounds in a shadow of each storage, so that views and in-place writes carry them without any rule."""

    def __init__(self, without: Exemption | None = None) -> None:
        """A counter-test does `without` its exemption, to show that it needs it."""
        self._shadows = WeakIdKeyDictionary()
        self._escapes = WeakIdKeyDictionary()
        self._signed = WeakIdKeyDictionary()
        self._without = without
        self.granted: set[str] = set()

    def grants(self, exemption: Exemption, where: Tensor | bool = True) -> bool:
        """Whether to loosen those elements, if there are any. This is the one record of the exemptions."""
        if exemption is self._without or not (any_of(where) if isinstance(where, Tensor) else where):
            return False
        self.granted.add(exemption.id)
        return True

    def opened(self, exemption: Exemption, bound: Tensor | None, where: Tensor) -> Tensor | None:
        """The bound, open at those elements."""
        if not self.grants(exemption, where if bound is None else where & (bound != OPEN)):
            return bound
        return torch.where(where, OPEN, torch.zeros_like(where, dtype=torch.float64) if bound is None else bound)

    def either_not_finite(self, bound: Tensor, where: Tensor, exemption: Exemption = NAN_OR_INFINITY) -> Tensor:
        """The bound, with which NaN and the infinities count as one at those elements, unless they are open."""
        where = where & (bound != OPEN)
        return torch.where(where, NOT_FINITE, bound) if self.grants(exemption, where) else bound

    def get(self, tensor: Tensor) -> Tensor | None:
        """None where the whole storage is exact."""
        return merged(self.radius(tensor), self.escapes(tensor))

    def radius(self, tensor: Tensor) -> Tensor | None:
        """The bound of an element that takes none of its escapes."""
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None:
            return None
        if not tensor.is_complex():
            return _view(shadow, tensor)
        escapes = self._escapes.get(tensor.untyped_storage())
        return _view(shadow if escapes is None else shadow.masked_fill(escapes != 0, OPEN), tensor).amax(-1)

    def escapes(self, tensor: Tensor) -> Tensor | None:
        shadow = self._escapes.get(tensor.untyped_storage()) if self._escapes and not tensor.is_complex() else None
        return _view(shadow, tensor) if shadow is not None and any_of(_view(shadow, tensor)) else None

    def set(self, tensor: Tensor, bound: Tensor | float | None, escapes: Tensor | None = None) -> None:
        if escapes is not None and not tensor.is_floating_point():
            bound, escapes = torch.where(escapes != 0, OPEN, 0.0 if bound is None else bound), None
        _fill(self._shadows, tensor, 0.0 if bound is None and escapes is not None else bound, torch.float64)
        if self._escapes or escapes is not None:
            _fill(self._escapes, tensor, escapes, torch.uint8)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.set(target, self.radius(source), self.escapes(source))

    def widen(self, tensor: Tensor, extra: Tensor) -> None:
        self.set(tensor, plus(self.radius(tensor), extra), self.escapes(tensor))

    def leave_open(self, exemption: Exemption, tensor: Tensor, where: Tensor | bool = True) -> None:
        if self.grants(exemption, where):
            self.widen(tensor, torch.where(torch.as_tensor(where, device=tensor.device), OPEN, 0.0).double())

    def let_escape(self, exemption: Exemption, tensor: Tensor, where: Tensor) -> None:
        """Those elements may also be NaN or infinite."""
        if self.grants(exemption, where):
            self.set(tensor, self.radius(tensor), either(self.escapes(tensor), where * ANY_ESCAPE))

    def admit(self, exemption: Exemption, tensor: Tensor, other: Tensor, slack: Tensor | None = None) -> bool:
        """Make `other`, within `slack`, as right as the tensor. Returns whether it is another answer anywhere.

        Where only `other` is finite, it takes the value's place and the value becomes an escape.
        """
        gap, radius, escapes = distance(other, tensor), self.radius(tensor), self.escapes(tensor)
        if not self.grants(exemption, gap):
            return False
        differs = gap > 0
        if tensor.is_floating_point() and not (all_finite(other) and all_finite(tensor)):
            swapped = other.isfinite() & ~tensor.isfinite()
            escapes = either(escapes, torch.where(swapped, escapes_of(tensor), escapes_of(other) * differs))
            if radius is not None:
                is_loose = swapped & (radius > 0) & (radius < OPEN)
                radius, escapes = radius.masked_fill(is_loose, 0.0), either(escapes, is_loose * ANY_ESCAPE)
            gap = gap.masked_fill(~(other.isfinite() & tensor.isfinite()), 0.0)
            differs = differs & other.isfinite()
            tensor.copy_(torch.where(swapped, other, tensor))
        self.set(tensor, plus(radius, gap if slack is None else gap + torch.where(differs, slack, 0.0)), escapes)
        return True

    def overflowing(
        self, value: Tensor, radius: Tensor | None, escapes: Tensor | None, largest: float
    ) -> tuple[Tensor | None, Tensor | None]:
        """The radius and escapes of a value that is infinite in one correct backend if it does not fit."""
        if not value.numel() or not (value.is_floating_point() or value.is_complex()):
            return radius, escapes
        if value.is_floating_point():
            # Most tensors are far below the limit, which shows without a copy of them. A NaN fails the test.
            size = max(float(value.amax()), -float(value.amin()))
            if size + (0.0 if radius is None else float(radius.amax())) <= largest:
                return radius, escapes
        reach = value.abs().nan_to_num_(0.0, 0.0)
        if radius is not None:
            reach += radius
        if reach.amax() <= largest:
            return radius, escapes
        if value.is_complex():
            return self.opened(OVERFLOW, radius, reach > largest), escapes
        where = (reach > largest) & is_finite(value)
        if not self.grants(OVERFLOW, where if radius is None else where.logical_and_(radius < OPEN)):
            return radius, escapes
        spread = 0.0 if radius is None else radius
        above, below = (value + spread > largest).byte(), (value - spread < -largest).byte()
        found = above * ESCAPES[math.inf] | below * ESCAPES[-math.inf]
        return radius, either(escapes, found * where)

    def is_signed(self, tensor: Tensor) -> bool:
        """Whether each of its zeros has one right sign."""
        return bool(self._signed.get(tensor.untyped_storage()))

    def set_signed(self, tensor: Tensor, is_signed: bool) -> None:
        """For its whole storage."""
        self._signed[tensor.untyped_storage()] = is_signed

    def clone(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        self.copy(copy, tensor)
        self.set_signed(copy, self.is_signed(tensor))
        return copy


def _fill(shadows: WeakIdKeyDictionary, tensor: Tensor, values: Tensor | float | None, dtype: torch.dtype) -> None:
    storage = tensor.untyped_storage()
    if storage not in shadows:
        if values is None:
            return
        slots = storage.nbytes() // tensor.element_size() * (2 if tensor.is_complex() else 1)
        shadows[storage] = torch.empty(slots, dtype=dtype, device=tensor.device)
        if not (tensor.is_contiguous() and tensor.nbytes == storage.nbytes()):  # or else all of it is written below
            shadows[storage].zero_()
    view = _view(shadows[storage], tensor)
    given = torch.as_tensor(0 if values is None else values, dtype=dtype, device=tensor.device)
    given = (given[..., None] if tensor.is_complex() else given).expand(view.shape)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in view.stride())
    view[once] = given[once]


def _view(shadow: Tensor, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        strides = [2 * step for step in tensor.stride()]
        return shadow.as_strided((*tensor.shape, 2), (*strides, 1), 2 * tensor.storage_offset())
    return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def either(first: Tensor | None, second: Tensor) -> Tensor:
    """Both sets of escapes."""
    return second.byte() if first is None else first | second.byte()


def escapes_of(value: Tensor) -> Tensor:
    """The escape that each element is, or 0."""
    kinds = (is_equal(value, math.inf), is_equal(value, -math.inf), is_nan(value))
    first, second, third = (found.view(torch.uint8) * bit for found, bit in zip(kinds, ESCAPES.values(), strict=True))
    return first | second | third


def merged(radius: Tensor | None, escapes: Tensor | None) -> Tensor | None:
    """The bound that covers both."""
    return radius if escapes is None else torch.where(escapes.bool(), OPEN, 0.0 if radius is None else radius).double()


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
        extreme, reach = value.new_tensor(limits.max if sign > 0 else limits.min), bound.clamp(max=limits.max // 2)
        wide, reach, extreme = (each.to(workable(value.dtype)) for each in (value, reach.ceil(), extreme))
        return torch.where(bound == OPEN, extreme, wide + sign * reach).to(value.dtype)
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


def flushing(value: Tensor, below: float) -> Tensor | None:
    """The error of reading or writing subnormal numbers as zero."""
    if not below or not (value.is_floating_point() or value.is_complex()):
        return None
    size = value.abs()
    if not size.numel() or size.amin() >= below:
        return None
    lost = torch.where(size < below, size, 0.0)
    return lost if any_of(lost) else None
