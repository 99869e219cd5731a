"""Describing wrong elements: how many, which, the worst, and what kind of fault they suggest."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from difftest.inputs.domains import is_inexact
from difftest.oracle.expected import Expected
from difftest.oracle.judge.elements import Block, blocks
from difftest.oracle.scans import is_finite, is_greater
from difftest.results.verdicts import Pattern

# No vector unit or thread block leaves a longer remainder.
_LONGEST_TAIL = 64


@dataclass
class Diagnosis:
    count: int
    total: int
    where: str
    is_tail: bool
    kind: Pattern | None
    factor: float | None
    """Of a tensor that is scaled."""
    worst: tuple[int, ...]
    got: Any
    wanted: Any
    ulps: float

    def describe(self, eager: Tensor | None) -> str:
        values = [f"got {_number(self.got)}"]
        if eager is not None:
            values.append(f"eager {_number(eager[self.worst].item())}")
        values.append(f"reference {_number(self.wanted)}")
        off = f" ({self.ulps:,.0f} ULP)" if 0 < self.ulps < 1e7 else ""
        return (
            f"{self.count:,} of {self.total:,} elements differ ({self.where}); "
            f"worst at {list(self.worst)}: {', '.join(values)}{off}"
        )


def _number(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float | complex) else str(value)


def _symptoms(block: Block, dtype: torch.dtype) -> dict[Pattern, Tensor]:
    got, wanted = block.got, block.wanted
    if not is_inexact(dtype):
        return {"zeroed": got == 0}
    return {
        "sign of zero": (got == 0) & (wanted == 0),
        "NaN lost": wanted.isnan() & ~got.isnan(),
        "flushed subnormals": (got == 0) & (wanted.abs() < torch.finfo(dtype).tiny),
        "overflow": got.isinf() & wanted.isfinite(),
        "spurious NaN": got.isnan() & ~wanted.isnan(),
        "infinity lost": wanted.isinf() & got.isfinite(),
        "zeroed": got == 0,
    }


def diagnose(got: Tensor, expected: Expected) -> Diagnosis | None:
    """None if every element is within its allowance."""
    shape = tuple(got.shape)
    touched = [torch.zeros(size, dtype=torch.bool) for size in shape]
    symptoms: dict[Pattern, int] = {}
    count, first = 0, None
    worst: tuple[float, tuple[int, ...], Any, Any, float] | None = None
    for block in blocks(got, expected):
        wrong = block.wrong
        if not wrong.any():
            continue
        count += int(wrong.sum())
        for dim, part in enumerate(block.index):
            touched[dim][part] |= wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1).cpu()
        for name, places in _symptoms(block, expected.dtype).items():
            symptoms[name] = symptoms.get(name, 0) + int((places & wrong).sum())
        excess = torch.where(wrong, block.error / (block.allowance + block.spacing), -1.0)
        local = _unravel(int(excess.argmax()), wrong.shape)
        if first is None:
            first = _offset(_unravel(int(wrong.byte().argmax()), wrong.shape), block)
        if worst is None or float(excess[local]) > worst[0]:
            ulps = float((block.error / block.spacing)[local]) if is_inexact(expected.dtype) else 0.0
            worst = (
                float(excess[local]),
                _offset(local, block),
                block.got[local].item(),
                block.wanted[local].item(),
                ulps,
            )
    if worst is None or first is None:
        return None
    from_end = got.numel() - sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(first))
    where, is_tail = _where(count, shape, touched, from_end)
    factor = None
    kind: Pattern | None = next((name for name, found in symptoms.items() if 2 * found > count), None)
    if is_tail and count > 1 and kind in (None, "zeroed"):
        kind = "tail"
    elif kind is None and (factor := uniform_scale(got, expected)) is not None:
        kind = "scale"
    return Diagnosis(count, got.numel(), where, is_tail, kind, factor, *worst[1:])


def _unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _offset(local: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(at + part.start for at, part in zip(local, block.index, strict=True))


def _where(count: int, shape: tuple[int, ...], touched: list[Tensor], from_end: int) -> tuple[str, bool]:
    """The place of the wrong elements in words, and whether that is a tail."""
    total = math.prod(shape)
    if count >= 0.95 * total:
        return "all" if count == total else "nearly all", False
    if from_end <= min(_LONGEST_TAIL, total // 2) and 2 * count >= from_end:
        return "the last one" if from_end == 1 else f"the last {from_end}", True
    if count == 1:
        return "one element", False
    last = shape[-1] - int(touched[-1].byte().argmax())
    if len(shape) > 1 and last <= min(_LONGEST_TAIL, shape[-1] // 2) and count >= total / shape[-1] / 2:
        return f"the last {last} of each row", True
    fixed = {dim: int(seen.byte().argmax()) for dim, seen in enumerate(touched) if shape[dim] > 1 and seen.sum() == 1}
    pattern = ", ".join(str(fixed.get(dim, ":")) for dim in range(len(shape)))
    if not fixed:
        return "throughout" if 20 * count >= total else "scattered", False
    if all(dim in fixed or size == 1 for dim, size in enumerate(shape[:-1])):
        return f"one row, [{pattern}]", False
    return f"{'one channel' if len(shape) > 2 and 1 in fixed else 'only'}, [{pattern}]".replace("only,", "only"), False


def uniform_scale(got: Tensor, expected: Expected) -> float | None:
    """The factor, if the tensor is the reference times one number. Rounding errors do not line up like that."""
    if not expected.dtype.is_floating_point:
        return None
    ratios, sizes = [], []
    for block in blocks(got, expected):
        telling = is_finite(block.got) & is_greater(block.wanted.abs(), 64 * block.allowance) & is_finite(block.wanted)
        places = telling.flatten().nonzero()[:4096, 0]
        ratios.append((block.got.take(places) / block.wanted.take(places)).double())
        sizes.append(block.wanted.take(places).double())
    ratio, size = torch.cat(ratios), torch.cat(sizes)
    # Equal values can err alike through rounding alone.
    if len(ratio) < 4 or not size.std() > 0.1 * size.abs().mean():
        return None
    factor = float(ratio.median())
    fitting = (ratio - factor).abs() <= abs(factor - 1) / 4
    return factor if factor not in (0, 1) and fitting.double().mean() > 0.9 else None
