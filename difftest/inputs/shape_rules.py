"""How each operator's shapes and size arguments depend on one another.

A rule gets the recorded arguments and a sizer `s`, which maps a recorded size to its new one. It returns new shapes
and argument values by name. Whatever it leaves out is mapped size by size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from difftest.aten import attention
from difftest.aten.scaled_mm import is_blockwise
from difftest.aten.tables import Arguments, Table
from difftest.inputs.tensors import restride
from difftest.program import TensorSpec


class Sizer(Protocol):
    def __call__(self, size: int, tag: str = "", *, least: int = 1, reduced: bool = False) -> int: ...


Plan = dict[str, Any]
shape_rules: Table[Callable[[Arguments, Sizer], Plan]] = Table()
SIZE_ARGUMENTS = ("size", "shape", "input_sizes", "normalized_shape")


def _tensors(a: Arguments) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(a).items() if isinstance(value, torch.Tensor)}


def _pinned(s: Sizer, size: int) -> int:
    return s(size, "pinned", least=size)


def _position(position: int | None, old: int, new: int) -> int | None:
    """The same place along a dimension whose size changed. Ends, and values past them, stay what they are."""
    if position is None or abs(position) > old:
        return position
    moved = abs(position) * new // old if old else 0
    return -max(moved, 1) if position < 0 else max(moved, min(position, 1, new - 1))


@shape_rules(
    "sum mean prod amax amin max.dim min.dim max.default min.default argmax argmin any all var std var_mean std_mean "
    "norm linalg_vector_norm logsumexp cumsum cumprod sort topk _fft_c2c "
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"
)
def _reduction(a: Arguments, s: Sizer) -> Plan:
    dims = getattr(a, "dim", None)
    dims = [dims] if isinstance(dims, int) else dims
    plan: Plan = {}
    for name, tensor in _tensors(a).items():
        reduced = {dim % max(tensor.dim(), 1) for dim in dims or range(tensor.dim())}
        plan[name] = [s(n, f"r{d}", reduced=True) if d in reduced else s(n) for d, n in enumerate(tensor.shape)]
    if hasattr(a, "k") and plan["self"]:
        plan["k"] = min(a.k, plan["self"][a.dim])
    return plan


@shape_rules("mm bmm addmm baddbmm")
def _matmul(a: Arguments, s: Sizer) -> Plan:
    *bias, (left_name, left), (right_name, right) = _tensors(a).items()
    batch = [s(size, "batch") for size in left.shape[:-2]]
    m, n = s(left.shape[-2], "m", least=4), s(right.shape[-1], "n", least=4)
    k = s(left.shape[-1], "k", reduced=True)
    plan = {left_name: [*batch, m, k], right_name: [*batch, k, n]}
    for name, tensor in bias:
        full = [*batch, m, n][len(batch) + 2 - tensor.dim() :]
        plan[name] = [1 if old == 1 else new for old, new in zip(tensor.shape, full, strict=True)]
    return plan


@shape_rules("_grouped_mm")
def _grouped_mm(a: Arguments, s: Sizer) -> Plan:
    """Strides must stay multiples of 16 bytes, which sizes of at least one vector do."""
    m, n = s(a.self.shape[-2], "m", least=16), s(a.mat2.shape[-1], "n", least=16)
    k = s(a.self.shape[-1], "k", least=16, reduced=True)
    groups = [s(len(a.self if a.offs is None else a.offs), "groups", least=4)]
    return {"self": [*groups, m, k][-a.self.dim() :], "mat2": [*groups, k, n][-a.mat2.dim() :], "offs": groups}


@shape_rules("_scaled_mm.default")
def _scaled_mm(a: Arguments, s: Sizer) -> Plan:
    """CUDA needs the sizes of the right factor to stay multiples of 16. Scales by block fit only the recorded sizes."""
    shapes = {name: tensor.shape for name, tensor in _tensors(a).items()}
    if is_blockwise(vars(a)):
        return shapes

    def aligned(size: int, tag: str) -> int:
        new = s(size, tag, least=1 if size % 16 else 16, reduced=tag == "k")
        return new if size % 16 else new + -new % 16

    m, k, n = s(a.self.shape[0], "m", least=4), aligned(a.self.shape[1], "k"), aligned(a.mat2.shape[1], "n")
    lengths = {"scale_a": m, "scale_b": n, "bias": n, "scale_result": 1}
    rest = {name: [1 if old == 1 else lengths[name] for old in shapes[name]] for name in lengths.keys() & shapes}
    return {"self": [m, k], "mat2": [k, n]} | rest


@shape_rules(f"{attention.ON_CPU.keys} {attention.ON_CUDA.keys}")
def _attention(a: Arguments, s: Sizer) -> Plan:
    """The head size stays, and so does the number of query heads for each key head."""
    batch, heads = s(a.query.shape[0], "batch"), s(a.key.shape[1], "heads", least=2)
    queries, keys = (s(t.shape[2], "length", least=16, reduced=True) for t in (a.query, a.key))
    rows = [batch, heads * (a.query.shape[1] // a.key.shape[1]), queries]
    plan: Plan = {"max_q": queries, "max_k": keys}
    for name, tensor in _tensors(a).items():
        if name in ("attn_mask", "attn_bias"):
            full = [*rows, keys][-tensor.dim() :]
            plan[name] = [1 if old == 1 else new for old, new in zip(tensor.shape, full, strict=True)]
        elif tensor.dim() > 2:
            lead = [batch, heads, keys] if name in ("key", "value") else rows
            plan[name] = [*lead, *(_pinned(s, size) for size in tensor.shape[3:])]
    if hasattr(a, "grad_input_mask"):  # only the efficient kernel has that, and it reads its logsumexp in whole blocks
        plan["logsumexp"] = [*rows[:2], queries + -queries % attention.ROW_BLOCK]
    return plan


@shape_rules("convolution convolution_backward")
def _convolution(a: Arguments, s: Sizer) -> Plan:
    if a.weight.dim() < 3:  # eager rejects it, though the meta kernel of the backward does not
        return {}
    kernel = list(a.weight.shape[2:])
    batch = s(a.input.shape[0], "batch")
    spatial = [
        s(size, "space", least=2 * max(a.stride) + max(a.dilation) * (max(kernel) - 1) + 1)
        for size in a.input.shape[2:]
    ]
    groups = s(a.groups, "groups", least=4)
    first = groups * s(a.weight.shape[0] // a.groups, "first", least=4, reduced=a.transposed)
    second = s(a.weight.shape[1], "second", least=4, reduced=not a.transposed)
    inputs, outputs = (first, groups * second) if a.transposed else (groups * second, first)
    plan: Plan = {
        "input": [batch, inputs, *spatial],
        "weight": [first, second, *kernel],
        "bias": [outputs],
        "groups": groups,
    }
    if hasattr(a, "grad_output"):
        source, weight = (torch.empty(plan[name], device="meta") for name in ("input", "weight"))
        settings = (a.stride, a.padding, a.dilation, a.transposed, a.output_padding, groups)
        plan["grad_output"] = torch.convolution(source, weight, None, *settings).shape
        plan["bias_sizes"] = [size and outputs for size in a.bias_sizes or ()]
    return plan


@shape_rules(
    "native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_no_training"
)
def _batch_norm(a: Arguments, s: Sizer) -> Plan:
    channels = s(a.input.shape[1], "channels", least=4)
    shape = [channels if dim == 1 else s(size, reduced=True) for dim, size in enumerate(a.input.shape)]
    return {name: shape if t.dim() > 1 else [t.numel() and channels] for name, t in _tensors(a).items()}


@shape_rules("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(a: Arguments, s: Sizer) -> Plan:
    rows = [s(size) for size in a.input.shape[: a.input.dim() - len(a.normalized_shape)]]
    row = [s(size, "row", reduced=True) for size in a.normalized_shape]
    return (
        dict.fromkeys(("input", "grad_out"), rows + row)
        | dict.fromkeys(("weight", "bias", "normalized_shape"), row)
        | dict.fromkeys(("mean", "rstd"), rows + [1] * len(row))
    )


@shape_rules("native_group_norm native_group_norm_backward")
def _group_norm(a: Arguments, s: Sizer) -> Plan:
    batch, groups = s(a.N, "batch"), s(a.group, "groups")
    channels = groups * s(a.C // a.group, "channels", reduced=True)
    spatial = [s(size, "space", reduced=True) for size in a.input.shape[2:]]
    return (
        {"N": batch, "C": channels, "HxW": math.prod(spatial), "group": groups}
        | dict.fromkeys(("input", "grad_out"), (batch, channels, *spatial))
        | dict.fromkeys(("weight", "bias"), (channels,))
        | dict.fromkeys(("mean", "rstd"), (batch, groups))
    )


@shape_rules(
    "avg_pool2d avg_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward im2col "
    "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward reflection_pad2d reflection_pad2d_backward "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d "
    "upsample_nearest2d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward"
)
def _image(a: Arguments, s: Sizer) -> Plan:
    """The image keeps its size, so that windows and samples fall on its borders as recorded."""
    shapes = {name: tensor.shape for name, tensor in _tensors(a).items()}
    if hasattr(a, "input_size"):
        shapes["input_size"] = a.input_size
    return {name: [*map(s, shape[:-2]), *(_pinned(s, n) for n in shape[-2:])] for name, shape in shapes.items()}


@shape_rules("col2im")
def _col2im(a: Arguments, s: Sizer) -> Plan:
    *batch, columns, blocks = a.self.shape
    window = math.prod(a.kernel_size)
    return {"self": [*map(s, batch), window * s(columns // window), _pinned(s, blocks)]}


def _pin_dim(s: Sizer, shape: Sequence[int], dim: int) -> list[int]:
    return [_pinned(s, size) if d == dim % len(shape) else s(size) for d, size in enumerate(shape)]


@shape_rules("split split_with_sizes unbind")
def _split(a: Arguments, s: Sizer) -> Plan:
    """The number of results stays as recorded."""
    return {"self": _pin_dim(s, a.self.shape, a.dim)}


@shape_rules("unfold_backward")
def _unfold_backward(a: Arguments, s: Sizer) -> Plan:
    grad = [*_pin_dim(s, a.grad_in.shape[:-1], a.dim), _pinned(s, a.size)]
    return {"grad_in": grad, "input_sizes": _pin_dim(s, a.input_sizes, a.dim)}


@shape_rules("as_strided as_strided_scatter _reshape_alias")
def _as_strided(a: Arguments, s: Sizer) -> Plan:
    """The strides among the arguments hold only for the recorded sizes."""
    shapes = {name: tensor.shape for name, tensor in _tensors(a).items()}
    for size in (size for shape in shapes.values() for size in shape):
        _pinned(s, size)
    return {"size": a.size} | shapes


@shape_rules("new_empty_strided empty_strided")
def _empty_strided(a: Arguments, s: Sizer) -> Plan:
    spec = restride(TensorSpec(tuple(a.size), "f32", tuple(a.stride)), [s(size) for size in a.size])
    return {"size": spec.shape, "stride": spec.strides}


@shape_rules("select select_backward select_scatter")
def _select(a: Arguments, s: Sizer) -> Plan:
    size = (a.input_sizes if hasattr(a, "input_sizes") else a.self.shape)[a.dim]
    return {"index": _position(a.index, size, s(size))}


@shape_rules("slice slice_backward slice_scatter")
def _slice(a: Arguments, s: Sizer) -> Plan:
    whole = a.input_sizes if hasattr(a, "input_sizes") else a.self.shape
    part = [s(size) for size in whole]
    start, end = (_position(position, whole[a.dim], part[a.dim]) for position in (a.start, a.end))
    part[a.dim] = len(range(part[a.dim])[start : end : a.step])
    return {"start": start, "end": end, "grad_output": part, "src": part}


@shape_rules("embedding embedding_dense_backward")
def _embedding(a: Arguments, s: Sizer) -> Plan:
    rows = a.num_weights if hasattr(a, "num_weights") else a.weight.shape[0]
    return {"num_weights": s(rows), "padding_idx": _position(a.padding_idx, rows, s(rows))}


@shape_rules("view.default _unsafe_view reshape")
def _view(a: Arguments, s: Sizer) -> Plan:
    """Each run of dimensions that the view merges or splits shares its new product among the target's."""
    name = "size" if hasattr(a, "size") else "shape"
    source, asked = list(a.self.shape), getattr(a, name)
    if not a.self.numel():
        return {"self": source, name: asked}
    target = [a.self.numel() // -math.prod(asked) if size == -1 else size for size in asked]
    new: list[int] = []
    while len(new) < len(target):
        group, old, product = [target[len(new)]], 1, 1
        while old != math.prod(group):
            if old < math.prod(group):
                old, product = old * source[0], product * s(source.pop(0))
            else:
                group.append(target[len(new) + len(group)])
        inner = []
        for size in reversed(group[1:]):
            inner.append(math.gcd(size, product))
            product //= inner[-1]
        new += [product, *reversed(inner)]
    return {name: [-1 if size == -1 else changed for size, changed in zip(asked, new, strict=True)]}
