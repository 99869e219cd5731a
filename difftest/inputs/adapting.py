"""Calls that are valid as recorded only on CUDA, or only in f16, and what runs in their place."""

import math
from dataclasses import replace
from typing import Any

import torch

from difftest.aten import SHORT_NAMES, with_arguments
from difftest.aten.tables import Arguments, Table, Trait
from difftest.inputs.attention import adapt_attention
from difftest.inputs.editing import Editor, NotRunnable, Rewrite, recorded, rewrite
from difftest.program import Call, Program, Ref, Symbol

_NARROW = (torch.float16, torch.bfloat16)
_on_cpu: Table[Rewrite] = Table()
_on_cuda: Table[Rewrite] = Table()
_dense: Table[Rewrite] = Table()
_NEEDS_CUDA = Table(
    {"_fused_rms_norm_backward.default": "it has no CPU kernel", Trait("*cudnn_*").keys: "it has only a cuDNN kernel"}
)
_READS_A_RESERVE = Trait("_cudnn_rnn_backward.default")


def retype(program: Program, dtype: str, notes: list[str]) -> Program:
    """Replay an f16 program in another dtype. Its f32 tensors, such as statistics, stay at least as wide."""
    mapping = {"f16": dtype, "c32": "c128" if dtype == "f64" else "c64"}
    found = program.dtypes
    if dtype == "f16" or not found & mapping.keys():
        return program
    if dtype == "f64":
        mapping |= {"f32": "f64", "c64": "c128"}

    def change(leaf: Any) -> Any:
        return Symbol(mapping.get(leaf.name, leaf.name)) if isinstance(leaf, Symbol) else leaf

    notes.append(", ".join(f"{old} replayed as {new}" for old, new in mapping.items() if old in found))
    inputs = tuple((name, replace(spec, dtype=mapping.get(spec.dtype, spec.dtype))) for name, spec in program.inputs)
    return replace(program, inputs=inputs, calls=tuple(call.map_leaves(change) for call in program.calls))


def adapt(program: Program, device: str, notes: list[str]) -> Program:
    program = adapt_attention(program, device, notes)
    for call in program.calls:
        if device == "cpu" and (reason := _NEEDS_CUDA.get(call.op)):
            raise NotRunnable(f"{call.op} needs CUDA: {reason}")
        if call.op in _READS_A_RESERVE and recorded(call).reserve in [Ref(name) for name, _ in program.inputs]:
            raise NotRunnable(
                "no valid input: the reserve has cuDNN's private layout, so only a forward call can fill it"
            )
    return rewrite(program, _on_cpu if device == "cpu" else _on_cuda, notes)


def densify(program: Program, notes: list[str]) -> Program:
    """The program with dense tensors in place of its sparse ones."""
    return rewrite(program, _dense, notes)


def _dtype(editor: Editor, value: Any) -> torch.dtype | None:
    return getattr(editor.meta(value), "dtype", None)


@_on_cpu("native_batch_norm_backward native_layer_norm_backward")
def _norm_backward(call: Call, a: Arguments, editor: Editor) -> str | None:
    statistics = a.mean if hasattr(a, "mean") else a.save_mean
    names = [n for n in ("weight", "bias", "running_mean", "running_var") if _dtype(editor, vars(a).get(n)) in _NARROW]
    if _dtype(editor, statistics) != torch.float32 or not names:
        return None
    editor.emit(with_arguments(call, {name: editor.cast(getattr(a, name), "f32") for name in names}))
    return f"{', '.join(names)} in f32: the CPU kernel needs the dtype of the saved statistics"


@_on_cpu("_softmax _log_softmax")
def _softmax(call: Call, a: Arguments, editor: Editor) -> str | None:
    if not a.half_to_float:
        return None
    source = a.self
    if _dtype(editor, source) in _NARROW:
        source = editor.temporary("aten._to_copy.default", source, dtype=Symbol("f32"))
    editor.emit(with_arguments(call, {"self": source, "half_to_float": False}))
    return "without half_to_float, which only CUDA has, and only for f16"


@_on_cpu("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(call: Call, a: Arguments, editor: Editor) -> str | None:
    dtype = _dtype(editor, a.grad_output)
    if dtype is None or Symbol(SHORT_NAMES[dtype]) == a.input_dtype:
        return None
    wide = editor.temporary(call.op, a.grad_output, a.output, a.dim, Symbol(SHORT_NAMES[dtype]))
    editor.emit(Call("aten._to_copy.default", (wide,), (("dtype", a.input_dtype),), call.target))
    return "followed by a cast: only CUDA narrows the gradient itself, and only to f16"


@_on_cuda("_softmax _log_softmax")
def _softmax_on_cuda(call: Call, a: Arguments, editor: Editor) -> str | None:
    return None if _dtype(editor, a.self) == torch.float16 else _softmax(call, a, editor)


@_on_cuda("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward_on_cuda(call: Call, a: Arguments, editor: Editor) -> str | None:
    return None if a.input_dtype == Symbol("f16") else _softmax_backward(call, a, editor)


@_on_cpu("histc.default")
def _histc(call: Call, a: Arguments, editor: Editor) -> str | None:
    dtype = _dtype(editor, a.self)
    if dtype is None or dtype.is_floating_point:
        return None
    values = editor.temporary("aten._to_copy.default", a.self, dtype=Symbol("f64"))
    counts = editor.temporary(call.op, values, a.bins, a.min, a.max)
    editor.emit(Call("aten._to_copy.default", (counts,), (("dtype", Symbol(SHORT_NAMES[dtype])),), call.target))
    return "between casts: only CUDA has a histogram of integers"


@_on_cpu("_fft_c2c")
def _fft(call: Call, a: Arguments, editor: Editor) -> str | None:
    if _dtype(editor, a.self) != torch.complex32:
        return None
    editor.emit(with_arguments(call, {"self": editor.cast(a.self, "c64")}))
    return "in c64: only CUDA has a c32 FFT, and only for lengths that are powers of two"


@_on_cuda("_fft_c2c")
def _fft_on_cuda(call: Call, a: Arguments, editor: Editor) -> str | None:
    source = editor.meta(a.self)
    fits = source is None or all(source.shape[dim].bit_count() == 1 for dim in a.dim)
    return None if fits else _fft(call, a, editor)


@_dense("_sparse_coo_tensor_with_dims_and_tensors")
def _sparse_constructor(call: Call, a: Arguments, editor: Editor) -> str | None:
    meta = editor.meta(a.values)
    if meta is None or not meta.dim() or not a.sparse_dim:
        return None
    dtype, step = meta.dtype, editor.temporary
    # The sparse tensor holds its duplicate entries exactly, so their sum must not be rounded term by term.
    values = step("aten._to_copy.default", a.values, dtype=Symbol("f32")) if dtype in _NARROW else a.values
    row = step("aten.select.int", a.indices, 0, 0)
    for dim in range(1, a.sparse_dim):
        row = step("aten.add.Tensor", step("aten.select.int", a.indices, 0, dim), row, alpha=a.size[dim])
    # Not index_put: ONNX Runtime's kernel for it has a race, which would be reported for an op that never calls it.
    column = step("aten.view.default", row, (len(meta), *[1] * a.dense_dim))
    places = step("aten.expand.default", column, tuple(meta.shape))
    zeros = step("aten.new_zeros.default", values, (math.prod(a.size[: a.sparse_dim]), *a.size[a.sparse_dim :]))
    total = step("aten.view.default", step("aten.scatter_add.default", zeros, 0, places, values), a.size)
    editor.emit(Call("aten._to_copy.default", (total,), (("dtype", Symbol(SHORT_NAMES[dtype])),), call.target))
    return "the dense equivalent of the sparse tensor"
