"""Results with more than one right answer."""

import pytest
import torch

from difftest.oracle.judge import weaknesses

TOPK = "x = T([5], f32, values=[1, 2, 2, 0.5, 2]); top, at = aten.topk.default(x, 2); return top, at"


@pytest.mark.parametrize(
    ("indices", "verdict"),
    [([1, 2], "match"), ([4, 1], "match"), ([1, 0], "mismatch"), ([4, 4], "mismatch"), ([1, 9], "mismatch")],
)
def test_any_tied_index_is_right_but_only_once(bench, indices, verdict):
    assert bench(TOPK).verdict(torch.tensor([2.0, 2.0]), torch.tensor(indices)) == verdict


def test_unsorted_topk_may_come_in_any_order(bench):
    case = bench(
        "x = T([4], f32, values=[1, 4, 2, 3]); top, at = aten.topk.default(x, 2, -1, True, False); return top, at"
    )
    assert case.verdict(torch.tensor([3.0, 4.0]), torch.tensor([3, 1])) == "match"
    assert case.verdict(torch.tensor([4.0, 3.0]), torch.tensor([1, 3])) == "match"
    assert case.verdict(torch.tensor([4.0, 2.0]), torch.tensor([1, 2])) == "mismatch"


def test_argmax_of_an_exact_tie_is_the_first(bench):
    case = bench("x = T([3], f32, values=[1, 2, 2]); r = aten.argmax.default(x); return r")
    assert (case.verdict(torch.tensor(1)), case.verdict(torch.tensor(2))) == ("match", "mismatch")


def test_rounding_in_a_chain_can_make_a_tie(bench):
    case = bench(
        "x = T([3], f16, values=[-9, 0.25, 0.26]); y = aten.add.Tensor(x, 1024); r = aten.argmax.default(y); return r"
    )
    assert [case.verdict(torch.tensor(n)) for n in range(3)] == ["mismatch", "match", "match"]


def test_a_later_call_may_follow_any_tied_index(bench):
    case = bench(
        "x = T([3], f32, values=[2, 2, 1]); y = T([3], f32, values=[5, 6, 7]); top, at = aten.topk.default(x, 1); "
        "r = aten.gather.default(y, 0, at); return r"
    )
    assert case.verdict(torch.tensor([5.0])) == case.verdict(torch.tensor([6.0])) == "match"


def test_a_random_result_is_judged_by_its_distribution(bench):
    case = bench("x = T([64, 64], f32); r = aten.bernoulli.p(x, 0.9); return r")
    uniform = torch.rand(64, 64, generator=torch.Generator().manual_seed(1))
    assert case.verdict((uniform < 0.9).float()) == "match"
    assert case.judge((uniform < 0.7).float()).kind == "distribution"
    assert "cannot occur" in case.judge((uniform < 0.9) / 0.9).reason


def test_only_what_is_written_to_new_memory_is_checked(bench):
    case = bench(
        "x = T([3], f32); r = aten.new_empty.default(x, [2, 3]); row = aten.select.int(r, 0, 0); "
        "aten.copy_.default(row, x); return r"
    )
    junk = torch.full((3,), torch.nan)
    assert case.verdict(torch.stack([case.inputs[0], junk])) == "match"
    assert case.verdict(torch.stack([junk, case.inputs[0]])) == "mismatch"


def test_an_undefined_cast_may_give_anything(bench):
    case = bench("x = T([3], f32, values=[nan, 1e20, 2.7]); r = aten._to_copy.default(x, dtype=i32); return r")
    assert case.verdict(torch.tensor([7, 8, 2], dtype=torch.int32)) == "match"
    assert case.verdict(torch.tensor([7, 8, 3], dtype=torch.int32)) == "mismatch"


def test_the_sign_of_a_computed_zero_is_free_but_not_that_of_an_input(bench):
    computed = bench(
        "x = T([1], f32, values=[-0.0]); y = aten.relu.default(x); r = aten.reciprocal.default(y); return r"
    )
    given = bench("x = T([1], f32, values=[-0.0]); r = aten.reciprocal.default(x); return r")
    infinity = torch.tensor([torch.inf])
    assert computed.verdict(infinity) == computed.verdict(-infinity) == given.verdict(-infinity) == "match"
    assert given.verdict(infinity) == "mismatch"


def test_saved_statistics_may_be_f32_but_the_output_may_not(bench):
    case = bench("x = T([4, 33], f16); r = aten.native_layer_norm.default(x, [33], None, None, 1e-05); return r")
    y, mean, rstd = torch.native_layer_norm(case.inputs[0].float(), [33], None, None, 1e-5)
    assert case.verdict(y.half(), mean, rstd) == "match"
    assert case.judge(y, mean, rstd).reason == "output 0 has the dtype f32, not f16"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("aten.sin.default(x)", set()),
        ("aten.ones_like.default(x)", {"shifted"}),
        ("aten.gt.Scalar(y, 9)", {"zeroed", "shifted"}),
        ("aten.empty_like.default(x)", {"zeroed", "shifted"}),
    ],
)
def test_a_case_that_could_not_show_a_fault_is_weak(bench, call, expected):
    assert (
        weaknesses(bench(f"x = T([40], f32); y = T([40], f32, values=[1, 2]); r = {call}; return r").reference)
        == expected
    )


def test_a_signed_sum_that_overflows_may_wrap_or_saturate(bench):
    case = bench(
        f"x = T([2, 2], i64, values=[{2**62}, {2**62 + 2**61}, 1, 2]); r = aten.sum.dim_IntList(x, [1]); return r"
    )
    assert case.verdict(torch.tensor([2**63 - 1, 3])) == case.verdict(*case.run().outputs) == "match"
    assert case.verdict(torch.tensor([0, 4])) == "mismatch"


def test_the_reference_of_new_memory_does_not_depend_on_what_it_held(bench):
    case = bench("x = T([3], f16); r = aten.new_empty.default(x, [512]); return r")
    for _ in range(8):
        torch.full((512,), torch.inf, dtype=torch.float64)  # freed at once, so the allocator hands it out again
        assert case.verdict(torch.full((512,), 65504.0).half()) == "match"
