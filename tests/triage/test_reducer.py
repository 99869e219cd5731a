"""The reducer, on backends that are plain functions of a specimen."""

import time
from dataclasses import replace

import pytest
import torch

from difftest.aten import execute
from difftest.inputs import draw, draw_calls
from difftest.inputs.saved_rules import saved_rules
from difftest.program import parse_program
from difftest.results.outcomes import Outcome
from difftest.triage.passes import reduce, sizes
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.specimen import Specimen

ERROR = Outcome("error", "it raised", phase="compiling", message="it raised", fatal=True)


class Faulty:
    device = "cpu"

    def __init__(self, fails):
        self.fails = fails

    def run(self, specimen):
        try:
            self.intermediates(specimen)
        except (RuntimeError, IndexError):
            return Outcome("skipped", "eager rejects it", fatal=True)
        return self.fails(specimen) or Outcome("match")

    def intermediates(self, specimen):
        values = execute(specimen.program, specimen.inputs, "cpu")
        return {name: values[name] for call in specimen.program.calls for name in call.names}


def reducer_of(text, fails):
    program = parse_program(text)
    *earlier, last = (Specimen.of(program.at(n), inputs) for n, inputs in enumerate(draw_calls(program)))
    start = Specimen.of(last.program, last.inputs, earlier)
    return Reducer(Faulty(fails), start, fails(start), "ordinary", time.monotonic() + 600)


def reduced(text, fails):
    reducer = reducer_of(text, fails)
    assert reduce(reducer)
    return reducer


def ops(specimen):
    return [call.op.split(".")[1] for call in specimen.program.calls]


def batch_norm(channels, statistics):
    return (
        f"x = T([4, {channels}], f32)\nmean = T([{statistics}], f32)\nvar = T([{statistics}], f32)\n"
        "r, a, b = aten._native_batch_norm_legit.default(x, None, None, mean, var, False, 0.1, 1e-05)\nreturn r"
    )


def test_shapes_that_eager_would_not_check_are_not_proposed():
    reducer = reducer_of(batch_norm(8, 8), lambda _: ERROR)
    assert reducer.runnable(parse_program(batch_norm(2, 2))) is not None
    assert reducer.runnable(parse_program(batch_norm(2, 1))) is None


LOG_SOFTMAX = """g = T([3, 353], f32, stride=(1, 3))
y = T([3, 353], f32)
r = aten._log_softmax_backward_data.default(g, y, 1, f32)
return r"""


def wrong_strides(specimen):
    subject = {"role": "output", "position": 0}
    return None if specimen.values["g"].is_contiguous() else Outcome("mismatch", kind="strides", subject=subject)


def test_a_candidate_that_an_input_rule_raises_on_is_rejected():
    reducer = reduced(LOG_SOFTMAX, wrong_strides)
    assert reducer.best.values["g"].shape == (2, 2)
    assert "only with g transposed" in reducer.needs.values()
    assert reducer.compilations < 10
    no_such_dim = parse_program(LOG_SOFTMAX.replace("3, 353", "2, 2", 1).replace("3, 353", "2"))
    with pytest.raises(IndexError):
        draw(no_such_dim)
    assert reducer.attempt(no_such_dim) is Answer.INVALID


def test_so_is_one_that_a_rule_raises_anything_else_on(monkeypatch):
    reducer, find = reducer_of(LOG_SOFTMAX, wrong_strides), saved_rules.get
    monkeypatch.setattr(saved_rules, "get", lambda op: lambda a: find(op)(a) if a.output.numel() > 8 else {}["no"])
    assert reduce(reducer)
    assert 8 < reducer.best.values["g"].numel() < 16


def test_a_fault_of_the_reducer_is_not_taken_for_an_invalid_candidate(monkeypatch):
    monkeypatch.setattr(sizes, "_remapped", lambda *_: [][0])
    with pytest.raises(IndexError):
        reduced(LOG_SOFTMAX, wrong_strides)


def long_program(*middle):
    """Thirty calls that train under autocast, with constants and a later call."""
    names = [*["sin", "neg", "mul"] * 5, *middle, *["cos", "mul", "abs"] * 5][:30]
    calls = [
        f"v{n + 1} = aten.mul.Tensor(v{n}, w)" if name == "mul" else f"v{n + 1} = aten.{name}.default(v{n})"
        for n, name in enumerate(names)
    ]
    head = ["Mode: train", "Autocast: bf16", "v0 = T([6, 40], f32, grad=True)", "w = T([40], f32, constant=True)"]
    return "\n".join([*head, *calls, "return v30, v9", "Call: v0 = T([9, 40], f32)"])


def test_two_calls_among_thirty_are_found_in_few_compilations():
    def fails(specimen):
        made = {call.target for call in specimen.program.calls if "exp" in call.op}
        return any("tanh" in call.op and made & set(call.uses) for call in specimen.program.calls) and ERROR

    reducer = reduced(long_program("exp", "tanh"), fails)
    best = reducer.best
    assert (ops(best), best.program.mode, best.program.autocast, best.earlier) == (["exp", "tanh"], "eval", None, ())
    assert reducer.compilations <= 15


def test_autocast_training_and_a_constant_stay_if_they_are_needed():
    def fails(specimen):
        program = specimen.program
        has_constant = any(spec.constant for _, spec in program.inputs)
        return program.autocast and program.mode == "train" and has_constant and "mul" in ops(specimen) and ERROR

    reducer = reduced(long_program(), fails)
    assert ops(reducer.best) == ["mul"]
    assert {"only under autocast to bf16", "only in training", "only with w a constant"} <= {*reducer.needs.values()}
    assert reducer.compilations <= 25


def test_an_earlier_call_keeps_the_values_that_are_needed():
    text = "x = T([9], f32, values=[1, 2, inf])\ny = aten.neg.default(x)\nr = aten.sin.default(y)\nreturn r\n"

    def after_an_infinity(specimen):
        earlier = specimen.all_inputs()[:-1]
        return "sin" in ops(specimen) and any(x.isinf().any() for call in earlier for x in call) and ERROR

    reducer = reduced(text + "Call: x = T([9], f32)\nCall: x = T([9], f32)", after_an_infinity)
    program = parse_program(reducer.best.text())
    assert (ops(reducer.best), program.times_called, program.inputs[0][1].values) == (["sin"], 2, (-torch.inf,))
    assert "only with an infinity in an earlier call" in reducer.needs.values()


def test_the_bits_of_a_nan_are_a_need():
    def negative_nan(specimen):
        (x,) = specimen.inputs
        return (x.isnan() & x.signbit()).any() and replace(ERROR, phase="running", fatal=False)

    reducer = reduced("x = T([20], f32, values=[1, nan, 3, -nan])\nr = aten.sin.default(x)\nreturn r", negative_nan)
    assert "-nan" in reducer.best.text()
    assert "only with the bits of -nan in x (nan is right)" in reducer.needs.values()
