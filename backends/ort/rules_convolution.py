"""The gradients of a convolution, which are convolutions themselves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rules import per_axis, rewrites, widened

aten = torch.ops.aten


@rewrites(aten.convolution_backward.default, "forward convolutions")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    axes = weight.dim() - 2
    stride, padding, dilation = (per_axis(values, axes) for values in (stride, padding, dilation))
    zeros = [0] * axes

    def for_input() -> Tensor:
        if transposed:
            full = aten.convolution(grad, weight, None, stride, padding, dilation, False, zeros, groups)
            return _cropped(full, x.shape[2:])
        # The last positions, which no window reached because the stride stepped past the end.
        unreached = [
            (size + 2 * p - d * (k - 1) - 1) % s
            for size, k, s, p, d in zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        ]
        return aten.convolution(grad, weight, None, stride, padding, dilation, True, unreached, groups)

    def for_weight() -> Tensor:
        # One tensor slides over the other, and the batch is what gets summed: it takes the place of the channels.
        image, kernel = (grad, x) if transposed else (x, grad)
        batch, channels, *sizes = image.shape
        image = image.reshape(batch, groups, channels // groups, *sizes).transpose(0, 2)
        image = image.reshape(channels // groups, groups * batch, *sizes)
        full = aten.convolution(image, kernel.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups)
        return _cropped(full, weight.shape[2:]).transpose(0, 1)

    empty = grad.numel() == 0 or x.numel() == 0
    return (
        (torch.zeros_like(x) if empty else for_input()) if wanted[0] else None,
        (torch.zeros_like(weight) if empty else for_weight()) if wanted[1] else None,
        widened(grad).sum([0, *range(2, grad.dim())]).to(grad.dtype) if wanted[2] else None,
    )


def _cropped(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    for dim, size in enumerate(sizes, 2):
        if tensor.shape[dim] != size:
            tensor = aten.slice(tensor, dim, 0, size)
    return tensor
