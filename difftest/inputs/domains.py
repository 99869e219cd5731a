"""Sets of valid values. Each can draw from itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from difftest.aten.dtypes import promoted, workable
from difftest.inputs.randomness import Random


class Domain(Protocol):
    @property
    def strict(self) -> bool:
        """Whether other values are invalid, not merely dull. No value profile leaves a strict domain."""

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        """Values of this shape, in any dtype that converts to `dtype`."""


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _drawn_as(dtype: torch.dtype) -> torch.dtype:
    return promoted(dtype, torch.float32)


def _integers(shape: Sequence[int], dtype: torch.dtype, random: Random, start: int, stop: int) -> Tensor:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max - 1)
    high = min(high, 2**63 - 2)
    start = min(max(start, low), high)
    return random.integers(start, min(max(stop, start + 1), high + 1), shape, workable(dtype))


@dataclass(frozen=True)
class Ordinary:
    """Normal floats, or small integers, around `centre`. A quarter of them are one of `landmarks`, if it has any."""

    centre: float = 0.0
    spread: float = 1.0
    landmarks: tuple[float, ...] = ()
    strict = False

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        if is_inexact(dtype):
            values = random.normal(shape, _drawn_as(dtype))
            values.mul_(self.spread).add_(self.centre)
        else:
            reach, centre = math.ceil(10 * self.spread), round(self.centre)
            values = _integers(shape, dtype, random, centre - reach, centre + reach + 1)
        if self.landmarks and dtype != torch.bool:
            values = mix(values, torch.tensor(self.landmarks, dtype=torch.float64), 0.25, random)
        return values


def mix(values: Tensor, palette: Tensor, share: float, random: Random) -> Tensor:
    """Replace about that share of the values by ones from the palette."""
    picks = random.integers(0, round(len(palette) / share), values.shape, torch.int32)
    chosen = palette.to(values.dtype).to(values.device).index_select(0, picks.flatten() % len(palette))
    return torch.where(picks < len(palette), chosen.view(values.shape), values)


@dataclass(frozen=True)
class Between:
    """Uniform values from `low` to `high`; with `signed`, of either sign."""

    low: float
    high: float
    signed: bool = False
    strict: bool = False

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        if is_inexact(dtype):
            values = random.uniform(self.low, self.high, shape, _drawn_as(dtype))
        else:
            values = _integers(shape, dtype, random, math.ceil(self.low), math.floor(self.high) + 1)
        if self.signed and dtype.is_signed:
            values *= random.integers(0, 2, shape, torch.int8) * 2 - 1
        return values


@dataclass(frozen=True)
class Indices:
    """Integers from 0 up to `stop`, which is left out. The last valid one is among them, and so is `also`."""

    stop: int
    also: int | None = None
    strict = True

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        values = random.integers(0, max(self.stop, 1), shape)
        if values.numel() > 3:
            values.view(-1)[-1] = max(self.stop - 1, 0)
            if self.also is not None:
                values.view(-1)[1] = self.also
        return values


@dataclass(frozen=True)
class Distinct:
    """Indices below `stop` that do not repeat along `dim` (or anywhere), as far as there are enough of them."""

    stop: int
    dim: int | None = None
    strict = True

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        stop = max(self.stop, 1)
        order = torch.randperm(stop, generator=random.host).to(random.device)
        if self.dim is None or not shape:
            return order[torch.arange(math.prod(shape), device=random.device) % stop].view(tuple(shape))
        lanes = list(shape)
        length, lanes[self.dim] = lanes[self.dim], 1
        along = [-1 if dim == self.dim % len(shape) else 1 for dim in range(len(shape))]
        steps = torch.arange(length, device=random.device).view(along)
        return order[(random.integers(0, stop, lanes) + steps) % stop]


@dataclass(frozen=True)
class Labels:
    """Each row has some distinct classes below `stop`, and is filled up with -1."""

    stop: int
    strict = True

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        values = Distinct(self.stop, -1).sample(shape, dtype, random)
        if not shape:
            return values
        counts = random.integers(0, shape[-1] + 1, (*shape[:-1], 1))
        return values.where(torch.arange(shape[-1], device=random.device) < counts, -1)


@dataclass(frozen=True)
class Offsets:
    """Where each bag starts among `count` indices: ascending from 0, and with `closed`, ending at `count`."""

    count: int
    closed: bool = False
    strict = True

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        values = random.integers(0, max(self.count, 1), (math.prod(shape),)).sort().values
        values[:1] = 0
        if self.closed:
            values[-1:] = self.count
        return values.view(tuple(shape))


@dataclass(frozen=True)
class Ends:
    """Where each group ends among `count` items: ascending multiples of `step`, and `count` itself last."""

    count: int
    step: int = 1
    strict = True

    def sample(self, shape: Sequence[int], dtype: torch.dtype, random: Random) -> Tensor:
        values = random.integers(0, self.count // self.step + 1, (math.prod(shape),)).sort().values
        values *= self.step
        values[-1:] = self.count
        return values.view(tuple(shape))
