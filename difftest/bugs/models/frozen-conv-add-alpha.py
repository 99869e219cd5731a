"""Folding a constant into a frozen convolution drops the alpha of the add."""

# /// bug
# title = "Folding an `add` into a frozen convolution drops `alpha`"
# backends = ["inductor+freezing"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "graph-pass"
# guilty = "binary folding"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/122382"
# ///

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)
        self.shift = torch.nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return torch.add(self.conv(x), self.shift, alpha=0.25)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(2, 3, 8, 8)]
