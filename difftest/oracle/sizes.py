"""How large a tensor's elements are, from a fixed sample of them."""

import functools

import torch
from torch import Tensor

from difftest.aten.dtypes import take

SAMPLE = 2**12
_GOLDEN = (5**0.5 - 1) / 2


@functools.lru_cache(maxsize=16)
def _places(count: int) -> Tensor:
    """Evenly spread, and in step with no dimension."""
    return (torch.arange(SAMPLE, dtype=torch.float64).mul_(_GOLDEN).frac_() * count).long()


def sample(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The same places of two tensors, flat. A small tensor is its own sample."""
    second = second.expand(first.shape)
    if first.numel() <= SAMPLE:
        return first.flatten(), second.flatten()
    places = _places(first.numel()).to(first.device)
    return take(first, places), take(second, places)


def typical(size: Tensor) -> float:
    """The mean of the magnitudes that are finite and not zero."""
    finite = size.nan_to_num(0.0, 0.0)
    return float(finite.div(max(int(finite.count_nonzero()), 1)).sum())
