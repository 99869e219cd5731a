"""The backward recomputes a value from a buffer that the forward has since updated, so the gradient uses the new contents."""

# /// bug
# title = "The backward reads a buffer that the forward has since updated"
# backends = ["inductor"]
# mode = "train"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "the partitioner recomputes from a mutated input"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/pull/197039"
# ///

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.rand(8) * 4)

    def forward(self, x):
        out = x * (self.level + 1)
        with torch.no_grad():
            self.level.lerp_(x.abs().mean(0), 0.5)
        return out


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(4, 8, requires_grad=True)]
