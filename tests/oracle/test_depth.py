"""The measured allowance: deep programs stay constrained, and what rounding can flip is still allowed."""

from dataclasses import replace

import pytest
import torch

from difftest.aten import execute
from difftest.aten.autograd import with_backward
from difftest.inputs import copies, draw
from difftest.inputs.training import cotangents, with_gradients
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge, power, qualified
from difftest.oracle.judge.evidence import evidence
from difftest.oracle.ledger import OPEN
from difftest.oracle.reference import reference, reference_of_call
from difftest.program import parse_program

aten = torch.ops.aten


def blocks(count, dtype="f32", inputs="", ending=None):
    """Linear, LayerNorm and ReLU. The ending reads the last block's `n`, or its `x` after the ReLU."""
    lines = [f"x0 = T([8, 64], {dtype})", *(f"w{n} = T([64, 64], {dtype})" for n in range(count)), inputs]
    for n in range(count):
        last = n == count - 1
        norm, result = ("n", "x") if last else (f"n{n}", f"x{n + 1}")
        lines += [
            f"a{n} = aten.mm.default(x{n}, w{n})",
            f"{norm}, m{n}, s{n} = aten.native_layer_norm.default(a{n}, [64], None, None, 1e-05)",
            f"{result} = aten.relu.default({norm})",
        ]
    return "; ".join(filter(None, [*lines, ending or "return x"]))


def run(program, inputs, change=lambda op, args: args):
    names = execute(program, copies(inputs), "cpu", lambda _, op, args, kwargs: op(*change(op, args), **kwargs))
    return [names[name] for name in program.outputs]


def verdict(outputs, expected):
    return qualified(judge(Observation(list(outputs), expected.inputs), expected), expected).verdict


@pytest.mark.parametrize(("count", "dtype"), [(3, "f32"), (6, "f32"), (24, "f32"), (6, "f16"), (6, "bf16"), (6, "f64")])
def test_zeros_are_a_mismatch_at_any_depth(bench, count, dtype):
    case = bench(blocks(count, dtype))
    (right,), expected = case.run().outputs, case.reference
    assert judge(Observation([right], case.inputs), expected).verdict == "match"
    assert verdict([torch.zeros_like(right)], expected) == "mismatch"
    assert verdict([right.roll(1)], expected) == "mismatch"


def test_a_small_fault_is_told_from_narrow_products(bench):
    case = bench(blocks(6))
    expected = case.reference
    assert power(expected).constrained == 1

    def tf32(op, args):
        return [each.half().float() for each in args] if op is aten.mm.default else args

    def leaky(op, args):
        return [args[0] + 0.01, args[1]] if op is aten.mm.default and torch.equal(args[1], case.inputs[3]) else args

    assert verdict(run(case.program, case.inputs, tf32), expected) == "imprecise"
    wrong = run(case.program, case.inputs, leaky)
    assert verdict(wrong, expected) == "mismatch"
    found = evidence(Observation(wrong, case.inputs), expected, None)
    tolerance, wanted = torch.tensor(found.tolerance), torch.tensor(found.expected)
    assert ((case.run().outputs[0].flatten()[found.places] - wanted).abs() <= tolerance).all()
    assert ((wrong[0].flatten()[found.places] - wanted).abs() > tolerance).any()


def test_the_reference_is_the_same_each_time_and_leaves_the_generator_alone(bench):
    case, state = bench(blocks(4)), torch.get_rng_state()
    first = case.reference.outputs[0]
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(3)
    assert first.spread and torch.equal(first.bound, case.reference.outputs[0].bound)


def _at_the_edge(ending, move):
    """A program with the input `b`, which `move` sets from the last norm's exact result."""
    program = parse_program(blocks(4, inputs="b = T([8, 64], f32)", ending=ending).replace("; ", "\n"))
    inputs = draw(program)
    exact = execute(program, [each.double() for each in inputs], "cpu")["n"]
    inputs[-1] = torch.zeros(8, 64)
    move(inputs[-1], exact)
    return program, inputs


def _nudged(inputs, place, by):
    moved = copies(inputs)
    moved[-1][place] += by
    return moved


def test_a_flipped_relu_is_no_mismatch_in_a_gradient():
    def move(b, exact):
        b[2, 5] = 1.5e-6 - exact[2, 5]

    program, inputs = _at_the_edge("y = aten.add.Tensor(n, b); r = aten.relu.default(y); return r", move)
    program = with_gradients(replace(program, mode="train"))
    seeds = cotangents(program, inputs, "cpu")
    expected = reference_of_call(program, [*inputs, *seeds], "cpu")
    step = with_backward(program, lambda *given: [execute(program, given, "cpu")["r"]])
    on, off = ([t.detach() for t in step([*_nudged(inputs, (2, 5), by), *seeds])] for by in (3e-6, -6e-6))
    assert (on[1] - off[1]).abs().max() > 1e-3
    assert verdict(on, expected) == verdict(off, expected) == "match"
    for row in (2, 3):  # the other rows' gradients are as tight as ever
        wrong = [each.clone() for each in on]
        wrong[1][row] *= 1.01 if row == 3 else -1
        assert verdict(wrong, expected) == "mismatch"


@pytest.mark.parametrize("result", ["i", "r"])
def test_a_flipped_routing_choice_is_no_mismatch_and_any_other_choice_is(result):
    def move(b, exact):
        b[2, 5], b[2, 9] = 5 - exact[2, 5], 5 + 2e-6 - exact[2, 9]

    ending = "y = aten.add.Tensor(n, b); v, i = aten.topk.default(y, 1); r = aten.embedding.default(w0, i)"
    program, inputs = _at_the_edge(f"{ending}; return {result}", move)
    expected = reference(program, inputs)
    one, other = (run(program, _nudged(inputs, (2, 5), by)) for by in (1e-5, -1e-5))
    assert not torch.equal(one[0], other[0])
    assert verdict(one, expected) == verdict(other, expected) == "match"
    assert verdict(run(program, _nudged(inputs, (3, 7), 9)), expected) == "mismatch"


@pytest.mark.parametrize("count", [4, 7])
@pytest.mark.parametrize("source", ["empty_like.default(x)", "rand_like.default(x)"])
def test_what_an_exemption_opens_stays_open(bench, count, source):
    ending = f"e = aten.{source}; c = aten.cat.default([x, x, e]); r = aten.mm.default(c, w0); return r"
    bound = bench(blocks(count, ending=ending)).reference.outputs[0].bound
    assert (bound[16:] == OPEN).all() and bound[:16].max() < 0.01


def test_an_undefined_cast_stays_open(bench):
    ending = (
        "i = aten._to_copy.default(big, dtype=torch.int32); f = aten._to_copy.default(i, dtype=torch.float32); "
        "r = aten.add.Tensor(x, f); return r, x"
    )
    opened, tight = bench(blocks(7, inputs="big = T([64], f32, values=[1e10])", ending=ending)).reference.outputs
    assert (opened.bound > 1e9).all() and tight.bound.max() < 0.01


def test_a_nan_in_one_row_leaves_the_others_constrained(bench):
    case = bench(blocks(6))
    case.inputs[0][1, 3] = torch.nan
    (right,) = case.run().outputs
    assert case.verdict(right) == "match"
    assert case.verdict(torch.where(right.isnan(), right, 0)) == "mismatch"


@pytest.mark.parametrize(
    ("calls", "wanted"),
    [
        ("r = aten.mul.Tensor(x, 0)", "match"),
        ("r = aten.ones_like.default(x)", "match"),
        ("r = aten.empty_like.default(x)", "match"),
        ("r = aten.slice.Tensor(x, 0, 0, 0)", "match"),
        ("r = aten.rand_like.default(x)", "match"),
        ("m = aten.mean.dim(x, [1], True); c = aten.sub.Tensor(x, m); r = aten.sum.dim_IntList(c, [1])", "match"),
        ("d, m = aten.native_dropout.default(x, 0.5, True); r = aten.sum.dim_IntList(d, [1])", "inconclusive"),
        ("a = aten.add.Tensor(x, 1e9); r = aten.sub.Tensor(a, 1e9)", "inconclusive"),
    ],
)
def test_a_result_is_inconclusive_if_a_gross_fault_would_pass_in_any_output(bench, calls, wanted):
    case = bench(f"x = T([8, 64], f32); y = aten.neg.default(x); {calls}; return y, r")
    found = qualified(case.judge(*case.run().outputs), case.reference)
    assert found.verdict == wanted
    if wanted == "inconclusive":
        assert found.subject == {"role": "output", "position": 1} and 0.5 <= found.constrained < 1
