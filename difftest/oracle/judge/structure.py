"""What must be right about a result apart from its values: shape, dtype, layout, aliasing and untouched memory."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from difftest.aten import SHORT_NAMES
from difftest.inputs.tensors import storage_of
from difftest.oracle.expected import Expected, Observation, Reference, Statistics
from difftest.oracle.judge.elements import passes, same_bits

Label = TypeVar("Label")


def _dtype(dtype: torch.dtype) -> str:
    return SHORT_NAMES.get(dtype, str(dtype))


def form_problems(seen: Observation, reference: Reference) -> Iterator[str]:
    """Problems that leave no values to compare."""
    if len(seen.outputs) != len(reference.outputs):
        yield f"there are {len(seen.outputs)} outputs, not {len(reference.outputs)}"
        return
    for n, (got, expected) in enumerate(zip(seen.outputs, reference.outputs, strict=True)):
        if not isinstance(got, Tensor):
            yield f"output {n} is {type(got).__name__}, not a tensor"
        elif got.shape != expected.value.shape:
            yield f"output {n} has the shape {list(got.shape)}, not {list(expected.value.shape)}"
        elif got.dtype != expected.dtype and not (isinstance(expected.rule, Statistics) and got.dtype == torch.float32):
            yield f"output {n} has the dtype {_dtype(got.dtype)}, not {_dtype(expected.dtype)}"


def as_declared(after: Tensor, before: Tensor) -> Tensor:
    """An input's memory through the view that it started with, whatever the program did to its shape."""
    return after.as_strided(before.shape, before.stride(), before.storage_offset())


def _unchanged(now: Tensor, then: Tensor) -> bool:
    """The same bits, but for the payload of a NaN."""
    return same_bits(now, then) or (now.is_floating_point() and passes(now, Expected(then, None, then.dtype)))


def memory_problems(seen: Observation, reference: Reference) -> Iterator[str]:
    strided = any("as_strided" in call.op for call in reference.program.calls)
    for n, ((name, spec), after, before) in enumerate(
        zip(reference.program.inputs, seen.inputs, reference.inputs, strict=True)
    ):
        now, then = storage_of(after)[: spec.span], storage_of(before)[: spec.span]
        if n not in reference.written:
            if len(now) != len(then) or not _unchanged(now, then):
                yield f"the input {name} was changed, although the program does not write to it"
        elif spec.span > spec.numel and not strided:
            restored = now.clone()
            as_declared(restored, before).copy_(before)
            if not _unchanged(restored, then):
                yield f"memory in the gaps of the input {name} was overwritten"


def placing_strides(tensor: Tensor) -> list[int]:
    """The strides that place an element."""
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def sharing(seen: Observation, names: list[Label]) -> list[Label | None]:
    """For each output, the first input or earlier output that has the same storage."""
    owners: dict[int, Label] = {}
    found = []
    for label, tensor in zip(names, [*seen.inputs, *seen.outputs], strict=True):
        address = tensor.untyped_storage().data_ptr() if tensor.numel() else None
        found.append(owners.get(address) if address else None)
        if address:
            owners.setdefault(address, label)
    return found[len(seen.inputs) :]


def layout_problems(seen: Observation, eager: Observation, reference: Reference) -> Iterator[str]:
    """For a backend that promises eager's strides and aliasing."""
    names = [f"the input {name}" for name, _ in reference.program.inputs]
    for name, got, wanted in zip(names, seen.inputs, eager.inputs, strict=True):
        if got.shape != wanted.shape or placing_strides(got) != placing_strides(wanted):
            actual, right = (f"the shape {list(t.shape)} and strides {t.stride()}" for t in (got, wanted))
            yield f"{name} ends with {actual}; in eager it has {right}"
    names += [f"output {n}" for n in range(len(seen.outputs))]
    for n, (theirs, ours) in enumerate(zip(sharing(seen, names), sharing(eager, names), strict=True)):
        if theirs != ours:
            actual, right = (f"shares storage with {who}" if who else "has its own storage" for who in (theirs, ours))
            yield f"output {n} {actual}; in eager it {right}"
    for n, (got, wanted) in enumerate(zip(seen.outputs, eager.outputs, strict=True)):
        if placing_strides(got) != placing_strides(wanted):
            yield f"output {n} has the strides {got.stride()}; in eager it has {wanted.stride()}"
