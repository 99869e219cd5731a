"""Quick ways to search a tensor. On the CPU, torch's `any` and comparisons take several times as long as NumPy's."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy
import torch
from torch import Tensor

from difftest.aten.dtypes import workable

Places = tuple[Tensor, ...] | EllipsisType

_WORTH_SEARCHING = 2**13
# Indexing costs about this many times as much for each element as a pass over all of them.
_INDEXING_COST = 16


def _suits_numpy(value: Tensor | float) -> bool:
    if not isinstance(value, Tensor):
        return value == 0 or abs(value) == numpy.inf  # other numbers might be rounded differently
    return value.numel() >= _WORTH_SEARCHING and value.is_cpu and value.dtype in (torch.float32, torch.float64)


def _test(in_torch: Callable[..., Tensor], in_numpy: Callable[..., Any]) -> Callable[..., Tensor]:
    def test(*operands: Tensor | float) -> Tensor:
        if not all(map(_suits_numpy, operands)):
            return in_torch(*operands)
        return torch.from_numpy(in_numpy(*(x.numpy(force=True) if isinstance(x, Tensor) else x for x in operands)))

    return test


is_nan = _test(torch.isnan, numpy.isnan)
is_inf = _test(torch.isinf, numpy.isinf)
is_finite = _test(torch.isfinite, numpy.isfinite)
is_equal = _test(torch.eq, numpy.equal)
is_greater = _test(torch.gt, numpy.greater)


def any_of(tensor: Tensor) -> bool:
    """The same as `tensor.any()`."""
    if not tensor.numel() or tensor.is_complex() or workable(tensor.dtype) != tensor.dtype:
        return bool(tensor.any())
    if tensor.dtype in (torch.bool, torch.uint8):
        return bool(tensor.view(torch.uint8).amax())
    return bool(tensor.amax()) or bool(tensor.amin())


def not_finite(tensor: Tensor) -> Places:
    """An index that covers every NaN and infinity: just those if they are few, or else the whole tensor."""
    if not _suits_numpy(tensor):
        return ...
    found = ~numpy.isfinite(tensor.numpy(force=True))
    if numpy.count_nonzero(found) * _INDEXING_COST > found.size:
        return ...
    return tuple(map(torch.from_numpy, numpy.unravel_index(numpy.flatnonzero(found), found.shape)))


def taken(places: Places, *tensors: Tensor) -> list[Tensor]:
    """Those places of tensors that broadcast together."""
    return [tensor[places] for tensor in torch.broadcast_tensors(*tensors)]
