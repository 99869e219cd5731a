"""For --setup: a lowering of mean that divides by the size which it was compiled for."""

import math

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V


def mean(x, axis=None, keepdim=False, *, dtype=None):
    sizes = [x.get_size()[dim] for dim in axis or range(len(x.get_size()))]
    count = math.prod(
        int(size.xreplace(V.graph.sizevars.backed_var_to_val)) for size in map(lowering.sympy.sympify, sizes)
    )
    return lowering.lowerings[torch.ops.aten.mul.Tensor](lowering.sum_(x, axis, keepdim), 1 / count)


for overload in (torch.ops.aten.mean.dim, torch.ops.aten.mean.default):
    lowering.lowerings[overload] = mean
