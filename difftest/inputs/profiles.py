"""Value profiles. A profile is a few draws, and one compilation serves them all.

`special` keeps its kinds of value in separate draws, because a NaN would hide whatever else reaches the same output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from difftest.aten.dtypes import WIDE_UNSIGNED, has_infinity
from difftest.inputs.domains import is_inexact, mix
from difftest.inputs.randomness import Random
from difftest.program import DTYPES, Program

_DECIMALS = (0.0, -0.0, 0.1, -0.1, 0.2, 0.3, 0.7, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 2.5, -2.5, 3.0, -3.0, 6.0)
_MOST_NAN_DRAWS = 3


@dataclass(frozen=True)
class Draw:
    profile: str
    theme: str
    only: str | None = None
    """The one input that the theme changes, if it does not change them all."""

    def __str__(self) -> str:
        return self.theme if self.only is None else f"{self.theme} in {self.only}"


@dataclass(frozen=True)
class Slot:
    """What a theme knows of the input whose ordinary values it changes."""

    dtype: torch.dtype
    scalars: tuple[float, ...]
    """The numbers among the program's arguments."""
    random: Random


def draws(program: Program, profile: str) -> list[Draw]:
    free = [(name, spec) for name, spec in program.inputs if spec.is_drawn and spec.numel and not spec.constant]
    if profile == "normal" or not free:
        return [Draw(profile, "ordinary")]
    floats = [name for name, spec in free if DTYPES[spec.dtype].kind in ("float", "complex")]
    found = [Draw(profile, "NaN", name) for name in floats[:_MOST_NAN_DRAWS]]
    found += [Draw(profile, theme) for theme in ("infinities", "small values") if floats]
    found += [Draw(profile, "huge values"), Draw(profile, "edge values")]
    return [*found, Draw(profile, "a large mean", floats[0] if floats else None)]


def _place(values: Tensor, specials: Sequence[Any], slot: Slot) -> Tensor:
    """Put the first special last, in the tail that vector code handles apart, and the others anywhere.

    At most a quarter of the elements change, so that the rest still test something.
    """
    flat = values.view(-1)
    count = min(len(specials), max(1, len(flat) // 4))
    places = torch.randint(len(flat), (count,), generator=slot.random.host)
    places[0] = len(flat) - 1
    for place, special in reversed(list(zip(places.tolist(), specials, strict=False))):
        flat[place] = special
    return values


def _shuffled(specials: Sequence[Any], slot: Slot) -> list[Any]:
    return [specials[n] for n in torch.randperm(len(specials), generator=slot.random.host).tolist()]


def _nan(values: Tensor, slot: Slot) -> Tensor:
    return _place(values, [math.nan] * 2, slot)


def _infinities(values: Tensor, slot: Slot) -> Tensor:
    if not is_inexact(slot.dtype):
        return values
    end = math.inf if has_infinity(slot.dtype) else torch.finfo(slot.dtype).max
    return _place(values, _shuffled([end, -end], slot), slot)


def _small(values: Tensor, slot: Slot) -> Tensor:
    """A variance below the usual epsilons."""
    return values * max(2**-9, torch.finfo(slot.dtype).tiny) if is_inexact(slot.dtype) else values


def _huge(values: Tensor, slot: Slot) -> Tensor:
    if slot.dtype == torch.bool:
        return _place(torch.zeros_like(values), [True], slot)
    if slot.dtype in WIDE_UNSIGNED:
        # Any bits. Then both ends, what a signed integer of that width cannot hold, and what a float cannot.
        values = slot.random.integers(-(2**63), 2**63 - 1, values.shape)
        return _place(values, _shuffled([0, -1, -(2 ** (8 * slot.dtype.itemsize - 1)), 2**53 + 2**24 + 1], slot), slot)
    if not is_inexact(slot.dtype):
        limits = torch.iinfo(slot.dtype)
        values = slot.random.integers(limits.min, limits.max, values.shape, slot.dtype)
        return _place(values, _shuffled([limits.min, limits.max], slot), slot)
    top = torch.finfo(slot.dtype).max
    # Near overflow; overflowing when squared; past the range of exp; past the last exact integer.
    sizes = (0.9 * top, 1.7 * math.sqrt(top), 1.1 * math.log(top), 2.5 / torch.finfo(slot.dtype).eps)
    return _place(values, _shuffled([sign * size for size in sizes for sign in (1, -1)], slot), slot)


def _edges(values: Tensor, slot: Slot) -> Tensor:
    """Decimals, halves, zeros of both signs and the program's own numbers, often enough to tie; a few subnormals."""
    if slot.dtype == torch.bool:
        return torch.zeros_like(values)
    if not is_inexact(slot.dtype):
        return mix(values, torch.tensor([0, 1, -1]), 0.5, slot.random)
    limits = torch.finfo(slot.dtype)
    palette = [*_DECIMALS, *(scalar for scalar in slot.scalars if abs(scalar) < math.sqrt(limits.max))]
    values = mix(values, torch.tensor(palette, dtype=torch.float64), 0.75, slot.random)
    return _place(values, _shuffled([limits.tiny / 4, -limits.tiny * limits.eps, limits.tiny, -0.0], slot), slot)


def _large_mean(values: Tensor, slot: Slot) -> Tensor:
    if slot.dtype == torch.bool:
        return torch.ones_like(values)
    if not is_inexact(slot.dtype):
        return values + 100
    # As far out as leaves the dtype some bits for the variance.
    return values / 4 + min(256, max(2, 1 / (64 * torch.finfo(slot.dtype).eps)))


THEMES: dict[str, Callable[[Tensor, Slot], Tensor]] = {
    "ordinary": lambda values, _: values,
    "NaN": _nan,
    "infinities": _infinities,
    "small values": _small,
    "huge values": _huge,
    "edge values": _edges,
    "a large mean": _large_mean,
}
