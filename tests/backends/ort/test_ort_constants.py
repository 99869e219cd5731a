"""Constant inputs are initializers, in a run, in blame and in reproducers."""

import math

import numpy as np
import onnx
import pytest
import torch
from lab import check, investigate

from difftest.backend import Blame, Target
from difftest.inputs import draw
from difftest.program import parse_program
from difftest_backends.ort import OnnxRuntime

SCALED = """w = T([3, 2], f32, stride=(1, 3), constant=True)
x = T([3, 2], f32)
n = aten.neg.default(w)
r = aten.mul.Tensor(x, n)
return r"""


def read_by_nodes(model):
    read = {name for node in model.graph.node for name in node.input}
    return read & {each.name for each in model.graph.input}, read & {each.name for each in model.graph.initializer}


@pytest.mark.parametrize("variants", [(), ("noopt",)])
def test_a_constant_is_an_initializer(variants):
    outcome = check(backend := OnnxRuntime(Target(variants=frozenset(variants))), SCALED)
    assert outcome.verdict == "match"
    program = parse_program(SCALED)
    model = onnx.parser.parse_model(backend.compile(program, draw(program)).code)
    inputs, initializers = read_by_nodes(model)
    assert inputs == {"input1"} and len(initializers) == 1
    assert ("Neg" in [node.op_type for node in model.graph.node]) == bool(variants)


@pytest.mark.parametrize("dtype", ["c64", "bf16", "i64"])
def test_a_constant_can_be_an_output(dtype):
    text = f"w = T([3], {dtype}, constant=True)\nx = T([3], {dtype})\nr = aten.cat.default([x, w])\nreturn r, w"
    assert check(OnnxRuntime(Target()), text).verdict == "match"


@pytest.mark.parametrize("project", ["onnxruntime", "pytorch-onnx"])
def test_a_scripts_model_holds_the_constant(project, monkeypatch):
    program = parse_program(SCALED)
    w, x = inputs = draw(program)
    script = OnnxRuntime(Target()).script(program, inputs, Blame("kernel", project=project))
    scope, models = {"np": np, "inf": math.inf, "nan": math.nan}, []
    exec("\n".join([*script.imports, script.body]), scope)
    opens = scope["ort"].InferenceSession

    def opening(model, *args, **kwargs):
        models.append(onnx.load_from_string(model))
        return opens(model, *args, **kwargs)

    monkeypatch.setattr(scope["ort"], "InferenceSession", opening)
    (result,) = scope["run"]([each.numpy().copy() for each in inputs] if script.arrays == "numpy" else inputs)
    assert torch.equal(torch.as_tensor(result), x * -w) and read_by_nodes(models[0])[0] == {"input1"}


def test_blame_keeps_a_constant_constant():
    # onnxscript takes a constant this small for zero.
    text = "x = T([4], f32, values=[0.0])\nw = T([], f32, values=[1e-9], constant=True)\n"
    text += "r = aten.add.Tensor(x, w)\nreturn r"
    backend = OnnxRuntime(Target())
    assert check(backend, text.replace(", constant=True", "")).verdict == "match"
    assert investigate(backend, text)[0].detail == "onnxscript's optimiser"
