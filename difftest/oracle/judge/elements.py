"""Comparing tensors element by element, a chunk at a time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from difftest.aten.dtypes import BITS, FP8, promoted, workable
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import CHUNK, Index, chunks
from difftest.oracle.arithmetic import all_finite, compared_as, ulp
from difftest.oracle.expected import Expected
from difftest.oracle.ledger import OPEN, escapes_of
from difftest.oracle.rules.answers import Answers
from difftest.oracle.scans import any_of, is_equal, is_finite, is_greater, is_inf, is_nan, not_finite

_FIRST_LOOK = 2**12


@dataclass
class Block:
    """One chunk, judged."""

    index: Index
    got: Tensor
    wanted: Tensor
    error: Tensor
    """0 where the element is exactly right or open; inf where a NaN or an infinity is wrong."""
    allowance: Tensor
    spacing: Tensor | float

    @property
    def wrong(self) -> Tensor:
        return is_greater(self.error, self.allowance)


def blocks(got: Tensor, expected: Expected, limit: int = CHUNK) -> Iterator[Block]:
    for index in chunks(got.shape, limit):
        yield block_of(index, got[index], expected)


def block_of(index: Index, got: Tensor, expected: Expected) -> Block:
    """`got` is that part of the tensor."""
    wanted, dtype = expected.value[index].to(got.device), expected.dtype
    bound = None if expected.bound is None else expected.bound[index].to(got.device)
    got = got.to(workable(got.dtype)) if got.is_floating_point() else got
    if not isinstance(expected, Answers):
        return judged(index, got, wanted, bound, dtype)
    escaped = None
    if expected.escapes is not None and expected.radius is not None and bound is not None:
        escapes = expected.escapes[index].to(got.device)
        bound = torch.where(escapes.bool() & is_equal(bound, OPEN), expected.radius[index].to(got.device), bound)
        escaped = (escapes_of(got) & escapes).bool()
    block = judged(index, got, wanted, bound, dtype)
    if expected.choices:
        fits = functools.reduce(torch.logical_or, (~block_of(index, got, each).wrong for each in expected.choices))
        block.allowance = block.allowance.masked_fill(~fits, 0.0)
    if escaped is not None:
        block.error.masked_fill_(escaped, 0.0)
    if expected.signed and any_of(zeros := is_equal(block.wanted, 0)):
        flipped = zeros & is_equal(block.got, 0) & (block.got.signbit() != block.wanted.signbit())
        if any_of(flipped := flipped if bound is None else flipped & (bound != OPEN)):
            # The two zeros are one step apart.
            block.error = torch.where(flipped, block.spacing, block.error)
            block.allowance = block.allowance.masked_fill(flipped, 0.0)
    return block


def judged(index: Index, got: Tensor, wanted: Tensor, bound: Tensor | None, dtype: torch.dtype) -> Block:
    if not is_inexact(dtype):
        error = torch.where(got == wanted, 0.0, (got.double() - wanted.double()).abs().clamp(min=1))
        error = error if bound is None else error.masked_fill(bound == OPEN, 0.0)
        return Block(index, got, wanted, error, torch.zeros_like(error) if bound is None else bound, 1.0)
    wide = promoted(compared_as(dtype), wanted.dtype)
    got, wanted = got.to(wide), wanted.to(wide)
    size, error = wanted.abs(), got - wanted
    error = error.abs() if error.is_complex() else error.abs_()
    spacing = ulp(size, dtype)
    # The bound covers the computation and the final rounding. One more ULP covers a rounding that is not to nearest.
    bound = None if bound is None else bound.to(promoted(bound.dtype, size.dtype))
    allowance = torch.zeros_like(size) if bound is None else bound.to(size.dtype) + spacing
    if bound is not None and bound.numel() and not bound.amin() > 0:
        allowance = torch.where(is_equal(bound, 0), 0.0, allowance)
    if not all_finite(error):
        places = not_finite(error)
        excused = _is_excused(got[places], wanted[places], allowance[places], dtype)
        error[places] = error[places].nan_to_num_(math.inf, math.inf).masked_fill_(excused, 0.0)
        spacing = spacing.nan_to_num_(1.0)
        allowance = allowance.nan_to_num_(0.0, torch.finfo(size.dtype).max)
    if bound is not None and not all_finite(bound):
        # An overflow on the way excuses much, but not a result that is clamped where it should be infinite.
        bound = bound.expand(error.shape)
        places = not_finite(bound)
        is_open, clamped = is_equal(bound[places], OPEN), is_clamped(got[places], wanted[places], dtype)
        error[places] = error[places].masked_fill(is_open & ~clamped, 0.0)
        allowance[places] = allowance[places].masked_fill(is_open & clamped, 0.0)
    return Block(index, got, wanted, error, allowance, spacing)


def _is_excused(got: Tensor, wanted: Tensor, allowance: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a difference that is not finite is no error."""
    same = is_equal(got, wanted) | (is_nan(got) & is_nan(wanted))
    loose = ~is_finite(wanted) & ~is_finite(got) & (~is_equal(allowance, 0) | dtype.is_complex)
    overflows = is_inf(got) & is_finite(wanted)
    if dtype in FP8:  # the reference's escapes say where these may overflow
        return same | loose
    if any_of(overflows):
        size, largest = wanted.abs(), torch.finfo(dtype).max
        overflows &= size + allowance >= largest
        if not dtype.is_complex:
            overflows &= (got.sign() == wanted.sign()) | (allowance - size >= largest)
    return same | loose | overflows


def is_clamped(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """Just past the largest number, rounding can land on it too."""
    top = torch.finfo(dtype).max
    return (got.abs() == top) & (wanted.abs() / 2 > top)


def passes(got: Tensor, expected: Expected) -> bool:
    # Most tensors that fail do so in their first elements.
    if got.numel() > 8 * _FIRST_LOOK and any_of(next(blocks(got, expected, _FIRST_LOOK)).wrong):
        return False
    return not any(any_of(block.wrong) for block in blocks(got, expected))


def same_bits(first: Tensor, second: Tensor) -> bool:
    """For tensors of one shape and dtype."""

    def bits(tensor: Tensor) -> Tensor:
        tensor = tensor.resolve_conj().resolve_neg().to(first.device)
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return tensor.view(BITS[tensor.element_size()])

    return not any(any_of(bits(first[index]) ^ bits(second[index])) for index in chunks(first.shape))


def divergence(got: Tensor, eager: Tensor, expected: Expected, finite: bool) -> tuple[float, ...]:
    """The largest absolute, relative and ULP distance from eager, over the elements that are defined.

    A NaN or an infinity on one side only makes them infinite, unless just the `finite` elements are to count.
    """
    worst: tuple[float, ...] = (0.0, 0.0, 0.0)
    if same_bits(got, eager):
        return worst
    for block in blocks(got, Expected(eager, expected.bound, expected.dtype)):
        if not finite and block.error.isinf().any():
            return (math.inf,) * 3
        size = block.wanted.abs() if is_inexact(expected.dtype) else block.wanted.double().abs()
        found = (block.error, block.error / size, block.error / block.spacing)
        worst = tuple(max(old, float(new.nan_to_num(0.0, 0.0).amax())) for old, new in zip(worst, found, strict=True))
    return worst
