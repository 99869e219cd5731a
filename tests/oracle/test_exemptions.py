"""Each exemption admits its right answer and rejects its wrong one, and none is wider than its reason."""

from math import inf, nan, pi
from pathlib import Path

import pytest
import torch

from difftest.aten import TORCH_DTYPES
from difftest.oracle.exemptions import EXEMPTIONS, table
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge
from difftest.oracle.reference import compute
from difftest.program import format_program, parse_programs


def answer(case, values, dtype=None):
    (like,) = case.run().outputs
    elements = torch.tensor(values, dtype=TORCH_DTYPES.get(dtype, like.dtype))
    return elements.repeat(like.numel() // len(values)).view(like.shape)


@pytest.mark.parametrize(
    "exemption", [each for each in EXEMPTIONS if not each.counter_test.on_gpu], ids=lambda exemption: exemption.id
)
def test_counter_test(bench, exemption):
    test = exemption.counter_test
    case = bench(test.program + "; return r")
    right, wrong = (answer(case, values, test.dtype) for values in (test.right, test.wrong))
    assert exemption.id in case.reference.exemptions
    assert (case.verdict(right), case.verdict(wrong)) == ("match", "mismatch")
    eager = case.run()
    strict = compute.reference(case.program, case.inputs, "cpu", [eager.outputs[0].dtype], without=exemption)
    assert exemption.id not in strict.exemptions
    assert judge(Observation([right], eager.inputs), strict).verdict != "match"


def test_the_manual_has_the_table():
    assert table() in (Path(__file__).parents[2] / "docs" / "verdicts.md").read_text()


@pytest.mark.parametrize(
    ("calls", "used"),
    [
        ("r = aten.exp.default(x)", set()),
        ("r = aten.softplus.default(x)", set()),
        ("e = aten.empty_like.default(x); r = aten.copy_.default(e, x)", set()),
        ("e = aten.empty_like.default(x); r = aten.neg.default(x)", set()),
        ("e = aten.exp.default(x); n = aten.neg.default(e); r = aten.flip.default(n, [0])", {"overflow"}),
    ],
)
def test_a_reference_lists_only_what_loosened_it(bench, calls, used):
    assert bench(f"x = T([2], f32, values=[100, 1]); {calls}; return r").reference.exemptions == used


def given(dtype="f32", **tensors):
    return "".join(f"{name} = T([{len(values)}], {dtype}, values={values}); " for name, values in tensors.items())


EXP = "e = aten.exp.default(x); "
SQUARE = "s = aten.mul.Tensor(x, x); "
ANSWERS = [
    # A backward without branches has one answer at NaN.
    (given(g=[1], y=[nan]) + "r = aten.tanh_backward.default(g, y)", [nan], [7, 0, 1]),
    (given(g=[1], y=[nan]) + "r = aten.gelu_backward.default(g, y)", [nan], [7, 0]),
    (given(g=[8], y=[nan]) + "r = aten.threshold_backward.default(g, y, 0)", [0, 8], [7, nan]),
    (given(g=[8], y=[nan]) + "r = aten.hardswish_backward.default(g, y)", [0, 8, nan], [7, inf]),
    # After an overflow.
    (given(x=[1000]) + EXP + "r = aten.neg.default(e)", [-inf], [7, inf, nan]),
    (given(x=[100]) + EXP + "r = aten.neg.default(e)", [-inf], [7, inf, nan]),
    (given(x=[100]) + EXP + "r = aten.log.default(e)", [100, inf], [7, -inf, nan]),
    (given(x=[1000]) + EXP + "r = aten.log2.default(e)", [1442.695, inf], [7, nan]),
    (given(x=[1000], y=[999]) + EXP + "f = aten.exp.default(y); r = aten.div.Tensor(e, f)", [2.71828, nan], [7]),
    (given(x=[100]) + EXP + "r = aten.tanh.default(e)", [1], [7, inf, nan]),
    (given(x=[100, 1]) + EXP + "r = aten.sum.default(e)", [inf], [7]),
    (given(x=[100, 1]) + EXP + "r = aten.amax.default(e)", [inf], [7]),
    (given("f16", x=[300]) + SQUARE + "r = aten.div.Tensor(x, s)", [0, 1 / 300], [7, nan]),
    (given("f16", x=[300]) + SQUARE + "r = aten.sub.Tensor(s, s)", [0, nan], [7000]),
    (given(x=[3e38, 3e38, -3e38]) + "r = aten.sum.default(x)", [3e38, inf], [7]),
    (given(x=[1e20, -1e20]) + "r = aten.linalg_vector_norm.default(x)", [1.4142136e20, inf], [7]),
    # The sign of zero.
    (given(x=[0.0]) + "r = aten.neg.default(x)", [-0.0], [0.0]),
    (given("f16", x=[0.0]) + "r = aten.neg_.default(x)", [-0.0], [0.0]),
    (given(x=[-0.0]) + "r = aten.abs.default(x)", [0.0], [-0.0]),
    (given(x=[-0.0]) + "r = aten.clone.default(x)", [-0.0], [0.0]),
    (given(x=[-0.3]) + "r = aten.ceil.default(x)", [-0.0], [0.0]),
    (given(x=[0.0], y=[-2]) + "p = aten.mul.Tensor(x, y); r = aten.neg.default(p)", [0.0], [-0.0]),
    (given(x=[2]) + "r = aten.sub.Tensor(x, x)", [0.0], [-0.0]),
    (given(x=[0.0]) + "n = aten.neg.default(x); r = aten.reciprocal.default(n)", [-inf], [inf]),
    (given(x=[-0.0]) + "r = aten.add.Tensor(x, 0)", [0.0, -0.0], [7]),
    (given(x=[-0.0, 0.0]) + "m = aten.amax.default(x); r = aten.neg.default(m)", [0.0, -0.0], [7]),
    (given(x=[-0.0, -0.0]) + "r = aten.sum.default(x)", [0.0, -0.0], [7]),
    (given(x=[0.0], y=[-1]) + "z = aten.relu.default(x); r = aten.atan2.default(z, y)", [pi, -pi], [0, 7]),
    # Floor division.
    (given(x=[1], y=[0.1]) + "r = aten.div.Tensor_mode(x, y, rounding_mode='floor')", [9], [8, 10]),
    (given(x=[6], y=[0.1]) + "r = aten.floor_divide.default(x, y)", [59], [60]),
    (given(x=[1], y=[0.1]) + "r = aten.div.Tensor_mode(x, y, rounding_mode='trunc')", [9, 10], [7]),
    (given(x=[1], y=[0.1]) + "z = aten.mul.Tensor(x, x); r = aten.floor_divide.default(z, y)", [9, 10], [7]),
    # A weight that meets only padding.
    (
        "x = T([1, 1, 1], f32, values=[2]); w = T([1, 1, 3], f32, values=[nan, 3, 1]); "
        "r = aten.convolution.default(x, w, None, [1], [1], [1], False, [0], 1)",
        [6, nan],
        [7],
    ),
    # More writes to one place than are kept apart.
    (
        given(x=[0], y=[20 + n for n in range(11)] + [nan]) + "i = T([12], i64, values=[0]); "
        "r = aten.index_copy.default(x, 0, i, y)",
        [20, 25, 30, nan],
        [7, inf],
    ),
]


@pytest.mark.parametrize(("text", "right", "wrong"), ANSWERS)
def test_the_set_of_right_answers(bench, text, right, wrong):
    case = bench(text + "; return r")
    verdicts = [case.verdict(answer(case, [value])) for value in (*right, *wrong)]
    assert verdicts == ["match"] * len(right) + ["mismatch"] * len(wrong)


def test_a_call_that_is_analysed_in_slices_keeps_its_signs_escapes_and_exemptions(bench, monkeypatch):
    monkeypatch.setattr(compute, "SLICE_ELEMENTS", 8)
    negated = bench("x = T([64], f32, values=[1, 0]); r = aten.neg.default(x); return r")
    assert [negated.verdict(answer(negated, [-1, zero])) for zero in (-0.0, 0.0)] == ["match", "mismatch"]
    summed = bench("x = T([32, 3], f32, values=[3e38, 3e38, -3e38]); r = aten.sum.dim_IntList(x, [1]); return r")
    assert [summed.verdict(answer(summed, [3e38, value])) for value in (inf, 7)] == ["match", "mismatch"]
    assert summed.reference.exemptions == {"overflow"}


def test_a_minimum_of_open_elements_may_be_finite_although_the_reference_is_nan(bench):
    programs = parse_programs((Path(__file__).parents[1] / "programs" / "benign.prog").read_text())
    case = bench(next(format_program(each) for _, each in programs if each.name == "attention-backward-huge-score"))
    assert case.verdict(*case.run().outputs) == "match"
