"""Each stand-in on its own, in small kernels, against answers that share no code with it."""

import inspect
import math
import re
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.codegen import triton as codegen
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

from difftest.backend import Declined, Failed, OutOfBounds, SimulatedRun
from difftest_backends.inductor.gpu_sim import arithmetic
from difftest_backends.inductor.gpu_sim.launch import launch
from difftest_backends.inductor.gpu_sim.libdevice import APPROXIMATE, EXACT, name_of

inf, nan = math.inf, math.nan
TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}


def start(kernel, *arguments, grid=(1, 1, 1), block=1, run=None):
    values = [(f"*{TYPES[a.dtype]}" if isinstance(a, torch.Tensor) else "constexpr", a) for a in arguments]
    launch("k", kernel, dict(zip(kernel.arg_names, values, strict=True)), grid, block, run or SimulatedRun())


@triton.jit
def elementwise(out, x, y, z, FUNCTION: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, FUNCTION(*[tl.load(each + at, at < COUNT) for each in (x, y, z)]), at < COUNT)


def apply(function, *operands, dtype=None, run=None):
    out, count = torch.empty_like(operands[0], dtype=dtype), len(operands[0])
    three = (*operands, *operands[:1] * 2)[:3]

    def call(*loaded):
        return function(*loaded[: len(operands)])

    start(elementwise, out, *three, call, count, triton.next_power_of_2(count), run=run)
    return out


def extern(name):
    return lambda *operands: getattr(libdevice, name)(*operands)


def same(got, wanted):
    return list(map(str, got.tolist())) == list(map(str, torch.as_tensor(wanted, dtype=got.dtype).tolist()))


IN_MPMATH = {
    **{name: getattr(mpmath, name) for name in APPROXIMATE if hasattr(mpmath, name)},
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "erfcx": lambda x: mpmath.erfc(x) * mpmath.exp(x * x),
    "y0": lambda x: mpmath.bessely(0, x),
    "y1": lambda x: mpmath.bessely(1, x),
    "cyl_bessel_i0": lambda x: mpmath.besseli(0, x),
    "cyl_bessel_i1": lambda x: mpmath.besseli(1, x),
    "lgamma": lambda x: mpmath.log(abs(mpmath.gamma(x))),
    "pow": mpmath.power,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
POINTS = [-20.25, -3.3, -0.9, -0.4, -1e-6, 1e-9, 0.01, 0.3, 0.75, 0.999, 1.5, 2.7, 6.1, 7.9, 19.0, 55.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", sorted(APPROXIMATE.keys() - {"powi", "rcp.approx.ftz.f32"}))
def test_a_function_of_libdevice_is_as_exact_as_its_dtype(name, dtype):
    x = torch.tensor(POINTS, dtype=dtype)
    operands = [x, x.flip(0) / 8][: len(inspect.signature(getattr(cuda_libdevice, name)).parameters) - 1]
    for got, *point in zip(*(each.tolist() for each in (apply(extern(name), *operands), *operands)), strict=True):
        with mpmath.workdps(40):
            wanted = nan if name == "erfinv" and abs(point[0]) > 1 else IN_MPMATH[name](*map(mpmath.mpf, point))
        if isinstance(wanted, mpmath.mpc) or math.isnan(wanted):
            assert math.isnan(got), point
        else:
            wanted = torch.tensor(float(wanted), dtype=dtype).item()
            assert got == pytest.approx(wanted, rel=0 if dtype == torch.float32 else 1e-12, abs=1e-320), point


@pytest.mark.parametrize(
    ("name", "operands", "wanted"),
    [
        ("ceil", [[-0.5, 1.5, inf]], [-0.0, 2, inf]),
        ("floor", [[-0.5, 1.5, -0.0]], [-1, 1, -0.0]),
        ("trunc", [[-0.5, 1.5]], [-0.0, 1]),
        ("nearbyint", [[-0.5, 1.5, 2.5]], [-0.0, 2, 2]),
        ("llrint", [[-1.5, 2.5]], [-2, 2]),
        ("sqrt", [[-0.0, -1.0, 9.0]], [-0.0, nan, 3]),
        ("copysign", [[2.0, -3.0], [-0.0, 1.0]], [-2, 3]),
        ("fmod", [[-7.0, 7.0, 1.0], [4.0, inf, 0.0]], [-3, 7, nan]),
        ("nextafter", [[1.0, 0.0], [2.0, -1.0]], [1 + 2**-23, -(2**-149)]),
        ("ldexp", [[3.0, 2.0**-140], [2, 200]], [12, 2.0**60]),
        ("ilogb", [[9.0, 2.0**-140, 0.0, inf]], [3, -140, -(2**31), 2**31]),
        ("isnan", [[nan, inf]], [1, 0]),
        ("isinf", [[nan, -inf]], [0, 1]),
        ("signbit", [[-0.0, 0.0]], [1, 0]),
        ("fma", [[1 + 2**-12], [1 + 2**-12], [-1.0]], [2**-11 + 2**-24]),
        ("mul_rn", [[1 + 2**-12], [1 + 2**-12]], [1 + 2**-11]),
        ("pow", [[-2.0, 0.0, nan], [3, -1, 0]], [-8, inf, 1]),
        ("pow", [[-inf, -1.0, 1.0, -0.0], [0.5, inf, nan, 0.5]], [inf, 1, 1, 0.0]),
        ("rsqrt", [[-0.0, inf]], [-inf, 0]),
        ("hypot", [[inf, 3 * 2.0**100], [nan, 4 * 2.0**100]], [inf, 5 * 2.0**100]),
        ("lgamma", [[0.0, -2.0, -inf, 1.0]], [inf, inf, inf, 0]),
        ("erfinv", [[1.0, -1.0, -0.0]], [inf, -inf, -0.0]),
        ("erfcx", [[inf, -inf]], [0, inf]),
        ("j0", [[inf, -inf]], [0, 0]),
        ("y0", [[inf, 0.0]], [0, -inf]),
        ("cyl_bessel_i0", [[inf, -inf]], [inf, inf]),
        ("cyl_bessel_i1", [[inf, -inf]], [inf, -inf]),
    ],
)
def test_exact_and_special_results_are_those_that_cuda_documents(name, operands, wanted):
    tensors = [torch.tensor(each, dtype=torch.int32 if type(each[0]) is int else None) for each in operands]
    assert same(apply(extern(name), *tensors), wanted)


def test_every_function_that_inductor_may_call_has_a_stand_in():
    text = "".join(Path(module.__file__).read_text() for module in (codegen, inspect.getmodule(codegen.OpOverrides)))
    called = set(re.findall(r"libdevice\.([a-z]\w+)\(", text + Path(triton_helpers.__file__).read_text()))
    called -= {"fast_tanhf"}  # AMD's
    symbols = [re.findall(r"__nv_\w+", inspect.getsource(getattr(cuda_libdevice, name))) for name in called]
    assert len(called) > 40 and {name_of(each) for some in symbols for each in some} <= {*EXACT, *APPROXIMATE}
    with pytest.raises(Declined, match="no stand-in for __nv_cbrtf"):
        apply(extern("cbrt"), torch.ones(1))


def test_inline_ptx_runs_only_if_it_is_known():
    def ptx(text):
        return lambda *x: tl.inline_asm_elementwise(text, "", list(x), dtype=tl.float32, is_pure=True, pack=1)

    x = torch.tensor([4.0, 1e-40, 3e38])
    assert same(apply(ptx("rcp.approx.ftz.f32 $0, $1;"), x), [0.25, inf, 0])
    assert same(apply(ptx("fma.rn.f32 $0, $1, $2, $3;"), x[:1], x[:1], x[:1]), [20])
    with pytest.raises(Declined, match="no stand-in"):
        apply(ptx("fma.rn.f32 $0, $3, $2, $1;"), x, x, x)


def test_every_bf16_survives_a_round_trip_and_every_tie_goes_to_even():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    torch.testing.assert_close(
        apply(lambda x: x, every, dtype=torch.float32), every.float(), rtol=0, atol=0, equal_nan=True
    )
    for low_bits in (0, 0x7FFF, 0x8000, 0x8001):
        wide = (every.float().view(torch.int32) | low_bits).view(torch.float32)
        got = apply(lambda x: x.to(tl.bfloat16), wide, dtype=torch.bfloat16)
        torch.testing.assert_close(got, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_bf16_is_a_number_in_arithmetic_comparisons_and_casts():
    x, y = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).mul(50).bfloat16()
    assert same(apply(lambda x, y: x * y + x, x, y), x * y + x)
    assert same(apply(lambda x, y: x < y, x, y, dtype=torch.bool), x < y)
    assert same(apply(lambda x: x.to(tl.int32), x, dtype=torch.int32), x.int())
    assert same(apply(lambda x: x.to(tl.bfloat16), x.int() * 7, dtype=torch.bfloat16), (x.int() * 7).bfloat16())
    assert same(apply(lambda x: tl.full([1], 0.1, tl.bfloat16), x[:1]), [0.1])


def test_casts_saturate_as_a_cards_do():
    x = torch.tensor([nan, inf, -1e30, -1.9, 449.0])
    assert apply(lambda x: x.to(tl.int32), x, dtype=torch.int32).tolist() == [0, 2**31 - 1, -(2**31), -1, 449]
    assert apply(lambda x: x.to(tl.int64), x, dtype=torch.int64).tolist() == [0, 2**63 - 1, -(2**63), -1, 449]
    assert same(
        apply(lambda x: x.to(tl.float8e4nv), x, dtype=torch.float8_e4m3fn).float(), [nan, 448, -448, -1.875, 448]
    )


def test_nan_and_booleans_behave_as_in_compiled_triton():
    x, y = torch.tensor([nan, 1.0]), torch.tensor([2.0, nan])
    assert same(apply(lambda x, y: tl.maximum(x, y), x, y), [2, 1])
    assert same(apply(lambda x, y: triton_helpers.maximum(x, y), x, y), [nan, nan])
    assert same(apply(lambda x: (x != 0) + (x != 0), x), [0, 0])
    assert same(apply(lambda x: ~tl.full([2], -2, tl.uint8), x), [1, 1])


def test_a_doubt_changes_only_what_a_card_might():
    x = torch.tensor([1 + 2**-12])
    apply(lambda x: x * x - 1, x, run=(plain := SimulatedRun()))
    assert plain.doubts == {arithmetic.FUSED}
    assert same(apply(lambda x: x * x - 1, x), [2**-11])
    assert same(apply(lambda x: 1 - x * x, x, run=SimulatedRun(doubt=arithmetic.FUSED)), [-(2**-11) - 2**-24])
    higher, x = SimulatedRun(doubt=next(iter(arithmetic.ERRORS))), torch.tensor([0.0, -inf, inf])
    assert same(apply(extern("exp"), x, run=higher), [1 + 2**-22, 0, inf])


@triton.jit
def rows(out, x, FUNCTION: tl.constexpr):
    at = tl.program_id(0) * 32 + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out + at, FUNCTION(tl.load(x + at)))


@triton.jit
def last_that_is_set(earlier, later):
    return tl.where(later > 0, later, earlier)


@pytest.mark.parametrize("block", [1, 2**30], ids=["in step", "one by one"])
@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: tl.sum(x, 1)[:, None], lambda x: x.sum(2, True)),
        (lambda x: tl.min(x, 0, keep_dims=True), lambda x: x.amin(1, True)),
        (lambda x: tl.max(x), lambda x: x.amax((1, 2), True)),
        (
            lambda x: triton_helpers.max_with_index(x, tl.arange(0, 8)[None, :] + 0 * x, 1)[1][:, None],
            lambda x: x.argmax(2, True),
        ),
        (lambda x: tl.cumsum(x, 0), lambda x: x.cumsum(1)),
        (lambda x: tl.cumsum(x, 1, reverse=True), lambda x: x.flip(2).cumsum(2).flip(2)),
        (
            lambda x: tl.associative_scan(x, 1, last_that_is_set),
            lambda x: x.gather(2, torch.where(x > 0, torch.arange(8), 0).cummax(2).values),
        ),
        (lambda x: tl.reshape(tl.trans(x), [4, 8]), lambda x: x.mT.reshape(3, 4, 8)),
    ],
)
def test_programs_stay_apart_in_reductions_and_scans(function, wanted, block):
    x = torch.randint(-9, 9, (3, 4, 8), generator=torch.Generator().manual_seed(1)).float()
    start(rows, out := torch.empty_like(x), x, function, grid=(3, 1, 1), block=block)
    assert torch.equal(out, wanted(x).expand_as(x).float())


@triton.jit
def is_outside(x):
    return not (x > 0 and x < 2) or (x == 1 and False)


def test_logic_is_by_element_and_a_branch_on_a_block_is_declined():
    assert apply(is_outside, torch.tensor([-1.0, 1.0, 3.0])).tolist() == [1, 0, 1]
    with pytest.raises(Declined, match="a block is used as a condition"):
        apply(lambda x: x if x > 0 else -x, torch.ones(2))


@triton.jit
def uneven(x, tickets):
    me = tl.program_id(0) + 3 * tl.program_id(1)
    tl.store(x + me, tl.load(x + me) + 100)
    for _ in range(me // 2):
        tl.store(x + me, tl.load(x + me) + 1)
    tl.store(tickets + 1 + me, tl.atomic_add(tickets, 1))


def test_programs_that_diverge_store_once_and_run_in_order():
    start(uneven, x := torch.zeros(6), tickets := torch.zeros(7, dtype=torch.int32), grid=(3, 2, 1))
    assert x.tolist() == [100, 100, 101, 101, 102, 102] and tickets.tolist() == [6, 0, 1, 2, 3, 4, 5]


@triton.jit
def scatter(out, indices, values, ADDS: tl.constexpr):
    at = tl.program_id(0) * 2 + tl.arange(0, 2)
    index = tl.load(indices + at)
    tl.device_assert(index != 99, "not 99")
    if ADDS:
        tl.atomic_add(out + index, tl.load(values + at), index != -7)
    else:
        tl.store(values + at, tl.load(out + index, index != -7))


def test_atomic_sums_round_at_each_step():
    out, values = torch.zeros(2).bfloat16(), torch.tensor([256, 1, 1, 5]).bfloat16()
    start(scatter, out, torch.tensor([0, 0, 0, 1]), values, True, grid=(2, 1, 1))
    assert out.tolist() == [256, 5]


@pytest.mark.parametrize(("adds", "verb"), [(True, "stores to"), (False, "loads")])
def test_an_access_outside_its_own_buffer_is_seen_unless_it_is_masked(adds, verb):
    out, values = torch.zeros(4), torch.ones(2)
    start(scatter, out, torch.tensor([3, -7]), values, adds)
    for index in (4, -1):
        with pytest.raises(OutOfBounds, match=f"{verb} element {index} of out, whose memory has 4"):
            start(scatter, out, torch.tensor([0, index]), values, adds)
    with pytest.raises(Failed, match="not 99"):
        start(scatter, out, torch.tensor([0, 99]), values, adds)
    assert np.isfinite(out.numpy()).all()
