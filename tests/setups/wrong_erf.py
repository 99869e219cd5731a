"""Scales every erf by 0.9 as it is lowered."""

import torch
from torch._inductor import lowering

aten = torch.ops.aten
erf = lowering.lowerings[aten.erf.default]
lowering.lowerings[aten.erf.default] = lambda x: lowering.lowerings[aten.mul.Tensor](erf(x), 0.9)
