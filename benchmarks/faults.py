"""Realistic faults to plant in a correct result. `oracle.py` scores how often each comparison rule catches them.

A fault gets one trial and returns what a backend with that fault would give, or None if it cannot have it there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from difftest.aten import execute, flatten, with_arguments
from difftest.aten.shapes import Shapes
from difftest.aten.tables import base_name
from difftest.inputs import copy_of
from difftest.inputs.tensors import fill, storage_of
from difftest.oracle.expected import Observation
from difftest.program import Program

NARROW = (torch.float16, torch.bfloat16)


def run_eager(program: Program, inputs: Sequence[Tensor]) -> Observation:
    own = [copy_of(tensor) for tensor in inputs]
    names = execute(program, own, "cpu")
    return Observation([names[name] for name in program.outputs], own)


def run_in_f32(program: Program, inputs: Sequence[Tensor], like: Observation) -> Observation:
    """What an ideal backend gives: 16-bit operands widened, and each result rounded once."""
    if not any(tensor.dtype in NARROW for tensor in like.outputs) or "_backward_data" in program.calls[0].op:
        return run_eager(program, inputs)
    wide = run_eager(program, [copy_of(t, dtype=torch.float32 if t.dtype in NARROW else None) for t in inputs])
    outputs = [got.to(wanted.dtype) for got, wanted in zip(wide.outputs, like.outputs, strict=True)]
    return Observation(outputs, [copy_of(after, dtype=t.dtype) for after, t in zip(wide.inputs, inputs, strict=True)])


@dataclass
class Trial:
    """A program of one call, one draw of its inputs, and the correct result."""

    program: Program
    inputs: list[Tensor]
    correct: Observation

    @property
    def op(self) -> str:
        return base_name(self.program.calls[0].op)

    @property
    def arguments(self) -> dict[str, Any]:
        return vars(Shapes(self.program).steps[0].arguments)

    @property
    def output(self) -> Tensor:
        return self.correct.outputs[0]

    def with_output(self, *first: Tensor) -> Observation:
        outputs = [new.to(old.dtype).reshape(old.shape) for new, old in zip(first, self.correct.outputs, strict=False)]
        return Observation([*outputs, *self.correct.outputs[len(outputs) :]], self.correct.inputs)

    def misreading(self, change: Callable[[int, Tensor], Tensor]) -> Observation:
        """The outputs from changed inputs. The inputs themselves end as they should."""
        seen = [change(n, copy_of(tensor)) for n, tensor in enumerate(self.inputs)]
        return Observation(run_in_f32(self.program, seen, self.correct).outputs, self.correct.inputs)

    def calling(self, op: str | None = None, **changes: Any) -> Observation:
        call = with_arguments(self.program.calls[0], changes)
        program = replace(self.program, calls=(replace(call, op=op or call.op), *self.program.calls[1:]))
        return run_in_f32(program, self.inputs, self.correct)


@dataclass(frozen=True)
class Fault:
    name: str
    kind: Literal["logic", "precision"]
    plant: Callable[[Trial], Observation | None]


FAULTS: list[Fault] = []
Plant = Callable[[Trial], Observation | None]


def fault(name: str, kind: Literal["logic", "precision"] = "logic") -> Callable[[Plant], Plant]:
    def register(plant: Plant) -> Plant:
        FAULTS.append(Fault(name, kind, plant))
        return plant

    return register


@fault("dropped tail")
def _dropped_tail(t: Trial) -> Observation | None:
    flat = t.output.flatten().clone()
    flat[-(len(flat) % 16 or 3) :] = 0
    return t.with_output(flat) if len(flat) > 16 else None


@fault("one wrong element")
def _one_element(t: Trial) -> Observation | None:
    flat = t.output.flatten().clone()
    if len(flat) < 3:
        return None
    flat[len(flat) // 3] = flat[len(flat) // 3 + 1]
    return t.with_output(flat)


@fault("1% scale")
def _scale(t: Trial) -> Observation | None:
    return t.with_output(t.output.double() * 1.01) if t.output.is_floating_point() else None


@fault("index off by one")
def _shifted(t: Trial) -> Observation | None:
    return t.with_output(t.output.roll(1, -1)) if t.output.dim() else None


@fault("one channel unwritten")
def _channel(t: Trial) -> Observation | None:
    if t.output.dim() < 3 or t.output.shape[1] < 2:
        return None
    return t.with_output(t.output.index_fill(1, torch.tensor([1]), 0))


@fault("last term of a sum dropped")
def _last_term(t: Trial) -> Observation | None:
    if t.op not in ("sum", "mean", "mm", "bmm", "addmm", "norm", "convolution"):
        return None
    dims = flatten(t.arguments.get("dim") or [1 if t.op == "convolution" else -1])

    def change(n: int, tensor: Tensor) -> Tensor:
        if n == (t.op == "addmm") and tensor.numel() and tensor.dim():
            tensor.select(dims[-1], -1).zero_()
        return tensor

    return t.misreading(change)


@fault("missing epsilon")
def _epsilon(t: Trial) -> Observation | None:
    return t.calling(eps=0.0) if "eps" in t.arguments and "backward" not in t.op else None


def _normalised(t: Trial, variance: Callable[[Tensor], Tensor]) -> Observation | None:
    """A layer norm with another formula for the variance of its rows."""
    if t.op != "native_layer_norm" or len(t.inputs) != 3:
        return None
    x, weight, bias = (tensor.float() for tensor in t.inputs)
    rows = x.flatten(x.dim() - weight.dim())
    mean, rstd = rows.mean(-1, keepdim=True), (variance(rows) + t.arguments["eps"]).rsqrt()
    return t.with_output((rows - mean) * rstd * weight.flatten() + bias.flatten(), mean, rstd)


@fault("wrong variance correction")
def _correction(t: Trial) -> Observation | None:
    if "correction" in t.arguments:
        return t.calling(correction=1 - t.arguments["correction"])
    return _normalised(t, lambda rows: rows.var(-1, correction=1, keepdim=True))


@fault("ignored stride")
def _stride(t: Trial) -> Observation | None:
    def change(n: int, tensor: Tensor) -> Tensor:
        storage = storage_of(tensor)
        is_readable = tensor.is_floating_point() and len(storage) >= tensor.numel()
        return storage[: tensor.numel()].view(tensor.shape) if is_readable else tensor

    return None if all(tensor.is_contiguous() for tensor in t.inputs) else t.misreading(change)


@fault("lost NaN")
def _nan(t: Trial) -> Observation | None:
    if not any(tensor.isnan().any() for tensor in t.inputs):
        return None
    return t.misreading(lambda _, tensor: tensor.masked_fill(tensor.isnan(), 0))


@fault("infinity saturated")
def _saturated(t: Trial) -> Observation | None:
    return t.with_output(t.output.nan_to_num(torch.nan)) if t.output.is_floating_point() else None


@fault("skipped in-place write")
def _unwritten(t: Trial) -> Observation | None:
    return Observation(t.correct.outputs, [copy_of(tensor) for tensor in t.inputs])


@fault("input used as scratch space")
def _clobbered(t: Trial) -> Observation | None:
    if not t.inputs or t.output.shape != t.correct.inputs[0].shape or t.output.dtype != t.inputs[0].dtype:
        return None
    first = copy_of(t.correct.inputs[0])
    fill(first, t.output)
    return Observation(t.correct.outputs, [first, *t.correct.inputs[1:]])


@fault("swapped operands")
def _swapped(t: Trial) -> Observation | None:
    if len(t.inputs) != 2 or len({(x.shape, x.dtype) for x in t.inputs}) > 1 or t.program.calls[0].op.count("_."):
        return None
    return t.misreading(lambda n, _: t.inputs[1 - n])


@fault("ignored bias")
def _bias(t: Trial) -> Observation | None:
    if t.op == "addmm":
        return t.calling(beta=0)
    return t.calling(bias=None) if t.arguments.get("bias") is not None and "backward" not in t.op else None


@fault("softmax without its maximum")
def _naive_softmax(t: Trial) -> Observation | None:
    if t.op not in ("_softmax", "_log_softmax"):
        return None
    powers = t.inputs[0].float().exp()
    shares = powers / powers.sum(t.arguments["dim"], keepdim=True)
    return t.with_output(shares if t.op == "_softmax" else shares.log())


@fault("overwrites instead of adding")
def _overwrite(t: Trial) -> Observation | None:
    if t.arguments.get("accumulate"):
        return t.calling(accumulate=False)
    swaps = {"aten.scatter_add.default": "aten.scatter.src", "aten.index_add.default": "aten.index_copy.default"}
    return t.calling(swaps[op]) if (op := t.program.calls[0].op) in swaps else None


@fault("< for <=")
def _boundary(t: Trial) -> Observation | None:
    other = {"lt": "le", "le": "lt", "gt": "ge", "ge": "gt"}.get(t.op)
    if t.op == "threshold_backward":
        return t.with_output(torch.where(t.inputs[1] < t.arguments["threshold"], 0, t.inputs[0]))
    return t.calling(t.program.calls[0].op.replace(t.op, other)) if other else None


def _running_sum(terms: Tensor) -> Tensor:
    """Along the first dimension, in at most 512 steps, rounding to f16 after each."""
    total = torch.zeros(terms.shape[1:], dtype=torch.float16)
    for part in terms.chunk(512):
        total = (total.float() + part.sum(0)).half()
    return total


@fault("f16 accumulation", "precision")
def _accumulation(t: Trial) -> Observation | None:
    if not t.output.is_floating_point() or t.output.dtype == torch.bfloat16 or not t.inputs[0].numel():
        return None
    if t.op in ("mm", "bmm"):
        left, right = (tensor.float() for tensor in t.inputs)
        total = torch.zeros(t.output.shape, dtype=torch.float16)
        for a, b in zip(left.split(8, -1), right.split(8, -2), strict=True):
            total = (total.float() + a @ b).half()
        return t.with_output(total)
    if t.op not in ("sum", "mean"):
        return None
    x = t.inputs[0].float()
    dims = list(t.arguments.get("dim") or range(x.dim()))
    terms = x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    return t.with_output(_running_sum(terms).float() / (len(terms) if t.op == "mean" else 1))


@fault("bf16 rounding", "precision")
def _bfloat(t: Trial) -> Observation | None:
    return t.with_output(t.output.bfloat16()) if t.output.is_floating_point() else None


@fault("TF32 operands", "precision")
def _tf32(t: Trial) -> Observation | None:
    if t.op not in ("mm", "bmm", "addmm", "convolution", "convolution_backward") or t.output.dtype != torch.float32:
        return None
    return t.misreading(lambda _, x: ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32))


@fault("one-pass variance", "precision")
def _one_pass(t: Trial) -> Observation | None:
    return _normalised(t, lambda rows: rows.square().mean(-1, keepdim=True) - rows.mean(-1, keepdim=True).square())


@fault("tanh approximation of GELU", "precision")
def _gelu(t: Trial) -> Observation | None:
    return t.calling(approximate="tanh") if t.op in ("gelu", "gelu_backward") else None


@fault("flushed subnormals", "precision")
def _flushed(t: Trial) -> Observation | None:
    if not t.output.is_floating_point():
        return None
    return t.with_output(t.output.masked_fill(t.output.abs() < torch.finfo(t.output.dtype).tiny, 0))
