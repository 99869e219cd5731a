"""Matrix products, convolutions, pooling, norms and resampling, with their backwards."""

import math
from typing import Any

import torch

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.choices import FP8
from difftest.fuzz.ops.catalogue import makes, takes
from difftest.program import Symbol, TensorSpec

aten = torch.ops.aten


def _image(b: Builder, spatial: int, batched: bool = False) -> Value:
    if b.focus is not None:
        return b.subject("f", [spatial + 2] if batched else [spatial + 1, spatial + 2], least=1)
    random = b.random
    lead = [random.pick(1, 2), random.pick(1, 2, 3, 4, 8, 17)][(not batched and random.chance(0.2)) :]
    sides = [random.pick(1, 2, 3, 4, 5, 6, 7, 8, 9, *[13, 16, 17] * (spatial < 3)) for _ in range(spatial)]
    return b.new(lead + sides, random.dtype("f"))


def _gradient(b: Builder, forward: Any, *args: Any) -> tuple[Value, Any]:
    """An input with the shape of the forward call's result, and that result."""
    try:
        result = forward(*(arg.tensor if isinstance(arg, Value) else arg for arg in args))
    except RuntimeError:
        raise DeadEnd from None
    return b.new((result[0] if isinstance(result, tuple) else result).shape, args[0].dtype), result


def _saved(b: Builder, like: torch.Tensor, dtype: str) -> Value:
    return b.index(like.shape, dtype, distinct=True)


@makes("matmul", "_scaled_mm", 1)
def _scaled_matmul(b: Builder, op: str) -> list[Value]:
    """In the sizes, layouts and dtypes that CUDA takes too."""
    random = b.random
    x = b.focus or b.new((random.size(1), random.pick(16, 32, 48, 144)), random.choice(FP8), plain=1)
    if x.dtype not in FP8 or x.rank != 2 or x.shape[1] % 16 or not (x.tensor.numel() and x.tensor.is_contiguous()):
        raise DeadEnd
    (rows, terms), columns = x.shape, random.pick(16, 32, 80)
    other = b.declare(TensorSpec((terms, columns), random.pick(FP8[0], FP8[x.dtype == FP8[0]]), (1, terms)))
    by_row = random.chance(0.3)
    dtype = "bf16" if by_row else random.pick("f32", "bf16", "f16", FP8[0])
    scales = [b.index(shape, "f32", distinct=True) for shape in ([(rows, 1), (1, columns)] if by_row else [(), ()])]
    has_bias = dtype != "f32" and random.flag()
    bias = b.new([columns], "f16" if dtype == "f16" else "bf16", plain=1) if has_bias else None
    return b.call(op, x, other, *scales, bias, None, Symbol(dtype), random.flag())


@makes("matmul", "addmv", 2)
@makes("matmul", "baddbmm", 2, rank=3)
@makes("matmul", "addmm", 2)
@makes("matmul", "bmm", 2, rank=3)
@makes("matmul", "mm", 2)
def _matmul(b: Builder, op: str, rank: int = 2) -> list[Value]:
    x, random = b.subject("fi", [rank]), b.random
    columns = [] if takes(op, "vec") else [random.size()]
    other = b.beside([*x.shape[:-2], x.shape[-1], *columns], x.dtype)
    if not takes(op, "beta"):
        return b.call(op, x, other)
    # PyTorch asks for whole factors with integers.
    factors = (0, 0.0, 1, 1.0, 2, -0.5 if x.kind == "f" else -3)
    scales = {name: random.pick(*factors) for name in ("beta", "alpha") if random.flag()}
    return b.call(op, b.beside([*x.shape[:-1], *columns], x.dtype, broadcast=True), x, other, **scales)


@makes("network", "convolution convolution_backward", 1.5)
def _convolution(b: Builder, op: str) -> list[Value]:
    random = b.random
    spatial = b.focus.rank - 2 if b.focus else random.pick(1, 2, 2, 3)
    if not 1 <= spatial <= 3:
        raise DeadEnd
    x, transposed = _image(b, spatial, batched=True), random.chance(0.25)
    groups = random.choice([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
    kernel, stride, padding, dilation = (
        [random.choice(options) for _ in range(spatial)] for options in ((1, 2, 3), (1, 1, 2), (0, 0, 1, 2), (1, 1, 2))
    )
    each = random.pick(1, 2, 4)
    weight = b.new([*([x.shape[1], each] if transposed else [each * groups, x.shape[1] // groups]), *kernel], x.dtype)
    settings = (stride, padding, dilation, transposed, [random.randrange(s) * transposed for s in stride], groups)
    if not takes(op, "grad_output"):
        return b.call(op, x, weight, b.new([each * groups], x.dtype) if random.flag() else None, *settings)
    grad, _ = _gradient(b, aten.convolution, x, weight, None, *settings)
    return b.call(op, grad, x, weight, [each * groups], *settings, [True, random.flag(), random.flag()])


@makes("network", "avg_pool3d_backward", spatial=3, forward=aten.avg_pool3d)
@makes("network", "avg_pool2d_backward", forward=aten.avg_pool2d)
@makes("network", "avg_pool3d", spatial=3)
@makes("network", "avg_pool2d")
@makes("network", "avg_pool1d", spatial=1)
@makes("network", "max_pool2d_with_indices_backward", forward=aten.max_pool2d_with_indices)
@makes("network", "max_pool3d_with_indices", spatial=3)
@makes("network", "max_pool2d_with_indices max_pool2d")
@makes("network", "max_pool1d", 0.5, spatial=1)
def _pool(b: Builder, op: str, spatial: int = 2, forward: Any = None) -> list[Value]:
    x, random = _image(b, spatial), b.random
    kernel = [random.pick(1, 2, 3, 3, 4, 6) for _ in range(spatial)]
    settings: list[Any] = [kernel, [random.pick(1, 2, 3) for _ in kernel], [random.randint(0, k // 2) for k in kernel]]
    if takes(op, "dilation"):
        # With dilation, a window can lie wholly in the padding, and then has no index to give.
        settings += [[1 if pad else random.pick(1, 1, 2) for pad in settings[2]], random.flag()]
    else:
        settings += [random.flag(), random.flag(), *[random.pick(None, None, 1, 3)] * (spatial > 1)]
    if forward is None:
        return b.call(op, x, *settings)
    grad, result = _gradient(b, forward, x, *settings)
    return b.call(op, grad, x, *settings, *([_saved(b, result[1], "i64")] if takes(op, "indices") else []))


@makes("network", "_adaptive_avg_pool2d_backward", 0.7)
@makes("network", "_adaptive_avg_pool3d", 0.7, spatial=3)
@makes("network", "_adaptive_avg_pool2d", 0.7)
@makes("network", "adaptive_avg_pool1d", 0.7, spatial=1)
@makes("network", "adaptive_max_pool2d", 0.7)
def _adaptive(b: Builder, op: str, spatial: int = 2) -> list[Value]:
    x = _image(b, spatial)
    size = [b.random.pick(1, 2, 3, 5, 7, side) for side in x.shape[-spatial:]]
    if takes(op, "grad_output"):
        return b.call(op, _gradient(b, aten._adaptive_avg_pool2d, x, size)[0], x)
    return b.call(op, x, size)


@makes("network", "upsample_nearest1d.vec upsample_linear1d.vec _upsample_nearest_exact1d.vec", spatial=1)
@makes("network", "upsample_nearest3d.vec upsample_trilinear3d.vec", 0.5, spatial=3)
@makes("network", "_upsample_nearest_exact2d.vec", 0.5)
@makes("network", "upsample_nearest2d.vec upsample_bilinear2d.vec upsample_bicubic2d.vec")
def _upsample(b: Builder, op: str, spatial: int = 2) -> list[Value]:
    random = b.random
    x, corners = _image(b, spatial, batched=True), [random.flag()] * takes(op, "align_corners")
    if random.flag():
        return b.call(op, x, [random.pick(1, 2, 5, 7, 16, 23) for _ in range(spatial)], *corners, None)
    return b.call(op, x, None, *corners, [random.pick(1.0, 2.0, 0.5, 1.5, 1.1, 3.0) for _ in range(spatial)])


@makes("network", "grid_sampler_2d", 0.7)
def _grid_sample(b: Builder, op: str) -> list[Value]:
    x, random = _image(b, 2, batched=True), b.random
    grid = b.new([x.shape[0], random.randint(1, 5), random.size(1), 2], x.dtype, reserved=True)
    return b.call(op, x, grid, random.randrange(3), random.randrange(3), random.flag())


@makes("network", "im2col col2im", 0.5)
def _columns(b: Builder, op: str) -> list[Value]:
    x = _image(b, 2, batched=True)
    settings = [[b.random.choice(options) for _ in range(2)] for options in ((1, 2, 3), (1, 1, 2), (0, 1), (1, 2))]
    if not takes(op, "output_size"):
        return b.call(op, x, *settings)
    return b.call(op, _gradient(b, aten.im2col, x, *settings)[0], x.shape[-2:], *settings)


def _affine(b: Builder, shape: Any, dtype: str) -> list[Value | None]:
    return [b.new(shape, dtype, plain=0.9) if b.random.chance(0.7) else None for _ in range(2)]


@makes("network", "native_layer_norm native_layer_norm_backward")
def _layer_norm(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", (1, 2, 3), least=1)
    shape = x.shape[-b.random.randint(1, x.rank) :]
    weight, bias = _affine(b, shape, x.dtype)
    if not takes(op, "grad_out"):
        return b.call(op, x, shape, weight, bias, b.random.pick(1e-5, 1e-12, 0.1))[:1]
    grad, result = _gradient(b, aten.native_layer_norm, x, shape, weight, bias, 1e-5)
    mean, rstd = (_saved(b, part, x.dtype) for part in result[1:])
    return b.call(op, grad, x, shape, mean, rstd, weight, bias, [True, weight is not None, bias is not None])


@makes("alone", "native_group_norm native_group_norm_backward", 0.7)
def _group_norm(b: Builder, op: str) -> list[Value]:
    """Its kernels take it for granted that their operands are contiguous."""
    random = b.random
    groups, dtype = random.pick(1, 2, 3), random.dtype("f")
    x = b.new([random.pick(1, 2), groups * random.pick(1, 2, 8), *random.shape(1, 1)], dtype, plain=1)
    weight, bias = (b.new(x.shape[1:2], dtype, plain=1) for _ in range(2))
    sizes = (*x.shape[:2], math.prod(x.shape[2:]), groups)
    if not takes(op, "grad_out"):
        return b.call(op, x, random.pick(weight, None), random.pick(bias, None), *sizes, 1e-5)
    mean, rstd = (b.index([x.shape[0], groups], dtype, distinct=True) for _ in range(2))
    return b.call(op, b.new(x.shape, dtype, plain=1), x, mean, rstd, weight, *sizes, [True, True, True])


@makes(
    "network", "_native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training", 0.6
)
def _batch_norm(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", (2, 3, 4), least=2)
    running = [b.new(x.shape[1:2], x.dtype, reserved=True, plain=1) for _ in range(2 * takes(op, "running_mean"))]
    training = [True] * takes(op, "training")
    return b.call(op, x, *_affine(b, x.shape[1:2], x.dtype), *running, *training, b.random.pick(0.1, 0.0, 1.0), 1e-5)[
        :1
    ]


@makes("alone", "_cdist_forward _pdist_forward", 0.4)
def _distance(b: Builder, op: str) -> list[Value]:
    x, order = b.subject("f", [2], least=1), b.random.pick(2.0, 1.0, 0.0, 3.0, math.inf)
    if not takes(op, "x2"):
        return b.call(op, x, order)
    # Mode 2 forbids the matrix product, whose cancellation eager documents.
    return b.call(op, x, b.beside([b.random.size(1), x.shape[1]], x.dtype), order, 2)


@makes("alone", "_fft_r2c _fft_c2r", 0.4)
def _fft(b: Builder, op: str) -> list[Value]:
    """The inverse takes a real signal's transform, since what it does with any other is not specified."""
    x, random = b.subject("f", (1, 2), least=1), b.random
    dims, norm = [x.rank - 1], random.randrange(3)
    is_inverse = takes(op, "last_dim_size")
    spectrum = b.call("_fft_r2c", x, dims, norm, is_inverse or random.flag())
    return b.call(op, *spectrum, dims, norm, x.shape[-1]) if is_inverse else spectrum
