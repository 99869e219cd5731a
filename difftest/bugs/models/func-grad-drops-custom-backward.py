"""Under torch.func.grad the backward of a custom Function is ignored, so a straight-through estimator gives zero."""

# /// bug
# title = "`torch.func.grad` ignores a custom backward"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "dynamo"
# guilty = "Dynamo's tracing of autograd.Function"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/193279"
# ///

import torch


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.0


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.func.grad(lambda t: (RoundThrough.apply(t) * 3).sum())(x)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(12) * 4]
