"""The interpreter of lowered loops must agree with eager, or it would blame a lowering that is right."""

import pytest
import torch
from torch._inductor import lowering
from torch._inductor.ir import Pointwise
from torch.nn import functional

from difftest.backend import OutOfBounds
from difftest_backends.inductor.interpreter import interpreting
from difftest_backends.inductor.switches import switched


def interpreted(function, *inputs, dynamic=False):
    torch._dynamo.reset()
    with switched(), interpreting():
        return torch.compile(function, fullgraph=True, dynamic=dynamic)(*inputs)


def arithmetic(x, index):
    return x.half().sigmoid(), x % 0.3, index // -2, index.fmod(-2), torch.where(x > 0, x, 2.0), x.to(torch.int8)


def reductions(x, index):
    return x.sum(0), x.amax(), x.t().argmin(), x.argmax(1), (x > 2).any(1), x.var(1), x.softmax(1)


def addressing(x, index):
    padded = functional.pad(x, (1, 2), value=3.0)
    return padded, x[index], x.index_add(0, index, x[:4]), torch.cat([x.sum(1), x.sum(0)]), x.t().reshape(-1).flip(0)


def writing(x, index):
    before = x * 2
    x[1:3].add_(1)
    return before, x.t()


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [(arithmetic, False), (reductions, False), (addressing, False), (addressing, True), (writing, False)],
)
def test_it_agrees_with_eager(function, dynamic):
    x, index = torch.randn(9, 20, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 0, 3, 7])
    own = x.clone()
    torch.testing.assert_close((interpreted(function, own, index, dynamic=dynamic), own), (function(x, index), x))


def test_it_notices_a_read_past_the_end(monkeypatch):
    def shifted(x):
        load = x.make_loader()
        return Pointwise.create(
            device=x.get_device(), dtype=x.get_dtype(), inner_fn=lambda at: load([at[0] + 1]), ranges=x.get_size()
        )

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.sin.default, shifted)
    with pytest.raises(OutOfBounds):
        interpreted(lambda x: x.sin(), torch.ones(8))
