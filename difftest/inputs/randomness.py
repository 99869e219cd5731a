"""Where an input's random numbers come from: torch's generator on the host, or a counter's hash on a device."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A smaller tensor is drawn on the host, whatever its device. So a small case has the same values on every device.
_LARGE = 2**16
# SplitMix64's constants, as signed numbers.
_STEP, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_QUANTILE_BITS = 16


class Random:
    """On the host. Stored runs are triaged by drawing again, so these bits must never change."""

    device = "cpu"
    part = 2**22
    """A larger tensor is drawn in parts, to save memory."""

    def __init__(self, seed: int) -> None:
        self.host = torch.Generator().manual_seed(seed)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(tuple(shape), generator=self.host, dtype=dtype)

    def uniform(self, low: float, high: float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype).uniform_(low, high, generator=self.host)

    def integers(self, start: int, stop: int, shape: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(start, stop, tuple(shape), generator=self.host, dtype=dtype)


class Hashed(Random):
    """Each number is a hash of the seed and its position.

    CUDA's own generator gives other numbers on another model of GPU. This takes only integer arithmetic, look-ups and
    single sums and products, so every device gives the same bits.
    """

    part = 2**23

    def __init__(self, seed: int, device: str) -> None:
        super().__init__(seed)
        # Neighbouring seeds would otherwise give the same numbers, one place apart.
        self.device, self._position = device, int(torch.randint(2**62, (), generator=self.host))

    def _bits(self, shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        bits = torch.arange(count, device=self.device).add_(self._position + 1).mul_(_STEP)
        self._position += count
        for shift, factor in ((30, _FIRST), (27, _SECOND)):
            bits.bitwise_xor_(_top(bits, 64 - shift)).mul_(factor)
        return bits.bitwise_xor_(_top(bits, 33)).view(tuple(shape))

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype.is_complex:
            return torch.view_as_complex(self.normal((*shape, 2), dtype.to_real()).mul_(math.sqrt(0.5)))
        bits, (starts, widths) = self._bits(shape), _quantiles(self.device, dtype)
        # The top bits choose a stretch between two quantiles, and the others a place in it.
        stretch = _top(bits, _QUANTILE_BITS)
        return _fraction(bits, 64 - _QUANTILE_BITS, dtype).mul_(widths.take(stretch)).add_(starts.take(stretch))

    def uniform(self, low: float, high: float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype.is_complex:
            return torch.view_as_complex(self.uniform(low, high, (*shape, 2), dtype.to_real()))
        return _fraction(self._bits(shape), 53, dtype).mul_(high - low).add_(low)

    def integers(self, start: int, stop: int, shape: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        bits = self._bits(shape)
        # Only the whole range of i64 is that wide.
        return (bits if stop - start >= 2**63 else bits.remainder_(stop - start).add_(start)).to(dtype)


def _top(bits: Tensor, count: int) -> Tensor:
    """As a number without a sign."""
    return (bits >> 64 - count).bitwise_and_(2**count - 1)


def _fraction(bits: Tensor, most: int, dtype: torch.dtype) -> Tensor:
    """From 0 up to 1, made of as many of the lowest bits as the dtype holds exactly."""
    count = min(most, 1 - round(math.log2(torch.finfo(dtype).eps)))
    return (bits & 2**count - 1).to(dtype).mul_(2.0**-count)


@functools.cache
def _quantiles(device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of the normal distribution, out to 4.3 deviations. They are rounded, since libms differ in the last bit."""
    count = 2**_QUANTILE_BITS + 1
    shares = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    edges = (torch.special.ndtri(shares) * 2**20).round() / 2**20
    return edges[:-1].to(dtype).to(device), edges.diff().to(dtype).to(device)


def random_for(elements: int, seed: int, device: str) -> Random:
    """For a tensor that will be on that device."""
    return Hashed(seed, device) if device != "cpu" and elements > _LARGE else Random(seed)
