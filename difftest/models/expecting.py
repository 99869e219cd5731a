"""What a model should do: its inputs for one draw, and a recording of eager's calls on them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from difftest.backend.models import Arguments, CompiledModel, Model, state_of
from difftest.inputs import Draw
from difftest.inputs.domains import Ordinary, is_inexact
from difftest.inputs.profiles import THEMES, Slot
from difftest.inputs.randomness import Random
from difftest.inputs.tensors import fill
from difftest.models.calling import Item, Seen, make_calls, starting
from difftest.models.places import Places, in_module
from difftest.models.recording import Recorder, Recording

# Each draw costs all of a model's checks again, so it has fewer than a program.
SPECIAL = (Draw("special", "new values"), Draw("special", "edge values"), Draw("special", "NaN"))


@dataclass
class Start:
    """All that a backend may know of a draw before it runs."""

    which: Draw
    tensors: Mapping[Item, Tensor]
    written: frozenset[Item] = frozenset()
    """The inputs and state that eager has written to, or replaced, after each call."""


@dataclass
class Expectation:
    seen: Seen
    recording: Recording
    items: list[Item]
    """For each of the recording's outputs. The gradients are last."""
    constants: frozenset[str]
    """The recording's inputs that are the model's state."""


def as_it_is(model: Model) -> CompiledModel:
    return CompiledModel(model.module, lambda: state_of(model.module))


def floating_inputs(model: Model, calls: Sequence[Arguments]) -> dict[Item, Tensor]:
    found = starting(as_it_is(model), calls)
    return {item: t for item, t in found.items() if item.role == "input" and is_inexact(t.dtype) and t.numel()}


def redraw(inputs: Mapping[Item, Tensor], seed: int, which: Draw) -> None:
    """In place, so that strides and shared memory stay. Only the first input of a call gets a NaN."""
    spoilt: set[int] = set()
    for item, tensor in inputs.items():
        key = hashlib.sha256(f"{seed} {item} {which}".encode()).digest()
        slot = Slot(tensor.dtype, (), Random(int.from_bytes(key[:7])))
        values = Ordinary().sample(tensor.shape, tensor.dtype, slot.random)
        if which.theme in THEMES and not (which.theme == "NaN" and item.call in spoilt):
            values = THEMES[which.theme](values, slot)
        spoilt.add(item.call)
        fill(tensor.detach(), values)


@contextmanager
def _noting_exits() -> Iterator[list[torch.dtype]]:
    """The dtype of each tensor whose values leave torch in a way that calls no operator."""
    exits: list[torch.dtype] = []

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            exits.append(tensor.dtype)
            return method(tensor, *args, **kwargs)

        return read

    with patch.multiple(Tensor, numpy=noting(Tensor.numpy), tolist=noting(Tensor.tolist)):
        yield exits


def expect(
    model: Model, calls: Sequence[Arguments], running: Callable[[int], AbstractContextManager[None]]
) -> Expectation:
    eager = as_it_is(model)
    before = {item: tensor.detach() for item, tensor in starting(eager, calls).items()}
    recorder = Recorder(Places(in_module(model.module)))

    def is_written(item: Item, tensor: Tensor) -> bool:
        old = before.get(item.at_start)
        return old is None or recorder.has_written(tensor) or _view(old) != _view(tensor)

    with torch.compiler.set_stance("force_eager"), _noting_exits() as exits, recorder:
        seen = make_calls(eager, calls, model.mode, running, is_written, {})
    for item, value in list(seen.values.items()):
        if isinstance(value, float) and value in recorder.numbers:
            seen.tensors[item] = recorder.numbers[seen.values.pop(item)]
    items = sorted(seen.tensors, key=lambda item: (item.is_gradient, item.call, item.role != "output"))
    recording = recorder.finish([seen.tensors[item] for item in items])
    recording.leaks = bool(recorder.numbers) or any(map(is_inexact, exits))
    state = {_view(tensor)[0] for item, tensor in before.items() if item.role == "state"}
    inputs = zip(recording.program.inputs, recording.inputs, strict=True)
    constants = frozenset(name for (name, _), tensor in inputs if _view(tensor)[0] in state)
    return Expectation(seen, recording, items, constants)


def _view(tensor: Tensor) -> tuple[object, ...]:
    if tensor.layout != torch.strided:
        return id(tensor), tensor.shape
    return tensor.untyped_storage()._cdata, tensor.shape, tensor.stride(), tensor.storage_offset()
