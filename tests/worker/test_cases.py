"""Training and later calls, on real and on faulty backends, in this process."""

import pytest
import torch
from lab import check

from difftest.backend import Executable, Target, execute, in_eager, with_backward
from difftest.inputs import Draw, NotRunnable, draw_calls, prepare
from difftest.program import parse_program
from difftest.results.symptoms import Symptom
from difftest_backends.eager import Eager
from difftest_backends.torch_compile import TorchCompile

GATE = """Mode: train
x = T([5, 7], f32)
y = T([5, 7], f32)
stopped = aten.detach.default(y)
s = aten.sigmoid.default(x)
r = aten.mul.Tensor(s, stopped)
return r"""
CALLS = """x = T([6], f32)
y = T([6], f32)
scale = 0.5
aten.mul_.Scalar(x, scale)
r = aten.add.Tensor(x, y)
return r
Call: x = T([9], f32), y = T([9], f32, stride=(2,))
Call: scale = 3.0
Call: y = T([6], f32, offset=2, shares=x)"""
APART = CALLS.rpartition("\n")[0]


class Altered(Eager):
    """Eager, with a function between each call and the program."""

    def __init__(self, change, features=Eager.features):
        super().__init__(Target())
        self.change, self.features, self.programs = change, frozenset(features), []

    def compile(self, program, inputs):
        self.programs.append(program)
        return Executable(lambda arguments: self.change(in_eager(program, "cpu").run, arguments))


def with_results(change):
    return Altered(lambda run, arguments: change(*run(arguments)))


@pytest.mark.parametrize(
    "text",
    [GATE, APART, *(f"Mode: train\nx = T([9], f32)\nr = aten.{op}.default(x)\nreturn r" for op in ("relu_", "sgn"))],
)
def test_aot_autograd_is_right(text):
    assert check(TorchCompile(Target(argument="aot_eager")), text).verdict == "match"


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the bug is known for torch 2.13")
def test_aot_autograd_misses_an_overlap_that_comes_in_a_later_call():
    outcome = check(TorchCompile(Target(argument="aot_eager")), CALLS)
    assert (outcome.verdict, outcome.call) == ("mismatch", 4)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda r, dx, dy: [r, dx * 1.01, dy], "scale", "the gradient of x: "),
        (lambda r, dx, dy: [r, None, dy], "absent gradient", "the gradient of x is None; in eager it is a tensor"),
        (lambda r, dx, dy: [r, dx, dx * 0], "absent gradient", "the gradient of y is a tensor; in eager it is None"),
        (lambda r, dx, dy: [r, dx.double(), dy], "dtype", "the gradient of x has the dtype f64"),
        (lambda r, dx, dy: [r + 1, dx, dy], None, "output 0: "),
    ],
)
def test_a_wrong_gradient_is_a_mismatch(change, kind, words):
    outcome = check(with_results(change), GATE)
    assert (outcome.verdict, outcome.kind) == ("mismatch", kind) and outcome.reason.startswith(words)


def test_the_backends_own_backward_runs():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sigmoid())
        backward = staticmethod(lambda context, gradient: gradient)

    class WrongBackward(Eager):
        def compile(self, program, inputs):
            def step(index, op, args, kwargs):
                return Straight.apply(*args) if op is torch.ops.aten.sigmoid.default else op(*args, **kwargs)

            return Executable(with_backward(program, lambda *given: [execute(program, given, "cpu", step)["r"]]))

    assert check(WrongBackward(Target()), GATE).subject == {"role": "gradient", "position": 0}
    assert check(WrongBackward(Target()), GATE.replace("Mode: train", "")).verdict == "match"


def test_a_backend_that_cannot_train_says_so():
    outcome = check(Altered(lambda run, arguments: run(arguments), features=()), GATE)
    assert (outcome.verdict, outcome.reason) == ("unsupported", "the backend cannot train")


def test_inputs_get_gradients_where_eager_allows_them():
    def wanted(text):
        return [
            name for name, spec in prepare(parse_program(f"Mode: train\n{text}"), "cpu").program.inputs if spec.grad
        ]

    norm = "x = T([4, 3], f32)\nw = T([3], f32)\nm = T([3], f32)\nv = T([3], f32)\n"
    norm += "r, a, b = aten.native_batch_norm.default(x, w, None, m, v, True, 0.1, 1e-5)\nreturn r"
    assert wanted(norm) == ["x", "w"]
    assert wanted(norm.replace("w = T([3], f32", "w = T([3], f32, constant=True")) == ["x"]
    assert wanted(norm.replace("w = T([3], f32", "w = T([3], f32, grad=True")) == ["w"]
    with pytest.raises(NotRunnable, match="no input can have a gradient"):
        wanted("x = T([4], i64)\nr = aten.neg.default(x)\nreturn r")


@pytest.mark.parametrize(
    ("change", "call"),
    [
        (lambda run, a: run([a[0], a[1].as_strided(a[1].shape, [1]), a[2]]), 2),
        (lambda run, a: run([a[0], a[1], 0.5]), 3),
        (lambda run, a: run([a[0], a[1].clone(), a[2]]), 4),
    ],
    ids=["strides", "number", "overlap"],
)
def test_what_the_first_call_bakes_in_shows_in_a_later_one(change, call):
    backend = Altered(change)
    outcome = check(backend, CALLS)
    assert (outcome.verdict, outcome.call, len(backend.programs)) == ("mismatch", call, 1)


def test_an_adapter_without_features_compiles_each_call_as_a_plain_program():
    backend = Altered(lambda run, arguments: run(arguments), features=())
    assert check(backend, APART + "\nCall:").calls == 4
    assert [(p.numbers, p.later, p.calls[0].args[1]) for p in backend.programs] == [
        ((), (), n) for n in (0.5, 0.5, 3.0)
    ]
    assert check(backend, CALLS).verdict == "skipped"


def test_only_constants_keep_their_values_between_calls_and_draws():
    program = parse_program(
        "x = T([8], f32)\nw = T([8], f32, constant=True)\nr = aten.mul.Tensor(x, w)\nreturn r\nCall:"
    )
    (x0, w0), (x1, w1) = draw_calls(program)
    x2, w2 = draw_calls(program, which=Draw("special", "huge values"))[0]
    assert torch.equal(w0, w1) and torch.equal(w0, w2) and not torch.equal(x0, x1) and not torch.equal(x0, x2)


@pytest.mark.parametrize(
    "text",
    [
        "x = T([6, 8], f32)\nr = aten.mean.dim(x, [1])",
        "x = T([2, 2], f32, values=[1, 2, 3, 4])\nr = aten.view.default(x, [4])",
        "x = T([6, 8], f32, stride=(1, 6))\nw = T([8, 4], f32, constant=True)\nr = aten.mm.default(x, w)",
        "x = T([4, 6], f32)\nn = 6\ny = aten.sum.dim_IntList(x, [0])\nr = aten.expand.default(y, [4, n])",
        "x = T([2, 3, 8, 8], f32)\nw = T([4, 3, 3, 3], f32)\n"
        "r = aten.convolution.default(x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)",
    ],
)
def test_a_dynamic_backend_gets_three_valid_sizes(text):
    program = prepare(parse_program(f"{text}\nreturn r"), "cpu").resized.program
    calls = draw_calls(program)
    assert len({inputs[0].shape for inputs in calls}) == 3
    for number, inputs in enumerate(calls):
        assert execute(program.at(number), inputs, "cpu")["r"].numel()


def test_a_case_with_no_other_size_says_so():
    prepared = prepare(parse_program("x = T([], f32)\nr = aten.neg.default(x)\nreturn r"), "cpu").resized
    assert not prepared.program.later and "called at only 1 size" in prepared.ran_as()


def test_a_wrong_sign_of_zero_is_another_failure_than_a_wrong_value():
    text = "x = T([2], f32, values=[0.0, 1.0])\nr = aten.neg.default(x)\nreturn r"
    sign, value = (check(with_results(lambda r, step=step: [r + step]), text) for step in (0, 1))
    assert (sign.verdict, sign.kind, value.verdict) == ("mismatch", "sign of zero", "mismatch")
    assert not Symptom.of(sign).resembles(Symptom.of(value))
