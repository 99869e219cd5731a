"""The adapter's promises: memory, mutation, refusals, options and devices."""

import random

import jax
import pytest
import torch

from difftest.aten import execute
from difftest.backend import Declined, Target, Unavailable, Unsupported
from difftest.backend.failures import is_slip
from difftest.inputs import copy_of, draw
from difftest.inputs.tensors import storage_of
from difftest.program import parse_program
from difftest_backends.xla import Xla, executable
from difftest_backends.xla.compile import refusals
from difftest_backends.xla.decompose import decompose
from difftest_backends.xla.decompositions import OURS
from difftest_backends.xla.graph import run_eagerly
from difftest_backends.xla.rules import RULES
from difftest_backends.xla.translate import translate

aten = torch.ops.aten


def parse(text):
    return parse_program(text.replace("; ", "\n"))


def run(compiled, inputs):
    return compiled.fetch(compiled.run(compiled.load(inputs)), inputs)


def assert_like_eager(xla, program):
    """The outputs, and every element of the inputs' storages, gaps included."""
    ours = draw(program)
    eagers = [copy_of(x) for x in ours]
    names = execute(program, eagers, "cpu")
    actual = run(xla.compile(program, ours), ours)
    torch.testing.assert_close(actual, [names[name] for name in program.outputs])
    torch.testing.assert_close([storage_of(x) for x in ours], [storage_of(x) for x in eagers])


PROGRAMS = {
    "gapped write": "x = T([3, 2], f32, stride=(5, 2), offset=3); r = aten.mul_.Tensor(x, 2); return r",
    "promoting write": "x = T([4], f16); y = T([4], f32); r = aten.add_.Tensor(x, y); return r",
    "fill a broadcast": "x = T([3, 2], f32, stride=(0, 1)); r = aten.fill_.Scalar(x, 2); return r",
    "write one row of a broadcast": (
        "x = T([3, 2], f32, stride=(0, 1)); row = aten.select.int(x, 0, 1); aten.neg_.default(row); return x"
    ),
    "read the gaps": "x = T([3], f32, stride=(3,), offset=2); r = aten.as_strided.default(x, [8], [1], 0); return r",
    "as_strided of a result": (
        "x = T([3, 4], f32, stride=(1, 3)); y = aten.neg.default(x); r = aten.as_strided.default(y, [5], [2]); return r"
    ),
    "as_strided_": "x = T([2, 3], f32); r = aten.as_strided_.default(x, [3, 2], [1, 3]); return r",
    "unsqueeze_": "x = T([2, 3], f32, stride=(8, 2)); aten.unsqueeze_.default(x, 1); aten.relu_.default(x); return x",
    "resize_": "x = T([6], f32); y = aten.neg.default(x); aten.resize_.default(y, [2, 2]); return y",
    "out=": "x = T([4], f32); y = T([4], f32); out = T([4], f64); aten.atan2.out(x, y, out=out); return out",
    "result, then zeroed input": (
        "x = T([6], f32); s = T([2], f32); r = aten.slice_scatter(x, s, 0, 2, 4); aten.zero_.default(x); return r"
    ),
    "conjugate view": "x = T([4], c64); c = aten._conj.default(x); aten.mul_.Tensor(c, 2j); r = aten.neg(c); return r",
    "running statistics": (
        "x = T([4, 3, 2], f32); mean = T([3], f32, stride=(2,)); var = T([3], f32, values=[1.5]); "
        "r, a, b = aten.native_batch_norm.default(x, None, None, mean, var, True, 0.1, 1e-5); return r, a, b"
    ),
    "mixed-dtype norm": (
        "x = T([4, 8], f16); w = T([8], f32); r, a, b = aten.native_layer_norm(x, [8], w, None, 1e-5); return r, a, b"
    ),
    "no inputs": "i = aten.arange.default(8, dtype=i64); r = aten.mul.Tensor(i, 1900000000); return r",
    "bf16": "x = T([2, 3], bf16, stride=(1, 2)); r = aten.neg_.default(x); return r",
    "a 0-d operand that wraps": (
        "x = T([2], u8, values=[0, 1]); y = T([], i16, values=[256]); r = aten.logical_or.default(x, y); return r"
    ),
    "topk of nothing": "x = T([0, 3], f32); r, i = aten.topk.default(x, 2); return r, i",
    "topk of none": "x = T([2, 0], f32); r, i = aten.topk.default(x, 0); return r, i",
    "empty": "x = T([0, 3], f16); r = aten.relu_.default(x); return r",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_means_what_it_does_in_eager(xla, name):
    assert_like_eager(xla, parse(PROGRAMS[name]))


@pytest.mark.parametrize("seed", range(12))
def test_random_chain_of_views_and_writes(xla, seed):
    choose = random.Random(seed).choice
    lines = [f"v0 = T([4, 4], i64, stride={choose([(4, 1), (1, 4), (9, 2)])}, offset={choose([0, 3])})"]
    for n in range(1, 9):
        x = f"v{choose(range(n))}"
        views = [f"t.default({x})", f"slice.Tensor({x}, {choose([0, 1])}, 1, 4, {choose([1, 2])})", f"alias({x})"]
        writes = [f"add_.Tensor({x}, {n})", f"mul_.Tensor({x}, 3)", f"t_.default({x})", f"tril_.default({x})"]
        lines.append(f"v{n} = aten.{choose([*views, *writes, f'neg.default({x})'])}")
    assert_like_eager(xla, parse("\n".join([*lines, f"return {', '.join(f'v{n}' for n in range(9))}"])))


def test_one_compilation_serves_any_count_of_nonzeros(xla):
    program = parse("x = T([2, 3], b8); r = aten.nonzero.default(x); return r")
    compiled = xla.compile(program, draw(program))
    for mask in (torch.zeros(2, 3) > 0, torch.ones(2, 3) > 0, torch.eye(2, 3) > 0):
        assert torch.equal(run(compiled, [mask])[0], mask.nonzero())


def test_no_memory_is_shared_with_torch(xla):
    x = torch.ones(1024)
    compiled = xla.compile(parse("x = T([1024], f32); r = aten.alias.default(x); return r"), [x])
    loaded = compiled.load([x])
    x.zero_()
    compiled.fetch(compiled.run(loaded), [x])[0].zero_()
    assert compiled.fetch(compiled.run(loaded), [x])[0].all()


def test_complex32_travels_as_complex64(xla):
    x = torch.view_as_complex(torch.tensor([[1, 2], [0.1, -3]], dtype=torch.half))
    compiled = xla.compile(parse("x = T([2], c32); r = aten._fft_c2c.default(x, [0], 0, True); return r"), [x])
    (result,) = run(compiled, [x])
    assert result.dtype == torch.complex32 and "complex32" in compiled.notes[0]
    assert torch.equal(torch.view_as_real(result), torch.view_as_real(torch.fft.fft(x.cfloat())).half())


def test_torch_seed_governs_random_ops(xla):
    compiled = xla.compile(parse("a = aten.rand.default([8]); b = aten.rand.default([8]); return a, b"), [])
    torch.manual_seed(1)
    first, second = run(compiled, []), run(compiled, [])
    torch.manual_seed(1)
    assert torch.equal(run(compiled, [])[0], first[0])
    assert not torch.equal(first[0], second[0]) and not torch.equal(*first)


def test_each_stage_runs_alone(xla):
    program = parse("x = T([3, 4], f32, stride=(1, 3)); r = aten.hardswish_.default(x); return r")
    inputs = draw(program)
    expected = torch.nn.functional.hardswish(inputs[0])
    functional = decompose(program, inputs, "cpu")
    torch.testing.assert_close(run_eagerly(functional, inputs)[0], [expected])
    uncompiled = executable(translate(functional), functional, jax.devices("cpu")[0])
    torch.testing.assert_close(run(uncompiled, inputs), [expected])


@pytest.mark.parametrize(
    ("call", "kind"), [("exp.default(x)", "generated"), ("mm.default(x, x)", "library"), ("t.default(x)", "view")]
)
def test_executed_as(xla, call, kind):
    program = parse(f"x = T([128, 128], f32); r = aten.{call}; return r")
    compiled = xla.compile(program, draw(program))
    assert compiled.executed_as == kind and "ENTRY" in compiled.code


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("r = aten.linalg_matrix_exp.default(x)", "no XLA rule for aten.linalg_matrix_exp"),
        ("i = aten.nonzero.default(x); r = aten.neg.default(i)", "shape depends on data"),
        ("r = aten.view.dtype(x, c64)", "does not take boolean or complex"),
        ("y = aten.view(x, [1, 1, 4]); r = aten.upsample_nearest1d.vec(y, None, [2.2])", "choose different pixels"),
        ("r = aten.view.default(x, [7])", "could not decompose aten.view"),
    ],
)
def test_what_we_cannot_express_is_declined(xla, calls, message):
    program = parse(f"x = T([2, 2], f32); {calls}; return r")
    with pytest.raises(Declined, match=message):
        xla.compile(program, [torch.ones(2, 2)])


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda site, x: jax.lax.top_k(x, 9), RuntimeError, "rule for aten.relu.default failed"),
        (lambda site, x: x[:1], ValueError, "gave the shape"),
        (RULES[aten.add.Tensor], TypeError, "missing 2 required"),
        (lambda site, x: jax.lax.erf(x), Unsupported, "does not accept dtype int64"),
    ],
)
def test_a_failing_rule_is_never_xlas_error(xla, monkeypatch, rule, error, message):
    monkeypatch.setitem(RULES, aten.relu.default, rule)
    program = parse("x = T([4], i64); r = aten.relu.default(x); return r")
    with pytest.raises(error, match=message) as raised:
        xla.compile(program, draw(program))
    assert is_slip(raised.value) == (error is not Unsupported)


def test_a_slip_in_a_decomposition_of_ours_is_a_fault(xla, monkeypatch):
    monkeypatch.setitem(OURS, aten.relu.default, OURS[aten.masked_select.default])
    with pytest.raises(TypeError) as raised:
        xla.compile(parse("x = T([4], f32); r = aten.relu.default(x); return r"), [torch.ones(4)])
    assert is_slip(raised.value)


def test_only_unimplemented_is_unsupported():
    with pytest.raises(Unsupported, match="no such kernel"), refusals():
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no such kernel")
    with pytest.raises(jax.errors.JaxRuntimeError), refusals():
        raise jax.errors.JaxRuntimeError("INTERNAL: a pass failed")


def test_noopt_and_options_reach_the_compiler():
    program = parse("x = T([64], f32); r = aten.div.Tensor(x, 3.0); return r")

    def divides(**target):
        return " divide(" in Xla(Target(**target)).compile(program, draw(program)).code

    assert not divides()
    assert divides(variants=frozenset({"noopt"}))
    assert divides(options={"xla_disable_hlo_passes": "algsimp"})


@pytest.mark.parametrize("options", [{"xla_no_such_option": "1"}, {"xla_cpu_enable_fast_math": "perhaps"}])
def test_a_bad_option_is_unavailable(options):
    with pytest.raises(Unavailable, match=next(iter(options))):
        Xla(Target(options=options))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")
def test_cuda_without_a_gpu_says_how_to_fix_it():
    with pytest.raises(Unavailable, match=r"jax\[cuda13\]"):
        Xla(Target(device="cuda"))
