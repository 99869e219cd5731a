"""The dtypes for which torch has few kernels: 8-bit floats, and unsigned integers of more than 8 bits.

They can be copied and cast, but seldom added, ordered or promoted. difftest works on them through these functions.
"""

import torch
from torch import Tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
# The integers that hold the bits of an element, by its size.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def workable(dtype: torch.dtype) -> torch.dtype:
    """A dtype that has every kernel, and converts back without loss. In it, the upper half of u64 is negative."""
    return torch.float32 if dtype in FP8 else torch.int64 if dtype in WIDE_UNSIGNED else dtype


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """As `torch.promote_types`, which refuses these dtypes."""
    return torch.promote_types(workable(first), workable(second))


def has_infinity(dtype: torch.dtype) -> bool:
    """For a floating dtype."""
    return dtype != torch.float8_e4m3fn


def take(tensor: Tensor, places: Tensor) -> Tensor:
    """As `torch.take`."""
    if workable(tensor.dtype) == tensor.dtype:
        return tensor.take(places)
    return tensor.view(BITS[tensor.element_size()]).take(places).view(tensor.dtype)


def equal(first: Tensor, second: Tensor) -> bool:
    """As `torch.equal`."""
    return torch.equal(first.to(workable(first.dtype)), second.to(workable(second.dtype)))
