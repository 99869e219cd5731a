"""The gradients of average pooling and upsampling.

Along each axis, an output of the forward op is a weighted sum of a few inputs: its taps. The gradient of an input is
the sum over the taps that read it. That is a gather, so no two threads add to one element, and a NaN or an infinity
reaches only the inputs that it should. A dense matrix would spread it over the whole row, as 0 * inf.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .rules import per_axis, rewrites, widened

aten = torch.ops.aten

Tap = tuple[int, int, float]  # output position, input position, weight

_INTO = "gathers and sums"


@rewrites(aten.avg_pool2d_backward.default, _INTO)
def avg_pool2d_backward(
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    def taps(outputs: int, size: int, k: int, s: int, p: int) -> Iterator[Tap]:
        for output in range(outputs):
            start = output * s - p
            stop = min(start + k, size + p)
            inside = range(max(start, 0), min(stop, size))
            count = 1 if divisor else stop - start if count_include_pad else len(inside)
            yield from ((output, position, 1 / count) for position in inside)

    geometry = (per_axis(values, 2) for values in (kernel, stride or kernel, padding))
    axes = [taps(*axis) for axis in zip(grad.shape[-2:], x.shape[-2:], *geometry, strict=True)]
    return _spread(widened(grad) / divisor if divisor else grad, x.shape[-2:], axes).to(grad.dtype)


@rewrites(aten._adaptive_avg_pool2d_backward.default, _INTO)
def adaptive_avg_pool2d_backward(grad: Tensor, x: Tensor) -> Tensor:
    def taps(outputs: int, size: int) -> Iterator[Tap]:
        for output in range(outputs):
            window = range(output * size // outputs, -(-(output + 1) * size // outputs))
            yield from ((output, position, 1 / len(window)) for position in window)

    return _spread(grad, x.shape[-2:], map(taps, grad.shape[-2:], x.shape[-2:]))


@rewrites(aten.upsample_nearest2d_backward.default, _INTO)
def upsample_nearest2d_backward(
    grad: Tensor, output_size: Sequence[int], input_size: Sequence[int], *scales: float | None
) -> Tensor:
    def taps(outputs: int, size: int, scale: float | None) -> Iterator[Tap]:
        # ATen picks the neighbour in float32 whatever the dtype, and ignores the scale at these two ratios.
        given = scale and scale > 0 and outputs not in (size, 2 * size)
        step = np.float32(1 / scale) if scale and given else np.float32(size) / np.float32(outputs)
        return ((output, min(int(np.float32(output) * step), size - 1), 1.0) for output in range(outputs))

    return _spread(grad, input_size[2:], map(taps, output_size, input_size[2:], scales))


@rewrites(aten.upsample_bilinear2d_backward.default, _INTO)
def upsample_bilinear2d_backward(
    grad: Tensor, output_size: Sequence[int], input_size: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    def taps(outputs: int, size: int, scale: float | None) -> Iterator[Tap]:
        for output in range(outputs):
            if outputs == size:
                source = float(output)
            elif align_corners:
                source = (size - 1) / (outputs - 1) * output if outputs > 1 else 0.0
            else:
                source = max((1 / scale if scale and scale > 0 else size / outputs) * (output + 0.5) - 0.5, 0.0)
            low = min(math.floor(source), size - 1)
            share = min(source - low, 1.0)
            # A tap of weight zero stays: ATen multiplies by it too.
            yield output, low, 1 - share
            yield output, low if outputs == size else min(low + 1, size - 1), share

    return _spread(grad, input_size[2:], map(taps, output_size, input_size[2:], scales))


def _spread(grad: Tensor, sizes: Sequence[int], axes: Iterable[Iterable[Tap]]) -> Tensor:
    """Send the gradient back along the taps of the last axes, which have these sizes in the input."""
    if grad.numel() == 0:
        return grad.new_zeros([*grad.shape[: -len(sizes)], *sizes])
    result = widened(grad)
    for dim, (size, taps) in enumerate(zip(sizes, axes, strict=True), grad.dim() - len(sizes)):
        result = _spread_axis(result, dim, size, taps)
    return result.to(grad.dtype)


def _spread_axis(grad: Tensor, dim: int, size: int, taps: Iterable[Tap]) -> Tensor:
    readers: list[list[tuple[int, float]]] = [[] for _ in range(size)]
    for output, position, weight in taps:
        readers[position].append((output, weight))
    depth = max(1, *map(len, readers))
    before, after = grad.shape[:dim], grad.shape[dim + 1 :]
    # An input with fewer readers than the others makes up the number from an added slice of zeros.
    filler = (grad.shape[dim], 1.0)
    if any(len(row) < depth for row in readers):
        grad = aten.constant_pad_nd(grad, [0, 0] * len(after) + [0, 1])
    outputs, weights = zip(*(row[n] if n < len(row) else filler for n in range(depth) for row in readers), strict=True)
    terms = grad.index_select(dim, torch.tensor(outputs, device=grad.device))
    if any(weight != 1 for weight in weights):
        factors = torch.tensor(weights, dtype=grad.dtype, device=grad.device)
        terms = terms * factors.reshape(-1, *[1] * len(after))
    return terms if depth == 1 else terms.reshape(*before, depth, size, *after).sum(dim)
