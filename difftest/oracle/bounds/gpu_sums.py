"""What a GPU's convolutions and matmuls may lose beyond a plain sum in f32. No card has confirmed these bounds."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten.tables import Arguments, Table, Trait
from difftest.oracle.arithmetic import Precision
from difftest.oracle.bounds.operation import Operation
from difftest.oracle.exemptions import BIAS_AFTER_ROUNDING, SPLIT_K, TRANSFORMED_CONVOLUTION
from difftest.oracle.ledger import ESCAPES, OPEN
from difftest.oracle.scans import any_of

RULES: Table[Callable[[Operation, list[Tensor], list[Tensor]], None]] = Table()
"""A rule widens the bounds in place. It also gets, for each result, the sum of the squares of its terms."""

_CONVOLUTIONS = Trait("convolution convolution_backward")
# Each has its right factor last among its tensors.
_MATMULS = Trait("mm bmm mv dot addmm baddbmm addmv")
_FEWEST_TO_SPLIT = 128
# The parts of a sum add up to at most this many times its terms' root sum of squares, or its own size.
_PARTS = 4.0
# Winograd's transforms for tiles of 6 by 6 multiply the rounding errors by up to this, and a value by up to that.
_ERROR_GAIN, _VALUE_GAIN = 32.0, 256.0
# An FFT's spectrum of an image of 256 by 256 is at most this many times its largest value.
_SPECTRUM_GAIN = 2.0**16
# Hopper's tensor cores cut each product of 8-bit floats off at this part of the largest, or of the sum so far.
FP8_SUM_UNIT = 2.0**-13
_F16, _F32 = torch.finfo(torch.float16), torch.finfo(torch.float32)


def _is_16_bits(precision: Precision) -> bool:
    return precision.stored_unit >= _F16.eps / 2


def _may_split(terms: int, precision: Precision) -> bool:
    return _is_16_bits(precision) and terms >= _FEWEST_TO_SPLIT


def _rounds_before_bias(a: Arguments, precision: Precision) -> bool:
    return _is_16_bits(precision) and getattr(a, "bias", None) is not None


def _may_transform(a: Arguments, precision: Precision) -> bool:
    """cuDNN has these algorithms for f32 and f16. They gain nothing on a kernel of one element."""
    is_dense = max(*a.stride, *a.dilation) == 1 and math.prod(a.weight.shape[2:]) > 1 and a.input.numel() > 0
    return is_dense and a.weight.is_floating_point() and precision.stored_largest in (_F16.max, _F32.max)


def operand_error(op: OpOverload, a: Arguments, precision: Precision) -> float:
    """For noisy runs: the same losses, as a relative change of each operand."""
    if op in _MATMULS:
        right = [value for value in vars(a).values() if isinstance(value, Tensor)][-1]
        return precision.stored_unit * _may_split(right.shape[-min(right.dim(), 2)], precision)
    if op is torch.ops.aten._scaled_mm.default:
        return FP8_SUM_UNIT * math.sqrt(a.self.shape[1])
    if op not in _CONVOLUTIONS:
        return 0.0
    tiled = _tile_error(a.weight.shape[1], precision) / 2 * _may_transform(a, precision)
    return max(tiled, precision.stored_unit * _rounds_before_bias(a, precision))


def _widen(bound: Tensor, result: Tensor, extra: Tensor) -> None:
    bound += torch.where(result.isfinite(), extra.nan_to_num(OPEN, OPEN), 0.0)


@RULES("mm bmm mv dot")
def _split(operation: Operation, bounds: list[Tensor], squares: list[Tensor]) -> None:
    precision, (result,) = operation.precision, operation.results
    if not operation.ledger.grants(SPLIT_K, _may_split(operation.arguments.self.shape[-1], precision)):
        return
    parts = _PARTS * torch.maximum(result.abs().nan_to_num_(0.0, 0.0), squares[0].sqrt())
    _widen(bounds[0], result, parts * precision.stored_unit + _PARTS * precision.stored_smallest)
    if result.is_floating_point() and any_of(large := parts > precision.stored_largest):
        # A part overflows only if the terms of its sign do.
        (gross,) = operation.rerun({key: factor.abs() for key, factor in operation.operands.items()})
        above, below = (large & ((gross + sign * result) / 2 > precision.stored_largest) for sign in (1, -1))
        found = above * ESCAPES[math.inf] | below * ESCAPES[-math.inf] | (above & below) * ESCAPES[math.nan]
        operation.escape(0, found)


@RULES(_CONVOLUTIONS.keys)
def _convolution(operation: Operation, bounds: list[Tensor], squares: list[Tensor]) -> None:
    a, precision, grants = operation.arguments, operation.precision, operation.ledger.grants
    if grants(BIAS_AFTER_ROUNDING, _rounds_before_bias(a, precision)):
        (result,) = operation.results
        unbiased = result - a.bias.view(-1, *[1] * (result.dim() - 2))
        _widen(bounds[0], result, unbiased.abs() * precision.stored_unit + precision.stored_smallest)
        for sign in (1, -1) if result.is_floating_point() else ():
            overflows = result.isfinite() & (sign * unbiased + bounds[0] > precision.stored_largest)
            operation.escape(0, overflows * ESCAPES[sign * math.inf])
    if not grants(TRANSFORMED_CONVOLUTION, _may_transform(a, precision)):
        return
    for position, image, kernel, terms, combine in _products(operation):
        result = operation.results[position]
        (pixels, bad_image), (taps, bad_kernel) = _planes(operation, image), _planes(operation, kernel)
        size = combine(pixels.amax(-1).square(), taps.square().sum(-1)).sqrt()
        # A sum is NaN if any of its terms is, so this marks the planes that a bad one feeds.
        spoilt = combine(*(torch.where(bad, math.nan, 1.0).double() for bad in (bad_image, bad_kernel))).isnan()
        planes = (..., *[None] * (result.dim() - 2))
        _widen(bounds[position], result, (size * _tile_error(terms, precision))[planes])
        spoilt |= size * _SPECTRUM_GAIN > _F32.max
        operation.let_escape(TRANSFORMED_CONVOLUTION, position, spoilt[planes].expand(result.shape))


def _tile_error(terms: int, precision: Precision) -> float:
    """The transforms round their results, and so does the sum of that many transformed tiles."""
    return _ERROR_GAIN * (2 * precision.sum_unit + precision.fine_unit * (4 + math.sqrt(terms)))


def _planes(operation: Operation, name: str) -> tuple[Tensor, Tensor]:
    """By the operand's first two dimensions: the sizes of the values there, and whether a transform may lose them."""
    values = operation.operands[name, 0]
    sizes = values.abs() + operation.bounds.get((name, 0), 0.0)
    bad = ~(sizes * _VALUE_GAIN <= operation.precision.largest)
    if (escapes := operation.escapes.get((name, 0))) is not None:
        bad |= escapes.bool()
    return sizes.masked_fill_(~values.isfinite(), 0.0).flatten(2), bad.flatten(2).any(-1)


def _products(operation: Operation) -> Iterator[tuple[int, str, str, int, Callable[[Tensor, Tensor], Tensor]]]:
    """Each result that is a convolution: its position, its image and kernel, and the length of its sum over planes.

    Last comes that sum itself, as a function of one number for each plane of the two.
    """
    a = operation.arguments

    def to_rows(images: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("ngc,gkc->ngk", _grouped(images, 1), _grouped(weights, 0)).flatten(1)

    def to_columns(images: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("ngk,gkc->ngc", _grouped(images, 1), _grouped(weights, 0)).flatten(1)

    def over_batch(images: Tensor, gradients: Tensor) -> Tensor:
        rows, columns = (images, gradients) if a.transposed else (gradients, images)
        return torch.einsum("ngk,ngc->gkc", _grouped(rows, 1), _grouped(columns, 1)).flatten(0, 1)

    def _grouped(tensor: Tensor, dim: int) -> Tensor:
        return tensor.unflatten(dim, (a.groups, -1))

    forward, backward = (to_columns, to_rows) if a.transposed else (to_rows, to_columns)
    if not hasattr(a, "grad_output"):
        yield 0, "input", "weight", a.input.shape[1] // a.groups, forward
        return
    has_input, has_weight, _ = (gradient is not None for gradient in operation.returned)
    if has_input:
        yield 0, "grad_output", "weight", a.grad_output.shape[1] // a.groups, backward
    if has_weight:
        yield int(has_input), "input", "grad_output", len(a.input), over_batch
