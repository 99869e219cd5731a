"""Matrix products."""

import torch
from torch import Tensor

from difftest.backend import Declined

from .rules import rewrites

aten = torch.ops.aten


@rewrites(aten._scaled_mm.default, "casts and a matmul in f32")
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    if scale_a.dim() == 2 and scale_a.shape[1] > 1:
        raise Declined("difftest's rewrite of aten._scaled_mm.default does not take scales by block")
    result, dtype = (a.float() @ b.float()) * scale_a * scale_b, dtype or a.dtype
    if bias is not None:
        result = result + bias.float()
    if scale is not None and dtype.itemsize == 1:
        result = result / scale if a.is_cpu else result * scale  # as eager's kernels do
    return result.to(dtype)
