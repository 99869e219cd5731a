"""No kernel on a device is given operands that would trip an assert on CUDA."""

from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import second_device
from difftest.aten import execute
from difftest.inputs import copies, draw
from difftest.inputs.asserts import InvalidOperand, checked_operands
from difftest.oracle.reference import reference
from difftest.program import parse_program
from second_device import DEVICE
from second_device.workers import outcomes

X, FLOATS, INDEX = "T([2, 3], f32)", "T([2], f32, values=[0, {}])", "T([2], i64, values=[0, {}])"
# Each call, with values that just fit and values that do not.
CALLS = [
    (f"binary_cross_entropy({FLOATS}, T([2], f32, values=[1]))", [1], [1.01, "nan"]),
    (f"binary_cross_entropy(T([2], f32, values=[1]), {FLOATS})", [1], [-0.01]),
    (f"bernoulli.default({FLOATS})", [1], [1.01, "nan"]),
    (f"bernoulli_.Tensor(T([2], f32, values=[7]), {FLOATS})", [0], [-1]),
    (f"multinomial({FLOATS}, 1)", [7], [0, -1, "nan", "inf"]),
    (f"multinomial({FLOATS}, 3, True)", [7], [0, -1, "nan"]),
    (f"poisson({FLOATS})", [0], [-1, "nan"]),
    (f"normal.float_Tensor(0.0, {FLOATS})", [0], [-1]),
    ("_assert_async.default(T([1], f32, values=[{}]))", [2], [0]),
    (f"index_select({X}, 1, {INDEX})", [2], [3, -1]),
    (f"gather(T([3], f32), 0, {INDEX})", [2], [3, -1]),
    (f"scatter.value(T([3], f32), 0, {INDEX}, 1.0)", [2], [3, -1]),
    (f"index_add({X}, 0, {INDEX}, {X})", [1], [2]),
    (f"index_fill.int_Scalar({X}, 1, {INDEX}, 1.0)", [2, -3], [3, -4]),
    (f"take({X}, {INDEX})", [5, -6], [6, -7]),
    (f"index.Tensor({X}, [None, {INDEX}])", [2, -3], [3, -4]),
    (f"index_put({X}, [T([2], b8, values=[True]), {INDEX}], T([], f32))", [2], [3]),
    (f"embedding({X}, {INDEX})", [1], [2, -1]),
    (f"_embedding_bag({X}, {INDEX}, T([1], i64, values=[0]))", [1], [2]),
    (f"_embedding_bag({X}, T([3], i64, values=[0]), {INDEX})", [3], [4]),
    (f"nll_loss_forward({X}, {INDEX}, None, 1, -100)", [2, -100], [3, -1]),
    (f"cross_entropy_loss({X}, {INDEX})", [2], [3]),
    (f"multi_margin_loss({X}, {INDEX})", [2], [3]),
    (f"multilabel_margin_loss_forward(T([2], f32), {INDEX}, 1)", [1, -1], [2, -2]),
    ("max_unpool2d(T([1, 1, 1], f32), T([1, 1, 1], i64, values=[{}]), [2, 2])", [3], [4]),
    (f"masked_scatter({X}, T([3], b8, values=[True, False]), T([{{}}], f32))", [4], [3]),
    (f"repeat_interleave.Tensor({INDEX}, output_size=2)", [2], [1, -1]),
]


def _program(text):
    return parse_program(text.replace("; ", "\n"))


def _is_refused(program):
    try:
        with checked_operands(program, DEVICE):
            execute(program, copies(draw(program), DEVICE), DEVICE)
    except InvalidOperand:
        return True
    return False


@pytest.mark.parametrize(("call", "valid", "invalid"), CALLS)
def test_just_what_the_cpu_rejects_is_refused(call, valid, invalid):
    for value in (*valid, *invalid):
        program = _program(f"r = aten.{call.format(value)}; return r")
        assert second_device.run(_is_refused, program) == (value in invalid), value
        if value in invalid:
            with pytest.raises((RuntimeError, IndexError)):
                execute(program, draw(program), "cpu")


class _Kernels(TorchDispatchMode):
    """The second device's kernels raise where CUDA's would assert."""

    def __init__(self):
        super().__init__()
        self.asserted = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        try:
            return op(*args, **kwargs or {})
        except (RuntimeError, IndexError):
            self.asserted.append(str(op))
            raise


def _through_the_workers(program):
    with _Kernels() as kernels:
        (ordinary, _), (with_nan, other) = outcomes(program, [("normal", 0), ("special", 0)])
    return ordinary.verdict, with_nan.verdict, with_nan.reason, other, kernels.asserted


LOSS = "x = T([64], f32); p = aten.sigmoid(x); r = aten.binary_cross_entropy(p, T([64], f32), None, 0); return r"


@pytest.mark.parametrize(
    "program",
    [
        _program(LOSS),
        replace(_program(LOSS), mode="train"),
        _program("x = T([64, 8], f32); p = aten._softmax(x, 1, False); r = aten.multinomial(p, 1); return p, r"),
    ],
)
def test_a_draw_that_computes_an_invalid_operand_is_skipped(program):
    ordinary, with_nan, reason, other, asserted = second_device.run(_through_the_workers, program)
    assert (ordinary, with_nan, other, asserted) == ("match", "skipped", None, [])
    assert "no valid input" in reason


def _in_the_reference(program):
    with _Kernels() as kernels:
        reference(program, draw(program), DEVICE)
    return kernels.asserted


def test_the_reference_does_not_perturb_an_operand_out_of_its_range():
    chain = "; ".join(f"x{n + 1} = aten.mm(x{n}, w)" for n in range(12))
    start, loss = "x0 = T([1, 1], f32, values=[1]); w = T([1, 1], f32, values=[1])", "aten.binary_cross_entropy(x12, w)"
    assert second_device.run(_in_the_reference, _program(f"{start}; {chain}; r = {loss}; return r")) == []
