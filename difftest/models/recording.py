"""Whatever some Python makes torch do, as a program that the oracle can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from difftest.aten import bind, traits
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.tables import Trait
from difftest.backend.models import Place
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copies, copy_of, storage_of
from difftest.oracle.exemptions import RANDOM
from difftest.oracle.rules.latitude import latitude
from difftest.program import Call, Program, Ref
from difftest.sources.notation import Inexpressible, call_of, is_generator_state, obstacle, spec_of

Sampler = Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]
_MOVES_MEMORY = Trait("set_.* resize_.* resize_as_.*")
_SAME_TENSOR = Trait("detach alias lift_fresh")
_NOWHERE = Place()


@dataclass
class Recording:
    program: Program
    """It writes to no input. Random numbers are among its inputs."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    """As eager gave them."""
    places: list[Place]
    """For each call."""
    dtypes: dict[str, torch.dtype]
    sizes: dict[str, int]
    """Each of these two for every tensor, by name."""
    elements: int
    """Of all that it reads and makes."""
    random: frozenset[int] = frozenset()
    """The outputs that depend on random numbers."""
    flaw: str | None = None
    """Why the program is not all that happened, if it is not."""
    leaks: bool = False
    """Whether Python read floats out of its tensors. Any that came back hold eager's rounding as if it were exact."""

    @property
    def is_narrow(self) -> bool:
        return any(is_inexact(dtype) and torch.finfo(dtype).bits <= 16 for dtype in self.dtypes.values())

    def to(self, device: str) -> "Recording":
        if device == "cpu":
            return self
        return replace(self, inputs=copies(self.inputs, device), outputs=[y.to(device) for y in self.outputs])

    def with_outputs(self, positions: Sequence[int]) -> "Recording":
        program = replace(self.program, outputs=tuple(self.program.outputs[n] for n in positions))
        random = frozenset(new for new, old in enumerate(positions) if old in self.random)
        return replace(self, program=program, outputs=[self.outputs[n] for n in positions], random=random)


@dataclass
class _Memory:
    """One storage."""

    address: StorageWeakRef
    """It keeps another storage from getting the same identity."""
    views: dict[tuple[Any, ...], str]
    is_input: bool
    is_random: bool = False
    has_data: bool = False
    """Whether it depends on a floating input."""
    before: Tensor | None = None
    """An input's whole storage as it was, once it has been written to."""


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()


class Recorder(TorchDispatchMode):
    """Tensors are known by their memory and layout, since autograd hands the same one out as different objects."""

    supports_higher_order_operators = True

    def __init__(self, place: Callable[[], Place] = lambda: _NOWHERE, sampler: Sampler | None = None) -> None:
        """`sampler` stands in for random operators."""
        super().__init__()
        self._place, self._sampler = place, sampler
        self._memories: dict[int, _Memory] = {}
        self._inputs: dict[str, tuple[Tensor, _Memory]] = {}
        self._calls: list[Call] = []
        self._places: list[Place] = []
        self._dtypes: dict[str, torch.dtype] = {}
        self._sizes: dict[str, int] = {}
        self._elements = 0
        self._flaw: str | None = None
        self.numbers: dict[float, Tensor] = {}
        """The floats that were read out of tensors, each with a copy of its tensor."""

    def has_written(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage()._cdata)
        return memory is not None and (memory.before is not None or not memory.is_input)

    def undo(self) -> None:
        """Give the inputs back what they held."""
        for tensor, memory in self._inputs.values():
            if memory.before is not None:
                storage_of(tensor.data).view(memory.before.dtype).copy_(memory.before)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(op, "namespace", None) == "prims" and hasattr(op, "impl_aten"):
            with self:
                return op.impl_aten(*args, **kwargs)
        if not isinstance(op, OpOverload):
            self._flaw = self._flaw or f"it calls {op}, which takes a function"
            return op(*args, **kwargs)
        operands = tensors_in([list(args), list(kwargs.values())])

        def held(tensors: list[Tensor]) -> list[Tensor]:
            """Without dropout, only the kernel that made a generator's state passes it on, so it is no input."""
            return [t for t in tensors if not is_generator_state(op, t) or bind(op, args, kwargs)["dropout_p"]]

        if op in _SAME_TENSOR or op.namespace in ("profiler", "prim") or not self._can_hold(held(operands)):
            return op(*args, **kwargs)
        arguments = bind(op, args, kwargs)
        is_random = latitude(op, arguments) is RANDOM
        if is_random and op is torch.ops.aten.native_dropout.default and self._sampler:
            with self:
                kept = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1])
                return args[0] * kept * (1 / (1 - args[1]) if args[1] < 1 else 0.0), kept
        relabels = torch.Tag.inplace_view in op.tags
        names = {id(tensor): self._name(tensor) for tensor in operands}
        targets = [] if relabels else written_tensors(op, arguments)
        for memory, target in zip(map(self._memory, targets), targets, strict=True):
            if memory.is_input and memory.before is None:
                memory.before = storage_of(target.detach()).clone()
        layout = _layout(args[0]) if relabels else None
        result = self._sampler(op, args, kwargs) if is_random and self._sampler else op(*args, **kwargs)
        if relabels and layout == _layout(args[0]) and op not in _MOVES_MEMORY:
            return result
        if op in _MOVES_MEMORY and not self._is_only_sized(op, layout):
            self._flaw = self._flaw or f"it calls {op}"
        if not self._can_hold(held(tensors_in(result))):
            return result
        if is_random:
            self._drawn(op, args, result, targets)
        elif self._is_index_arithmetic(operands, result, targets):
            self._name(result)
        else:
            if relabels:  # under its old name the tensor keeps its old shape
                names[id(args[0])] = self._emit("aten.alias.default", Ref(names[id(args[0])]), result=args[0])
            self._called(op, args, kwargs, names, result, [*tensors_in(result), *targets], operands)
        return result

    @staticmethod
    def _is_only_sized(op: OpOverload, layout: tuple[Any, ...] | None) -> bool:
        """An empty tensor that is given its size, before it is filled."""
        return op is torch.ops.aten.resize_.default and layout is not None and 0 in layout[1]

    def _can_hold(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_meta
            if cause := obstacle(tensor) if is_plain else f"a {type(tensor).__name__} without values of its own":
                self._flaw = self._flaw or f"it has {cause}"
                return False
        return True

    def _is_index_arithmetic(self, operands: list[Tensor], result: Any, targets: list[Tensor]) -> bool:
        """An integer that is worked out from sizes in floats, as in resizing, is defined by how those round."""
        return (
            isinstance(result, Tensor)
            and not (targets or is_inexact(result.dtype))
            and result.untyped_storage()._cdata not in self._memories
            and any(is_inexact(tensor.dtype) for tensor in operands)
            and not any(self._memory(tensor).has_data for tensor in operands)
        )

    def _memory(self, tensor: Tensor, is_input: bool = True) -> _Memory:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            has_data = is_input and is_inexact(tensor.dtype)
            self._memories[storage._cdata] = _Memory(StorageWeakRef(storage), {}, is_input, has_data=has_data)
        return self._memories[storage._cdata]

    def _new_name(self, stem: str, value: Any) -> str:
        name = f"{stem}{len(self._dtypes)}"
        self._dtypes[name] = value.dtype if isinstance(value, Tensor) else torch.bool
        if isinstance(value, Tensor):
            self._sizes[name] = value.numel()
        return name

    def _emit(self, op: str, *args: Any, result: Tensor) -> str:
        self._calls.append(Call(op, args, target=(name := self._new_name("t", result))))
        self._places.append(self._place())
        return name

    def _name(self, tensor: Tensor) -> str:
        memory, layout = self._memory(tensor), _layout(tensor)
        if layout not in memory.views:
            known = [name for other, name in memory.views.items() if other[0] == tensor.dtype]
            if tensor.is_conj() or tensor.is_neg() or (memory.views and not known):
                self._flaw = self._flaw or "it views memory in a way that no operator was seen to"
            if memory.is_input or not known:
                memory.views[layout] = self._new_name("x", tensor)
                self._inputs[memory.views[layout]] = (tensor.detach(), memory)
                self._elements += tensor.numel()
            else:
                memory.views[layout] = self._emit(*_view(known[0], tensor), result=tensor)
        return memory.views[layout]

    def _drawn(self, op: OpOverload, args: Sequence[Any], result: Any, targets: list[Tensor]) -> None:
        """Random numbers are simply given."""
        if op is torch.ops.aten.native_dropout.default:
            self._memory(result[1]).is_random = True
            with self:
                result[0].copy_(args[0] * result[1] * (1 / (1 - args[1]) if args[1] < 1 else 0.0))
            return
        for target in targets:
            given = copy_of(target.detach())
            self._memory(given).is_random = True
            with self:
                target.copy_(given)
        for tensor in tensors_in(result):
            self._memory(tensor).is_random = True

    def _called(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        names: dict[int, str],
        result: Any,
        made: list[Tensor],
        operands: list[Tensor],
    ) -> None:
        try:
            call = call_of(op, args, kwargs, lambda tensor: Ref(names[id(tensor)]))
        except Inexpressible as error:
            self._flaw = self._flaw or f"{op}: {error}"
            return
        sources = [self._memory(tensor) for tensor in operands]
        for tensor in made:
            memory = self._memory(tensor, is_input=False)
            memory.is_random |= any(source.is_random for source in sources)
            memory.has_data |= any(source.has_data for source in sources)
            self._elements += 0 if op.is_view else tensor.numel()
        targets = []
        for leaf in result if isinstance(result, tuple | list) else [result]:
            targets.append(self._new_name("t", leaf))
            if isinstance(leaf, Tensor):
                self._memory(leaf).views[_layout(leaf)] = targets[-1]
        if op in traits.READS_A_NUMBER and isinstance(result, float):
            self.numbers[result] = args[0].reshape(()).clone()
        self._calls.append(replace(call, target=tuple(targets) if isinstance(result, tuple | list) else targets[0]))
        self._places.append(self._place())

    def finish(self, outputs: Sequence[Tensor]) -> Recording:
        """An input that was written to becomes a view of a copy of its storage."""
        names = tuple(map(self._name, outputs)) if self._can_hold(outputs) else ()
        inputs: dict[str, Tensor] = {}
        first: list[Call] = []
        copied: dict[int, str] = {}
        for name, (tensor, memory) in self._inputs.items():
            if memory.before is None:
                inputs[name] = tensor.resolve_conj().resolve_neg()
                continue
            if id(memory) not in copied:
                inputs[whole := self._new_name("x", memory.before)] = memory.before
                copied[id(memory)] = self._new_name("t", memory.before)
                first.append(Call("aten.clone.default", (Ref(whole),), target=copied[id(memory)]))
            op, *args = _view(copied[id(memory)], tensor)
            first.append(Call(op, tuple(args), target=name))
        specs = tuple((name, spec_of(tensor)) for name, tensor in inputs.items())
        random = frozenset(n for n, tensor in enumerate(outputs) if names and self._memory(tensor).is_random)
        program, places = Program(specs, (*first, *self._calls), names), [_NOWHERE] * len(first) + self._places
        values, kept = list(inputs.values()), [output.detach() for output in outputs]
        return Recording(program, values, kept, places, self._dtypes, self._sizes, self._elements, random, self._flaw)


def _view(base: str, tensor: Tensor) -> tuple[Any, ...]:
    return "aten.as_strided.default", Ref(base), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> Recording:
    recorder = Recorder()
    with recorder:
        outputs = function(*inputs)
    return recorder.finish(outputs)
