"""An in-place write through the result of an inactive dropout does not reach the input."""

# /// bug
# title = "A write through an inactive dropout does not reach the input"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "the decomposition of dropout copies, where eager returns its input"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/195422"
# ///

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.Dropout(0.2)

    def forward(self, x):
        h = self.drop(x)
        h.mul_(3)
        return h + x


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(3, 5)]
