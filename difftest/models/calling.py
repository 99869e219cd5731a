"""Making a model's calls, and noting all that a caller can see after each."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.dtypes import equal
from difftest.backend.models import Arguments, CompiledModel
from difftest.inputs.training import cotangent
from difftest.oracle.judge.elements import same_bits
from difftest.oracle.judge.outputs import comparable
from difftest.program import Mode

_DEEPEST = 8
_PLAIN = (bool, int, float, complex, str, type(None))


@dataclass(frozen=True)
class Item:
    """Something that is there after a call, which is counted from 0."""

    call: int
    role: Literal["output", "input", "state"]
    path: str
    """The name of a parameter or buffer, or else Python that follows `outputs` or `inputs`."""
    is_gradient: bool = False

    @property
    def label(self) -> str:
        name = re.sub(r"\['?(\w+)'?\]", r".\1", self.path).lstrip(".")
        label = name if self.role == "state" else f"{self.role} {name}" if name else f"the {self.role}"
        return (
            f"the gradient of {label}"
            if self.is_gradient
            else f"the module's {name}"
            if self.role == "state"
            else label
        )

    @property
    def at_start(self) -> "Item":
        return replace(self, call=0) if self.role == "state" else self


@dataclass
class Seen:
    calls: int
    tensors: dict[Item, Tensor] = field(default_factory=dict)
    """The outputs, the gradients, and the inputs and state that eager writes to."""
    values: dict[Item, Any] = field(default_factory=dict)
    """The outputs that are no tensors, and None for each gradient that is absent."""
    owners: dict[Item, Item | None] = field(default_factory=dict)
    """For each output, the first other tensor that has its storage."""
    changed: list[Item] = field(default_factory=list)
    """The other inputs and state that are not as they were."""
    overwritten: list[Item] = field(default_factory=list)
    """The outputs that a later call changed."""
    generator: bytes = b""
    """The state of torch's random numbers at the end."""


class Flat(dict[str, Any]):
    """Outputs that are already by their paths."""


def leaves(value: Any, path: str = "", depth: int = 0, is_attribute: bool = False) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in containers, and the tensors in other objects, such as a cache of keys."""
    if isinstance(value, Flat):
        yield from value.items()
    elif isinstance(value, Tensor) or (type(value) in _PLAIN and not is_attribute):
        yield path, value
    elif isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        yield path, torch.from_numpy(numpy.array(value))
    elif depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(key) in _PLAIN:
                yield from leaves(item, f"{path}[{key!r}]", depth + 1, is_attribute)
    elif depth < _DEEPEST and hasattr(value, "__dict__") and not callable(value) and type(value) is not type(torch):
        for name, item in vars(value).items():
            if name.isidentifier():
                yield from leaves(item, f"{path}.{name}", depth + 1, True)


def held(compiled: CompiledModel, number: int, arguments: Arguments) -> dict[Item, Tensor]:
    """A call's inputs, and the model's state."""
    given = leaves(dict(enumerate(arguments[0])) | arguments[1])
    inputs = {Item(number, "input", path): leaf for path, leaf in given if isinstance(leaf, Tensor)}
    return inputs | {Item(number, "state", name): t for name, t in (compiled.state() if compiled.state else {}).items()}


def starting(compiled: CompiledModel, calls: Sequence[Arguments]) -> dict[Item, Tensor]:
    """All that the calls start from."""
    return {item.at_start: t for number, call in enumerate(calls) for item, t in held(compiled, number, call).items()}


def step(
    function: Callable[..., Any], arguments: Arguments, mode: Mode, cotangents: dict[Any, Tensor]
) -> dict[str, Any]:
    """One call, with its backward pass. It gives the outputs by their paths, and keeps the cotangents that it makes."""
    with torch.set_grad_enabled(mode == "train"):
        outputs = dict(leaves(function(*arguments[0], **arguments[1])))
    tensors = [output for output in outputs.values() if isinstance(output, Tensor)]
    live = {(n, y.shape, y.dtype): y for n, y in enumerate(tensors) if y.requires_grad and mode == "train"}
    for key in live.keys() - cotangents.keys():
        with _disable_current_modes():
            cotangents[key] = cotangent(live[key], key[0]).to(live[key].device)
    if live:
        torch.autograd.backward(list(live.values()), [cotangents[key] for key in live])
    return outputs


def _plain(tensor: Tensor) -> Tensor:
    found: Tensor = comparable([tensor.detach()], tensor.device.type)[0]
    return found


def _owners(tensors: Mapping[Item, Tensor]) -> dict[Item, Item | None]:
    first: dict[int, Item] = {}
    found = {}
    for item, tensor in tensors.items():
        owner = first.setdefault(tensor.untyped_storage().data_ptr(), item) if tensor.numel() else item
        found[item] = None if owner == item else owner
    return {item: owner for item, owner in found.items() if item.role == "output"}


def make_calls(
    compiled: CompiledModel,
    calls: Sequence[Arguments],
    mode: Mode,
    running: Callable[[int], AbstractContextManager[Any]],
    is_written: Callable[[Item, Tensor], bool],
    start: Mapping[Item, Tensor],
) -> Seen:
    """Each call is made in `running`. Whatever `start` has must stay as it is there, unless it `is_written`."""
    seen = Seen(len(calls))
    returned: dict[Item, Tensor] = {}
    for number, arguments in enumerate(calls):
        with running(number), compiled.conditions():
            outputs = {Item(number, "output", path): y for path, y in step(compiled.call, arguments, mode, {}).items()}
            given = held(compiled, number, arguments)
            tensors = {item: _plain(y) for item, y in (given | outputs).items() if isinstance(y, Tensor)}
        seen.values |= {item: output for item, output in outputs.items() if item not in tensors}
        seen.owners |= _owners(tensors)
        for item, tensor in tensors.items():
            if item.role == "output" or is_written(item, tensor):
                seen.tensors[item] = tensor if number == len(calls) - 1 else tensor.clone()
            elif (old := start.get(item.at_start)) is not None and not _is_same(tensor, old):
                seen.changed.append(item)
        returned |= {item: tensor for item, tensor in tensors.items() if item.role == "output"}
        trained = {item: t for item, t in given.items() if mode == "train" and t.is_leaf and t.requires_grad}
        for item, tensor in trained.items():
            if tensor.grad is None:
                seen.values[replace(item, is_gradient=True)] = None
            else:
                seen.tensors[replace(item, is_gradient=True)] = _plain(tensor.grad)
        for tensor in trained.values():
            tensor.grad = None
    with _disable_current_modes():
        seen.overwritten = [
            item for item, y in returned.items() if y is not seen.tensors[item] and not _is_same(y, seen.tensors[item])
        ]
        states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
        seen.generator = b"".join(state.numpy().tobytes() for state in states)
    return seen


def _is_same(now: Tensor, then: Tensor) -> bool:
    if (now.shape, now.dtype) != (then.shape, then.dtype):
        return False
    return equal(now, then.to(now.device)) or same_bits(now, then)
