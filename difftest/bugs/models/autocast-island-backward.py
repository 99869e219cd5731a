"""When autocast is entered outside the compiled graph, the backward of an f32 island inside it runs in bf16."""

# /// bug
# title = "The backward of an f32 part inside autocast runs in bf16"
# backends = ["inductor"]
# mode = "train"
# verdict = "mismatch"
# symptom = "values"
# stage = "aot-autograd"
# guilty = "AOTAutograd traces the backward under the outer autocast"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/179804"
# ///

import torch


class ExactHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(32, 16)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.proj(x)


@torch.compiler.disable(recursive=False)  # Stands for the training loop: not compiled itself, but its callee is.
def mixed_precision(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        return module(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.exact_head = ExactHead()

    def forward(self, x):
        return mixed_precision(self.exact_head, x)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(8, 32, requires_grad=True)]
