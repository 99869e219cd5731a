"""Operators that read or write at positions given by a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difftest.backend import Declined

from .rules import rewrites, widened

aten = torch.ops.aten

_BILINEAR = 0
_ZEROS, _BORDER = 0, 1


@rewrites(aten.max_pool2d_with_indices_backward.default, "scatter_add")
def max_pool2d_backward(
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    terms = widened(grad).flatten(-2)
    planes = terms.new_zeros([*x.shape[:-2], x.shape[-2] * x.shape[-1]])
    return planes.scatter_add(-1, indices.flatten(-2), terms).reshape(x.shape).to(grad.dtype)


@rewrites(aten._index_put_impl_.default, "index_put_")
def index_put_impl(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool) -> Tensor:
    return aten.index_put_(x, indices, values, accumulate)


@rewrites(aten._embedding_bag_per_sample_weights_backward.default, "gathers and a dot product")
def per_sample_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding_idx: int
) -> Tensor:
    count = indices.shape[0]
    if count == 0:
        return grad.new_zeros([0])
    if bags.numel() == 0:
        # The forward op's fast path leaves this out. A sample's bag is the last that starts at or before it.
        starts = offsets.new_zeros([count + 1]).scatter_add(0, offsets.long(), torch.ones_like(offsets))
        bags = starts[:count].cumsum(0) - 1
    dots = (widened(grad).index_select(0, bags) * widened(table.index_select(0, indices))).sum(1)
    return (dots.masked_fill(indices == padding_idx, 0) if padding_idx >= 0 else dots).to(grad.dtype)


@rewrites(aten.grid_sampler_2d_backward.default, "gathers and scatter_add")
def grid_sampler_2d_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    if mode != _BILINEAR or padding not in (_ZEROS, _BORDER):
        raise Declined("difftest rewrites grid_sampler_2d_backward only for bilinear mode with zero or border padding")
    height, width = x.shape[2:]
    planes, terms = widened(x).flatten(2), widened(grad).flatten(2)
    points = widened(grid).flatten(1, 2).unsqueeze(1)
    column, column_slope = _pixel(points[..., 0], width, padding, align_corners)
    row, row_slope = _pixel(points[..., 1], height, padding, align_corners)
    left, top = column.floor(), row.floor()
    east, south = column - left, row - top
    for_input = torch.zeros_like(planes)
    corners = []
    for r, row_weight in ((top, 1 - south), (top + 1, south)):
        for c, column_weight in ((left, 1 - east), (left + 1, east)):
            outside = ~((r >= 0) & (r < height) & (c >= 0) & (c < width))
            index = (r.masked_fill(outside, 0).long() * width + c.masked_fill(outside, 0).long()).expand(terms.shape)
            corners.append(planes.gather(2, index).masked_fill(outside, 0))
            if wanted[0]:
                shares = (terms * (row_weight * column_weight)).masked_fill(outside, 0)
                for_input = for_input.scatter_add(2, index, shares)
    nw, ne, sw, se = corners
    along_row = (((ne - nw) * (1 - south) + (se - sw) * south) * terms).sum(1, keepdim=True) * column_slope
    along_column = (((sw - nw) * (1 - east) + (se - ne) * east) * terms).sum(1, keepdim=True) * row_slope
    for_grid = torch.stack([along_row, along_column], -1).reshape(grid.shape).to(grid.dtype)
    # ATen computes the grid's gradient whatever the mask says.
    return for_input.reshape(x.shape).to(x.dtype) if wanted[0] else None, for_grid


def _pixel(coordinate: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor | float]:
    """A coordinate in [-1, 1] as a position in pixels, and the derivative of that."""
    slope = (size - 1) / 2 if align_corners else size / 2
    position = (coordinate + 1) * slope if align_corners else (coordinate + 1) * slope - 0.5
    if padding == _ZEROS:
        return position, slope
    clipped = (position <= 0) | (position >= size - 1)
    return position.clamp(0, size - 1), torch.full_like(position, slope).masked_fill(clipped, 0)
