"""Patterns that tell the errors of low precision from faults of the same size."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import chunks
from difftest.oracle.expected import Expected
from difftest.oracle.judge.diagnosis import uniform_scale
from difftest.oracle.judge.elements import Block, blocks, is_clamped
from difftest.oracle.judge.pairs import Pair

# A sloppy sum is allowed large errors, but they do not line up as one factor. These are the largest factors, less 1,
# that rounding a shared divisor explains.
_SUMMED_SCALE = {torch.float16: 2**-8, torch.bfloat16: 2**-6, torch.float32: 2**-8, torch.float64: 2**-22}
# TF32 rounds each operand on its own, so narrow arithmetic explains no uniform scale of an f32 result.
_NARROW_SCALE = {torch.float32: 0.0}
_GROSS = 1 / 8
# TF32 rounds 2^13 times as coarsely as f32, but once where the measured spread counts several roundings.
_TF32_SPREAD = 2**11


def is_no_rounding(pair: Pair, has_sums: bool) -> bool:
    """Whether the wrong tensor has a pattern that no arithmetic explains, however large its bounds are."""
    return _saturates(pair) or _is_gross(pair) or (has_sums and _is_scaled(pair, _SUMMED_SCALE))


def _root_mean_squares(got: Tensor, expected: Expected) -> tuple[float, float]:
    """Of the errors and of the values, over the elements that are finite and not open."""
    errors = values = count = 0.0
    for block in blocks(got, expected):
        counts = block.wanted.isfinite() & (block.allowance < torch.finfo(block.allowance.dtype).max)
        errors += float(block.error[counts].double().square().sum())
        values += float(block.wanted[counts].abs().double().square().sum())
        count += int(counts.sum())
    return math.sqrt(errors / max(count, 1)), math.sqrt(values / max(count, 1))


def _is_gross(pair: Pair) -> bool:
    """At depth, narrow arithmetic could explain anything. An answer that has lost its first digit is wrong."""
    if pair.expected.spread is None or not is_inexact(pair.expected.dtype):
        return False
    error, size = _root_mean_squares(pair.got, pair.expected)
    return error > _GROSS * size > _GROSS * pair.expected.spread


def needs_flips(sound: Pair) -> bool:
    """Whether TF32 explains errors this large only by flipping steps, which a right forward pass rules out."""
    spread = sound.expected.spread
    if spread is None or sound.expected.dtype != torch.float32:
        return False
    excesses = ((block.error - block.allowance).clamp_(min=0) for block in blocks(sound.got, sound.expected))
    return sum(float(excess.square().sum()) for excess in excesses) > sound.got.numel() * (_TF32_SPREAD * spread) ** 2


def _exceeds_spread(got: Tensor, expected: Expected) -> bool:
    """Every element may lie within its measured allowance, and all of them together still be too far off."""
    if expected.spread is None:
        return False
    return _root_mean_squares(got, expected)[0] > expected.spread * (1 + 8 / math.sqrt(max(got.numel(), 1)))


def is_blank(pair: Pair) -> bool:
    """All zeros, where the result is not small enough to be flushed."""
    dtype = pair.expected.dtype
    if not is_inexact(dtype) or pair.got.any():
        return False
    spans = ((block.wanted.abs(), block.allowance) for block in blocks(pair.got, pair.expected))
    return any((size > 16 * allowance + torch.finfo(dtype).tiny ** 0.5).any() for size, allowance in spans)


def _saturates(pair: Pair) -> bool:
    """No rounding turns an infinity, or a value far past the range, into the largest finite number."""
    dtype = pair.expected.dtype
    if not dtype.is_floating_point:
        return False
    top, past, clamped = torch.finfo(dtype).max, 0, 0
    for block in blocks(pair.got, pair.expected):
        if (block.wrong & is_clamped(block.got, block.wanted, dtype)).any():
            return True
        is_past = block.wanted.abs() / (1 + _GROSS) > top
        past += int(is_past.sum())
        clamped += int((is_past & block.wrong & (block.got.abs() == top)).sum())
    # Nearer to the range, a sloppy sum may land on that number by chance, but not each time.
    return 0 < clamped == past


def _is_scaled(pair: Pair, limits: dict[torch.dtype, float]) -> bool:
    factor = uniform_scale(pair.got, pair.expected) if pair.expected.dtype in limits else None
    return factor is not None and abs(factor - 1) > limits[pair.expected.dtype]


def _is_shifted(pair: Pair) -> bool:
    """Whether f32 values that differ are all off by one amount, as sums with a term too many are. TF32's are not."""
    if pair.expected.dtype != torch.float32:
        return False
    block = next(blocks(pair.got, pair.expected))
    counts = block.got.isfinite() & block.wanted.isfinite()
    wanted, errors = block.wanted[counts].double(), (block.got - block.wanted)[counts].double()
    if len(errors) < 16 or not wanted.std() > 0.1 * wanted.abs().mean():
        return False
    return bool(((errors - errors.median()).abs() < errors.median().abs() / 16).double().mean() > 0.9)


def is_bfloat(got: Tensor) -> bool:
    if got.dtype not in (torch.float16, torch.float32, torch.float64):
        return False
    return all(
        torch.equal(got[at].nan_to_num(0, 0, 0).bfloat16().to(got.dtype), got[at].nan_to_num(0, 0, 0))
        for at in chunks(got.shape)
    )


def is_widespread(sound: Pair) -> bool:
    """Whether the errors have rounding's usual pattern: many, or graded from barely too large upward."""
    wrong = nearly = 0
    for block in blocks(sound.got, sound.expected):
        wrong += int(block.wrong.sum())
        nearly += int((~block.wrong & (block.error > block.allowance - block.spacing) & (block.error > 0)).sum())
    return 10 * nearly >= wrong or 20 * wrong >= sound.got.numel()


def looks_rounded(sound: Pair, careless: Expected, narrow: Expected) -> bool:
    """Whether errors that narrow arithmetic is large enough for also have its pattern."""
    if not is_inexact(careless.dtype) or narrow.bound is None:
        return True
    if _exceeds_spread(sound.got, narrow) or _is_shifted(sound):
        return False
    return not _is_scaled(sound, _NARROW_SCALE) and (is_widespread(sound) or _marks_peers(sound.got, careless, narrow))


def _marks_peers(got: Tensor, careless: Expected, narrow: Expected) -> bool:
    """Narrow arithmetic also leaves its mark on the other elements that are as much at risk as the wrong ones."""

    def risks() -> Iterator[tuple[Block, Tensor]]:
        for strict, loose in zip(blocks(got, careless), blocks(got, narrow), strict=True):
            # A subnormal's allowance is for flushing, which tells nothing of rounding.
            size = strict.wanted.abs()
            counts = (loose.allowance < size * 2**20) & size.isfinite() & (size >= torch.finfo(careless.dtype).tiny)
            yield strict, torch.where(counts, loose.allowance / strict.spacing, math.nan)

    least = min(float(risk.nan_to_num(math.inf).where(block.wrong, math.inf).min()) for block, risk in risks())
    peers = marked = 0
    for block, risk in risks():
        off = block.error > (block.spacing / 2 if torch.finfo(careless.dtype).bits == 16 else block.allowance)
        peers += int((risk >= least).sum())
        marked += int(((risk >= least) & off).sum())
    return 50 * marked >= peers
