"""A Tensor method picked outside the graph is not guarded, so the second call repeats the first operator."""

# /// bug
# title = "A Tensor method that is passed in is not guarded"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "dynamo"
# guilty = "Dynamo's guards"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/197811"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, x, y, combine):
        return combine(x, y)


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    x, y = torch.randn(5), torch.randn(5)
    return [[x, y, torch.Tensor.__sub__], [x, y, torch.Tensor.__mul__]]
