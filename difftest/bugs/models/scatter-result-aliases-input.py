"""A slice_scatter result that is copied back to the input is returned as the input itself."""

# /// bug
# title = "A `slice_scatter` that is copied back returns the input itself"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "aliasing"
# stage = "graph-pass"
# guilty = "reinplacing"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/195451"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, cache, row):
        fresh = torch.slice_scatter(cache, row, 0, 1, 2)
        cache.copy_(fresh)
        return fresh


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(4, 3), torch.randn(1, 3)]
