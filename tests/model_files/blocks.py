"""Six blocks in bf16, deep enough that rounding hides one block's fault in the results."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, dropout, breaks):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
        self.drop, self.breaks = nn.Dropout(dropout), breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        hidden = self.act(self.up(self.norm(x)))
        return x + self.drop(self.down(hidden))


class Model(nn.Module):
    def __init__(self, dropout=0.0, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout, breaks).bfloat16() for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(24, 32).bfloat16().requires_grad_()]
