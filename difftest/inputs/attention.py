"""Fused attention across devices. Each device has operators of its own for the same computation."""

from dataclasses import replace

from difftest.aten import with_arguments
from difftest.aten.attention import MASKS_FROM_LAST, ON_CPU, ON_CUDA, gradient_of
from difftest.aten.tables import Arguments, Table
from difftest.inputs.editing import Editor, NotRunnable, Rewrite, rewrite
from difftest.inputs.efficient_attention import as_efficient
from difftest.program import Call, Program, Ref, TensorSpec, Value

_FORWARD = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_on_cpu: Table[Rewrite] = Table()
_on_cuda: Table[Rewrite] = Table()


def adapt_attention(program: Program, device: str, notes: list[str]) -> Program:
    if device != "cpu":
        return rewrite(program, _on_cuda, notes)
    adapted = rewrite(program, _on_cpu, notes)
    # What only CUDA's kernels make or take, such as the state of their generator, goes with them.
    lost = _made(program) - _made(adapted)
    if lost & _read(adapted):
        raise NotRunnable("the program needs CUDA: it reads a result that only CUDA's attention kernels have")
    idle = _read(program) - _read(adapted) - set(program.outputs)
    return replace(
        adapted,
        inputs=tuple((name, spec) for name, spec in adapted.inputs if name not in idle),
        outputs=tuple(name for name in adapted.outputs if name not in lost),
    )


def _made(program: Program) -> set[str]:
    return {name for call in program.calls for name in call.names}


def _read(program: Program) -> set[str]:
    return {name for call in program.calls for name in call.uses}


def _misfit(a: Arguments, editor: Editor) -> str | None:
    """What the CPU kernel assumes without checking, if the call lacks it."""
    query, key, value = tensors = [editor.meta(name) for name in (a.query, a.key, a.value)]
    if any(tensor is None or tensor.dim() != 4 for tensor in tensors):
        return None
    if not all(tensor.numel() and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1) for tensor in tensors):
        return "operands that are not empty, and dense in their last dimension"
    if key.shape != value.shape or key.shape[::3] != query.shape[::3] or query.shape[1] % key.shape[1]:
        return "one batch size, one head size, and the same number of query heads for each key head"
    return None


def _saved_misfit(a: Arguments, editor: Editor) -> str | None:
    """The same for what only the backward takes. The kernel would read past the end of a smaller tensor."""
    query, *others = tensors = [editor.meta(name) for name in (a.query, a.grad_out, a.out, a.logsumexp)]
    if any(tensor is None for tensor in tensors):
        return None
    if query.dim() != 4 or [tensor.shape for tensor in others] != [query.shape, query.shape, query.shape[:3]]:
        return "a query of four dimensions, a gradient and an output of its shape, and one logsumexp for each row"
    return None


@_on_cpu(ON_CPU.keys)
def _native(call: Call, a: Arguments, editor: Editor) -> None:
    if needed := _misfit(a, editor) or (hasattr(a, "logsumexp") and _saved_misfit(a, editor)):
        raise NotRunnable(f"no valid input: the CPU's attention kernel needs {needed}")


@_on_cuda(ON_CPU.keys)
def _from_cpu(call: Call, a: Arguments, editor: Editor) -> str:
    _native(call, a, editor)
    as_efficient(call, a, editor)
    return "CUDA's efficient attention kernel in place of the CPU's"


@_on_cuda(ON_CUDA.keys)
def _without_dropout(call: Call, a: Arguments, editor: Editor) -> str | None:
    if not a.dropout_p:
        return None
    editor.emit(with_arguments(call, {"dropout_p": 0.0}))
    return "without dropout, whose mask only the kernel knows"


@_on_cpu(ON_CUDA.keys)
def _from_cuda(call: Call, a: Arguments, editor: Editor) -> str:
    query, key = editor.meta(a.query), editor.meta(a.key)
    if needed := _misfit(a, editor):
        raise NotRunnable(f"{call.op} needs CUDA: the CPU's attention kernel needs {needed}")
    if query is None or key is None or query.dim() != 4:
        raise NotRunnable(f"{call.op} needs CUDA")
    if call.op in MASKS_FROM_LAST and a.is_causal and query.shape[2] != key.shape[2]:
        raise NotRunnable(f"{call.op} needs CUDA: its causal mask is aligned with the last key, not with the first")
    op, operands, results = _FORWARD, [a.query, a.key, a.value], 2
    if hasattr(a, "logsumexp"):
        saved = a.out, _unpadded(a.logsumexp, query.shape[:3], editor)
        op, operands, results = _BACKWARD, [gradient_of(a), *operands, *saved], 3
    options = (("attn_mask", getattr(a, "attn_bias", None)), ("scale", a.scale))
    target = call.target[:results] if isinstance(call.target, tuple) else call.target
    editor.emit(Call(op, (*operands, 0.0, a.is_causal), options, target))
    return "the CPU's attention kernel in place of CUDA's" + (
        ", without dropout, which it lacks" if a.dropout_p else ""
    )


def _unpadded(logsumexp: Ref, shape: tuple[int, ...], editor: Editor) -> Value:
    """One number for each query. CUDA's kernels pad the rows, or add a dimension."""
    spec = dict(editor.program.inputs).get(logsumexp.name)
    return editor.declare(logsumexp, TensorSpec(tuple(shape), spec.dtype)) if spec else logsumexp
