import pytest
import torch

from difftest.aten import InvalidCall, execute
from difftest.inputs import Draw, copy_of, draw, draws, prepare, validate
from difftest.inputs.migrations import MIGRATIONS
from difftest.program import parse_program, parse_row
from difftest.sources.known import RETIRED


def program(text):
    return parse_program(text.replace("; ", "\n"))


@pytest.mark.parametrize("layout", ["stride=(1, 5)", "stride=(20, 2), offset=3", "stride=(0, 1)", "stride=(2, 1)"])
def test_inputs_have_their_layout_and_the_seed_decides_their_bits(layout):
    case = program(f"x = T([5, 7], f16, {layout}); r = aten.neg.default(x); return r")
    spec = case.inputs[0][1]
    (first,), (again,), (other,) = draw(case, 1), draw(case, 1), draw(case, 2)
    for tensor in (first, copy_of(first)):
        assert (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()) == (spec.shape, spec.stride, spec.offset)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique()) >= 7


def test_written_values_fill_in_row_major_order_under_every_profile():
    case = program(
        "x = T([2, 3], i32, stride=(1, 2), values=[1, 2, 3, 4]); y = T([3], f32); r = aten.add.Tensor(x, y); return r"
    )
    for which in draws(case, "special"):
        assert draw(case, 0, which)[0].tolist() == [[1, 2, 3], [4, 1, 2]]


def test_indices_stay_in_range_through_views_and_under_every_profile():
    case = program(
        "t = T([9, 2], f32); i = T([6, 10], i64); flat = aten.view.default(i, [60]); "
        "r = aten.embedding.default(t, flat); return r"
    )
    for which in draws(case, "normal") + draws(case, "special"):
        indices = draw(case, 0, which)[1]
        assert (indices.min(), indices.max()) == (0, 8)


def test_saved_tensors_come_from_the_forward_op():
    row = (
        "((T([6, 9], f32), T([6, 9], f32), [9], T([6, 1], f32), T([6, 1], f32), None, None, [True, False, False]), {})"
    )
    _, x, mean, rstd = draw(parse_row("aten.native_layer_norm_backward.default", row))
    torch.testing.assert_close(mean, x.mean(1, keepdim=True))
    torch.testing.assert_close(rstd, (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt())


def test_specials_sit_in_the_tail_and_are_few():
    case = program("x = T([1000], f32); m = T([1000], b8); r = aten.masked_fill.Scalar(x, m, 0.125); return r")
    drawn = {which.theme: draw(case, 0, which) for which in draws(case, "special")}
    assert drawn["NaN"][0][-1].isnan() and drawn["NaN"][0].isnan().sum() <= 2
    assert drawn["infinities"][0][-1].isinf() and drawn["infinities"][0].isfinite().sum() >= 998
    assert drawn["huge values"][0].abs().max() > 1e38
    edges, mask = drawn["edge values"]
    assert (edges == 0.125).any() and (edges == 0.1).any() and ((edges == 0) & edges.signbit()).any()
    assert ((edges != 0) & (edges.abs() < torch.finfo().tiny)).any() and not mask.any()
    assert drawn["a large mean"][0].mean() > 500 * drawn["a large mean"][0].std()


def test_integers_reach_their_whole_range():
    case = program("x = T([99], i8); r = aten.neg.default(x); return r")
    (values,) = draw(case, 0, Draw("special", "huge values"))
    assert (values.min(), values.max()) == (-128, 127)


@pytest.mark.parametrize(("dtype", "wanted"), [("bf16", "bfloat16"), ("f32", "float32"), ("f64", "float64")])
def test_dtype_replays_tensors_and_arguments(dtype, wanted):
    row = parse_row("aten._softmax_backward_data.default", "((T([4, 5], f32), T([4, 5], f32), -1, f16), {})")
    prepared = prepare(row, "cpu", dtype)
    names = execute(prepared.program, draw(prepared.program), "cpu")
    assert names[prepared.program.outputs[0]].dtype == getattr(torch, wanted)
    assert f"f16 replayed as {dtype}" in prepared.ran_as()


def test_cuda_only_calls_are_adapted_on_the_cpu_alone():
    row = parse_row("aten._softmax.default", "((T([4, 5], f16), -1, True), {})")
    assert "half_to_float" in prepare(row, "cpu").ran_as()
    assert prepare(row, "cuda").ran_as() is None


def test_the_dense_equivalent_equals_the_sparse_tensor():
    row = "((2, 1, [4, 5, 3], T([2, 30], i64), T([30, 3], f32)), {'dtype': f32, 'layout': torch.sparse_coo})"
    sparse = prepare(parse_row("aten._sparse_coo_tensor_with_dims_and_tensors.default", row), "cpu")
    inputs, dense = draw(sparse.program), sparse.dense()
    torch.testing.assert_close(
        execute(dense.program, inputs, "cpu")["r"], execute(sparse.program, inputs, "cpu")["r"].to_dense()
    )
    assert "dense equivalent" in dense.ran_as()


def test_the_readers_know_which_overloads_are_migrated():
    assert set(RETIRED) == set(MIGRATIONS)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("r = aten.rellu.default(x)", "did you mean aten.relu?"),
        ("r = aten.relu.Tensor(x)", "the overloads of aten.relu are"),
        ("r = aten.add.Tensor(x)", "lacks its argument 'other'"),
        ("r = aten.add.Tensor(x, x, gamma=1)", "unknown argument 'gamma'"),
        ("r = aten.sum.dim_IntList(x, 'rows')", "the argument 'dim' must be"),
        ("r, s = aten.relu.default(x)", "cannot be unpacked"),
        ("r = aten.add.int(1, 2)", "only tensor operators"),
    ],
)
def test_a_call_that_does_not_fit_its_schema_is_named(call, words):
    with pytest.raises(InvalidCall, match=words.replace("?", r"\?")):
        validate(program(f"x = T([2], f32); {call}; return r"))


def test_the_special_values_of_f8e4m3fn_and_u64():
    program = parse_program("x = T([512], f8e4m3fn)\nn = T([512], u64)\nr = aten.clone.default(x)\nreturn r")
    x, _ = draw(program, 0, Draw("special", "infinities"))
    assert [x.float().min(), x.float().max()] == [-448, 448]
    _, n = draw(program, 0, Draw("special", "huge values"))
    assert {0, 2**53 + 2**24 + 1, 2**63, 2**64 - 1} <= set(n.tolist())
