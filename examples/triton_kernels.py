"""A Triton kernel of your own, checked against eager:

    difftest run --backends kernels:examples/triton_kernels.py --op aten.silu.default --traces traces/synthetic.csv

Without a GPU it runs under Triton's interpreter.
"""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def silu_kernel(source: Any, target: Any, count: Any, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(source + offsets, mask=inside).to(tl.float32)
    tl.store(target + offsets, x / (1 + tl.exp(-x)), mask=inside)


def silu(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    result = torch.zeros_like(x)
    silu_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), BLOCK)
    return result


KERNELS = {"aten.silu.default": silu}
