"""What a reason tells, and the checks beyond values."""

import importlib

import pytest
import torch

from difftest.inputs import copy_of
from difftest.inputs.tensors import chunks

SIN = "x = T([4, 6, 35], f32); r = aten.sin.default(x); return r"


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((3, 5, slice(32, None)), "3 of 840 elements differ (the last 3)"),
        ((..., slice(32, None)), "72 of 840 elements differ (the last 3 of each row)"),
        ((1, 2), "35 of 840 elements differ (one row, [1, 2, :])"),
        ((slice(None), 4), "140 of 840 elements differ (one channel, [:, 4, :])"),
        ((2, 3, 4), "1 of 840 elements differ (one element); worst at [2, 3, 4]"),
        (..., "840 of 840 elements differ (all)"),
    ],
)
@pytest.mark.parametrize("chunk", [50, 10_000])
def test_the_reason_says_which_elements(bench, monkeypatch, index, words, chunk):
    monkeypatch.setattr(chunks, "__defaults__", (chunk,))
    case = bench(SIN)
    got = case.inputs[0].sin()
    got[index] += 1
    assert words in case.judge(got).reason


def test_the_reason_gives_the_worst_elements_three_values(bench):
    case = bench("x = T([20], f32, values=[1.5]); r = aten.neg.default(x); return r")
    got = -case.inputs[0]
    got[-2:] = torch.tensor([-1.25, 7.0])
    found = case.judge(got)
    assert "worst at [19]: got 7, eager -1.5, reference -1.5" in found.reason
    assert (found.kind, found.max_abs, found.max_rel) == ("tail", 8.5, pytest.approx(8.5 / 1.5))


def test_shape_dtype_and_count(bench):
    case = bench(SIN)
    right = case.inputs[0].sin()
    assert case.judge(right[:1]).reason == "output 0 has the shape [1, 6, 35], not [4, 6, 35]"
    assert case.judge(right.double()).reason == "output 0 has the dtype f64, not f32"
    assert case.judge(right, right).reason == "there are 2 outputs, not 1"


def test_an_input_must_not_change_unless_the_program_writes_to_it(bench):
    case = bench(SIN)
    right = case.inputs[0].sin()
    assert case.judge(right, inputs=[right.clone()]).kind == "mutation"


def test_an_in_place_write_must_happen_and_spare_the_gaps(bench):
    case = bench("x = T([4, 3], f32, stride=(5, 1)); r = aten.neg_.default(x); return r")
    right = -case.inputs[0]
    assert case.judge(right, inputs=[copy_of(case.inputs[0])]).reason.startswith("the input x: 12 of 12")
    spilled = copy_of(case.inputs[0])
    spilled.as_strided((18,), (1,)).neg_()
    assert "gaps of the input x" in case.judge(right, inputs=[spilled]).reason


def test_aliasing_and_strides_matter_only_where_the_backend_keeps_them(bench):
    case = bench("x = T([4, 3], f32); r = aten.mul.Tensor(x, 1); return r")
    own = copy_of(case.inputs[0])
    transposed = own.t().contiguous().t()
    assert case.judge(own, inputs=[own], keeps_layout=True).kind == "aliasing"
    assert case.judge(transposed, keeps_layout=True).kind == "strides"
    assert case.judge(own, inputs=[own]).verdict == case.judge(transposed).verdict == "match"


@pytest.mark.parametrize(
    "text",
    [
        "x = T([70, 33], f16, stride=(1, 70)); y = T([33], f16); r = aten.add_.Tensor(x, y); return r",
        "x = T([9, 70, 5], f32); r = aten.var_mean.correction(x, [0, 2]); return r",
        "x = T([70, 33], f32); r = aten.sum.default(x); return r",
        "a = T([70, 33], f16); b = T([33, 20], f16); c = T([20], f16); r = aten.addmm.default(c, a, b); return r",
        "x = T([5, 40, 9], f32); m = T([40], f32); v = T([40], f32); "
        "r = aten.native_batch_norm.default(x, None, None, m, v, True, 0.1, 1e-05); return r",
        "g = T([70, 33], f32); x = T([70, 33], f32); m = T([70, 1], f32); s = T([70, 1], f32); w = T([33], f32); "
        "r = aten.native_layer_norm_backward.default(g, x, [33], m, s, w, None, [True, True, False]); return r",
        "g = T([20, 4, 6, 6], f32); x = T([20, 3, 6, 6], f32); w = T([4, 3, 3, 3], f32); r = aten.convolution_backward"
        ".default(g, x, w, [4], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, True]); return r",
        "x = T([70, 33], f16, stride=(40, 1)); r = aten.flip.default(x, [0]); return r",
    ],
)
def test_a_big_call_is_analysed_in_slices_with_the_same_result(bench, monkeypatch, text):
    case = bench(text)
    whole = case.reference
    module = importlib.import_module("difftest.oracle.reference.compute")
    monkeypatch.setattr(module, "SLICE_ELEMENTS", 300)
    sizes = []
    run = module.F64Run.run
    monkeypatch.setattr(module.F64Run, "run", lambda s, t, d: sizes.append(sum(x.numel() for x in t)) or run(s, t, d))
    sliced = case.reference
    assert max(sizes, default=0) < sum(tensor.numel() for tensor in case.inputs) / 2
    assert sliced.written.keys() == whole.written.keys()
    for ours, theirs in zip(
        [*sliced.outputs, *sliced.written.values()], [*whole.outputs, *whole.written.values()], strict=True
    ):
        torch.testing.assert_close(ours.value.double(), theirs.value.double(), rtol=1e-6, atol=1e-9)
    first, *rest = case.run().outputs
    assert case.verdict(first, *rest) == "match"
    assert case.verdict(first + 0.25, *rest) == "mismatch"


def test_a_running_sum_may_go_on_across_slices(bench, monkeypatch):
    case = bench(
        "g = T([1024, 64], f32); x = T([1024, 64], f32); m = T([1024, 1], f32); s = T([1024, 1], f32); "
        "w = T([64], f32); b = T([64], f32); "
        "r = aten.native_layer_norm_backward.default(g, x, [64], m, s, w, b, [False, False, True]); return r"
    )
    # Not `cumsum`, which adds in f64.
    running = sum(case.inputs[0].unbind())
    (whole,) = case.reference.outputs
    monkeypatch.setattr(importlib.import_module("difftest.oracle.reference.compute"), "SLICE_ELEMENTS", 2000)
    (sliced,) = case.reference.outputs
    assert 0.7 < (sliced.bound / whole.bound).median() < 1.5
    assert case.verdict(running) == "match"
    assert case.verdict(running - case.inputs[0][-1]) == "mismatch"


def test_a_running_sum_of_one_sign_may_drift_across_slices_and_one_of_both_signs_may_not(bench, monkeypatch):
    monkeypatch.setattr(importlib.import_module("difftest.oracle.reference.compute"), "SLICE_ELEMENTS", 2**13)
    alike = bench("x = T([200000], f32, values=[0.1]); r = aten.sum.default(x); return r")
    running = torch.tensor(alike.inputs[0].numpy().cumsum()[-1])
    assert abs(running / 20000 - 1) > 1e-3 and alike.verdict(running) == "imprecise"
    assert "long running sum" in alike.judge(running).reason
    mixed = bench("x = T([200000], f32); r = aten.sum.default(x); return r")
    (total,) = mixed.run().outputs
    assert "long running sum" not in mixed.judge(total + 0.5).reason and mixed.verdict(total + 10) == "mismatch"
