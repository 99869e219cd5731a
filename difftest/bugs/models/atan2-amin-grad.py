"""The backward of amin compares a recomputed atan2 with the saved minimum, finds no match, and gives wrong gradients."""

# /// bug
# title = "The gradient of `amin` after `atan2` is wrong"
# backends = ["inductor"]
# mode = "train"
# verdict = "mismatch"
# symptom = "values"
# stage = "codegen"
# guilty = "the backward recomputes atan2, which no longer equals the saved minimum"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/186799"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, y, x):
        return torch.atan2(y, x).amin(1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(24, 5, requires_grad=True), torch.randn(24, 5, requires_grad=True)]
