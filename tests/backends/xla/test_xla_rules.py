"""Every rule against eager: on one of OpInfo's samples for its op, or where there is none, on a sample from here."""

import math
import random
from dataclasses import replace

import pytest
import torch
from second_device.attention_kernels import KERNELS, attention_program

from difftest.aten import execute, resolve
from difftest.aten.any_dtype import in_any_dtype
from difftest.aten.attention import ON_CUDA
from difftest.backend import Declined
from difftest.inputs import draw, prepare
from difftest.program import parse_program
from difftest.sources.opinfo import database
from difftest_backends.xla.decompositions import OURS
from difftest_backends.xla.rules import RULES
from difftest_backends.xla.rules.registry import lowers

INTS = "T([4], i64, values=[7, -7, 0, 4611686018427387905])"
BAGS = "T([5, 3], f64), T([6], i64, values=[0, 4, 2, 2, 1, 3]), T([4], i64, values=[0, 2, 2, 5])"
ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"
QUERY, KEYS = "T([2, 4, 3, 5], f64)", "T([2, 2, 6, 5], f64), T([2, 2, 6, 5], f64)"
MASKS = ["True", "False, scale=0.3, attn_mask=T([2, 1, 3, 6], f64)", "True, attn_mask=T([3, 1], f64, values=[0, -inf])"]
PAIR = "[T([3], f64), T([2, 2], f64)]"
CALLS = [
    *(f"{ATTENTION}.default({QUERY}, {KEYS}, 0.0, {mask})" for mask in MASKS),
    *(f"{ATTENTION}_backward.default({QUERY}, {QUERY}, {KEYS}, {QUERY}, T([2, 4, 3], f64), 0.0, {m})" for m in MASKS),
    # Eager has no f64 kernel for these.
    "aten._grouped_mm.default(T([9, 4], f32), T([3, 4, 8], f32), T([3], i32, values=[2, 2, 9]))",
    "aten._grouped_mm.default(T([3, 5, 4], f32), T([4, 8], f32), T([3], i32, values=[4, 4, 8]))",
    "aten._grouped_mm.default(T([5, 12], f32), T([12, 4], f32), T([3], i32, values=[4, 4, 12]))",
    "aten._grouped_mm.default(T([2, 5, 4], f32), T([2, 4, 8], f32))",
    "aten._scaled_mm.default(T([3, 16], f8e4m3fn), T([16, 16], f8e5m2, stride=(1, 16)), T([], f32), T([], f32), "
    "out_dtype=f32)",
    "aten.histc.default(T([8], f64, values=[0.0, 1.0, 3.0, 2.99, nan, inf, -0.1, 1.5]), 3, 0, 3)",
    f"aten._foreach_addcdiv.ScalarList({PAIR}, {PAIR}, {PAIR}, [0.5, -2.0])",
    *(f"aten.bitwise_{name}.Scalar({INTS}, 5)" for name in ("and", "or", "xor")),
    *(f"aten.bitwise_{name}.Scalar_Tensor(5, {INTS})" for name in ("and", "or", "xor")),
    f"aten.bitwise_left_shift.Tensor_Scalar({INTS}, 3)",
    f"aten.bitwise_right_shift.Tensor_Scalar({INTS}, 2)",
    *(f"aten.__{side}shift__.Scalar({INTS}, 3)" for side in "lr"),
    *(f"aten.__{side}shift__.Tensor({INTS}, T([4], i64, values=[0, 1, 5, 2]))" for side in "lr"),
    f"aten.floor_divide.Scalar({INTS}, -2)",
    f"aten.div.Scalar_mode({INTS}, 2, rounding_mode='trunc')",
    f"aten.fmod.Scalar({INTS}, -3)",
    "aten.remainder.Scalar_Tensor(7.5, T([3], f64, values=[2.0, -2.0, inf]))",
    "aten.pow.Scalar(3, T([4], i64, values=[0, 5, 70, -1]))",
    "aten.clamp_max.default(T([3], f64, values=[nan, 1.0, -1.0]), 0.5)",
    "aten.view.dtype(T([2, 4], f32), i64)",
    "aten.view.dtype(T([2, 4], i64), i16)",
    "aten.fill.Tensor(T([2, 3], f64), T([], f32))",
    "aten.index_fill.int_Scalar(T([2, 3], f64, stride=(1, 2)), 1, T([1], i64, values=[2]), 7.0)",
    "aten.eye.m(2, 33000, dtype=b8)",
    "aten.copy.default(T([2, 3], f64), T([3], i64))",
    "aten.view_as_real.default(T([3], c128))",
    "aten._conj_physical.default(T([3], c128))",
    "aten.zero.default(T([3], f64))",
    "aten.detach.default(T([3], f64))",
    "aten.lift_fresh.default(T([3], f64))",
    "aten.lift_fresh_copy.default(T([3], f64))",
    "aten.norm.Scalar(T([3, 4], f64), 3)",
    "aten.norm.ScalarOpt_dim_dtype(T([3, 4], f32), 2, [1], True, dtype=f64)",
    "aten.col2im.default(T([2, 12, 12], f64), [5, 6], [2, 3], [2, 1], [0, 1], [2, 1])",
    "aten._index_put_impl_.default(T([3, 2], f64), [T([4], i64, values=[0, -1, 0, 2])], T([4, 2], f64), True, True)",
    "aten._native_batch_norm_legit_no_training.default("
    "T([2, 3, 4], f64), T([3], f64), None, T([3], f64), T([3], f64, values=[0.5, 2.0]), 0.1, 1e-5)",
    *(f"aten._embedding_bag_forward_only.default({BAGS}, False, {mode}, False, None, False, 2)" for mode in range(3)),
]
# In f16 these give other bits if a scalar is rounded at the wrong time, or a sum is accumulated in f16.
ROUNDING = [
    "aten.eq.Scalar(T([2], f16, values=[0.1, 0.5]), 0.1)",
    "aten.eq.Tensor(T([2], f16, values=[0.1, 0.5]), T([], f32, values=[0.1]))",
    "aten.lt.Scalar(T([2], u8, values=[10, 200]), 300)",
    "aten.mul.Tensor(T([64], f16, values=[0.001, 0.3]), 100000.0)",
    "aten.mul.Tensor(T([64], f16, values=[0.001, 0.3]), T([], f32, values=[100000.0]))",
    "aten.div.Tensor(T([64], f16, values=[60000.0]), 100000.0)",
    "aten.add.Tensor(T([64], f16, values=[-60000.0]), 100000.0)",
    "aten.add.Tensor(T([64], f16, values=[-0.1]), 0.1)",
    "aten.rsub.Scalar(T([64], f16, values=[0.1]), 0.1)",
    "aten.remainder.Scalar(T([64], f16, values=[100.0]), 0.1)",
    "aten.pow.Tensor_Scalar(T([64], f16, values=[60000.0]), 0.9)",
    "aten.pow.Tensor_Scalar(T([64], f16, values=[-inf]), 0.5)",
    "aten.pow.Tensor_Scalar(T([64], f32, values=[-inf]), 0.5)",
    "aten.threshold_backward.default(T([64], f16), T([64], f16, values=[0.3]), 0.3)",
    "aten.sum.default(T([5000], f16, values=[1.0]))",
    "aten.mean.default(T([5000], f16, values=[100.0]))",
    "aten.mm.default(T([2, 5000], f16, values=[1.0]), T([5000, 2], f16, values=[1.0]))",
    "aten.bmm.default(T([2, 2, 600], bf16, values=[1.0]), T([2, 600, 2], bf16, values=[1.0]))",
    "aten._to_copy.default(T([2], f32, values=[-3.0, 7.9]), dtype=u8)",
]
SPECIAL = [
    "aten.addmm.default(T([4], f64, values=[nan]), T([1, 4], f64), T([4, 4], f64), beta=0.0)",
    "aten.max.dim(T([3, 4], f64, values=[1.0, 2.0, 2.0, 0.0, 1.0, nan, nan, 3.0, -inf, -inf, -inf, -inf]), 1)",
    "aten.max_pool2d_with_indices(T([1, 4, 4], f64, values=[nan, 1.0, nan, -inf, -inf]), [2, 2], [1, 1], [1, 1])",
    "aten.max_pool2d_with_indices.default(T([1, 4, 4], f64, values=[-inf]), [3, 3], [2, 2], [1, 1], [1, 1], True)",
    "aten.cummax.default(T([6], f64, values=[-inf, 2.0, 2.0, nan, 3.0, nan]), 0)",
    "aten.median.dim(T([2, 3], f64, values=[3.0, 1.0, 2.0, 0.0, nan, 1.0]), 1)",
    "aten.adaptive_max_pool2d.default(T([1, 5, 4], f64, values=[nan, 1.0, 1.0, nan, -inf, -inf, 0.0]), [3, 3])",
    "aten._pdist_forward.default(T([3, 2], f64, values=[nan, 1.0, 2.0, 3.0, 2.0, 4.0]), 0.0)",
    "aten.topk.default(T([5], f64, values=[1.0, nan, inf, -2.0, 0.0]), 3)",
    "aten.sgn.default(T([4], f64, values=[nan, -inf, -0.0, 2.0]))",
    "aten.floor_divide.default(T([4], f64, values=[1.0, -1.0, inf, 0.0]), T([4], f64, values=[0.1, inf, 2.0, 0.0]))",
    "aten.hardtanh_backward.default(T([64], f64), T([64], f64, values=[nan, 0.0, 6.0, 1.0]), 0.0, 6.0)",
    "aten.hardswish_backward.default(T([64], f64), T([64], f64, values=[nan, 3.0, -3.0, inf]))",
    "aten.elu_backward.default(T([64], f64), 1.5, 1, 1, False, T([64], f64, values=[nan, 0.0, -inf, inf]))",
    "aten.nll_loss_backward.default("
    "T([], f64, values=[inf]), T([2, 3], f64), T([2], i64, values=[1, -100]), None, 2, -100, T([], f64))",
    "aten.index_put.default(T([4, 2], f64), [T([4], b8, values=[True, False])], T([2, 2], f64), True)",
    "aten.index_put.default(T([2, 4], f64), [None, T([4], b8, values=[False, True])], T([], f64))",
    "aten.index.Tensor(T([4, 2], f64), [T([4], b8, values=[True, False, True])])",
]
# Each call, with the mean and variance of its 40,000 results.
RANDOM = {
    "aten.rand.default([200, 200])": (0.5, 1 / 12),
    "aten.rand_like.default(T([200, 200], f16))": (0.5, 1 / 12),
    "aten.uniform.default(T([200, 200], f32), -1.0, 3.0)": (1, 16 / 12),
    "aten.randn.default([200, 200])": (0, 1),
    "aten.randn_like.default(T([200, 200], bf16))": (0, 1),
    "aten.normal_functional.default(T([200, 200], f32), 2.0, 3.0)": (2, 9),
    "aten.randint.default(4, [200, 200])": (1.5, 15 / 12),
    "aten.randint.low(-2, 2, [200, 200])": (-0.5, 15 / 12),
    "aten.randperm.default(40000)": (19999.5, 40000**2 / 12),
    "aten.bernoulli.default(T([200, 200], f32, values=[0.2]))": (0.2, 0.16),
    "aten.multinomial.default(T([2, 3], f32, values=[4.0, 0.0, 1.0]), 20000, True)": (0.4, 0.64),
    "aten.multinomial.default(T([40000, 3], bf16, values=[4.0, 0.0, 1.0]), 1)": (0.4, 0.64),
    "aten.bernoulli.p(T([200, 200], f16), 0.9)": (0.9, 0.09),
    "aten.bernoulli.Tensor(T([200, 200], i64), T([200], f32, values=[0.2]))": (0.2, 0.16),
    "aten.bernoulli_.float(T([200, 200], f16), 0.9)": (0.9, 0.09),
    "aten.native_dropout.default(T([200, 200], f32, values=[1.0]), 0.2, True)": (1, 0.25),
}
TESTED_BELOW = ["aten._cudnn_rnn.default", "aten._cudnn_rnn_backward.default", "aten._local_scalar_dense.default"]
# The call of index_fill above decomposes into this.
REACHED = ["prims.copy_strided.default"]


def one_call(call):
    return parse_program(f"r = {call}\nreturn r")


def run(xla, program, inputs):
    executable = xla.compile(program, inputs)
    return executable.fetch(executable.run(executable.load(inputs)), inputs)


@pytest.mark.filterwarnings("ignore")
def test_every_rule_agrees_with_eager_on_an_opinfo_sample(xla, xla_rules):
    rules = {*RULES, *OURS}
    found = xla_rules.samples(database(), rules.__contains__, (torch.float64, torch.int64), most=60)
    failures = {}
    for op, calls in found.items():
        random.Random(op).shuffle(calls)
        # A sample that is declined has not reached the rule's arithmetic, so the next one is tried.
        verdicts = (xla_rules.judge(xla, call) for call in calls)
        outcome, detail = next((v for v in verdicts if v[0] != "declined"), ("declined", "every sample"))
        if outcome not in ("agreed", "known"):
            failures[op] = f"{outcome}: {detail}"
    assert not failures
    ours = {call.partition("(")[0] for call in [*CALLS, *RANDOM, *TESTED_BELOW, *ON_CUDA, *REACHED]}
    assert {str(op) for op in rules} - found.keys() - ours == set()


@pytest.mark.parametrize("call", CALLS + ROUNDING + SPECIAL)
def test_call_agrees_with_eager(xla, xla_rules, call):
    program = one_call(call)
    assert xla_rules.check(xla, program, draw(program)) == ("agreed", "")


@pytest.mark.parametrize("call", RANDOM)
def test_random_op_has_its_distribution(xla, xla_rules, call):
    program, (mean, variance) = one_call(call), RANDOM[call]
    assert "stablehlo" in xla_rules.for_cuda(program, draw(program))
    torch.manual_seed(0)
    values = run(xla, program, draw(program))[0].double()
    assert abs(values.mean() - mean) < 5 * math.sqrt(variance / values.numel())
    assert values.var().item() == pytest.approx(variance, rel=0.06)


@pytest.mark.parametrize(("mode", "kind"), [(1, torch.nn.RNN), (2, torch.nn.LSTM), (3, torch.nn.GRU)])
def test_cudnn_rnn_agrees_with_the_cpu_layer(xla, xla_rules, mode, kind):
    torch.manual_seed(0)
    layer = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True, dtype=torch.float64)
    x, hx, cx = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ([2, 5, 3], [4, 2, 4], [4, 2, 4]))
    weights, grad = list(layer.parameters()), torch.randn(2, 5, 8, dtype=torch.float64)
    output, state = layer(x, (hx, cx) if mode == 2 else hx)
    expected = [output, state[0] if mode == 2 else state, *torch.autograd.grad(output, [x, hx, *weights], grad)]

    inputs = {"x": x, "hx": hx, "cx": cx, "grad": grad} | {f"w{n}": weight for n, weight in enumerate(weights)}
    given = f"x, [{', '.join(list(inputs)[4:])}], 4, x, hx, {'cx' if mode == 2 else None}"
    options = f"{mode}, 4, 0, 2, True, 0.0, True, True, [], None"
    program = parse_program(
        "".join(f"{name} = T({list(tensor.shape)}, f64)\n" for name, tensor in inputs.items())
        + f"y, hy, cy, reserve, buffer = aten._cudnn_rnn.default({given}, {options})\n"
        + f"dx, dh, dc, dw = aten._cudnn_rnn_backward({given}, y, grad, None, None, {options}, x, {[True] * 4})\n"
        + "return y, hy, dx, dh, dw"
    )
    actual = run(xla, program, [tensor.detach() for tensor in inputs.values()])
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
    assert "stablehlo.while" in xla_rules.for_cuda(program, list(inputs.values()))


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_cuda_attention_agrees_with_its_formula(xla, xla_rules, kernel, mode):
    program = parse_program(attention_program(kernel, "f32", backward=mode == "eval"))
    program = prepare(replace(program, mode=mode), "cuda").program
    inputs = draw(program)
    if mode == "train":
        inputs.append(torch.randn(*inputs[0].shape[:3], inputs[2].shape[3]))
    leaves = [tensor.double().requires_grad_() for tensor in inputs[: len(program.inputs)]]
    names = execute(program, leaves, "cpu", lambda _, op, args, kwargs: in_any_dtype(op)(*args, **kwargs))
    expected = [names[name] for name in program.outputs]
    if mode == "train":
        expected += torch.autograd.grad(expected, [leaves[n] for n in program.gradients], inputs[-1].double())
    torch.testing.assert_close(run(xla, program, inputs), expected, check_dtype=False, rtol=1e-4, atol=1e-5)
    assert "stablehlo.dot_general" in xla_rules.for_cuda(program, inputs)


def test_a_number_can_be_returned_but_not_computed_with(xla):
    program = one_call("aten._local_scalar_dense.default(T([1], bf16))")
    (number,) = run(xla, program, draw(program))
    assert (number.dtype, number.tolist()) == (torch.float64, execute(program, draw(program), "cpu")["r"])
    program = parse_program("x = T([], f64)\nn = aten._local_scalar_dense(x)\nr = aten.mul.Scalar(x, n)\nreturn r")
    with pytest.raises(Declined, match="Python number"):
        xla.compile(program, draw(program))


def test_a_second_rule_for_an_op_is_refused():
    rule = RULES[resolve("aten.relu.default")]
    with pytest.raises(ValueError, match="two XLA rules"):
        lowers("relu")(lambda site, x: x)
    assert RULES[resolve("aten.relu.default")] is rule


def test_core_aten_is_covered(xla_rules):
    """Composite ops reach the tracer as their parts, and writes as their functional twins."""
    names = [name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names()]
    ops = [resolve(f"aten.{name}.{overload or 'default'}") for name, _, overload in names if "::" not in name]
    core = [op for op in ops if torch.Tag.core in op.tags and not op._schema.is_mutable]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    assert len(core) > 180
    assert [op for op in core if not (xla_rules.translated(op) or op.has_kernel_for_dispatch_key(composite))] == []
