"""Each stage is named for a real or a planted fault in it."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import onnxscript
import pytest
import torch
from lab import investigate
from onnx.reference.ops.op_average_pool import AveragePool_19
from onnx.reference.ops.op_neg import Neg
from torch.onnx._internal.exporter import _dispatching

from difftest.backend import Target
from difftest_backends.ort import OnnxRuntime, binding, caches, mutation, session
from difftest_backends.ort.rules import RULES

aten = torch.ops.aten
op = onnxscript.opset18

_KNOWN = (Path(__file__).parents[2] / "programs" / "wrong-onnxruntime.prog").read_text()
AVG_POOL, AMAX = ("Program:" + text for text in _KNOWN.split("Program:")[1:])
NEGATED_AMAX = "x = T([4], f32, values=[1.0, nan, 3.0, 2.0]); n = aten.neg.default(x); r = aten.amax.default(n, [0])"
CHAIN = "x = T([8], f32); a = aten.tanh.default(x); b = aten.cos.default(a); r = aten.exp.default(b)"


def seen_in(library, *versions):
    installed = ".".join(library.__version__.split(".")[:2])
    return pytest.mark.skipif(installed not in versions, reason=f"seen in {library.__name__} {', '.join(versions)}")


def blamed(text, **target):
    text = text if text.startswith("Program:") else text.replace("; ", "\n") + "\nreturn r"
    return investigate(OnnxRuntime(Target(**target)), text)[0]


def translate_cos_as(monkeypatch, function):
    dispatch = _dispatching.dispatch
    monkeypatch.setattr(
        _dispatching,
        "dispatch",
        lambda node, registry: (function, "") if node.target is aten.cos.default else dispatch(node, registry),
    )


def refuse(*args, **kwargs):
    raise NotImplementedError


def test_a_wrong_rewrite_is_ours(monkeypatch):
    rule = RULES[aten.silu_backward.default]
    monkeypatch.setitem(RULES, aten.silu_backward.default, replace(rule, function=lambda grad, x: grad * x.sigmoid()))
    blame = blamed(
        "g = T([1, 1, 2, 2], f32); x = T([1, 1, 4, 4], f32); p = aten._adaptive_avg_pool2d_backward.default(g, x); "
        "r = aten.silu_backward.default(p, x)"
    )
    assert (blame.stage, blame.project) == ("difftest", "difftest")
    assert "difftest's own" in blame.detail and "rewrite of aten.silu_backward.default" in blame.detail


def test_a_lost_write_is_ours(monkeypatch):
    monkeypatch.setattr(mutation, "_base", lambda node: node)
    blame = blamed(
        "x = T([4, 2], f32); v = aten.select.int(x, 0, 1); w = aten.neg_.default(v); r = aten.exp.default(w)"
    )
    assert blame.stage == "difftest" and "writes to inputs" in blame.detail


def test_a_wrong_binding_is_ours(monkeypatch):
    load = binding.Binder.load
    monkeypatch.setattr(binding.Binder, "load", lambda self, inputs: load(self, [x.flip(0) for x in inputs]))
    blame = blamed(CHAIN)
    assert blame.stage == "difftest" and "I/O binding" in blame.detail


@pytest.mark.parametrize(
    ("function", "how"),
    [
        (lambda x: op.Sin(x), ""),
        (lambda x: 1 // 0, " raises"),
        (lambda x: op.Add(x, op.Cast(x, to=7)), " makes an invalid model"),
    ],
    ids=["wrong", "raises", "ill-typed"],
)
def test_a_bad_translation_is_found_in_a_chain(monkeypatch, function, how):
    translate_cos_as(monkeypatch, function)
    blame = blamed(CHAIN)
    assert (blame.stage, blame.project) == ("exporter", "pytorch-onnx")
    assert blame.culprit == "the translation of aten.cos.default to ONNX"
    assert blame.detail.partition(":")[0] == blame.culprit + how


def test_a_wrong_decomposition(monkeypatch):
    def planted(translated):
        return table(translated) | {aten.sgn.default: lambda x: x.abs()}

    table = caches._memoised(caches._DECOMPOSITIONS)
    memoised = caches._memoised
    monkeypatch.setattr(caches, "_memoised", lambda path: planted if path == caches._DECOMPOSITIONS else memoised(path))
    blame = blamed("x = T([8], f32); a = aten.tanh.default(x); r = aten.sgn.default(a)")
    assert (blame.stage, blame.detail) == ("exporter", "torch's decomposition of aten.sgn.default")


@seen_in(torch, "2.11", "2.13")
def test_type_promotion_widens_a_half_sum():
    blame = blamed("x = T([4], f16); r = aten.sum.default(x)")
    assert (blame.stage, blame.detail, blame.culprit) == ("exporter", "the exporter's type promotion pass", None)


@seen_in(onnxscript, "0.7")
def test_onnxscripts_optimiser_drops_a_small_addend():
    blame = blamed("x = T([2], f32, values=[1e-9, 0.0]); r = aten.add.Tensor(x, 1e-9)")
    assert (blame.stage, blame.detail, blame.culprit) == ("exporter", "onnxscript's optimiser", None)


@seen_in(onnxscript, "0.7")
def test_avg_pool_divisor_override_is_the_exporters():
    blame = blamed(AVG_POOL)
    assert (blame.stage, blame.detail) == ("exporter", "the translation of aten.avg_pool2d.default to ONNX")


@seen_in(onnxscript, "0.7")
@pytest.mark.parametrize("evaluate", [refuse, lambda self, x, **_: (np.zeros((1, 1, 2, 2), x.dtype),)])
def test_a_broken_reference_evaluator_does_not_decide(monkeypatch, evaluate):
    monkeypatch.setattr(AveragePool_19, "_run", evaluate)
    blame = blamed(AVG_POOL)
    assert (blame.stage, blame.culprit) == ("unknown", None) and "AveragePool" in blame.detail


@seen_in(onnxruntime, "1.30", "1.32")
@pytest.mark.parametrize("text", [AMAX, NEGATED_AMAX], ids=["alone", "in a chain"])
def test_amax_drops_nan_in_the_kernel(text):
    blame = blamed(text)
    assert (blame.stage, blame.project) == ("kernel", "onnxruntime")
    assert blame.detail == blame.culprit == "the ReduceMax kernel of CPUExecutionProvider"


@seen_in(onnxruntime, "1.30", "1.32")
def test_a_kernel_is_found_although_the_reference_evaluator_lacks_another_operator(monkeypatch):
    monkeypatch.setattr(Neg, "_run", refuse)
    assert blamed(NEGATED_AMAX).detail == "the ReduceMax kernel of CPUExecutionProvider"


@seen_in(onnxruntime, "1.32")
def test_a_fusion_that_scales_after_the_product_has_overflowed():
    blame = blamed(
        "x = T([1, 2], f32, values=[1e30, 1e30]); y = T([2, 1], f32, values=[1e10, 1e10]); "
        "a = aten.mul.Tensor(x, 1e-5); m = aten.mm.default(a, y); r = aten.neg.default(m)"
    )
    assert (blame.stage, blame.project) == ("optimizer", "onnxruntime")
    assert blame.detail == "the graph optimiser MatMulScaleFusion"


@seen_in(onnxruntime, "1.32")
def test_a_rule_inside_the_rule_based_optimiser():
    blame = blamed(
        "x = T([8], f32); i = aten._to_copy.default(x, dtype=i32); d = aten._to_copy.default(i, dtype=f64); "
        "r = aten.neg.default(d)",
        options={"optimization.enable_cast_chain_elimination": "1"},
    )
    assert (blame.stage, blame.detail) == ("optimizer", "the graph optimiser CastChainElimination")


@seen_in(onnxruntime, "1.32")
def test_a_node_that_both_evaluators_refuse_is_the_exporters():
    blame = blamed(
        "x = T([1, 1, 4, 4], f32); n = aten.neg.default(x); r = aten.reflection_pad2d.default(n, [-2, 3, 0, 0])"
    )
    assert (blame.stage, blame.detail) == ("exporter", "the translation of aten.reflection_pad2d.default to ONNX")


@seen_in(onnxscript, "0.7")
@pytest.mark.parametrize(
    ("inputs", "name", "arguments"),
    [
        ("x = T([2], f32, values=[-inf, 2.0])", "clamp.default", "x, None, 1.0"),
        ("x = T([1], f32); i = T([1], i64); s = T([2], f32)", "scatter_reduce.two", "x, 0, i, s, 'amin'"),
    ],
)
def test_a_kernel_that_follows_the_specification_is_not_blamed(inputs, name, arguments):
    blame = blamed(f"{inputs}; r = aten.{name}({arguments})")
    assert (blame.stage, blame.detail) == ("exporter", f"the translation of aten.{name} to ONNX")


class Death(BaseException):
    """Stands for the end of the process: nothing catches it, and only the lab's notebook is left."""


@pytest.mark.parametrize("verdict", ["error", "crash"])
def test_a_kernel_that_raises_or_kills_the_process(monkeypatch, verdict):
    create, fault, deaths = session._create, RuntimeError, 0

    def planted(model, settings):
        if any(node.op_type == "Cos" for node in model.graph.node):
            raise fault("planted")
        return create(model, settings)

    class Restarted(OnnxRuntime):
        def blame(self, lab):
            nonlocal fault, deaths
            lab.verdict, fault = verdict, Death if verdict == "crash" else fault
            for deaths in range(10):  # noqa: B007
                with contextlib.suppress(Death):
                    return super().blame(lab)

    monkeypatch.setattr(session, "_create", planted)
    blame, _ = investigate(Restarted(Target()), CHAIN.replace("; ", "\n") + "\nreturn r")
    assert (blame.stage, blame.detail) == ("kernel", "the Cos kernel of CPUExecutionProvider")
    assert deaths == (3 if verdict == "crash" else 0)
