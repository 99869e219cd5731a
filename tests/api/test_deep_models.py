"""A backend that returns zeros fails on deep models, through the workers, and Inductor passes."""

import pytest
import torch
from torch.nn import functional

from difftest.api import Checker, Divergence, InconclusiveWarning, NothingCompared

ZEROS = "compile:planted:zeros"
SIX_BLOCKS = "\n".join(
    [
        "x0 = T([8, 64], f32)",
        *(f"w{n} = T([64, 64], f32)" for n in range(6)),
        *(
            f"a{n} = aten.mm.default(x{n}, w{n})\n"
            f"n{n}, m{n}, s{n} = aten.native_layer_norm.default(a{n}, [64], None, None, 1e-05)\n"
            f"x{n + 1} = aten.relu.default(n{n})"
            for n in range(6)
        ),
        "return x6",
    ]
)
LOOSE = "x = T([64], f32)\na = aten.add.Tensor(x, 1e9)\nr = aten.sub.Tensor(a, 1e9)\nreturn r\n"


def llama(width=32, heads=2, length=8, words=50):
    """Two layers, with RMS norms, rotary positions, causal attention and a gated MLP."""
    torch.manual_seed(0)
    table, head = torch.randn(words, width), torch.randn(words, width) / width**0.5
    layers = [[torch.randn(width, width) / width**0.5 for _ in range(7)] for _ in range(2)]
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, width // heads // 2)).repeat(1, 2)

    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(tokens):
        x = functional.embedding(tokens, table)
        for *projections, out, gate, up, down in layers:
            q, k, v = (functional.linear(norm(x), w).view(1, length, heads, -1).transpose(1, 2) for w in projections)
            mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            x = x + functional.linear(mixed.transpose(1, 2).reshape(x.shape), out)
            x = x + functional.linear(functional.silu(norm(x) @ gate) * (norm(x) @ up), down)
        return functional.linear(norm(x), head)

    return forward, torch.randint(words, (1, length))


@pytest.fixture(scope="module")
def checker(cli):
    with Checker(["inductor", ZEROS], device="cpu", values="normal", fail_on="mismatch") as warm:
        yield warm


@pytest.mark.parametrize("model", ["six blocks", "llama"])
def test_zeros_fail_and_inductor_passes(checker, monkeypatch, model):
    def check():
        return checker.check_function(*llama()) if model == "llama" else checker.check_program(SIX_BLOCKS)

    run, results = checker._run, []
    monkeypatch.setattr(checker, "_run", lambda *arguments: results.extend(run(*arguments)) or results)
    with pytest.raises(Divergence):
        check()
    assert {r.backend: r.verdict for r in results} == {"eager": "match", "inductor": "match", ZEROS: "mismatch"}
    assert {r.constrained for r in results} == {1}


def test_an_inconclusive_check_is_never_silent(cli):
    with Checker("eager", device="cpu", values="normal") as checker:
        with pytest.raises(NothingCompared, match="inconclusive on eager"):
            checker.check_program(LOOSE)
        with pytest.warns(InconclusiveWarning, match="output 0 could be grossly wrong"):
            results = checker.check_program(f"Program: loose\n{LOOSE}Program: tight\n{SIX_BLOCKS}")
    assert sorted((r.verdict, r.constrained) for r in results) == [("inconclusive", 0), ("match", 1)]
