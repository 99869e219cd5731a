"""Attention with softmax over the query axis is fused as if the softmax were over the key axis."""

# /// bug
# title = "A softmax over the queries is fused as one over the keys"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "graph-pass"
# guilty = "the attention patterns do not check the axis"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/196468"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        scores = (q @ k.transpose(-2, -1)) / 4.0
        return scores.softmax(dim=-2) @ v


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(2, 3, 6, 16) for _ in range(3)]
