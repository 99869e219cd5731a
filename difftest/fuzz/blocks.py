"""Long programs: the blocks of real models, stacked, with a stray call here and there.

Fusion, the reuse of buffers and the choice of what a backward pass recomputes need this much room.
"""

from collections.abc import Callable

from difftest.fuzz.builder import Value
from difftest.fuzz.orders import MOST_CALLS
from difftest.fuzz.steps import ELEMENTWISE, PRODUCERS, REDUCERS, Steps
from difftest.program import Symbol

Block = Callable[[Steps, Value], Value]
_WIDTHS = (4, 6, 8, 8, 12, 16, 16, 18, 24, 32, 34)
_ACTIVATIONS = ("relu", "relu", "gelu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardtanh", "leaky_relu")


def activations(step: Steps) -> Value:
    """A batch of sequences or of images."""
    random = step.random
    batch, length, width = random.pick(1, 2, 3), random.pick(1, 3, 5, 8, 9, 16), random.choice(_WIDTHS)
    image = (batch, random.pick(3, 4, 8, 16), *(random.pick(4, 6, 7, 8) for _ in range(2)))
    shape = random.pick((batch * length, width), (batch, length, width), (batch, length, width), image, image)
    return step.b.new(shape, random.dtype("f"), plain=0.8)


def _weight(step: Steps, like: Value, *shape: int) -> Value:
    return step.b.new(shape, like.dtype, plain=0.95)


def _linear(step: Steps, x: Value, width: int = 0) -> Value:
    width = width or x.shape[-1]
    bias = _weight(step, x, width) if step.random.chance(0.7) else None
    return step.call("linear", x, _weight(step, x, width, x.shape[-1]), bias)


def _activated(step: Steps, x: Value) -> Value:
    return step.op(step.random.choice(_ACTIVATIONS), x)


def _scaled_or_shifted(step: Steps, x: Value, *shape: int) -> Value:
    op = step.random.pick("add.Tensor", "add.Tensor", "sub.Tensor", "mul.Tensor")
    alpha = {"alpha": step.random.pick(0.5, 2, -1)} if not op.startswith("mul") and step.random.chance(0.3) else {}
    return step.call(op, x, _weight(step, x, *shape), **alpha)


def _feed_forward(step: Steps, x: Value) -> Value:
    width = step.random.choice(_WIDTHS)
    hidden = _activated(step, _linear(step, x, width))
    if step.random.chance(0.4):
        hidden = step.call("mul.Tensor", hidden, _linear(step, x, width))
    return _linear(step, hidden, x.shape[-1])


def _layer_norm(step: Steps, x: Value) -> Value:
    return step.call("layer_norm", x, x.shape[-1:], *(_weight(step, x, x.shape[-1]) for _ in range(2)))


def _rms_norm(step: Steps, x: Value) -> Value:
    wide = x if x.dtype == "f32" else step.call("_to_copy", x, dtype=Symbol("f32"))
    squares = step.call("mean.dim", step.call("pow.Tensor_Scalar", wide, 2), [-1], True)
    normed = step.call("mul.Tensor", wide, step.call("rsqrt", step.call("add.Tensor", squares, 1e-6)))
    normed = normed if wide is x else step.call("_to_copy", normed, dtype=Symbol(x.dtype))
    return _scaled_or_shifted(step, normed, x.shape[-1])


def _rotary(step: Steps, x: Value) -> Value:
    first, second = (step.call("slice.Tensor", x, -1, *ends) for ends in ((0, x.shape[-1] // 2), (x.shape[-1] // 2,)))
    turned = step.call("cat", [step.call("neg", second), first], -1)
    return step.call("add.Tensor", *(step.call("mul.Tensor", v, _weight(step, x, *x.shape[-2:])) for v in (x, turned)))


def _attention(step: Steps, x: Value) -> Value:
    random, length = step.random, x.shape[-2]
    heads = step.call("transpose.int", step.call("reshape", x, [-1, length, 2, x.shape[-1] // 2]), 1, 2)
    key, value = (_weight(step, x, *heads.shape) for _ in range(2))
    scores = step.call("matmul", heads, step.call("transpose.int", key, -2, -1))
    scores = step.call(*random.pick(("div.Tensor", scores, 4.0), ("mul.Tensor", scores, 0.25)))
    if random.chance(0.25):
        scores = step.call("add.Tensor", scores, _weight(step, x, length, length))
    elif random.chance(0.25):
        scores = step.call("masked_fill.Scalar", scores, step.b.new([length, length], "b8"), -1e4)
    mixed = step.call("matmul", step.call("softmax.int", scores, -1), value)
    return step.call("reshape", step.call("transpose.int", mixed, 1, 2), x.shape)


def _cache(step: Steps, x: Value) -> Value:
    """The latest step joins those before it."""
    past = _weight(step, x, *x.shape_with(-2, x.shape[-2] + 3))
    if step.random.flag():
        return step.call("cat", [past, x], -2)
    step.call("copy_", step.call("slice.Tensor", past, -2, 2, 2 + x.shape[-2]), x)
    return past


def _projections(step: Steps, x: Value) -> Value:
    """One product, split in two that meet again."""
    first, second = step.b.call("split.Tensor", _linear(step, x, 2 * x.shape[-1]), x.shape[-1], -1)
    return step.call("mul.Tensor", first, _activated(step, second))


def _convolution(step: Steps, x: Value) -> Value:
    random, channels = step.random, x.shape[1]
    side, groups = random.pick(1, 3, 3), random.pick(1, 1, channels)
    width = channels if groups > 1 or random.flag() else random.pick(4, 8, 16)
    bias = _weight(step, x, width) if random.flag() else None
    weight = _weight(step, x, width, channels // groups, side, side)
    y = step.call("conv2d", x, weight, bias, [random.pick(1, 1, 2)], [side // 2], [1], groups)
    if random.chance(0.4):
        y = _scaled_or_shifted(step, y, width, 1, 1)
    elif random.flag():
        running = [step.b.new([width], y.dtype, reserved=True, plain=1) for _ in range(2)]
        affine = [_weight(step, y, width) for _ in range(2)]
        y = step.call("_native_batch_norm_legit_no_training", y, *affine, *running, 0.1, 1e-5)
    return _activated(step, y) if random.chance(0.7) else y


def _excitation(step: Steps, x: Value) -> Value:
    squeezed = step.call("mean.dim", x, [2, 3], True)
    gate = step.call("conv2d", squeezed, _weight(step, x, x.shape[1], x.shape[1], 1, 1))
    return step.call("mul.Tensor", x, step.call("sigmoid", gate))


def _resampling(step: Steps, x: Value) -> Value:
    return step.op(step.random.pick("max_pool2d", "avg_pool2d", "upsample_nearest2d.vec", "group_norm"), x)


def _branches(step: Steps, x: Value) -> Value:
    return step.call("cat", [_activated(step, x), step.several(x, 0, 1, "pointwise"), _convolution(step, x)], 1)


_OF_SEQUENCES: list[Block] = [_feed_forward, _layer_norm, _rms_norm, _rotary, _attention, _cache, _projections, _linear]
_OF_IMAGES: list[Block] = [_convolution, _convolution, _convolution, _excitation, _resampling, _branches]


def stacked(step: Steps, x: Value) -> list[Value]:
    """Blocks on a floating value of two or more dimensions. Returns the results on the way that are outputs too."""
    b, random, shown = step.b, step.random, []
    length = random.randint(6, MOST_CALLS)
    for _ in range(MOST_CALLS):
        if len(b.calls) >= length:
            break
        with b.or_nothing():
            y = random.choice(_OF_IMAGES if x.rank == 4 else _OF_SEQUENCES)(step, x)
            if y.shape == x.shape and random.flag():
                y = step.call("add.Tensor", *random.sample([x, y], 2))
            if random.chance(0.3):
                with b.or_nothing():
                    stray = step(y, *random.pick(ELEMENTWISE, PRODUCERS, REDUCERS))
                    y = stray if stray.dtype == y.dtype and stray.rank > 1 and stray.tensor.numel() else y
            x = y
            shown += [y] * random.chance(0.3)
    if random.chance(0.3):
        with b.or_nothing():
            step(x, "loss")
    return shown
