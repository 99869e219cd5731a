"""Each rewrite, run by torch itself, against the operator that it replaces."""

import itertools
import math

import pytest
import torch

from difftest.aten import bind, flatten
from difftest.aten.foreach import foreach_operators
from difftest.backend import Declined
from difftest_backends.ort.rules import RULES, rewrites

aten = torch.ops.aten


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def convolutions():
    geometries = [  # sizes, kernel, stride, padding, dilation, output padding
        ([9], [3], [1], [1], [1], [0]),
        ([10], [4], [3], [0], [2], [2]),
        ([7], [2], [1], [0], [3], [2]),
        ([7, 8], [3, 2], [2, 3], [1, 0], [1, 2], [1, 0]),
        ([6, 5], [1, 1], [2], [0], [1], [1]),
        ([8, 8], [4, 4], [4, 4], [0, 0], [1, 1], [0, 0]),
        ([9, 9], [3, 3], [1, 2], [3, 3], [1, 1], [0, 0]),
        ([4, 5, 4], [2, 3, 1], [1, 2, 2], [1, 1, 0], [2, 1, 1], [0, 1, 0]),
    ]
    masks = itertools.cycle(mask for mask in itertools.product([True, False], repeat=3) if any(mask))
    for (sizes, kernel, *spacing, extra), groups, transposed in itertools.product(geometries, [1, 2, 4], [False, True]):
        x = rand(3, 4, *sizes)
        weight = rand(4, 8 // groups, *kernel) if transposed else rand(8, 4 // groups, *kernel)
        rest = (*spacing, transposed, extra if transposed else [0], groups)
        grad = rand(*aten.convolution(x, weight, None, *rest).shape)
        for mask in ([True] * 3, list(next(masks))):
            yield grad, x, weight, [8], *rest, mask
    yield rand(0, 2, 3), rand(0, 1, 5), rand(2, 1, 3), [2], [1], [0], [1], False, [0], 1, [True] * 3


WINDOWS = [([2, 2], [], [0, 0]), ([3], [1], [1]), ([3, 2], [2, 3], [1, 0]), ([5, 4], [3, 2], [2, 2]), ([1], [2], [0])]


def average_pools():
    shapes, flags = [(2, 3, 8, 9), (2, 7, 5), (0, 2, 6, 6)], [False, True]
    for shape, window, *rest in itertools.product(shapes, WINDOWS, flags, flags, [None, 3]):
        x = rand(*shape)
        yield rand(*aten.avg_pool2d(x, *window, *rest).shape), x, *window, *rest


def max_pools():
    for shape, window, dilation, ceil in itertools.product([(2, 3, 9, 10), (2, 11, 9)], WINDOWS, [1, 2], [False, True]):
        x = rand(*shape).round()  # ties
        out, indices = aten.max_pool2d_with_indices(x, *window, [dilation], ceil)
        yield rand(*out.shape), x, *window, [dilation], ceil, indices


def adaptive_pools():
    for outputs, sizes in itertools.product([(1, 1), (3, 4), (7, 7), (9, 2)], [(7, 7), (5, 12)]):
        yield rand(2, 3, *outputs), rand(2, 3, *sizes)
        yield rand(3, *outputs), rand(3, *sizes)


def resizes(*flags):
    for sizes, scales in itertools.product([(4, 6), (5, 3), (14, 37)], [(2, 2), (1.7, 3.3), (0.5, 1), (1.1, 2.1)]):
        outputs = [math.floor(size * scale) for size, scale in zip(sizes, scales, strict=True)]
        for given in (map(float, scales), (None, None)):
            yield rand(2, 3, *outputs), outputs, [2, 3, *sizes], *flags, *given
    yield rand(1, 2, 1, 9), [1, 9], [1, 2, 4, 1], *flags, None, None


def grid_samples():
    for padding, align_corners, for_input in itertools.product([0, 1], [False, True], [False, True]):
        yield rand(2, 3, 4, 5), rand(2, 3, 6, 7), rand(2, 4, 5, 2), 0, padding, align_corners, [for_input, True]


def bags():
    offsets, bag_of = torch.tensor([0, 2, 2, 5, 7]), torch.tensor([0, 0, 2, 2, 2, 3, 3])
    for given, padding_idx in itertools.product([bag_of, bag_of[:0]], [-1, 3]):
        yield rand(5, 4), rand(6, 4), torch.tensor([3, 1, 5, 3, 0, 0, 2]), offsets, given, 0, padding_idx


def index_puts():
    yield rand(5, 3), [torch.tensor([4, 0, 4])], rand(3, 3), True, True
    yield rand(5, 3), [None, torch.tensor([2, 0])], rand(5, 1), False, False


def attentions(**options):
    for heads, keys, causal in itertools.product([1, 2, 4], [3, 7], [False, True]):
        operands = rand(2, 4, 5, 8), rand(2, heads, keys, 8), rand(2, heads, keys, 8)
        saved = aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, causal, **options)
        yield rand(2, 4, 5, 8), *operands, *saved, 0.0, causal


SAMPLES = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attentions,
    aten.convolution_backward.default: convolutions,
    aten.avg_pool2d_backward.default: average_pools,
    aten.max_pool2d_with_indices_backward.default: max_pools,
    aten._adaptive_avg_pool2d_backward.default: adaptive_pools,
    aten.upsample_nearest2d_backward.default: resizes,
    aten.upsample_bilinear2d_backward.default: lambda: [*resizes(False), *resizes(True)],
    aten.grid_sampler_2d_backward.default: grid_samples,
    aten._embedding_bag_per_sample_weights_backward.default: bags,
    aten._index_put_impl_.default: index_puts,
    aten.silu_backward.default: lambda: [(rand(4, 9), rand(4, 9) * scale) for scale in (1, 30, 1e300)],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted(args, dtype):
    return [a.to(dtype, copy=True) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


def results(op, args, dtype=torch.float64):
    """Pairs of the rule's result in `dtype` and eager's in float64, but for those masked off."""
    ours = flatten(RULES[op].function(*bind(op, converted(args, dtype), {}).values()))
    eagers = flatten(op(*converted(args, torch.float64)))
    wanted = args[-1] if len(eagers) > 1 and isinstance(args[-1], list) else [True] * len(eagers)
    return [(a, b) for a, b, keep in zip(ours, eagers, wanted, strict=True) if keep]


@pytest.mark.parametrize("op", SAMPLES, ids=str)
def test_rule_equals_eager(op):
    for args in SAMPLES[op]():
        for ours, eager in results(op, args):
            torch.testing.assert_close(ours, eager, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("op", SAMPLES, ids=str)
def test_a_special_value_reaches_only_what_it_reaches_in_eager(op, special):
    for args in SAMPLES[op]():
        if args[0].numel():
            args[0].view(-1)[torch.randint(args[0].numel(), ())] = special
        for ours, eager in results(op, args):
            assert torch.equal(ours.isfinite(), eager.isfinite())


# A convolution stays in the program's dtype, and how it accumulates is the runtime's business.
@pytest.mark.parametrize("op", [op for op in SAMPLES if op != aten.convolution_backward.default], ids=str)
def test_half_precision_is_rounded_once(op):
    for args in SAMPLES[op]():
        if op == aten._index_put_impl_.default and args[3]:
            continue  # likewise: it becomes the accumulating `index_put_`, which eager runs too
        for ours, eager in results(op, converted(args, torch.float16), torch.float16):
            assert ours.dtype == torch.float16
            torch.testing.assert_close(ours.double(), eager, rtol=2**-11, atol=1e-5, equal_nan=True)


def test_every_rule_has_samples():
    # `_scaled_mm` has no f64 kernel, so test_fp8_and_unsigned_backends.py holds it to the oracle.
    assert RULES.keys() == SAMPLES.keys() | foreach_operators().keys() | {aten._scaled_mm.default}


def test_attention_with_a_mask_and_a_scale():
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    options = {"attn_mask": rand(2, 1, 5, 1).index_fill(2, torch.tensor(1), -math.inf), "scale": 0.3}
    for args in attentions(**options):
        ours = RULES[op].function(*bind(op, args, options).values())
        torch.testing.assert_close(ours, op(*args, **options), rtol=1e-12, atol=1e-12)


def test_foreach_returns_and_writes_what_eager_does():
    ours, divisors = [rand(3), rand(2, 2)], [rand(3), rand(2, 2)]
    eager = aten._foreach_div.List(ours, divisors)
    torch.testing.assert_close(RULES[aten._foreach_div.List].function(ours, divisors), eager)
    RULES[aten._foreach_div_.List].function(ours, divisors)
    torch.testing.assert_close(ours, eager)


def test_the_gradient_of_a_bias_is_summed_in_float32():
    grad, x, weight = torch.ones(4, 1, 4000).half(), torch.ones(4, 1, 4000).half(), torch.ones(1, 1, 1).half()
    rule = RULES[aten.convolution_backward.default].function
    assert rule(grad, x, weight, [1], [1], [0], [1], False, [0], 1, [False, False, True])[2].item() == 16000


def test_bicubic_grid_sampling_is_declined():
    with pytest.raises(Declined, match="only for bilinear"):
        results(aten.grid_sampler_2d_backward.default, (*next(grid_samples())[:3], 2, 0, False, [True, True]))


def test_a_second_rule_for_an_operator_is_refused():
    with pytest.raises(ValueError, match="two rewrites"):
        rewrites(aten.silu_backward.default, "anything")(abs)
