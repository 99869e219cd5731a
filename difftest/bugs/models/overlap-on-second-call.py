"""A graph compiled for separate inputs is reused when the mutated input later overlaps the other."""

# /// bug
# title = "A graph for separate inputs is reused when they overlap"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "AOTAutograd's guards on aliased inputs"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/139789"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, dst, other):
        dst.add_(5)
        return dst * other


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    pool = torch.randn(12)
    return [[torch.randn(6), torch.randn(6)], [pool[:6], pool[3:9]]]
