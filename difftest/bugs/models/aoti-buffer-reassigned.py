"""An AOTInductor package forgets a one-element buffer that forward reassigns."""

# /// bug
# title = "A package forgets a one-element buffer that `forward` reassigns"
# backends = ["aoti"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "graph-pass"
# guilty = "AOTInductor's handling of a small buffer"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/165444"
# ///

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.ones(1))

    def forward(self, x):
        self.steps = self.steps + 1
        return x * self.steps


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    return [[torch.randn(5)] for _ in range(3)]
