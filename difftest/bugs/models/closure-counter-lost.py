"""A write to a closed-over dict is lost when made by a method of an object that forward creates."""

# /// bug
# title = "A write to a closed-over dict is lost"
# backends = ["inductor"]
# mode = "eval"
# verdict = "mismatch"
# symptom = "values"
# stage = "dynamo"
# guilty = "Dynamo's side effects, for a method of an object that forward creates"
# versions = { torch = "2.13.0" }
# upstream = "https://github.com/pytorch/pytorch/issues/197896"
# ///

import torch


def make_ticker():
    steps = {"count": 1}

    class Ticker:
        def tick(self):
            steps["count"] += 1

    return Ticker, steps


Ticker, steps = make_ticker()


class Model(torch.nn.Module):
    def forward(self, x):
        Ticker().tick()
        return x * steps["count"]


def get_init_inputs():
    return []


def get_inputs():
    return get_calls()[0]


def get_calls():
    return [[torch.randn(4)] for _ in range(3)]
