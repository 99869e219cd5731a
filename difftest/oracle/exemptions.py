"""Every way in which a reference admits more than rounding. docs/verdicts.md has this list as a table.

Nothing loosens a reference but through `Ledger.grants`, which records the exemption.
"""

from dataclasses import dataclass
from math import inf, nan
from typing import Any


@dataclass(frozen=True)
class CounterTest:
    program: str
    """Its lines, separated by semicolons. It returns `r`."""
    right: Any
    """An answer that passes only because of the exemption: the elements of `r` in order, repeated to fill it."""
    wrong: Any
    """One that fails all the same."""
    dtype: str | None = None
    """Of those two, if it is not eager's."""
    on_gpu: bool = False
    """Whether the right answer passes only there."""


@dataclass(frozen=True, eq=False)
class Exemption:
    id: str
    applies: str
    reason: str
    demands: str
    counter_test: CounterTest


EXEMPTIONS: list[Exemption] = []


def _exemption(id: str, applies: str, reason: str, demands: str, counter_test: CounterTest) -> Exemption:
    EXEMPTIONS.append(Exemption(id, applies, reason, demands, counter_test))
    return EXEMPTIONS[-1]


UNINITIALISED = _exemption(
    "uninitialised",
    "`empty` and the like, and what lies past the last group of a `_grouped_mm`",
    "New memory has undefined contents",
    "Shape, dtype, strides, and what is written there later",
    CounterTest(
        "x = T([], f32, values=[3]); r = aten.new_empty.default(x, [2]); first = aten.select.int(r, 0, 0); "
        "aten.copy_.default(first, x)",
        right=[3, 7],
        wrong=[7, 7],
    ),
)
RANDOM = _exemption(
    "random",
    "A call that draws random numbers",
    "Each backend has its own generator",
    "The possible values, and a Kolmogorov-Smirnov test at a level of 10⁻⁹. What is computed from them is open",
    CounterTest("x = T([1024], f32); r = aten.bernoulli.p(x, 0.5)", right=[0, 1], wrong=[0, 1, 1, 1]),
)
TIES = _exemption(
    "ties",
    "The indices from `topk`, `sort`, max pooling and the like, and the order of an unsorted `topk`",
    "Any of several equal elements is right",
    "Each index points at a right value, and none repeats. To a later call, a tied index is unsure",
    CounterTest(
        "x = T([4], f32, values=[2, 2, 2, 1]); v, r = aten.topk.default(x, 3)", right=[2, 1, 0], wrong=[0, 1, 1]
    ),
)
NEAR_TIES = _exemption(
    "near-ties",
    "`argmax`, a stable sort and the like, of a rounded operand",
    "The first of equal elements is promised, but a rounding can make or break a tie",
    "The index points at a value within rounding of the right one",
    CounterTest(
        "x = T([3], f16, values=[-9, 0.25, 0.26]); y = aten.add.Tensor(x, 1024); r = aten.argmax.default(y)",
        right=[1],
        wrong=[0],
    ),
)
UNSURE_INTEGER = _exemption(
    "unsure-integer",
    "A call that takes an integer which may differ as an index, or multiplies it or reads its bits",
    "The ends of its bound say nothing of what lies between them",
    "After an index, the rest of the program. Else also every element whose integers are sure",
    CounterTest(
        "x = T([2], f32, values=[2, 2.5]); y = aten.mul.Tensor(x, 3); i = aten._to_copy.default(y, dtype=i32); "
        "r = aten.bitwise_and.Scalar(i, 6)",
        right=[0, 6],
        wrong=[6, 4],
    ),
)
NOT_UNIQUE = _exemption(
    "not-unique",
    "SVD, eigendecompositions and QR",
    "They are free in sign, phase and order",
    "Shape, dtype, singular values, and the eigenvalues of `eigh`",
    CounterTest(
        "x = T([1, 1], f32, values=[3]); s, v = aten._linalg_eigh.default(x); s1 = aten.view.default(s, [1, 1]); "
        "r = aten.cat.default([s1, v])",
        right=[3, -1],
        wrong=[7, 1],
    ),
)
STATISTICS = _exemption(
    "saved-statistics",
    "The mean and inverse deviation that a 16-bit norm saves",
    "Eager saves them in 16 bits on the CPU, and in f32 on CUDA",
    "One of those dtypes, and the values",
    CounterTest(
        "x = T([1, 2], f16, values=[1, 3]); y, r, s = aten.native_layer_norm.default(x, [2], None, None, 1e-05)",
        right=[2],
        wrong=[3],
        dtype="f32",
    ),
)
TWO_WRITES = _exemption(
    "two-writes",
    "A place that `index_put`, `index_copy` or `scatter` writes twice",
    "The writes land in any order",
    "One of the values written. Past eight of them, a value no further off than they are",
    CounterTest(
        "x = T([1], f32, values=[0]); i = T([2], i64, values=[0]); y = T([2], f32, values=[4, 8]); "
        "r = aten.index_put.default(x, [i], y)",
        right=[4],
        wrong=[7],
    ),
)
SIGNED_ZERO = _exemption(
    "signed-zero",
    "A zero from `max`, a clamp, a sum, a function or a constant, and the sign of a computed NaN",
    "IEEE 754 does not define these signs, and compilers drop an added constant zero",
    "Either zero, or what a later call gives for either. Other zeros have [their sign](#the-sign-of-zero)",
    CounterTest(
        "x = T([1], f32, values=[0]); y = aten.relu.default(x); r = aten.reciprocal.default(y)", right=[-inf], wrong=[7]
    ),
)
BITS = _exemption(
    "unknown-bits",
    "`view.dtype` of a rounded value or a computed NaN, and memory that was written in another dtype",
    "Its bits are not known",
    "The memory in the dtype that wrote it, and the bits of exact values",
    CounterTest(
        "x = T([2], f32, values=[nan, 0]); y = aten.abs.default(x); r = aten.view.dtype(y, i32)",
        right=[-1, 0],
        wrong=[-1, 7],
    ),
)
UNDEFINED = _exemption(
    "undefined",
    "A cast of NaN or of a float out of range to an integer, and a signed sum, product or power that overflows",
    "C++ leaves them undefined. So are integer division by 0 and long shifts, which are not drawn",
    "The other elements",
    CounterTest(
        "x = T([2], f32, values=[1e20, 2.7]); r = aten._to_copy.default(x, dtype=i32)", right=[7, 2], wrong=[7, 3]
    ),
)
OVERFLOW = _exemption(
    "overflow",
    "An intermediate that may not fit its dtype",
    "One backend stores it as an infinity, and another keeps it wider or never forms it",
    "What follows from the finite value or from the infinity: see [after an overflow](#after-an-overflow)",
    CounterTest(
        "x = T([1], f16, values=[300]); y = aten.mul.Tensor(x, x); r = aten.div.Tensor(y, x)", right=[inf], wrong=[7]
    ),
)
FP8_OVERFLOW = _exemption(
    "fp8-overflow",
    "A number that rounds past the largest of `f8e4m3fn` or `f8e5m2`, or an infinity that is converted to them",
    "The format has a saturating conversion and one that is not, and [both are in use](#8-bit-floats)",
    "The largest number of that sign, or else NaN in `f8e4m3fn` and that sign's infinity in `f8e5m2`",
    CounterTest(
        "x = T([2], f32, values=[500, 448]); r = aten._to_copy.default(x, dtype=f8e4m3fn)",
        right=[nan, 448],
        wrong=[448, nan],
    ),
)
CANCELLED_EXPONENTIAL = _exemption(
    "cancelled-exponential",
    "A logarithm, root, power, product or quotient of exponentials that overflow even in f64",
    "A compiler may work on their exponents",
    "The result with the overflow, or that from the exponents",
    CounterTest(
        "x = T([1], f32, values=[1000]); y = aten.exp.default(x); r = aten.log.default(y)", right=[1000], wrong=[7]
    ),
)
SINGULARITY = _exemption(
    "singularity",
    "A rounded operand whose bound reaches a pole, the edge of a domain or an overflow of f64",
    "The result can be of any size, or NaN",
    "The elements that it does not reach",
    CounterTest(
        "x = T([2], f32, values=[1, 2]); y = aten.mul.Tensor(x, 3); z = aten.sub.Tensor(y, 3); "
        "r = aten.reciprocal.default(z)",
        right=[-4e6, 1 / 3],
        wrong=[inf, 7],
    ),
)
NAN_OR_INFINITY = _exemption(
    "nan-or-infinity",
    "A result that is not finite, from a formula, a rounded operand or complex numbers",
    "Whether inf - inf arises on the way depends on the formula and on signs",
    "NaN or an infinity. A plain sum keeps its NaN if only finite terms were rounded",
    CounterTest(
        "x = T([1], f32, values=[1]); y = T([1], f32, values=[-inf]); r = aten.lerp.Scalar(x, y, 0.25)",
        right=[nan],
        wrong=[7],
    ),
)
ZERO_TIMES_INFINITY = _exemption(
    "zero-times-infinity",
    "NaN or an infinity beside padding, a weight or `alpha` of 0, or behind an attention mask",
    "One kernel multiplies it by 0, and another skips it",
    "The result without it, or one that is not finite. Attention and grid sampling leave what it reaches open",
    CounterTest(
        "b = T([1], f32, values=[2]); x = T([1, 1], f32, values=[nan]); r = aten.addmm.default(b, x, x, alpha=0.0)",
        right=[nan],
        wrong=[7],
    ),
)
GRADIENT_AT_NAN = _exemption(
    "gradient-at-nan",
    "The backward of an activation that has branches, at NaN",
    "Eager's own vector and scalar code take different branches there",
    "The result of one of the branches",
    CounterTest(
        "g = T([1], f32, values=[8]); x = T([1], f32, values=[nan]); "
        "r = aten.leaky_relu_backward.default(g, x, 0.5, False)",
        right=[8],
        wrong=[7],
    ),
)
BAG_WITH_NAN = _exemption(
    "bag-with-nan",
    "The maximum of an embedding bag that holds a NaN",
    "Eager keeps the NaN only if it comes first",
    "NaN, or the largest of the others",
    CounterTest(
        "w = T([2, 1], f32, values=[1, nan]); i = T([2], i64, values=[0, 1]); o = T([1], i64, values=[0]); "
        "r, a, b, c = aten._embedding_bag.default(w, i, o, False, 2)",
        right=[nan],
        wrong=[7],
    ),
)
ROOT_OF_MINUS_INFINITY = _exemption(
    "root-of-minus-infinity",
    "`pow` of -inf by 0.5 or -0.5 in f16",
    "It is a power in one of eager's kernels, and a root in another",
    "The result of either",
    CounterTest("x = T([1], f16, values=[-inf]); r = aten.pow.Tensor_Scalar(x, -0.5)", right=[0], wrong=[7]),
)
ROUNDED_OPERAND = _exemption(
    "rounded-operand",
    "A number or a wider operand that an elementwise call's dtype cannot hold",
    "A kernel may convert it to that dtype, to f32, or not at all",
    "A result no further off than those. A factor or divisor outside the range of 16 bits is kept, as in eager",
    CounterTest("x = T([1], f16, values=[1]); r = aten.sub.Tensor(x, 1.0001)", right=[0], wrong=[0.001]),
)
TRANSFORMED_CONVOLUTION = _exemption(
    "transformed-convolution",
    "On a GPU, a convolution in f32 or f16 with no stride or dilation and a kernel of several elements, and its "
    "backward",
    "Winograd's algorithm and the FFT round at the size of a tile's largest value, and spread NaN over the tile",
    "A value within [that rounding](#on-a-gpu). Only in an image and channel that such a value feeds may it be NaN or "
    "infinite instead",
    CounterTest(
        "x = T([2, 1, 3], f32, values=[nan, 1, 2, 3, 4, 5]); w = T([1, 1, 2], f32, values=[1]); "
        "r = aten.convolution.default(x, w, None, [1], [0], [1], False, [0], 1)",
        right=[nan, nan, 7, 9],
        wrong=[nan, nan, nan, 9],
        on_gpu=True,
    ),
)
BIAS_AFTER_ROUNDING = _exemption(
    "bias-after-rounding",
    "On a GPU, a 16-bit convolution with a bias",
    "Eager adds the bias after cuDNN has rounded the sum",
    "The result within one rounding of that sum, or the infinity to which it overflows",
    CounterTest(
        "x = T([1, 2, 1], f16, values=[2048, 0.5]); w = T([1, 2, 1], f16, values=[1]); "
        "b = T([1], f16, values=[-2048]); r = aten.convolution.default(x, w, b, [1], [0], [1], False, [0], 1)",
        right=[0],
        wrong=[700],
        on_gpu=True,
    ),
)
SPLIT_K = _exemption(
    "split-k",
    "On a GPU, a 16-bit matmul whose sums have 128 terms or more",
    "cuBLAS may split a sum, and round each part to 16 bits",
    "The result within [that rounding](#on-a-gpu), or what follows from a part that overflows",
    CounterTest(
        "a = T([1, 129], f16, values=[1]); b = T([129, 1], f16, values=[64, -64, 0.01]); r = aten.mm.default(a, b)",
        right=[0.5],
        wrong=[700],
        on_gpu=True,
    ),
)
FP8_ACCUMULATOR = _exemption(
    "fp8-accumulator",
    "On a GPU, `_scaled_mm`",
    "Tensor cores add up products of 8-bit floats with about 14 bits",
    "The result within [that rounding](#on-a-gpu)",
    CounterTest(
        "a = T([1, 16], f8e4m3fn, values=[64, 0.0625]); b = T([16, 1], f8e4m3fn, values=[1]); "
        "s = T([], f32, values=[1]); r = aten._scaled_mm.default(a, b, s, s, None, None, f32)",
        right=[512],
        wrong=[521],
        on_gpu=True,
    ),
)
EMPTY_ROW = _exemption(
    "empty-row",
    "The logsumexp that CUDA's attention kernels save for a query whose keys are all hidden",
    "It is 0 from one kernel, and an infinity from another",
    "0 or a value that is not finite, and zeros as that query's output and gradient",
    CounterTest(
        "q = T([1, 1, 2, 8], f16, values=[0]); k = T([1, 1, 1, 8], f16); "
        "o, r, a, b, c, d, e, f, g = aten._scaled_dot_product_flash_attention.default(q, k, k, 0.0, True)",
        right=[inf, 0],
        wrong=[7, 0],
        on_gpu=True,
    ),
)


def table() -> str:
    """As Markdown."""
    rows = [(f"`{each.id}`", each.applies, each.reason, each.demands) for each in EXEMPTIONS]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(["| Exemption | Applies to | Reason | Still demands |", "|---|---|---|---|", *lines])
