"""round(size, -1) does nothing once a second shape has made the size symbolic."""

# /// bug
# title = "`round(size, -1)` does nothing to a symbolic size"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "dynamo"
# guilty = "rounding of a symbolic integer"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/198064"
# ///

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x / round(x.shape[0], -1)


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    return [[torch.randn(rows, 3)] for rows in (12, 17, 33)]
