"""`repro.py` around the adapter of torch.compile, whose backend here is right or wrong at will."""

import sys

import pytest
import torch

from difftest.backend import Script, Target
from difftest.inputs import draw_calls
from difftest.inputs.training import cotangents
from difftest.oracle.judge.evidence import Evidence
from difftest.program import parse_program
from difftest.results import Result
from difftest.results.blame import Blame
from difftest.triage import reproducer
from difftest_backends.torch_compile import TorchCompile

BACKEND = """
graphs = []

def run(graph, inputs):
    graphs.append(graph)
    return lambda *given: [fault(y, len(graphs)) for y in graph(*given)]
"""
TWO_OPS = "x = T([2], f32, values=[1, -2])\ny = aten.neg.default(x)\nr = aten.relu.default(y)\nreturn r"
RELU = Evidence(("outputs", 0), "values", [0.0, 2.0])


@pytest.fixture
def status(tmp_path, monkeypatch):
    """Writes a program's script, and gives its exit status with a fault."""
    (tmp_path / "at_will.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "at_will", raising=False)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    adapter = TorchCompile(Target(argument="at_will:run"))

    def run(text, evidence, fault, result=None):
        program = parse_program(text)
        calls = [(program.at(n), inputs) for n, inputs in enumerate(draw_calls(program))]
        if program.mode == "train":
            calls = [(call, [*inputs, *cotangents(call, inputs, "cpu")]) for call, inputs in calls]
        script = reproducer.on_any_threads(adapter.script(program, calls[0][1], Blame()))
        run.text = reproducer.source("a title", calls, "cpu", script, result, evidence, 60)
        vars(sys.modules["at_will"]).update(fault=fault, graphs=[])
        torch._dynamo.reset()
        with torch.compiler.config.patch(force_disable_caches=False):
            try:
                exec(run.text, {})
            except SystemExit as stop:
                return stop.code
            except Exception:
                error = sys.exc_info()
                with pytest.raises(SystemExit) as stop:
                    sys.excepthook(*error)
                return stop.value.code
        return 0

    return run


def right(y, graphs):
    return y


def test_two_ops_come_first_and_take_few_lines(status, capsys):
    assert status(TWO_OPS, RELU, lambda y, _: y + 1) == 1
    assert capsys.readouterr().out == "expected: [0.0, 2.0]\nactual:   [1.0, 3.0]\neager:    [0.0, 2.0]\n"
    assert status(TWO_OPS, RELU, right) == 0
    assert status(TWO_OPS, RELU, lambda y, _: 1 / 0) == 2
    lines = [line for line in status.text.splitlines() if line]
    assert len(lines) <= 19  # two of them import the user's backend
    assert lines[5:10:4] == ["def f(x):", "x = torch.tensor([1.0, -2.0], dtype=torch.float32)"]
    assert "threads" not in status.text


@pytest.mark.parametrize("name", ["f", "backend", "actual", "model"])
def test_an_input_may_have_a_name_that_the_script_uses(status, name):
    text = TWO_OPS.replace("x = ", f"{name} = ").replace("(x)", f"({name})").replace("values", "constant=True, values")
    assert status(text, RELU, right) == 0


def test_earlier_calls_autocast_constants_and_training_are_kept(status):
    text = """Mode: train
    Autocast: bf16
    x = T([1, 1], f32, grad=True, values=[5])
    w = T([1, 1], f32, constant=True, values=[1.001])
    r = aten.mm.default(x, w)
    return r
    Call: x = T([2, 1], f32, values=[1, 3])"""
    rounded = Evidence(("outputs", 0), "values", [1.0, 3.0])
    assert status(text, rounded, right) == 0
    assert status(text, rounded, lambda y, graphs: y * graphs) == 1
    has_gradient = Evidence(("outputs", 1), "absence", False)
    assert [status(text, has_gradient, fault) for fault in (right, lambda y, _: y.detach())] == [0, 1]


def test_only_the_same_error_is_the_bug(status):
    def raising(message):
        def fault(y, graphs):
            raise ValueError(message)

        return fault

    result = Result("", "", "normal", "error", message="ValueError: no kernel for 3 'items' {here}")
    faults = (right, raising("no kernel for 4"), raising("out of paper"))
    assert [status(TWO_OPS, None, fault, result) for fault in faults] == [0, 1, 2]


@pytest.mark.parametrize(
    "body",
    [
        "def run(inputs):\n    return [-inputs[0]]",
        "def run(inputs):\n    return *[-x for x in inputs],  # a tuple",
        "def run(inputs):\n    return [(lambda inputs: -inputs)(inputs[0])]",
        "def run(inputs):\n    return [-inputs[0]]; pass",
        "x = -1\ndef run(inputs):\n    y = inputs[0] * x\n    return [y]",
    ],
)
def test_an_adapter_may_write_its_run_in_any_way(body, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    program, negated = parse_program(TWO_OPS), Evidence(("outputs", 0), "values", [-1.0, 2.0])
    text = reproducer.source("", [(program, *draw_calls(program))], "cpu", Script([], body, "numpy"), None, negated, 60)
    with pytest.raises(SystemExit, match="0"):
        exec(text, {})
