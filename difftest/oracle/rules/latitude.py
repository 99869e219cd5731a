"""Where PyTorch leaves a result open. Each rule is data with its reason; docs/verdicts.md lists them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten import traits
from difftest.aten.tables import Table, Trait


@dataclass(frozen=True)
class Latitude:
    id: str
    ops: str
    """Table keys, separated by spaces. None are listed for a rule that depends on the values, or on an op's tags."""
    reason: str
    check: str


UNINITIALISED = Latitude(
    "uninitialised",
    traits.UNINITIALISED.keys,
    "The contents of new memory are undefined.",
    "Shape, dtype and strides, and whatever the program writes there later.",
)
RANDOM = Latitude(
    "random",
    "",
    "Each backend has its own generator; only the distribution is promised.",
    "A two-sample Kolmogorov-Smirnov test against the reference's draw, and the set of possible values.",
)
TIES = Latitude(
    "ties",
    "topk sort argsort kthvalue median.dim nanmedian.dim mode cummax cummin "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
    "Any of several equal elements is a right answer.",
    "Each index must point at a right value, and no index may repeat where it names a distinct element.",
)
FIRST_OF_TIES = Latitude(
    "near-ties",
    "argmax argmin max.dim min.dim",
    "The first of equal elements is promised, but rounding in an earlier call can make or break a tie.",
    "Exact on an exact operand. Otherwise the index must point at a value within rounding of the extreme.",
)
NOT_UNIQUE = Latitude(
    "not-unique",
    "_linalg_svd linalg_svd svd _linalg_eigh linalg_eigh linalg_eig linalg_eigvals _linalg_eigvals linalg_qr qr",
    "A factorisation is unique only up to signs, phases and order.",
    "Shape and dtype.",
)
STATISTICS = Latitude(
    "saved-statistics",
    "native_layer_norm native_batch_norm _native_batch_norm_legit native_group_norm",
    "For a 16-bit input, eager itself saves the mean and inverse deviation in 16 bits on the CPU and in f32 on CUDA.",
    "Either dtype, with the values compared in eager's.",
)
ATOMICS = Latitude(
    "atomics",
    "",
    "Atomic additions land in any order, so scatter_add, index_add and some backward kernels vary from run to run.",
    "The allowance of a sum holds for every order of its terms.",
)
TWO_WRITES = Latitude(
    "two-writes",
    "",
    "If the indices of index_put, index_copy or scatter name one place twice, either value may end there.",
    "Indices are drawn without repeats where there are enough. A place that different values may reach is open.",
)
SIGNED_ZERO = Latitude(
    "signed-zero",
    "",
    "The sign of a zero from max, min, a clamp or a sum is not specified, and nor are the bits of a computed NaN.",
    "0.0 and -0.0 are equal. What divides by a computed zero, or reads its sign or a NaN's bits, may see any.",
)
UNDEFINED = Latitude(
    "undefined",
    "",
    "Casting NaN or an out-of-range float to an integer, overflowing a signed sum or power, dividing an integer by 0 "
    "and shifting past the width are undefined in C++.",
    "Such a cast, sum or power may give anything. Divisors and shift counts are drawn from their defined range.",
)
ZERO_TIMES_INFINITY = Latitude(
    "zero-times-infinity",
    "",
    "One kernel multiplies a zero of padding, a weight, a mask or alpha by inf or NaN, and another skips it. "
    "Whether inf - inf arises inside a norm or softmax depends on its formula.",
    "The channels, pixels or rows that such a product can reach are open. Inside a formula, inf and NaN count as one.",
)
GRADIENT_AT_NAN = Latitude(
    "gradient-at-nan",
    "",
    "At NaN, eager's own vector and scalar code take different branches of an activation's backward.",
    "That element is open.",
)
BAG_WITH_NAN = Latitude(
    "bag-with-nan",
    "",
    "The maximum of an embedding bag keeps a NaN in eager only if it comes first in the bag.",
    "That element is open.",
)
ROOT_OF_MINUS_INFINITY = Latitude(
    "root-of-minus-infinity",
    "",
    "In f16, pow by 0.5 or -0.5 is a power in one of eager's kernels and a root in another. They differ at -inf.",
    "The result of either.",
)
RULES = (
    UNINITIALISED,
    RANDOM,
    TIES,
    FIRST_OF_TIES,
    NOT_UNIQUE,
    STATISTICS,
    ATOMICS,
    TWO_WRITES,
    SIGNED_ZERO,
    UNDEFINED,
    ZERO_TIMES_INFINITY,
    GRADIENT_AT_NAN,
    BAG_WITH_NAN,
    ROOT_OF_MINUS_INFINITY,
)

_by_op = Table({rule.ops: rule for rule in RULES})
# Their `p` is the rate. That of bernoulli or geometric is not.
_DROPOUTS = Trait("*dropout*")


def latitude(op: OpOverload, arguments: Mapping[str, Any]) -> Latitude | None:
    """The rule that applies to this call as a whole."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        rate = arguments.get("p") if op in _DROPOUTS else arguments.get("dropout_p", arguments.get("dropout"))
        if rate != 0 and arguments.get("train", arguments.get("training")) is not False:
            return RANDOM
    return FIRST_OF_TIES if arguments.get("stable") else _by_op.get(op)


def is_unconstrained(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether no single element of the results can be predicted."""
    return latitude(op, arguments) in (UNINITIALISED, RANDOM, NOT_UNIQUE)
