"""What must be right about a result apart from its values: shape, dtype, layout, aliasing and untouched memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from difftest.aten import SHORT_NAMES, resolve, traits
from difftest.inputs.tensors import share_memory, storage_of
from difftest.oracle.expected import Expected, Observation, Reference, Statistics
from difftest.oracle.judge.elements import passes, same_bits
from difftest.results.records import Subject
from difftest.results.verdicts import Structure

Label = TypeVar("Label")


def _dtype(dtype: torch.dtype) -> str:
    return SHORT_NAMES.get(dtype, str(dtype))


@dataclass(frozen=True)
class Problem:
    kind: Structure
    text: str
    subject: Subject | None = None


def form_problems(seen: Observation, reference: Reference) -> Iterator[Problem]:
    """Problems that leave no values to compare."""
    for n in sorted(seen.absent ^ reference.absent):
        subject = Subject(role="gradient", position=n)
        actual, right = ("None", "a tensor") if n in seen.absent else ("a tensor", "None")
        yield Problem("absent gradient", f"{reference.label(subject)} is {actual}; in eager it is {right}", subject)
    if len(seen.outputs) != len(reference.outputs):
        yield Problem("shape", f"there are {len(seen.outputs)} outputs, not {len(reference.outputs)}")
        return
    for n, (got, expected) in enumerate(zip(seen.outputs, reference.outputs, strict=True)):
        subject = reference.subject(n)
        label, shape = reference.label(subject), expected.value.shape
        if not isinstance(got, Tensor):
            yield Problem("shape", f"{label} is {type(got).__name__}, not a tensor", subject)
        elif got.shape != shape:
            yield Problem("shape", f"{label} has the shape {list(got.shape)}, not {list(shape)}", subject)
        elif got.dtype != expected.dtype and not (isinstance(expected.rule, Statistics) and got.dtype == torch.float32):
            yield Problem("dtype", f"{label} has the dtype {_dtype(got.dtype)}, not {_dtype(expected.dtype)}", subject)


def _placing(tensor: Tensor) -> tuple[list[int], list[int], int]:
    return list(tensor.shape), placing_strides(tensor), int(tensor.storage_offset()) if tensor.numel() else 0


def input_problems(seen: Observation, reference: Reference, eager: Observation | None) -> Iterator[Problem]:
    """An input ends with the shape, strides and storage that it was given, unless the program changes those.

    A backend that works on copies need not pass such a change back, so then either ending is right.
    """
    relabels = any(torch.Tag.inplace_view in resolve(call.op).tags for call in reference.program.calls)
    if relabels and eager is None:
        return
    for n, (after, before) in enumerate(zip(seen.inputs, reference.inputs, strict=False)):
        subject = Subject(role="input", position=n)
        label, right = reference.label(subject), eager.inputs[n] if relabels and eager else before
        if _placing(after) not in (_placing(before), _placing(right)):
            actual, wanted = (
                f"the shape {list(t.shape)}, strides {t.stride()} and offset {t.storage_offset()}"
                for t in (after, right)
            )
            yield Problem("mutation", f"{label} ends with {actual}, not {wanted}", subject)
        elif not relabels and _has_left_its_storage(after, before):
            yield Problem("mutation", f"the storage of {label} was replaced or resized", subject)


def _has_left_its_storage(after: Tensor, before: Tensor) -> bool:
    """A backend's input is a view of a copy of the whole storage, and `set_` leaves a view's base as it was."""
    storage, base = after.untyped_storage(), after._base
    is_resized = storage.nbytes() < before.untyped_storage().nbytes()
    return base is not None and (is_resized or base.untyped_storage()._cdata != storage._cdata)


def as_declared(after: Tensor, before: Tensor) -> Tensor:
    """An input's memory through the view that it started with, whatever the program did to its shape."""
    return after.as_strided(before.shape, before.stride(), before.storage_offset())


def _unchanged(now: Tensor, then: Tensor) -> bool:
    """The same bits, but for the payload of a NaN."""
    return same_bits(now, then) or (now.is_floating_point() and passes(now, Expected(then, None, then.dtype)))


def memory_problems(seen: Observation, reference: Reference) -> Iterator[Problem]:
    program = reference.program
    # What is a gap to one input may be another's element.
    may_fill_gaps = any(call.op in traits.ADDRESSES_BY_STRIDES for call in program.calls) or share_memory(
        reference.inputs
    )
    # The reference of a backward pass may have constants of its own after the inputs.
    for n, ((name, spec), after, before) in enumerate(zip(program.inputs, seen.inputs, reference.inputs, strict=False)):
        subject = Subject(role="input", position=n)
        now, then = storage_of(after)[: spec.span], storage_of(before)[: spec.span]
        if n not in reference.written:
            if len(now) != len(then) or not _unchanged(now, then):
                text = f"the input {name} was changed, although the program does not write to it"
                yield Problem("mutation", text, subject)
        elif spec.span > spec.numel and not may_fill_gaps:
            restored = now.clone()
            as_declared(restored, before).copy_(before)
            if not _unchanged(restored, then):
                yield Problem("mutation", f"memory in the gaps of the input {name} was overwritten", subject)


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


def forward_only(seen: Observation, reference: Reference) -> Observation:
    """Without the gradients, whose strides and aliasing autograd does not promise."""
    return Observation(seen.outputs[: reference.forward], seen.inputs)


def layout_problems(seen: Observation, eager: Observation, reference: Reference) -> Iterator[Problem]:
    """For a backend that promises eager's strides and aliasing."""
    seen, eager = forward_only(seen, reference), forward_only(eager, reference)
    inputs = [Subject(role="input", position=n) for n in range(len(seen.inputs))]
    outputs = [reference.subject(n) for n in range(len(seen.outputs))]
    for subject, got, wanted in zip(inputs, seen.inputs, eager.inputs, strict=True):
        if got.shape != wanted.shape or placing_strides(got) != placing_strides(wanted):
            actual, right = (f"the shape {list(t.shape)} and strides {t.stride()}" for t in (got, wanted))
            yield Problem("strides", f"{reference.label(subject)} ends with {actual}; in eager it has {right}", subject)
    names = [reference.label(subject) for subject in (*inputs, *outputs)]
    for subject, theirs, ours in zip(outputs, sharing(seen, names), sharing(eager, names), strict=True):
        if theirs != ours:
            actual, right = (f"shares storage with {who}" if who else "has its own storage" for who in (theirs, ours))
            yield Problem("aliasing", f"{reference.label(subject)} {actual}; in eager it {right}", subject)
    for subject, got, wanted in zip(outputs, seen.outputs, eager.outputs, strict=True):
        if placing_strides(got) != placing_strides(wanted):
            text = f"{reference.label(subject)} has the strides {got.stride()}; in eager it has {wanted.stride()}"
            yield Problem("strides", text, subject)
