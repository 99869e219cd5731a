"""The tensors that a backward operator gets from its forward one, made by running the forward operator.

A rule gets the arguments, with the values drawn so far, and returns better ones by name. A saved output is computed
from the values that were drawn in its place.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from difftest.aten.attention import CUDA_BACKWARD, Attention
from difftest.aten.dtypes import promoted
from difftest.aten.tables import Arguments, Table

aten = torch.ops.aten
Saved = dict[str, Tensor]
saved_rules: Table[Callable[[Arguments], Saved]] = Table()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(promoted(tensor.dtype, torch.float32), memory_format=torch.contiguous_format)


@saved_rules("sigmoid_backward")
def _sigmoid(a: Arguments) -> Saved:
    return {"output": a.output.sigmoid()}


@saved_rules("tanh_backward")
def _tanh(a: Arguments) -> Saved:
    return {"output": a.output.tanh()}


@saved_rules("_softmax_backward_data")
def _softmax(a: Arguments) -> Saved:
    return {"output": a.output.softmax(a.dim)}


@saved_rules("_log_softmax_backward_data")
def _log_softmax(a: Arguments) -> Saved:
    return {"output": a.output.log_softmax(a.dim)}


@saved_rules("elu_backward")
def _elu(a: Arguments) -> Saved:
    return {"self_or_result": aten.elu(a.self_or_result, a.alpha, a.scale, a.input_scale)} if a.is_result else {}


@saved_rules("leaky_relu_backward")
def _leaky_relu(a: Arguments) -> Saved:
    return {"self": aten.leaky_relu(a.self, a.negative_slope)} if a.self_is_result else {}


@saved_rules("native_batch_norm_backward")
def _batch_norm(a: Arguments) -> Saved:
    if not a.train:
        return {"save_mean": a.running_mean, "save_invstd": (_wide(a.running_var) + a.eps).rsqrt()}
    _, mean, invstd = aten.native_batch_norm(_wide(a.input), None, None, None, None, True, 0.0, a.eps)
    return {"save_mean": mean, "save_invstd": invstd}


@saved_rules("native_layer_norm_backward")
def _layer_norm(a: Arguments) -> Saved:
    _, mean, rstd = aten.native_layer_norm(_wide(a.input), a.normalized_shape, None, None, 1e-5)
    return {"mean": mean, "rstd": rstd}


@saved_rules("native_group_norm_backward")
def _group_norm(a: Arguments) -> Saved:
    _, mean, rstd = aten.native_group_norm(_wide(a.input).contiguous(), None, None, a.N, a.C, a.HxW, a.group, 1e-5)
    return {"mean": mean, "rstd": rstd}


@saved_rules("max_pool2d_with_indices_backward")
def _max_pool2d(a: Arguments) -> Saved:
    settings = (a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode)
    return {"indices": aten.max_pool2d_with_indices(a.self, *settings)[1]}


@saved_rules("max_pool3d_with_indices_backward")
def _max_pool3d(a: Arguments) -> Saved:
    settings = (a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode)
    return {"indices": aten.max_pool3d_with_indices(_wide(a.self), *settings)[1]}


@saved_rules("adaptive_max_pool2d_backward")
def _adaptive_max_pool2d(a: Arguments) -> Saved:
    return {"indices": aten.adaptive_max_pool2d(a.self, a.grad_output.shape[-2:])[1]}


@saved_rules("nll_loss_backward nll_loss2d_backward")
def _nll_loss(a: Arguments) -> Saved:
    counted = a.target[a.target != a.ignore_index]
    return {"total_weight": torch.tensor(counted.numel()) if a.weight is None else _wide(a.weight)[counted].sum()}


@saved_rules("_embedding_bag_per_sample_weights_backward")
def _embedding_bag(a: Arguments) -> Saved:
    places = torch.arange(len(a.indices), device=a.offsets.device)
    return {"offset2bag": torch.searchsorted(a.offsets.contiguous(), places, right=True) - 1}


@saved_rules("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(a: Arguments) -> Saved:
    mask = None if a.attn_mask is None else _wide(a.attn_mask)
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        _wide(a.query), _wide(a.key), _wide(a.value), 0.0, a.is_causal, attn_mask=mask, scale=a.scale
    )
    return {"out": out, "logsumexp": logsumexp}


def _cuda_attention(op: str, a: Arguments) -> Saved:
    wide = {name: _wide(v) if isinstance(v, Tensor) and v.is_floating_point() else v for name, v in vars(a).items()}
    out, logsumexp = Attention(op, Arguments(**wide)).forward()
    return {"out": out, "logsumexp": aten.pad(logsumexp, (0, a.logsumexp.shape[2] - out.shape[2]), value=math.inf)}


for _op in CUDA_BACKWARD:
    saved_rules(_op.removeprefix("aten."))(partial(_cuda_attention, _op))


@saved_rules("_fused_rms_norm_backward")
def _rms_norm(a: Arguments) -> Saved:
    return {"rstd": aten._fused_rms_norm(_wide(a.input), a.normalized_shape, None, 1e-5)[1]}
