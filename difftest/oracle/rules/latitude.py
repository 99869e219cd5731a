"""The exemptions that apply to a call as a whole, whatever its values are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten import attention, traits
from difftest.aten.tables import Table, Trait
from difftest.oracle.exemptions import NEAR_TIES, NOT_UNIQUE, RANDOM, STATISTICS, TIES, UNINITIALISED, Exemption

SAVES_STATISTICS = Trait("native_layer_norm native_batch_norm _native_batch_norm_legit native_group_norm")
_by_op = Table(
    {
        traits.UNINITIALISED.keys: UNINITIALISED,
        "topk sort argsort kthvalue median.dim nanmedian.dim mode cummax cummin "
        "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d": TIES,
        "argmax argmin max.dim min.dim": NEAR_TIES,
        "_linalg_svd linalg_svd svd _linalg_eigh linalg_eigh linalg_eig linalg_eigvals _linalg_eigvals "
        "linalg_qr qr": NOT_UNIQUE,
        SAVES_STATISTICS.keys: STATISTICS,
    }
)
# Their `p` is the rate. That of bernoulli or geometric is not.
_DROPOUTS = Trait("*dropout*")


def latitude(op: OpOverload, arguments: Mapping[str, Any]) -> Exemption | None:
    if torch.Tag.nondeterministic_seeded in op.tags or op in attention.CUDA_BACKWARD:
        rate = arguments.get("p") if op in _DROPOUTS else arguments.get("dropout_p", arguments.get("dropout"))
        if rate != 0 and arguments.get("train", arguments.get("training")) is not False:
            return RANDOM
    return NEAR_TIES if arguments.get("stable") else _by_op.get(op)


def is_unconstrained(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether a result has no element that can be predicted."""
    return latitude(op, arguments) in (UNINITIALISED, RANDOM, NOT_UNIQUE)
