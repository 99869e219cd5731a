"""What rounding explains, and what it does not."""

import math

import pytest
import torch

from difftest.inputs import Draw
from difftest.oracle.expected import Observation


def ulps(tensor, count):
    """Every element moved away from zero by that many ULP."""
    return (tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]) + count).view(
        tensor.dtype
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_a_product_may_be_off_by_one_ulp_but_not_by_many(bench, dtype):
    case = bench(f"x = T([500], {dtype}); y = T([500], {dtype}); r = aten.mul.Tensor(x, y); return r")
    (right,) = case.run().outputs
    assert case.verdict(ulps(right, 1)) == "match"
    wrong = right.clone()
    wrong[17] = ulps(right, 12)[17]
    assert case.verdict(wrong) == "mismatch"


@pytest.mark.parametrize("dtype", ["c64", "c128"])
def test_complex_results(bench, dtype):
    case = bench(f"x = T([300], {dtype}); y = T([300], {dtype}); r = aten.div.Tensor(x, y); return r")
    x, y = case.inputs
    assert case.verdict(x * y.conj() / (y * y.conj()).real) == "match"
    assert case.verdict(x / y.conj()) == "mismatch"


def test_a_copy_must_be_exact(bench):
    case = bench("x = T([64], f32); r = aten.flip.default(x, [0]); return r")
    assert case.verdict(ulps(case.inputs[0].flip(0), 1)) == "mismatch"


def test_integers_are_compared_exactly_past_the_reach_of_f64(bench):
    case = bench("x = T([2], i64, values=[4611686018427387904]); r = aten.add.Tensor(x, 1); return r")
    assert case.verdict(case.inputs[0] + 1) == "match"
    assert case.verdict(case.inputs[0]) == "mismatch"


def test_cancellation_earns_slack_only_in_the_row_that_cancels(bench):
    case = bench(
        "x = T([2, 3], f32, values=[1e6, 0.01, -1e6, 0.003, 0.003, 0.004]); r = aten.sum.dim_IntList(x, [1]); return r"
    )
    assert case.verdict(torch.tensor([0.0, 0.01])) == "match"
    assert case.verdict(torch.tensor([0.01, 0.0])) == "mismatch"


def test_a_step_function_of_an_input_earns_no_slack(bench):
    case = bench("x = T([2], f32, values=[3.0, 2.9999998]); r = aten.floor.default(x); return r")
    assert case.verdict(torch.tensor([3.0, 2.0])) == "match"
    assert case.verdict(torch.tensor([2.0, 2.0])) == case.verdict(torch.tensor([3.0, 3.0])) == "mismatch"


def test_a_step_function_of_a_rounded_value_may_go_either_way(bench):
    case = bench(
        "x = T([2], f16, values=[9.99, 5.5]); y = aten.mul.Tensor(x, 0.10005); r = aten.floor.default(y); return r"
    )
    assert case.verdict(torch.tensor([1.0, 0.0]).half()) == case.verdict(torch.zeros(2).half()) == "match"
    assert case.verdict(torch.ones(2).half()) == "mismatch"


def test_a_chain_may_round_after_each_call_or_not_at_all(bench):
    case = bench("x = T([999], f16); y = T([999], f16); s = aten.add.Tensor(x, y); r = aten.sub.Tensor(s, x); return r")
    x, y = case.inputs
    assert not torch.equal((x + y) - x, y)
    assert case.verdict((x + y) - x) == case.verdict(y.clone()) == "match"
    assert case.verdict(y + 0.01) == "mismatch"


def test_bounds_follow_writes_through_views(bench):
    case = bench(
        "x = T([2, 50], f16); row = aten.select.int(x, 0, 0); aten.mul_.Tensor(row, 0.3); "
        "r = aten.clone.default(x); return r"
    )
    (right,) = case.run().outputs
    assert case.verdict(torch.stack([ulps(right[0], 1), right[1]])) == "match"
    assert case.verdict(torch.stack([right[0], ulps(right[1], 1)])) == "mismatch"


def test_an_intermediate_may_overflow_or_stay_wide(bench):
    case = bench("x = T([2], f16, values=[300, 2]); y = aten.mul.Tensor(x, x); r = aten.div.Tensor(y, x); return r")
    assert case.verdict(torch.tensor([math.inf, 2]).half()) == case.verdict(torch.tensor([300, 2]).half()) == "match"
    assert case.verdict(torch.tensor([300, math.inf]).half()) == "mismatch"


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("sliced", [False, True])
def test_a_result_past_the_range_of_f32_is_the_infinity_of_its_sign(bench, monkeypatch, dtype, sliced):
    if sliced:
        monkeypatch.setattr("difftest.oracle.reference.compute.SLICE_ELEMENTS", 1)
    case = bench(f"x = T([3], {dtype}, values=[2, 3, 3e38]); r = aten.mul.Tensor(x, 8); return r")
    answers = [case.inputs[0].new_tensor([16, 24, last]) for last in (math.inf, -math.inf, math.nan, 1e38)]
    assert [case.verdict(answer) for answer in answers] == ["match", "mismatch", "mismatch", "mismatch"]


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_norm_whose_variance_overflows_may_give_its_bias_where_the_true_result_does_not_fit(bench, dtype):
    case = bench(
        f"x = T([8, 1], {dtype}, values=[0, 0, 0, 0, 0, 0, 0, 1e30]); w = T([1], {dtype}, values=[3e38]); "
        f"b = T([1], {dtype}, values=[5]); "
        "r = aten.native_batch_norm.default(x, w, b, None, None, True, 0.1, 1e-05); return r"
    )
    output, mean, inverse = case.run().outputs
    assert case.verdict(torch.full_like(output, 5), mean, inverse) == "match"
    assert case.verdict(output, -mean, inverse) == "mismatch"


def test_a_sum_that_saturates_is_wrong_and_one_that_falls_short_is_imprecise(bench):
    case = bench("x = T([2, 6000], f16); r = aten.sum.dim_IntList(x, [1]); return r")
    case.inputs[0].add_(16)
    answers = [[math.inf, math.inf], [65504, 65504], [65504, 61440]]
    assert [case.verdict(torch.tensor(each).half()) for each in answers] == ["match", "mismatch", "imprecise"]


def test_rounding_the_finite_terms_of_a_sum_does_not_undo_its_nan(bench):
    text = "x = T([3], f32, values=[inf, 0.3, -inf]); y = aten.mul.Tensor(x, 0.7); r = aten.sum.default(y); return r"
    case = bench(text)
    assert case.verdict(torch.tensor(math.nan)) == "match"
    assert case.verdict(torch.tensor(math.inf)) == "mismatch"


def test_a_number_is_compared_in_the_tensors_dtype(bench):
    case = bench("x = T([2], f16, values=[0.1, 0.5]); r = aten.eq.Scalar(x, 0.1); return r")
    assert case.verdict(torch.tensor([True, False])) == "match"
    assert case.verdict(torch.tensor([False, False])) == "mismatch"


def test_a_narrow_accumulator_is_imprecise_and_a_scale_of_the_same_size_is_wrong(bench):
    case = bench("x = T([600, 200], f16); r = aten.sum.dim_IntList(x, [0]); return r")
    total = torch.zeros(200, dtype=torch.float16)
    for row in case.inputs[0]:
        total += row
    narrow = case.judge(total)
    assert (narrow.verdict, narrow.kind) == ("imprecise", "narrow accumulator or intermediates")
    scaled = case.judge((case.inputs[0].float().sum(0) * 1.01).half())
    assert (scaled.verdict, scaled.kind) == ("mismatch", "scale")


def test_bf16_rounding_is_imprecise(bench):
    case = bench("x = T([999], f32); r = aten.tanh.default(x); return r")
    found = case.judge(case.inputs[0].tanh().bfloat16().float())
    assert (found.verdict, found.kind) == ("imprecise", "rounded to bf16")


def test_flushed_subnormals_are_imprecise(bench):
    case = bench("x = T([2], f32, values=[1e-30, 1.0]); r = aten.mul.Tensor(x, 1e-10); return r")
    found = case.judge(torch.tensor([0.0, 1e-10]))
    assert (found.verdict, found.kind) == ("imprecise", "flushed subnormals")
    assert case.verdict(torch.zeros(2)) == "mismatch"


def test_a_missing_epsilon_shows_on_small_values(bench):
    case = bench(
        "x = T([9, 96], f16); y, m, s = aten.native_layer_norm.default(x, [96], None, None, 1e-05); return y",
        Draw("special", "small values"),
    )
    assert case.verdict(torch.layer_norm(case.inputs[0], [96], eps=1e-5)) == "match"
    assert case.verdict(torch.layer_norm(case.inputs[0], [96], eps=0.0)) == "mismatch"


def test_a_wrong_eager_widens_nothing_and_is_named(bench):
    case = bench("x = T([99], f32); r = aten.exp.default(x); return r")
    right = case.inputs[0].exp()
    eager = Observation([right + 0.5], case.run().inputs)
    better = case.judge(right, eager=eager)
    assert better.verdict == "match"
    assert better.max_abs == pytest.approx(0.5, rel=1e-4)
    same = case.judge(right + 0.5, eager=eager)
    assert (same.verdict, same.max_abs) == ("mismatch", 0)
    assert "eager is wrong in the same way" in same.reason


@pytest.mark.parametrize(
    ("got", "kind"),
    [
        ([0.0, math.inf, 0.0, 1.0], "NaN lost"),
        ([math.nan, 3e38, 0.0, 1.0], "infinity lost"),
        ([math.nan, math.nan, 0.0, 1.0], "spurious NaN"),
        ([math.nan, math.inf, 0.0, math.inf], "overflow"),
        ([math.nan, -math.inf, 0.0, 1.0], None),
    ],
)
def test_nan_and_infinity_must_be_kept(bench, got, kind):
    case = bench("x = T([4], f32, values=[nan, inf, -inf, 0.0]); r = aten.exp.default(x); return r")
    assert case.verdict(torch.tensor([math.nan, math.inf, 0.0, 1.0])) == "match"
    found = case.judge(torch.tensor(got))
    assert (found.verdict, found.kind) == ("mismatch", kind)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_zeroed_output_of_a_long_sum_is_never_put_down_to_precision(bench, dtype):
    case = bench(f"x = T([300000], {dtype}); r = aten.sum.default(x); return r")
    found = case.judge(torch.zeros_like(case.run().outputs[0]))
    assert (found.verdict, found.kind) == ("mismatch", "zeroed")


@pytest.mark.parametrize("call", ["nan_to_num.default(x)", "nextafter.default(x, y)"])
def test_an_op_whose_meaning_depends_on_the_dtype_keeps_it(bench, call):
    case = bench(f"x = T([3], f32, values=[inf, 1, nan]); y = T([3], f32, values=[0]); r = aten.{call}; return r")
    assert case.verdict(*case.run().outputs) == "match"


def test_a_sum_just_past_the_largest_number_may_round_down_to_it_but_a_far_larger_one_may_not(bench):
    top = torch.finfo(torch.bfloat16).max
    got = torch.tensor(top, dtype=torch.bfloat16)
    for last, verdict in (("1e35, 0", "match"), (f"{top}, {top}", "mismatch")):
        assert (
            bench(f"x = T([3], bf16, values=[{top}, {last}]); r = aten.sum.default(x); return r").verdict(got)
            == verdict
        )


def test_a_running_sum_that_strays_far_and_comes_back_is_imprecise_and_a_lost_term_is_wrong(bench):
    case = bench("x = T([640, 300], f32); r = aten.sum.dim_IntList(x, [0]); return r")
    (terms,) = case.inputs
    terms.abs_()[320:].neg_()
    terms -= terms.mean(0)
    total = torch.zeros(300)
    for row in terms:
        total += row
    assert case.verdict(total) == "imprecise"
    assert case.verdict(total - terms[-1]) == "mismatch"
