"""A Python float that feeds both a product and a Huber threshold keeps its second value in the threshold on later calls."""

# /// bug
# title = "A Python float keeps an earlier value on later calls"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "a float that is made a tensor in one use is not guarded in another"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/197889"
# ///

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def forward(self, x, target, scale):
        return F.huber_loss(x * scale, target, reduction="none", delta=scale + 0.1)


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    x, target = torch.randn(4, 6) * 3, torch.randn(4, 6)
    return [[x, target, scale] for scale in (0.3, 0.6, 1.2, 2.4)]
