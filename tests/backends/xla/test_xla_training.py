"""Gradients and constants on XLA: verdicts, blame and reproducers."""

import math
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from lab import check, investigate

from difftest.backend import Blame, in_eager
from difftest.inputs import draw, prepare
from difftest.inputs.training import cotangents
from difftest.program import parse_program
from difftest_backends.xla import decompositions
from difftest_backends.xla.rules import DERIVATIVES, RULES
from difftest_backends.xla.transfer import to_numpy

aten = torch.ops.aten
KINKS = "x = T([8], f32, values=[0.0, 3.0, -3.0, 1.0, 1.0, -1.0, 3.0, 0.5])"
TIED = "x = T([1, 2, 4], f32, values=[1, 1, 0, 0, 1, 0, 0, 0])"
PROGRAMS = {
    **{
        call: f"{KINKS}; r = aten.{call}; return r"
        for call in (
            "relu(x)",
            "abs(x)",
            "clamp(x, -1.0, 1.0)",
            "hardtanh(x)",
            "hardswish(x)",
            "hardsigmoid(x)",
            "leaky_relu(x)",
            "fmax(x, T([8], f32, values=[1.0]))",
            "pow.Tensor_Tensor(x, T([8], f32, values=[0.0, 2.0]))",
            "max(x)",
            "scatter.src(x, 0, T([2], i64, values=[1]), T([2], f32, values=[2.0]))",
        )
    },
    "pooling ties": f"{TIED}; r, i = aten.max_pool2d_with_indices(x, [2, 2]); return r, i",
    "norm at 0": f"{TIED}; r = aten.linalg_vector_norm(x, 2, [1]); return r",
    "an overflow in the other branch": "r = aten.elu(T([2], f32, values=[200.0, -1.0])); return r",
    "padding row": "r = aten.embedding(T([3, 2], f32), T([4], i64, values=[0, 1, 2, 2]), 1, True); return r",
    "detach": "x = T([4], f32); y = T([4], f32); d = aten.detach(x); e = aten.detach(y); "
    "p = aten.mul.Tensor(x, d); r = aten.mul.Tensor(p, e); return r",
    "statistics in f16": "x = T([3, 8], f16); r, m, s = aten.native_layer_norm(x, [8], None, None, 1e-5); "
    "return r, m, s",
    "running statistics": "x = T([4, 3], f32); m = T([3], f32); v = T([3], f32, values=[1.5]); "
    "r, a, b = aten.native_batch_norm(x, None, None, m, v, True, 0.1, 1e-5); s = aten.add.Tensor(r, m); return s, a, b",
    "a long sum in bf16": "r = aten.index_select(T([1], bf16), 0, T([3000], i64, values=[0])); return r",
    "complex": "x = T([3], c64); y = T([3], f32); p = aten.mul.Tensor(x, x); r = aten.mul.Tensor(p, y); return r",
    "write through a view": "x = T([3, 2], f32, stride=(5, 2), offset=3); y = T([2], f32); "
    "row = aten.select.int(x, 0, 1); aten.add_.Tensor(row, y); r = aten.sin(x); return r",
    "the gaps": "x = T([3], f32, stride=(3,), offset=2); r = aten.as_strided(x, [8], [1], 0); return r",
    "memory of a broadcast": "x = T([3, 4], f32, stride=(0, 1)); r = aten.as_strided(x, [3], [1], 1); return r",
    "padded": "r = aten.masked_select(T([4], f32), T([4], b8, values=[True, False])); return r",
    "constant": "x = T([2, 3], f32); w = T([3, 2], f32, constant=True); r = aten.mm(x, w); return r",
}
# Another backend may break a tie, or reach the zero, in another way.
LOOSE = ("pooling ties", "norm at 0")


def training(text):
    return "Mode: train\n" + text.replace("; ", "\n")


def run_here(script, inputs):
    scope = {"np": np, "inf": math.inf, "nan": math.nan}
    exec("\n".join([*script.imports, script.body]), scope)
    return scope["run"]([to_numpy(x) for x in inputs] if script.arrays == "numpy" else inputs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_eagers(xla, name):
    outcome = check(xla, training(PROGRAMS[name]))
    assert outcome.verdict == ("inconclusive" if name in LOOSE else "match"), outcome.reason


@pytest.mark.parametrize("name", LOOSE)
def test_gradients_that_the_oracle_leaves_open_are_eagers_too(xla, name):
    program = prepare(parse_program(training(PROGRAMS[name])), "cpu").program
    inputs = draw(program)
    inputs += cotangents(program, inputs, "cpu")
    compiled = xla.compile(program, inputs)
    actual = compiled.fetch(compiled.run(compiled.load(inputs)), inputs)
    torch.testing.assert_close(list(actual), in_eager(program, "cpu").run(inputs))


@pytest.mark.parametrize("name", ["pooling ties", "detach", "complex", "write through a view", "padded", "constant"])
def test_a_script_gives_the_outputs_and_then_the_gradients(xla, monkeypatch, name):
    monkeypatch.setattr("difftest_backends.xla.triage.jax_script._hlo", lambda *_: {})
    program = prepare(parse_program(training(PROGRAMS[name])), "cpu").program
    inputs = draw(program)
    inputs += cotangents(program, inputs, "cpu")
    actual = run_here(xla.script(program, inputs, Blame()), inputs)
    for got, wanted in zip(actual, in_eager(program, "cpu").run(inputs), strict=True):
        np.testing.assert_allclose(got, 0 if wanted is None else to_numpy(wanted), rtol=1e-5)


@pytest.mark.parametrize(
    ("calls", "verdict", "words"),
    [
        ("r = aten.scatter_reduce.two(x, 0, T([4], i64, values=[1]), x, 'prod')", "unsupported", "scatter_mul"),
        ("r = aten.neg(x); d = aten.detach(r); aten.mul_.Tensor(d, 2)", "skipped", "a detached tensor shares"),
        ("y = aten.slice.Tensor(x, 0, 0, 2); r = aten.as_strided(y, [4], [1])", "skipped", "outside a view"),
    ],
)
def test_what_jax_cannot_differentiate(xla, calls, verdict, words):
    outcome = check(xla, training(f"x = T([4], f32); {calls}; return r"))
    assert outcome.verdict == verdict and words in outcome.reason


def test_our_wrong_derivative_is_named_as_ours(xla, monkeypatch):
    monkeypatch.setitem(DERIVATIVES, aten.tanh.default, lambda site, x: jnp.sin(x))
    blame, lab = investigate(xla, training("y = aten.abs(T([8], f32)); z = aten.tanh(y); r = aten.exp(z); return r"))
    assert lab.result.subject == {"role": "gradient", "position": 0}
    assert (blame.stage, blame.culprit) == ("difftest", "our rule for aten.tanh.default")


def test_torch_is_blamed_for_a_decompositions_values_and_not_for_its_derivative(xla, monkeypatch):
    op, text = aten.deg2rad.default, training("r = aten.deg2rad(T([8], f32)); s = aten.hardswish(r); return r, s")
    right = decompositions.from_torch(op)
    for wrong, stage in ((lambda x: right(x).detach(), "difftest"), (lambda x: right(x) + 1, "decomposition")):
        monkeypatch.setattr(
            sys.modules["difftest_backends.xla.decompose"],
            "from_torch",
            lambda each, wrong=wrong: wrong if each is op else decompositions.from_torch(each),
        )
        blame, lab = investigate(xla, text)
        assert blame.stage == stage and "deg2rad" in blame.culprit
    actual = run_here(xla.script(lab.program, lab.inputs(), blame), lab.inputs())
    torch.testing.assert_close(actual, in_eager(lab.program, "cpu").run(lab.inputs()))


def test_a_constant_is_folded(xla):
    text = "x = T([2], f32)\nw = T([2], f32, values=[1.5, 2.5], stride=(2,), constant=True)\n"
    text += "n = aten.neg(w)\nr = aten.mul.Tensor(x, n)\nreturn r"
    program = parse_program(text)
    code = xla.compile(program, draw(program)).code
    assert "constant({-1.5, -2.5})" in code and "negate" not in code
    assert check(xla, text).verdict == "match"


def test_blame_keeps_a_constant_constant(xla):
    text = "x = T([8], f32, values=[2e38])\nw = T([8], f32, values=[3e38], constant=True)\n"
    text += "r = aten.div.Tensor(x, w)\nreturn r"
    assert check(xla, text.replace(", constant=True", "")).verdict == "match"
    assert investigate(xla, text)[0].detail.startswith("XLA's pass ")


def test_a_derivative_needs_a_rule_or_a_decomposition():
    assert [op for op in DERIVATIVES if op not in RULES and decompositions.from_torch(op) is None] == []
