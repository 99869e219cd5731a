"""Attention, expert routing and optimiser calls: right answers pass, and planted faults do not."""

import math

import pytest
import torch

from difftest.aten import bind, execute
from difftest.aten.foreach import foreach_operators, single_calls
from difftest.inputs import NotRunnable, draw, draws, prepare
from difftest.program import parse_program

aten = torch.ops.aten
FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"
DTYPES = ["f32", "f16", "bf16"]


def operands(dtype, length=24):
    return f"q = T([1, 4, {length}, 32], {dtype}); " + "".join(
        f"{name} = T([1, 2, {length}, 32], {dtype}); " for name in "kv"
    )


def attention(q, k, v, mask=0.0, scale=32**-0.5, diagonal=1, heads=(0, 0, 1, 1)):
    """Causal attention as it is written down, in f32."""
    q, k, v = q.float(), k.float()[:, heads], v.float()[:, heads]
    scores = q @ k.mT * scale + mask + torch.full((q.shape[2],) * 2, -math.inf).triu(diagonal)
    return aten._safe_softmax(scores, -1) @ v


FAULTS = [{"scale": 1 / 32}, {"diagonal": 2}, {"heads": (0, 1, 0, 1)}, {"mask": 0.0}]


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention(bench, dtype):
    text = f"{operands(dtype)}m = T([24, 24], {dtype}); o, l = {FLASH}(q, k, v, 0.0, True, attn_mask=m); return o"
    case = bench(text)
    q, k, v, mask = case.inputs
    assert (mask == -math.inf).any()
    assert case.verdict(*case.run().outputs) == "match"
    for fault in FAULTS:
        assert case.verdict(attention(q, k, v, **{"mask": mask} | fault).to(q.dtype)) == "mismatch", fault
    assert case.verdict(attention(q, k, v, mask, scale=32**-0.5 * 1.03).to(q.dtype)) != "match"
    for which in draws(case.program, "normal") + draws(case.program, "special"):
        case = bench(text, which)
        assert case.verdict(attention(*case.inputs).to(q.dtype)) != "mismatch", which


def test_attention_keeps_a_nan_that_is_not_hidden(bench):
    case = bench(f"{operands('f32')}o, l = {FLASH}(q, k, v, 0.0, True); return o")
    case.inputs[2][0, 0, 5, 0] = math.nan
    dense = attention(*case.inputs)
    skipping = torch.cat([dense[:, :, :5].nan_to_num(), dense[:, :, 5:]], 2)
    assert [case.verdict(out) for out in (dense, skipping, dense.nan_to_num())] == ["match", "match", "mismatch"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_backward_is_the_gradient_of_its_forward(bench, dtype):
    saved = f"g = T([1, 4, 24, 32], {dtype}); o = T([1, 4, 24, 32], {dtype}); l = T([1, 4, 24], f32)"
    case = bench(f"{operands(dtype)}{saved}; r = {FLASH}_backward(g, q, k, v, o, l, 0.0, True); return r")
    leaves, grad = [tensor.clone().requires_grad_() for tensor in case.inputs[:3]], case.inputs[3]

    def gradients(**fault):
        return torch.autograd.grad(attention(*leaves, **fault), leaves, grad.float())

    assert case.verdict(*case.run().outputs) in ("match", "imprecise")
    # In 16 bits the saved output is rounded, and autograd's is not.
    assert case.verdict(*gradients()) in (("match",) if dtype == "f32" else ("match", "imprecise"))
    for fault in FAULTS[:3]:
        assert case.verdict(*gradients(**fault)) == "mismatch", fault


def program(text):
    return parse_program(text.replace("; ", "\n"))


def test_cuda_attention_runs_on_the_cpu_kernel(bench):
    cuda = "aten._scaled_dot_product_efficient_attention"
    forward = f"{operands('f16')}o, l, seed, offset = {cuda}(q, k, v, None, True, 0.1, True)"
    rest = "0.1, [True, True, True, False], True); return r"
    chain = f"{forward}; r = {cuda}_backward(o, q, k, v, None, o, l, seed, offset, {rest}, seed"
    row = f"{operands('f16')}o = T([1, 4, 24, 32], f16); r = {cuda}_backward(q, q, k, v, None, o, "
    row += f"T([1, 4, 32], f32), T([], i64), T([], i64), {rest}"
    for text in (chain, row):
        assert all("without dropout" in prepare(program(text), device).ran_as() for device in ("cpu", "cuda"))
        case = bench(text)
        assert [tensor.shape for tensor in case.run().outputs] == [tensor.shape for tensor in case.inputs[:3]]
        assert case.verdict(*case.run().outputs) in ("match", "imprecise")


@pytest.mark.parametrize(
    ("call", "device", "reason"),
    [
        (f"{FLASH}({', '.join(['T([1, 2, 4, 8], f64)'] * 3)})", "cuda", "no f64"),
        (f"{FLASH}({', '.join(['T([1, 2, 4, 6], f32)'] * 3)})", "cuda", "a multiple of 16 bytes"),
        (f"{FLASH}(T([1, 3, 24, 32], f16), k, v)", "cpu", "no valid input"),
        (f"{FLASH}(T([1, 4, 24, 32], f16, stride=(3072, 768, 1, 24)), k, v)", "cpu", "no valid input"),
        (f"{FLASH}_backward(q, q, k, v, k, T([1, 4, 24], f32), 0.0, False)", "cpu", "an output of its shape"),
        (f"{FLASH}_backward(q, q, k, v, q, T([1, 4, 24, 1], f32), 0.0, False)", "cpu", "one logsumexp for each row"),
        ("aten._scaled_dot_product_flash_attention(T([1, 4, 8, 32], f16), k, v, 0.0, True)", "cpu", "needs CUDA"),
    ],
)
def test_attention_that_the_device_cannot_run_is_skipped(call, device, reason):
    with pytest.raises(NotRunnable, match=reason):
        prepare(program(f"{operands('f16')}r = {call}; return r"), device)


def test_big_attention_and_grouped_matmuls_scale_down():
    q, k, mask = "T([8, 32, 2048, 64], bf16)", "T([8, 8, 2048, 64], bf16)", "T([8, 1, 2048, 2048], bf16)"
    for call in (
        f"{FLASH}_backward({q}, {q}, {k}, {k}, {q}, T([8, 32, 2048], f32), 0.0, False, attn_mask={mask})",
        "aten._grouped_mm(T([4096, 1024], f32), T([64, 1024, 2048], f32), T([64], i32))",
    ):
        prepared = prepare(program(f"r = {call}; return r"), "cpu")
        assert prepared.scaled
        assert prepared.elements < 2**19
        assert not any(tensor.isnan().any() for tensor in draw(prepared.program))


@pytest.mark.parametrize("shapes", [([24, 16], [3, 16, 8]), ([3, 8, 16], [16, 24]), ([8, 24], [24, 16])])
def test_grouped_matmul(bench, shapes):
    case = bench(f"r = aten._grouped_mm(T({shapes[0]}, bf16), T({shapes[1]}, bf16), T([3], i32)); return r")
    left, right, ends = case.inputs
    assert ends.tolist() == sorted(ends.tolist())
    assert ends[-1] == 24
    assert case.verdict(*case.run().outputs) == "match"
    ends.copy_(torch.tensor([8, 16, 24]))
    assert case.verdict(aten._grouped_mm(left, right, ends.new_tensor([8, 8, 24]))) == "mismatch"


def test_rows_past_the_last_group_are_open(bench):
    case = bench("r = aten._grouped_mm(T([6, 4], f32), T([2, 4, 4], f32), T([2], i32, values=[1, 4])); return r")
    (out,) = case.run().outputs
    assert case.verdict(out.index_fill(0, torch.tensor([4, 5]), math.nan)) == "match"
    assert case.verdict(out.index_fill(0, torch.tensor([3]), 9.0)) == "mismatch"


def test_histogram_is_exact_but_next_to_a_rounded_edge(bench):
    case = bench("r = aten.histc(T([4], f32, values=[0.0, 0.1, 0.25, 0.5]), 5, 0, 0.5); return r")
    counts = {
        (1, 1, 1, 0, 1): "match",
        (2, 0, 1, 0, 1): "match",
        (1, 1, 0, 1, 1): "mismatch",
        (1, 1, 1, 0, 0): "mismatch",
    }
    assert {each: case.verdict(torch.tensor(each).float()) for each in counts} == counts
    case = bench("r = aten.histc(T([3], i32, values=[0, 1, 2]), 2, 0, 2); return r")
    assert [case.verdict(torch.tensor(each).int()) for each in ([1, 2], [2, 1])] == ["match", "mismatch"]


def test_rms_norm_keeps_the_epsilon_of_its_dtype(bench):
    case = bench("r = aten._fused_rms_norm(T([2, 8], f32, values=[1e-4]), [8], None, None); return r")
    assert case.verdict(*case.run().outputs) == "match"
    assert case.verdict(*aten._fused_rms_norm(case.inputs[0], [8], None, 0.0)) == "mismatch"


def test_foreach_follows_the_rules_of_its_single_operator(bench):
    pair = "[T([40], bf16), T([9], f32)]"
    case = bench(
        f"r = aten._foreach_sqrt({pair}); aten._foreach_addcdiv_.ScalarList(r, {pair}, {pair}, [2, 3]); return r"
    )
    first, second = case.run().outputs
    assert first.isfinite().all()
    assert case.inputs[-1].abs().min() >= 0.25
    assert [case.verdict(first, second * factor) for factor in (1, 1.001)] == ["match", "mismatch"]


def test_every_foreach_operator_equals_its_single_calls():
    def arguments(op):
        torch.manual_seed(0)
        kinds = {
            "List[Tensor]": lambda: [torch.rand(size, size, dtype=torch.float64) for size in (2, 3)],
            "List[number]": lambda: [0.3, 0.6],
            "number": lambda: 0.7,
            "Tensor": lambda: torch.tensor(0.4, dtype=torch.float64),
        }
        return {p.name: kinds[str(p.type)]() for p in op._schema.arguments if str(p.type) in kinds}

    assert len(foreach_operators()) > 100
    for op in foreach_operators():
        whole = arguments(op)
        expected = op(**whole) or whole["self"]
        found = [single(*args, **kwargs) for single, args, kwargs in single_calls(op, bind(op, [], arguments(op)))]
        torch.testing.assert_close(found, list(expected), msg=str(op))


def test_a_divisor_past_the_range_of_f16_is_not_infinity(bench):
    case = bench("r = aten.div.Tensor(T([2], f16, values=[1000.0, 2000.0]), 100000); return r")
    assert [case.verdict(out) for out in (*case.run().outputs, torch.zeros(2).half())] == ["match", "mismatch"]


def test_addcmul_may_scale_before_or_after_its_product(bench):
    factor = "T([2], f32, values=[3e19, 2.0])"
    case = bench(f"r = aten.addcmul(T([2], f32, values=[1.0]), {factor}, {factor}, value=0.001); return r")
    results = [[9e35, 1.004], [math.inf, 1.004], [9e35, 1.04]]
    assert [case.verdict(torch.tensor(result)) for result in results] == ["match", "match", "mismatch"]


@pytest.mark.parametrize(
    "last",
    [
        "aten._reshape_alias(t, [96, 64, 512], [32768, 512, 1])",
        "aten.convolution_backward(t, T([6, 3, 64, 512], f32), T([16, 3, 1, 1], f32), [16], "
        "[1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, True])",
    ],
)
def test_a_chain_stays_valid_when_scaled_into_an_op_whose_shapes_nothing_checks(last):
    scaled = prepare(
        program(f"t = aten.view(T([6144, 512], f32), [6, 16, 64, 512]); r = {last}; return r"), "cpu"
    ).program
    names = execute(scaled, draw(scaled), "cpu")
    assert names[scaled.outputs[0]].shape in (names["t"].flatten(0, 1).shape, (names["t"].shape[1], 3, 1, 1))


def test_a_write_through_another_dtype_is_a_write_to_the_input(bench):
    case = bench("x = T([2], i32, values=[1065353216]); r = aten.view.dtype(x, f32); aten.mul_.Tensor(r, 3); return r")
    (out,) = case.run().outputs
    assert [case.verdict(each) for each in (out, out / 3)] == ["match", "mismatch"]
