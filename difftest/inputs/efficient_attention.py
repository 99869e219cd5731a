"""A call of the CPU's attention kernel as one of CUDA's efficient kernel, which alone takes masks and f32.

That kernel wants a key head for each query head, a mask of the scores' shape, aligned rows and a padded logsumexp.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from difftest.aten import SHORT_NAMES
from difftest.aten.attention import ON_CPU, ROW_BLOCK
from difftest.aten.interpret import arguments
from difftest.aten.schema import resolve
from difftest.aten.shapes import META, Shapes
from difftest.aten.tables import Arguments
from difftest.inputs.editing import Editor, NotRunnable
from difftest.program import Call, Ref, Symbol, Value
from difftest.program.model import dense_strides

_FORWARD = "aten._scaled_dot_product_efficient_attention.default"
_BACKWARD = "aten._scaled_dot_product_efficient_attention_backward.default"
_ALIGNED_BYTES = 16
_HEADS_INSIDE = (0, 2, 1, 3)


def as_efficient(call: Call, a: Arguments, editor: Editor) -> None:
    query, key = editor.meta(a.query), editor.meta(a.key)
    if query is None or key is None or query.dim() != 4 or query.element_size() > 4:
        raise NotRunnable(f"{call.op} needs the CPU: CUDA's kernels take four known dimensions, and no f64")
    if query.shape[3] * query.element_size() % _ALIGNED_BYTES:
        raise NotRunnable(f"{call.op} needs the CPU: CUDA's kernels take only heads of a multiple of 16 bytes")
    args, kwargs = arguments(call, Shapes(editor.program).names, META)
    recorded = resolve(call.op)(*args, **kwargs)
    operands = [_with_heads(each, query.shape[1], editor) for each in (a.query, a.key, a.value)]
    mask = a.attn_mask and _aligned_mask(a.attn_mask, query, key.shape[2], editor)
    if hasattr(a, "logsumexp"):
        state = editor.temporary("aten.zeros.default", (), dtype=Symbol("i64"))
        saved = _saved_output(a.out, editor), _padded(a.logsumexp, editor), state, state
        op, given = _BACKWARD, (a.grad_out, *operands, mask, *saved, 0.0, (True, True, True, False), a.is_causal)
    else:
        op, given = _FORWARD, (*operands, mask, True, 0.0, a.is_causal)
    new = Call(op, given, (("scale", a.scale),), call.target)
    if not isinstance(call.target, tuple):
        editor.emit(new)
        return
    # A result that another kind of call reads keeps its recorded shape and layout.
    read = {name for each in editor.original.calls if each.op not in ON_CPU for name in each.uses}
    names = [editor.fresh_name(f"{name}_cuda") if name in read else name for name in call.target]
    unused = [editor.fresh_name(f"unused{position}") for position in range(len(names), 4)]
    editor.emit(replace(new, target=(*names, *unused)))
    for name, target, like in zip(names, call.target, recorded, strict=True):
        if name != target:
            editor.emit(Call("aten.alias.default", (_as_recorded(Ref(name), like, editor),), (), target))


def _laid_out(value: Ref, shape: Sequence[int], strides: Sequence[int], editor: Editor, copy: Callable[[], Ref]) -> Ref:
    """A drawn input is declared anew, so that saved tensors are still drawn to fit it. Anything else is copied."""
    spec, program = editor.sole_input(value), editor.original
    if spec is None or not spec.is_drawn or program.later or any(each.shares for _, each in program.inputs):
        return copy()
    stride = None if tuple(strides) == dense_strides(shape) else tuple(strides)
    return editor.declare(value, replace(spec, shape=tuple(shape), stride=stride, offset=0))


def _dense(value: Ref, editor: Editor, order: Sequence[int] | None = None) -> Ref:
    """A copy whose dimensions lie in memory in that order."""
    if order is None:
        return editor.temporary("aten.clone.default", value, memory_format=Symbol("torch.contiguous_format"))
    copy = _dense(editor.temporary("aten.permute.default", value, tuple(order)), editor)
    return editor.temporary("aten.permute.default", copy, tuple(map(order.index, range(len(order)))))


def _is_aligned(tensor: Tensor) -> bool:
    steps = (tensor.storage_offset(), *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and not any(step * tensor.element_size() % _ALIGNED_BYTES for step in steps)


def _with_heads(value: Ref, heads: int, editor: Editor) -> Ref:
    meta = editor.meta(value)
    if meta.shape[1] == heads and _is_aligned(meta):
        return value
    batch, own, *rest = meta.shape

    def repeated() -> Ref:
        apart = editor.temporary("aten.unsqueeze.default", value, 2)
        copies = _dense(editor.temporary("aten.expand.default", apart, (batch, own, heads // own, *rest)), editor)
        return editor.temporary("aten.view.default", copies, (batch, heads, *rest))

    return _laid_out(value, (batch, heads, *rest), dense_strides((batch, heads, *rest)), editor, repeated)


def _aligned_mask(mask: Ref, query: Tensor, keys: int, editor: Editor) -> Value:
    if editor.meta(mask) is None:
        raise NotRunnable("attention needs the CPU if the shape of its mask depends on values")
    if editor.meta(mask).dtype != query.dtype:
        mask = editor.cast(mask, SHORT_NAMES[query.dtype])
    rows, full = (1, 1, 1, *editor.meta(mask).shape[:-1])[-3:], (*query.shape[:3], keys)
    gap = -keys % _ALIGNED_BYTES
    strides = [0 if size == 1 else step for size, step in zip(rows, dense_strides((*rows, keys + gap)), strict=False)]

    def padded() -> Ref:
        step = editor.temporary
        wider = step("aten.constant_pad_nd.default", step("aten.expand.default", mask, (*rows, keys)), (0, gap))
        return step("aten.expand.default", step("aten.slice.Tensor", _dense(wider, editor), 3, 0, keys), full)

    return _laid_out(mask, full, (*strides, 1), editor, padded)


def _saved_output(out: Ref, editor: Editor) -> Ref:
    """The kernel takes for granted that it has the layout of its own."""
    meta = editor.meta(out)
    if meta.permute(_HEADS_INSIDE).is_contiguous() and _is_aligned(meta):
        return out
    strides = dense_strides(meta.permute(_HEADS_INSIDE).shape)
    ordered = [strides[dim] for dim in _HEADS_INSIDE]
    return _laid_out(out, meta.shape, ordered, editor, lambda: _dense(out, editor, _HEADS_INSIDE))


def _padded(logsumexp: Ref, editor: Editor) -> Ref:
    meta = editor.meta(logsumexp)
    gap = -meta.shape[2] % ROW_BLOCK
    if not gap and meta.is_contiguous():
        return logsumexp
    shape = (*meta.shape[:2], meta.shape[2] + gap)

    def copy() -> Ref:
        return editor.temporary("aten.constant_pad_nd.default", _dense(logsumexp, editor), (0, gap), math.inf)

    return _laid_out(logsumexp, shape, dense_strides(shape), editor, copy)


def _as_recorded(result: Ref, like: Tensor, editor: Editor) -> Ref:
    batch, heads, rows, *size = editor.meta(result).shape
    if rows != like.shape[2]:
        result = editor.temporary("aten.slice.Tensor", result, 2, 0, like.shape[2])
    if heads != like.shape[1]:
        groups = editor.temporary("aten.view.default", result, (batch, like.shape[1], -1, rows, *size))
        result = editor.temporary("aten.sum.dim_IntList", groups, (2,))
    if editor.meta(result).stride() == like.stride():
        return result
    return _dense(result, editor, sorted(range(like.dim()), key=like.stride, reverse=True))
