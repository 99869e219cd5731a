"""Chains on which a correct backend differs from the f64 reference by far more than a rounding."""

import pytest
import torch

from difftest.aten import execute
from difftest.inputs import copy_of, draw
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge
from difftest.oracle.reference import memory_needed, reference
from difftest.program import parse_program


def verdict(text, change=lambda result: result):
    program = parse_program(text + "\nreturn r")
    inputs = draw(program)
    own = [copy_of(tensor) for tensor in inputs]
    return judge(Observation([change(execute(program, own, "cpu")["r"])], own), reference(program, inputs)).verdict


@pytest.mark.parametrize(
    "text",
    [
        # The rounded sum is a whole number, and so are both ends of its bound.
        "x = T([40], bf16, values=[9.0625])\ns = aten.cumsum.default(x, 0)\nr = aten.frac.default(s)",
        # A negative base has a power only where the exponent was rounded to a whole number.
        "x = T([4], f16, values=[3.0])\ne = aten.mul.Tensor(x, 1.3334)\nr = aten.pow.Scalar(-2.0, e)",
        # One product underflows to zero, which moves every element before it.
        "x = T([4], f32, values=[0, 0, 1e-45, 1])\ny = aten.mul.Tensor(x, 0.01)\nb = aten.logical_not.default(y)\n"
        "v, r = aten.sort.stable(b, stable=True)",
        # The largest number stands for a power that is finite in f64.
        "x = T([1], f32, values=[250])\ny = aten.pow.Scalar(2.0, x)\nr = aten.nan_to_num.default(y)",
        # In place too, a number is compared in the tensor's dtype.
        "x = T([2], f32, values=[7.3, 8])\nr = aten.threshold_.default(x, 7.3, 0)",
        "x = T([2], f16, values=[0.1, 8])\nr = aten.eq_.Scalar(x, 0.1)",
    ],
)
def test_eager_is_right(text):
    assert verdict(text) == "match"


def test_an_undefined_cast_stays_open_through_a_copy_but_its_neighbours_do_not():
    text = "x = T([2], f32, values=[300, 5])\ni = aten._to_copy.default(x, dtype=i8)\nr = aten.flip.default(i, [0])"
    assert verdict(text, lambda _: torch.tensor([5, -128], dtype=torch.int8)) == "match"
    assert verdict(text, lambda _: torch.tensor([6, 44], dtype=torch.int8)) == "mismatch"


def test_only_a_subnormal_that_reaches_it_excuses_a_zero_from_a_step_function():
    assert verdict("x = T([1], f32, values=[1e-40])\nr = aten.sgn.default(x)", torch.zeros_like) == "imprecise"
    assert verdict("x = T([1], f32, values=[1e-30])\nr = aten.sgn.default(x)", torch.zeros_like) == "mismatch"
    assert verdict("x = T([2], f32, values=[1e-40, 1])\nr = aten.sgn.default(x)", torch.zeros_like) == "mismatch"
    computed = "x = T([1], f32, values=[1e-20])\ny = aten.mul.Tensor(x, x)\nr = aten.sgn.default(y)"
    assert verdict(computed, torch.zeros_like) == "imprecise"


@pytest.mark.parametrize("order", [0.0, 0.5, 1.0, 2.0, 3.0, "inf"])
def test_distances_are_right_in_eager_and_wrong_when_moved(order):
    for call in (f"_pdist_forward.default(x, {order})", f"_cdist_forward.default(x, y, {order}, None)"):
        text = f"x = T([5, 9], f32)\ny = T([3, 9], f32)\nr = aten.{call}"
        assert verdict(text) == "match"
        assert verdict(text, lambda result: result * 1.01) == "mismatch"


def test_a_distance_may_overflow_in_its_square_but_must_keep_a_nan():
    assert verdict("x = T([2, 2], f32, values=[3e30, 1, 2, 3])\nr = aten._pdist_forward.default(x)") == "match"
    text = "x = T([1, 2], f32, values=[nan, 1])\ny = T([1, 2], f32, values=[0, 0])\n"
    text += "r = aten._cdist_forward.default(x, y, inf, None)"
    assert verdict(text, lambda result: torch.full_like(result, torch.nan)) == "match"
    assert verdict(text, torch.ones_like) == "mismatch"


def test_scaling_an_operand_before_the_sum_may_overflow():
    text = "b = T([1], f32)\nx = T([1, 1], f32, values=[3e38])\ny = T([1, 1], f32, values=[0.1])\n"
    overflowed = lambda result: torch.full_like(result, torch.inf)  # noqa: E731
    assert verdict(text + "r = aten.addmm.default(b, x, y, alpha=2)", overflowed) == "imprecise"
    assert verdict(text + "r = aten.addmm.default(b, x, y)", overflowed) == "mismatch"


def test_only_a_bag_that_holds_a_nan_may_give_one():
    text = (
        "w = T([3, 1], f32, values=[1, nan, 2])\ni = T([3], i64, values=[0, 1, 2])\no = T([2], i64, values=[0, 2])\n"
        "r, a, b, c = aten._embedding_bag.default(w, i, o, False, 2)"
    )
    assert verdict(text, lambda _: torch.tensor([[torch.nan], [2.0]])) == "match"
    assert verdict(text, lambda _: torch.tensor([[1.0], [torch.nan]])) == "mismatch"


@pytest.mark.parametrize(("call", "small"), [("pow.Tensor_Scalar(x, 3)", 125), ("square.default(x)", 25)])
def test_a_signed_power_may_saturate_only_where_it_overflows(call, small):
    text = f"x = T([2], i32, values=[65537, 5])\nr = aten.{call}"
    assert verdict(text, lambda _: torch.tensor([2**31 - 1, small], dtype=torch.int32)) == "match"
    assert verdict(text, lambda _: torch.tensor([2**31 - 1, small - 1], dtype=torch.int32)) == "mismatch"


def test_an_alpha_of_zero_may_keep_or_skip_only_the_products_that_are_nan():
    text = "b = T([2], f16, values=[1, 2])\nx = T([2, 1], f16, values=[nan, 1])\ny = T([1], f16, values=[1])\n"
    text += "r = aten.addmv.default(b, x, y, alpha=0.0)"
    for values, wanted in [([1, 2], "match"), ([torch.nan, 2], "match"), ([1, torch.nan], "mismatch")]:
        assert verdict(text, lambda _, values=values: torch.tensor(values).half()) == wanted


def test_the_sign_and_bits_of_a_nan_are_open_only_if_it_was_computed():
    given = "x = T([2], f32, values=[nan, 1])\ny = aten.abs.default(x)\none = T([2], f32, values=[1])\n"
    for call, other in [("copysign.Tensor(one, {})", [-1.0, 1.0]), ("view.dtype({}, i32)", [-1, 0x3F800000])]:
        change = lambda result, other=other: torch.tensor(other, dtype=result.dtype)  # noqa: E731
        assert verdict(given + "r = aten." + call.format("y"), change) == "match"
        assert verdict(given + "r = aten." + call.format("y"), torch.neg) == "mismatch"
        assert verdict(given + "r = aten." + call.format("x"), change) == "mismatch"


def test_a_gradient_that_is_averaged_over_a_row_counts_its_terms():
    text = "g = T([260, 8], f16, values=[15.9, 16.1, 16.0])\ni = T([260], i64, values=[1])\n"
    assert verdict(text + "r = aten.embedding_dense_backward.default(g, i, 2, -1, True)") == "imprecise"


def test_the_power_in_ldexp_may_be_flushed_or_overflow():
    text = "x = T([1], f32, values=[{}])\nn = T([1], i32, values=[{}])\nr = aten.ldexp.Tensor(x, n)"
    assert verdict(text.format(65, -128), torch.zeros_like) == "imprecise"
    assert verdict(text.format(65, -100), torch.zeros_like) == "mismatch"
    assert verdict(text.format(0, 2000), lambda result: result * torch.nan) == "match"
    assert verdict(text.format(0, 20), lambda result: result * torch.nan) == "mismatch"


def test_every_term_of_a_sum_may_be_flushed():
    text = "x = T([1, 4], f32, values=[{}])\nr = aten.mm.default(x, y)"
    assert verdict("y = T([4, 1], f32, values=[1e-19])\n" + text.format(1e-19), torch.zeros_like) == "imprecise"
    assert verdict("y = T([4, 1], f32, values=[1e-19])\n" + text.format(1e-17), torch.zeros_like) == "mismatch"


def test_a_flushed_operand_may_move_its_result_to_the_other_end_of_a_sort():
    text = "x = T([5], f32, values=[-1e-40, 0, 0, 0.25, 0.5])\ny = aten.logit.default(x)\nr, i = aten.sort.default(y)"
    flushed = torch.tensor([0, 0, 0, 0.25, 0.5]).logit()
    assert verdict(text, lambda _: flushed) == "imprecise"


def test_nonzero_may_leave_out_a_subnormal_but_no_other_element():
    text = "x = T([3], f32, values=[1, 1e-40, 2])\nr = aten.nonzero.default(x)"
    assert verdict(text, lambda result: result[[0, 2]]) == "imprecise"
    assert verdict(text, lambda result: result[:2]) == "mismatch"


def test_a_cheap_approximation_may_be_lost_only_at_the_ends_of_its_range():
    infinite = lambda result: torch.full_like(result, torch.inf)  # noqa: E731
    for op, change, end, middle in [("erf", torch.zeros_like, 1e-17, 1e-3), ("sinh", infinite, 89, 87)]:
        assert verdict(f"x = T([1], f32, values=[{end}])\nr = aten.{op}.default(x)", change) == "imprecise"
        assert verdict(f"x = T([1], f32, values=[{middle}])\nr = aten.{op}.default(x)", change) == "mismatch"


def test_pooling_may_take_a_subnormal_for_the_zero_beside_it():
    text = "x = T([1, 1, 2], f32, values=[{}, 0])\nr, i = aten.max_pool2d_with_indices.default(x, [1, 2])"
    assert verdict(text.format(-1e-40), lambda result: result - 1e-40) == "imprecise"
    assert verdict(text.format(-1e-30), lambda result: result - 1e-30) == "mismatch"


def test_a_result_past_the_range_may_come_from_a_flushed_operand():
    text = "x = T([1], f32, values=[{}])\ny = aten.mul.Tensor(x, 1e38)\nz = aten.mul.Tensor(y, 1e30)\n"
    text += "r = aten.mul.Tensor(z, 1e12)"
    assert verdict(text.format(1e-40), torch.zeros_like) == "imprecise"
    assert verdict(text.format(1e-36), torch.zeros_like) == "mismatch"


@pytest.mark.parametrize(
    "text",
    [
        "x = T([1], i64)\nv = T([], f32, values=[nan])\nr = aten.fill_.Tensor(x, v)",
        "x = T([1], f32, values=[1e30])\ni = aten._to_copy.default(x, dtype=i8)\n"
        "y = aten.add.Tensor(i, 0.5)\nr = aten._to_copy.default(y, dtype=i8)",
        "x = T([1], f32, values=[1e30])\ni = aten._to_copy.default(x, dtype=i8)\n"
        "y = aten.bitwise_or.Scalar(i, 0)\nb = aten.any.default(y)\nr = aten._to_copy.default(b, dtype=i8)",
    ],
)
def test_what_comes_of_an_undefined_cast_is_open(text):
    assert {verdict(text, lambda result, n=n: torch.full_like(result, n)) for n in (0, 1)} == {"match"}


def test_a_few_narrow_sums_are_rounding_although_subnormals_beside_them_are_exact():
    program = parse_program(
        "x = T([400], f16, values=[0])\ni = T([9], i64, values=[0])\ny = T([9], f16, values=[1.001, -0.9])\n"
        "s = aten.index_add.default(x, 0, i, y)\nr = aten.add.Tensor(s, 1.52587890625e-05)\nreturn r"
    )
    inputs = draw(program)
    expected = reference(program, inputs)
    for place, wanted in [(0, "imprecise"), (1, "mismatch")]:
        result = expected.outputs[0].value.half()
        result[place] += 0.006
        assert judge(Observation([result], inputs), expected).verdict == wanted


def test_attention_over_hidden_scores_that_overflow_is_open():
    text = "q = T([1, 1, 1, 2], f32, values=[{}])\nm = T([1, 1], f32, values=[-inf])\n"
    text += "o, r = aten._scaled_dot_product_flash_attention_for_cpu.default(q, q, q, attn_mask=m)"
    assert verdict(text.format(1e30), lambda result: result * torch.nan) == "match"
    assert verdict(text.format(1), lambda result: result * torch.nan) == "mismatch"


def test_lgamma_near_its_zero_is_good_only_absolutely():
    text = "x = T([64], f32, values=[1.9268])\nr = aten.lgamma.default(x)"
    assert verdict(text, lambda result: result + 3e-6 * (torch.arange(64) == 5)) == "imprecise"
    assert verdict(text, lambda result: result + 3e-4 * (torch.arange(64) == 5)) == "mismatch"


@pytest.mark.parametrize("name", ["ldexp.Tensor", "ldexp_.default"])
def test_a_huge_negative_exponent_gives_zero(name):
    text = f"x = T([1], f64, values=[3])\nn = T([1], i64, values=[{1 - 2**40}])\nr = aten.{name}(x, n)"
    assert verdict(text, lambda result: result.zero_()) == "match"
    assert verdict(text, lambda result: result.fill_(6)) == "mismatch"


@pytest.mark.parametrize("dtype", ["u8", "f32"])
def test_a_running_product_of_a_million_integers_has_a_reference(dtype):
    text = f"x = T([1000000], i32, values=[1])\nr = aten.cumprod.default(x, 0, dtype={dtype})"
    assert verdict(text) == "match"
    assert verdict(text, torch.zeros_like) == "mismatch"


def test_a_careless_remainder_may_wrap_for_integers_as_for_floats():
    for dtype in ("i64", "f32"):
        text = f"x = T([1], {dtype}, values=[1])\nr = aten.remainder.Scalar(x, "
        assert verdict(text + "0.1)", torch.zeros_like) == "imprecise"
        assert verdict(text + "0.3)", torch.zeros_like) == "mismatch"


def test_a_nan_weight_that_meets_only_padding_leaves_just_its_channel_open():
    text = "x = T([1, 2, 1], f32)\nw = T([2, 1, 3], f32, values=[nan, 1, 2, 3, 4, 5])\ng = T([1, 2, 1], f32)\n"
    text += "r, a, b = aten.convolution_backward.default(g, x, w, None, [1], [1], [1], False, [0], 2, "
    text += "[True, False, False])"
    for channel, wanted in [(0, "match"), (1, "mismatch")]:
        assert verdict(text, lambda r, channel=channel: r.index_fill(1, torch.tensor(channel), torch.nan)) == wanted


def test_bicubic_weights_in_bf16_are_imprecise():
    text = "x = T([1, 1, 2, 2], bf16, values=[1, 0, 3, 4])\ng = T([1, 2, 100, 2], bf16)\n"
    assert verdict(text + "r = aten.grid_sampler_2d.default(x, g, 2, 0, False)") == "imprecise"
    assert verdict(text + "r = aten.grid_sampler_2d.default(x, g, 2, 0, False)", lambda r: r.flip(3)) == "mismatch"


@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize(("place", "wanted"), [(-0.9, "match"), (0.0, "mismatch")])
def test_a_grid_sampler_may_skip_only_a_neighbour_of_weight_0(value, place, wanted):
    text = f"x = T([1, 1, 1, 2], f32, values=[1, {value}])\ng = T([1, 1, 1, 2], f32, values=[{place}, 0])\n"
    text += "r = aten.grid_sampler_2d.default(x, g, 0, 1, False)"
    assert verdict(text) == "match"
    assert verdict(text, torch.ones_like) == wanted


def test_lerp_towards_an_infinity_may_be_infinite_or_nan_but_not_finite():
    text = "x = T([1], f32, values=[1])\ny = T([1], f32, values=[-inf])\nw = T([1], f32, values=[-1])\n"
    for value, wanted in [(torch.inf, "match"), (torch.nan, "match"), (1.0, "mismatch")]:
        assert verdict(text + "r = aten.lerp.Tensor(x, y, w)", lambda r, value=value: r.fill_(value)) == wanted


def test_linspace_counted_in_f16_is_imprecise():
    text = "r = aten.linspace.default(2.0, 0.0, 2049, dtype=f16)"
    assert verdict(text, lambda _: 2 + torch.arange(2049).half() * torch.tensor(-2 / 2047).half()) == "imprecise"
    assert verdict(text, lambda result: result.roll(8)) == "mismatch"


def test_a_sum_or_scan_converts_its_operand_to_its_dtype_first():
    scan = "x = T([3], i64, values=[5, 100000, -100000])\nr = aten.cumsum.default(x, 0, dtype=f16)"
    assert verdict(scan) == "match"
    assert verdict(scan, lambda result: result + 1) == "mismatch"
    total = "x = T([2], f32, values=[1.001, -1])\nr = aten.sum.default(x, dtype=bf16)"
    assert verdict(total) == "match"
    assert verdict(total, lambda result: result + 0.5) == "mismatch"


def test_a_step_may_take_its_value_at_zero_for_a_subnormal_that_was_copied():
    text = "x = T([1], f32, values=[{}])\ny = T([1], f32, values=[7])\nc = aten.clone.default(x)\n"
    text += "r = aten.heaviside.default(c, y)"
    assert verdict(text.format(1e-40), lambda result: result.fill_(7)) == "imprecise"
    assert verdict(text.format(1e-30), lambda result: result.fill_(7)) == "mismatch"


def test_a_number_has_the_bound_of_the_tensor_that_it_was_read_from():
    def read(text, change=lambda number: number):
        return verdict(text, lambda number: torch.tensor(change(number), dtype=torch.float64))

    rounded = "x = T([], f16, values=[1])\ny = aten.div.Tensor(x, 3)\nr = aten._local_scalar_dense.default(y)"
    assert read(rounded) == "match"
    assert read(rounded, lambda number: number + 0.05) == "mismatch"
    given = "x = T([], f32, values=[{}])\nr = aten._local_scalar_dense.default(x)"
    assert read(given.format(1e-40), lambda _: 0.0) == "imprecise"
    assert read(given.format(1e-30), lambda _: 0.0) == "mismatch"


@pytest.mark.parametrize("dtype", ["f32", "i64"])
@pytest.mark.parametrize(
    "call", ["index_put.default(x, [i], y)", "index_copy.default(x, 0, i, y)", "scatter_.src(x, 0, i, y)"]
)
def test_only_a_place_that_is_written_twice_may_hold_either_value(call, dtype):
    text = f"x = T([3], {dtype}, values=[0])\ni = T([3], i64, values=[0, 0, 1])\n"
    text += f"y = T([3], {dtype}, values=[4, 5, 6])\nr = aten.{call}"
    for values, wanted in [([4, 6, 0], "match"), ([5, 6, 0], "match"), ([5, 4, 0], "mismatch")]:
        assert verdict(text, lambda result, values=values: result.copy_(torch.tensor(values))) == wanted


def test_a_logarithm_may_cancel_an_exponential_that_overflows_even_in_f64():
    text = "x = T([1], f32, values=[{}])\ny = aten.exp.default(x)\nr = aten.log.default(y)"
    assert verdict(text.format(1000), lambda result: result.fill_(1000)) == "match"
    assert verdict(text.format("inf"), lambda result: result.fill_(1000)) == "mismatch"
    assert verdict("x = T([1], f32, values=[1000])\nr = aten.exp.default(x)", torch.ones_like) == "mismatch"


def test_dividing_the_factor_of_addcdiv_first_may_overflow():
    text = "x = T([1], f32, values=[1])\ny = T([1], f32, values=[{}])\nr = aten.addcdiv.default(x, z, y, value=7)"
    text = "z = T([1], f32, values=[0.01])\n" + text
    assert verdict(text.format(1.5e-38), lambda result: result.fill_(torch.inf)) == "imprecise"
    assert verdict(text.format(1e-30), lambda result: result.fill_(torch.inf)) == "mismatch"


def test_the_angle_of_a_sum_that_may_be_zero_may_be_that_of_either_zero():
    text = "a = T([1], f32, values=[{}])\nx = T([1], f32, values=[-0.0])\ny = aten.add.Tensor(a, a)\n"
    text += "r = aten.atan2.default(y, x)"
    for angle in (torch.pi, -torch.pi):
        assert verdict(text.format(1e-40), lambda result, angle=angle: result.fill_(angle)) == "imprecise"
        assert verdict(text.format(1e-30), lambda result, angle=angle: result.fill_(angle)) == "mismatch"


def test_the_angle_of_an_exact_zero_has_its_sign():
    text = "y = T([1], f32, values=[0.0])\nx = T([1], f32, values=[-1.0])\nr = aten.atan2.default(y, x)"
    assert verdict(text) == "match"
    assert verdict(text, torch.neg) == "mismatch"


def test_an_integer_may_be_converted_to_f32_for_a_call_in_bf16():
    text = "x = T([1], i64, values=[1073742881])\ny = T([1], bf16, values=[46])\nr = aten.fmod.Tensor(x, y)"
    # The exact remainder, those of the integer in bf16 and in f32, and that of none.
    for value, wanted in [(25, "match"), (26, "match"), (38, "match"), (2, "mismatch")]:
        assert verdict(text, lambda result, value=value: result.fill_(value)) == wanted


def test_a_sum_that_starts_from_the_bias_may_overflow_on_the_way():
    text = "b = T([1], f32, values=[{}])\nx = T([1, 2], f32, values=[1e38, -1e38])\ny = T([2, 1], f32, values=[1])\n"
    text += "r = aten.addmm.default(b, x, y)"
    assert verdict(text.format(3e38), lambda result: result.fill_(torch.inf)) == "match"
    assert verdict(text.format(1e38), lambda result: result.fill_(torch.inf)) == "mismatch"


def test_a_cast_that_overflows_is_open_to_later_calls_but_must_itself_be_infinite():
    cast = "x = T([1], f32, values=[{}])\ny = aten._to_copy.default(x, dtype=f16)\n"
    assert verdict(cast.format(2**20) + "r = aten.sub.Tensor(y, x)") == "match"
    assert verdict(cast.format(2**10) + "r = aten.sub.Tensor(y, x)", lambda r: r.fill_(torch.inf)) == "mismatch"
    assert verdict(cast.format(2**20).replace("y =", "r ="), torch.ones_like) == "mismatch"


def test_the_norm_of_one_element_may_be_rounded():
    text = "x = T([1], f32, values=[0.183])\nr = aten.linalg_vector_norm.default(x, 0.5, [0], False)"
    assert verdict(text, lambda result: result.nextafter(torch.tensor(1.0))) == "match"
    assert verdict(text, lambda result: result * 1.1) == "mismatch"


def test_resampled_bytes_may_be_rounded_in_each_pass():
    text = "x = T([1, 1, 2, 2], u8, values=[50, 90, 130, 170])\nr = aten.upsample_bicubic2d.vec(x, [3, 5], False, None)"
    assert verdict(text) == "match"
    assert verdict(text, lambda result: result + 1) == "imprecise"
    assert verdict(text, lambda result: result + 3) == "mismatch"


def test_the_root_of_minus_infinity_may_be_that_of_pow_only_in_f16():
    text = "x = T([1], {}, values=[-inf])\nr = aten.pow.Tensor_Scalar(x, 0.5)"
    for dtype, value, wanted in [
        ("f16", torch.inf, "match"),
        ("f16", torch.nan, "match"),
        ("f16", 0.0, "mismatch"),
        ("f32", torch.inf, "mismatch"),
    ]:
        assert verdict(text.format(dtype), lambda result, value=value: result.fill_(value)) == wanted


def test_an_open_nan_may_be_zero_to_a_later_call_and_a_sure_one_may_not():
    text = "x = T([1], {}, values=[-inf])\ny = aten.pow.Tensor_Scalar(x, -0.5)\nr = aten.all.dims(y, [0])"
    for dtype, value, wanted in [("f16", False, "match"), ("f16", True, "match"), ("f32", False, "mismatch")]:
        assert verdict(text.format(dtype), lambda result, value=value: result.fill_(value)) == wanted


def test_a_wider_copy_of_a_result_that_is_right_is_no_mismatch():
    text = "x = T([64], f16, values=[7])\ny = aten.div.Tensor(x, 3)\nr = aten._to_copy.default(y, dtype=f32)"
    one_ulp = 2**-9 * (torch.arange(64) == 5)
    assert verdict(text, lambda result: result + one_ulp) == "imprecise"
    assert verdict(text, lambda result: result + 20 * one_ulp) == "mismatch"


def test_a_scale_may_be_moved_onto_a_factor_that_it_makes_subnormal():
    text = "a = T([1], f32, values=[80])\nb = T([1], f32, values=[{}])\ns = aten.mul.Tensor(a, 0.125)\n"
    assert verdict(text.format(2e-38) + "r = aten.mul.Tensor(s, b)", torch.zeros_like) == "imprecise"
    assert verdict(text.format(2e-38) + "r = aten.mul.Tensor(a, b)", torch.zeros_like) == "mismatch"
    assert verdict(text.format(2e-35) + "r = aten.mul.Tensor(s, b)", torch.zeros_like) == "mismatch"


def test_a_few_values_that_are_added_again_and_again_round_the_same_way():
    text = "x = T([64], f32)\ni = T([2, 20000], i64, values=[0])\nv = T([2, 1], f32, values=[0.7001, -0.7])\n"
    text += "r = aten.index_put.default(x, [i], v, True)"
    assert verdict(text) == "imprecise"
    assert verdict(text, lambda result: result + 100 * (torch.arange(64) == 0)) == "mismatch"
    assert verdict(text, lambda result: result + 0.01 * (torch.arange(64) == 1)) == "mismatch"


@pytest.mark.parametrize("call", ["cumsum.default(x, 0)", "_softmax.default(x, -1, False)", "amax.default(x, [0])"])
def test_a_tensor_of_no_dimensions_may_be_reduced_along_one(call):
    text = f"x = T([], f32)\nr = aten.{call}"
    assert memory_needed(parse_program(text + "\nreturn r"), 8) > 0
    assert verdict(text) == "match"
