"""Fused attention in plain operators, for any dtype and device. The CPU has one kernel for it, and CUDA three."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.tables import Arguments, Trait

_KERNELS = [f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")]
CUDA_FORWARD = Trait(" ".join(f"{name}.default" for name in _KERNELS))
CUDA_BACKWARD = Trait(" ".join(f"{name}_backward.default" for name in _KERNELS))
ON_CUDA = Trait(f"{CUDA_FORWARD.keys} {CUDA_BACKWARD.keys}")
ON_CPU = Trait("_scaled_dot_product_flash_attention_for_cpu*")
# Their causal mask lets the last query see the last key. The others' lets the first query see only the first key.
MASKS_FROM_LAST = Trait(f"{_KERNELS[0]}.default {_KERNELS[0]}_backward.default")
# The efficient kernel pads its logsumexp with inf, to a multiple of this many queries.
ROW_BLOCK = 32

Product = Callable[[Tensor, Tensor], Tensor]


def mask_of(a: Arguments) -> Any:
    return getattr(a, "attn_mask", getattr(a, "attn_bias", None))


def gradient_of(a: Arguments) -> Any:
    """That of the output. None for a forward call."""
    return getattr(a, "grad_out", getattr(a, "grad_out_", None))


class Attention:
    """One call, without its dropout. What is exact, such as a mask, is hidden from the error analysis's mode."""

    def __init__(self, op: OpOverload | str, a: Arguments, weighted: Product = torch.matmul) -> None:
        """`weighted` is the matmul whose left operand has been computed."""
        self._a, self._weighted, self._on_cuda = a, weighted, op in ON_CUDA
        self._scale = float(a.query.shape[-1] ** -0.5 if a.scale is None else a.scale)
        self.key, self.value = (self._per_query_head(tensor) for tensor in (a.key, a.value))
        scores, mask = a.query @ self.key.mT * self._scale, mask_of(a)
        with _disable_current_modes():
            queries, keys = scores.shape[-2:]
            first = 1 + (keys - queries) * (op in MASKS_FROM_LAST)
            later = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).triu(first)
            causal = torch.where(later, -math.inf, 0.0).to(scores.dtype)
            self.hidden = later & a.is_causal if mask is None else (later & a.is_causal) | (mask == -math.inf)
        scores = scores if mask is None else scores + mask
        self.scores = scores + causal if a.is_causal else scores
        with _disable_current_modes():
            self.empty = (self.scores == -math.inf).all(-1)
            """The rows that are hidden whole. They give zeros."""

    def _per_query_head(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(2).expand(-1, -1, self._a.query.shape[1] // tensor.shape[1], -1, -1).flatten(1, 2)

    def forward(self) -> list[Tensor]:
        """The output, and the logsumexp of each row."""
        with _disable_current_modes():
            # The shift cancels, so its own error does not count.
            empty = self.empty[..., None]
            shift = self.scores.amax(-1, keepdim=True).masked_fill(empty, 0.0)
        powers = (self.scores - shift).exp()
        total = powers.sum(-1, keepdim=True).masked_fill(empty, 1.0)
        return [self._weighted(powers, self.value) / total, (total.log() + shift).squeeze(-1)]

    def backward(self) -> list[Tensor]:
        """The gradients of the query, the key and the value, then of the mask if the call asks for that."""
        a, grad = self._a, gradient_of(self._a)
        logsumexp = a.logsumexp.flatten(2)[..., : a.query.shape[2]]
        if self._on_cuda:  # each kernel has its own logsumexp for an empty row
            logsumexp = logsumexp.masked_fill(self.empty, 0.0)
        weights = (self.scores - logsumexp.unsqueeze(-1)).exp()
        slopes = weights * (grad @ self.value.mT - (grad * a.out).sum(-1, keepdim=True))

        def over_queries(left: Tensor, right: Tensor) -> Tensor:
            """The query heads that share a key head are one long sum."""
            left, right = (t.unflatten(1, (a.key.shape[1], -1)).flatten(2, 3) for t in (left, right))
            return self._weighted(left.mT, right)

        gradients = [
            self._weighted(slopes, self.key) * self._scale,
            over_queries(slopes, a.query) * self._scale,
            over_queries(weights, grad),
        ]
        has_fourth = hasattr(a, "grad_input_mask") and a.grad_input_mask[3] and a.attn_bias is not None
        return [*gradients, slopes.sum_to_size(a.attn_bias.shape)] if has_fourth else gradients


def as_returned(
    op: OpOverload, a: Arguments, values: list[Tensor], copy: Callable[[Tensor, Tensor], object] = Tensor.copy_
) -> tuple[Any, ...]:
    """The values in the shapes and layouts that a CUDA kernel gives them, then zeros for the state of its generator."""
    metas = {
        name: torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device="meta") if isinstance(v, Tensor) else v
        for name, v in vars(a).items()
    }
    results = list(op(**metas))
    for position, meta in enumerate(results):
        if isinstance(meta, Tensor):
            dtype = a.query.dtype if meta.is_floating_point() else meta.dtype
            result = torch.empty_strided(meta.shape, meta.stride(), dtype=dtype, device=a.query.device)
            results[position] = result.fill_(math.inf if position < len(values) else 0)
    for result, value in zip(results, values, strict=False):
        if result.numel():  # as a logsumexp has, unless the call asks for none
            copy(result[:, :, : value.shape[2]].view(value.shape) if value.dim() == 3 else result, value)
    return tuple(results)
