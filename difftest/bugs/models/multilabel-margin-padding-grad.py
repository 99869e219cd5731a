"""multilabel_margin_loss mishandles the -1 padding of its target."""

# /// bug
# title = "`multilabel_margin_loss` has the wrong gradient for a padded target"
# backends = ["inductor"]
# mode = "train"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "the decomposition of aten.multilabel_margin_loss_forward.default"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/185464"
# ///

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def forward(self, x, labels):
        return F.multilabel_margin_loss(x, labels)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(2, 6, requires_grad=True), torch.tensor([[2, 0, -1, -1, -1, -1], [4, -1, -1, -1, -1, -1]])]
