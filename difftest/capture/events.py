"""What is remembered of a call. Nothing here holds a tensor of the script's, or its memory."""

from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from difftest.program import Program, TensorSpec


@dataclass(eq=False, slots=True)
class Memory:
    """One storage. The weak reference keeps its address from being used again."""

    reference: StorageWeakRef
    writes: int = 0
    writer: int | None = None
    """The number of the last event that wrote to it."""
    producers: dict[TensorSpec, int] = field(default_factory=dict)
    """For each view of it, the number of the last event that returned that view."""


View: TypeAlias = tuple[Memory, TensorSpec]
"""Tensors that show the same memory in the same way are one value, as a saved tensor and its original are."""


@dataclass(slots=True)
class Use:
    """A tensor argument, as it was before the call."""

    view: View
    writes: int
    """How often its memory had been written to."""
    written: bool
    integers: Tensor | None
    """A copy of it, if it is a small tensor of integers or a mask."""
    digest: str | None
    """Its name among the real values, if those are kept."""


@dataclass(slots=True)
class Event:
    number: int
    row: Program
    text: str
    """The row as text, which tells 0 from 0.0."""
    uses: list[Use]
    """One for each input of the row."""
    results: list[View | None] = field(default_factory=list)
    unpacks: bool = False
    """Whether the results come as a tuple or a list."""
    sources: set[int] = field(default_factory=set)
    """The events that made its arguments, or last wrote to them."""


@dataclass(slots=True)
class Seen:
    """The first occurrence of a row or chain, and how many there were."""

    events: tuple[Event, ...]
    count: int = 0
