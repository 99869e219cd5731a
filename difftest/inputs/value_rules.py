"""Which values each operator's arguments may take, and which make its result worth comparing.

A rule gets the arguments, with meta tensors, and returns domains by argument name: a list of them for a list of
tensors. Whatever it leaves out is `Ordinary()`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten import attention
from difftest.aten.dtypes import FP8, WIDE_UNSIGNED
from difftest.aten.foreach import foreach_operators, single_calls
from difftest.aten.tables import Arguments, Table, named
from difftest.inputs.domains import Between, Distinct, Domain, Ends, Indices, Labels, Offsets, Ordinary, is_inexact

Domains = dict[str, Any]
value_rules: Table[Callable[[Arguments], Domains]] = Table()

_POSITIVE = Between(0.05, 4)
_PROBABILITY = Between(0.02, 0.98, strict=True)
_SCALE = Between(0.25, 4, strict=True)
_WIDE = Ordinary(spread=4)
_MASKED = Ordinary(landmarks=(-math.inf,))

_FIXED: dict[str, Domains] = {
    "log log2 log10 log1p sqrt rsqrt lgamma digamma": {"self": _POSITIVE},
    "asin acos atanh erfinv": {"self": Between(-0.98, 0.98)},
    "acosh": {"self": Between(1, 8)},
    "logit": {"self": Between(0.02, 0.98)},
    "kl_div": {"target": Between(0.02, 0.98)},
    "xlogy": {"other": _POSITIVE},
    "reciprocal": {"self": Between(0.25, 4, signed=True)},
    "addcdiv": {"tensor2": Between(0.25, 4, signed=True)},
    f"{attention.ON_CPU.keys} {attention.ON_CUDA.keys}": {"attn_mask": _MASKED, "attn_bias": _MASKED},
    "_safe_softmax": {"self": _MASKED},
    "prod cumprod": {"self": Between(0.9, 1.1, signed=True)},
    "round floor ceil trunc frac": {"self": _WIDE},
    "hardsigmoid hardswish hardsigmoid_backward hardswish_backward": {"self": _WIDE},
    "isnan isinf isfinite nan_to_num": {"self": Ordinary(landmarks=(math.nan, math.inf, -math.inf))},
    "nonzero logical_not logical_and logical_or logical_xor sgn sign": {"self": Ordinary(landmarks=(0,))},
    "bernoulli.default multinomial": {"self": _PROBABILITY},
    "bernoulli.Tensor bernoulli_.Tensor": {"p": _PROBABILITY},
    "binary_cross_entropy binary_cross_entropy_backward": {"self": _PROBABILITY, "target": _PROBABILITY},
    "native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "cudnn_batch_norm": {"running_var": Between(0.25, 2, strict=True)},
    # A coordinate becomes an index, and converting one that is not finite is undefined.
    "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d": {"grid": Between(-1.1, 1.1, strict=True)},
    # A shift by the type's width or more is undefined.
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__": {"other": Between(0, 7, strict=True)},
    "repeat_interleave": {"repeats": Between(0, 3, strict=True)},
    "_scaled_mm": dict.fromkeys(("self", "mat2"), Ordinary())
    | dict.fromkeys(("scale_a", "scale_b", "scale_result"), _SCALE),
    "_cudnn_rnn _cudnn_rnn_backward": {"weight": Ordinary(spread=0.03), "weight_buf": Ordinary(spread=0.03)},
}


def _always(domains: Domains) -> Callable[[Arguments], Domains]:
    return lambda _: domains


for _keys, _domains in _FIXED.items():
    value_rules(_keys)(_always(_domains))


def _finite(*values: Any) -> tuple[float, ...]:
    return tuple(value for value in values if isinstance(value, int | float) and math.isfinite(value))


def _around(*values: Any) -> Domain:
    """Values on both sides of each threshold, and on it."""
    marks = _finite(*values)
    if not marks:
        return Ordinary()
    low, high = min(marks), max(marks)
    centre = low / 2 + high / 2
    return Ordinary(centre, max(1.0, high / 2 - low / 2, abs(centre) / 8), marks)


@value_rules("eq ne lt le gt ge")
def _comparison(a: Arguments) -> Domains:
    if not isinstance(a.other, torch.Tensor):
        return {"self": _around(a.other)}
    if a.other.numel() > 1:
        return dict.fromkeys(("self", "other"), Ordinary(landmarks=(1,)))
    return {"self": _around(1), "other": Between(1, 1)}


@value_rules("clamp clamp_min clamp_max hardtanh hardtanh_backward threshold threshold_backward")
def _thresholds(a: Arguments) -> Domains:
    return {"self": _around(*(vars(a).get(name) for name in ("min", "max", "min_val", "max_val", "threshold")))}


@value_rules("div remainder fmod floor_divide")
def _division(a: Arguments) -> Domains:
    """Dividing an integer by 0, or the smallest one by -1, traps."""
    if not isinstance(a.other, torch.Tensor):
        is_integer = isinstance(a.self, torch.Tensor) and not is_inexact(a.self.dtype)
        return {"self": Ordinary(spread=max((1, *_finite(abs(a.other)))))} if is_integer else {}
    if is_inexact(a.other.dtype):
        return {"other": Between(0.25, 4, signed=True)}
    return {"other": Between(2, 9, signed=True, strict=True)}


@value_rules("pow")
def _power(a: Arguments) -> Domains:
    if not isinstance(a.exponent, torch.Tensor):
        return {} if isinstance(a.exponent, int) and a.exponent >= 0 else {"self": _POSITIVE}
    if not is_inexact(a.exponent.dtype):
        return {"exponent": Between(0, 4, strict=True)}
    return {"self": _POSITIVE, "exponent": Between(-1, 1)}


@value_rules("_to_copy")
def _cast(a: Arguments) -> Domains:
    if a.dtype in FP8 and a.self.is_floating_point() and a.self.dtype not in FP8:
        limits = torch.finfo(a.dtype)
        # Ties that go down and up, among normal and subnormal numbers, and the top of the range.
        ties = [base + steps * limits.eps * (base or limits.tiny) for base in (1, 0) for steps in (0.5, 1.5)]
        return {"self": Ordinary(landmarks=(*ties, *(-tie for tie in ties), limits.max, -0.8 * limits.max))}
    if a.dtype in WIDE_UNSIGNED and a.self.is_floating_point():
        # A cast through the signed integer of that width loses the upper half of the range.
        upper = min(0.75 * torch.iinfo(a.dtype).max, torch.finfo(a.self.dtype).max)
        return {"self": Ordinary(centre=50, spread=10, landmarks=(0, upper))}
    if a.dtype is None or is_inexact(a.dtype):
        return {}
    if a.dtype == torch.bool:
        return {"self": Ordinary(landmarks=(0,))}
    return {"self": _WIDE if a.dtype.is_signed else Between(0, 100)}


def _extent(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


@value_rules("gather index_select index_add index_fill index_reduce scatter_add scatter_reduce")
def _index_along(a: Arguments) -> Domains:
    return {"index": Indices(_extent(a.self, a.dim))}


@value_rules("scatter index_copy")
def _overwrite_along(a: Arguments) -> Domains:
    """Which of two writes to one place wins is undefined."""
    return {"index": Distinct(_extent(a.self, a.dim), a.dim if a.index.dim() > 1 else None)}


@value_rules("take")
def _take(a: Arguments) -> Domains:
    return {"index": Indices(a.self.numel())}


@value_rules("index _unsafe_index index_put _index_put_impl _unsafe_index_put")
def _advanced_index(a: Arguments) -> Domains:
    kind = Indices if getattr(a, "accumulate", True) else Distinct
    domains: list[Domain] = []
    dim = 0
    for index in a.indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        domains.append(Between(0, 1, strict=True) if is_mask else kind(a.self.shape[dim]))
        dim += index.dim() if is_mask else 1
    return {"indices": domains}


@value_rules("embedding embedding_dense_backward")
def _embedding(a: Arguments) -> Domains:
    rows = a.num_weights if hasattr(a, "num_weights") else a.weight.shape[0]
    return {"indices": Indices(rows, also=a.padding_idx if 0 <= a.padding_idx < rows else None)}


@value_rules("_embedding_bag _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward")
def _embedding_bag(a: Arguments) -> Domains:
    closed = getattr(a, "include_last_offset", False)
    return {"indices": Indices(a.weight.shape[0]), "offsets": Offsets(a.indices.numel(), closed)}


@value_rules("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward nll_loss_nd")
def _nll_loss(a: Arguments) -> Domains:
    classes = a.self.shape[min(1, a.self.dim() - 1)]
    return {"target": Indices(classes, also=a.ignore_index), "weight": Between(0.25, 2, strict=True)}


@value_rules("cross_entropy_loss")
def _cross_entropy(a: Arguments) -> Domains:
    return {"target": _PROBABILITY, "weight": _SCALE} if is_inexact(a.target.dtype) else _nll_loss(a)


@value_rules("multi_margin_loss")
def _margin_loss(a: Arguments) -> Domains:
    return {"target": Indices(a.self.shape[-1])}


@value_rules("multilabel_margin_loss multilabel_margin_loss_forward")
def _multilabel_loss(a: Arguments) -> Domains:
    return {"target": Labels(_extent(a.self, -1))}


@value_rules("_sparse_coo_tensor_with_dims_and_tensors")
def _sparse(a: Arguments) -> Domains:
    return {"indices": Indices(min(a.size[: a.sparse_dim], default=1))}


@value_rules("histc")
def _histogram(a: Arguments) -> Domains:
    return {} if a.min == a.max else {"self": _around(a.min, a.max)}


@value_rules("_grouped_mm")
def _grouped_mm(a: Arguments) -> Domains:
    """The groups divide a dimension of each 2-d operand. Where it is the innermost, CUDA needs them aligned."""
    divided = [(a.self, -1 if a.mat2.dim() == 2 else 0), (a.mat2, 0 if a.self.dim() == 2 else -1)]
    divided = [(tensor, dim) for tensor, dim in divided if tensor.dim() == 2]
    if not divided:
        return {}
    step = max(16 // tensor.element_size() if tensor.stride(dim) == 1 else 1 for tensor, dim in divided)
    return {"offs": Ends(divided[0][0].shape[divided[0][1]], step)}


def _for_each(op: OpOverload, names: dict[str, str]) -> Callable[[Arguments], Domains]:
    """Each position in the lists follows the rule of the operator for one tensor."""

    def rule(a: Arguments) -> Domains:
        calls = single_calls(op, vars(a))
        found = [each(named(*call)) if (each := value_rules.get(call[0])) else {} for call in calls]
        return {
            ours: [domains[theirs] for domains in found] if isinstance(vars(a)[ours], list) else found[0][theirs]
            for ours, theirs in names.items()
            if found and all(theirs in domains for domains in found)
        }

    return rule


for _op, (_single, _names) in foreach_operators().items():
    value_rules(str(_op).removeprefix("aten."))(_for_each(_op, _names))
