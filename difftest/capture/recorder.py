"""Counting calls and chains as they happen."""

import functools
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from difftest.aten import InvalidCall, bind, flatten, traits
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.schema import parameters
from difftest.aten.tables import Trait
from difftest.capture.chains import chains_ending_in
from difftest.capture.events import Event, Memory, Seen, Use, View
from difftest.program import ParseError, Program, TensorSpec, format_row
from difftest.program.operators import operator_name
from difftest.sources.notation import Inexpressible, is_generator_state, obstacle, row_of, spec_of
from difftest.sources.values import digest_of

MOST_INTEGERS = 2048
_MOST_ROWS = 100_000
_MOST_CHAINS = 20_000
# How far back a chain can reach, in calls.
_WINDOW = 8192
# Offsets matter by their alignment. Beyond that they would make a row of every slice of a buffer.
_ALIGNMENT = 64
# The share of the cap on real values that one call may take.
_SHARE = 8
# Their results are undefined, they depend on memory outside their arguments, or they change a tensor's shape.
_UNCHAINABLE = Trait(f"{traits.UNINITIALISED.keys} {traits.ADDRESSES_BY_STRIDES.keys} *resize* set_.*")


class Recorder:
    def __init__(self, chains: bool, value_bytes: int) -> None:
        self.rows: dict[str, Seen] = {}
        self.chains: dict[Hashable, Seen] = {}
        self.lost: Counter[tuple[str, str]] = Counter()
        """The calls that are in no row, by operator and reason."""
        self.values: dict[str, bytes] = {}
        # Reentrant, because a signal's handler may save while its thread is recording.
        self.lock = threading.RLock()
        self._wants_chains = chains
        self._cap = self._room = value_bytes
        self._memories: dict[int, Memory] = {}
        self._recent: dict[int, Event] = {}
        self._calls = 0

    def __call__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace in ("profiler", "prim"):  # they mark time or read a tensor's attributes
            return op(*args, **kwargs)
        event, cause = None, "it raised an exception"
        with self.lock:
            try:
                event = self._begin(op, args, kwargs)
            except Exception as error:  # the script goes on, whatever is wrong
                cause = reason(error)
        try:
            result = op(*args, **kwargs)
        except BaseException:
            with self.lock:
                self.lost[str(op), cause] += 1
            raise
        with self.lock:
            try:
                self._note_writes(op, args, kwargs, event)
                if event is None:
                    raise Inexpressible(cause)
                self._end(event, op, bind(op, args, kwargs), result)
            except Exception as error:
                self.lost[str(op), reason(error)] += 1
        return result

    def _begin(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Event:
        if (refusal := _refusal(op)) is not None:
            raise Inexpressible(refusal)
        if not all(map(_is_real, tensors_in([args, list(kwargs.values())]))):
            raise Inexpressible("it takes a meta or fake tensor")
        row, tensors = row_of(op, *_without_generator(op, args, kwargs))
        views = [(self._memory(tensor), spec) for tensor, (_, spec) in zip(tensors, row.inputs, strict=True)]
        if op not in traits.ADDRESSES_BY_STRIDES:
            row = replace(row, inputs=tuple((name, _aligned(spec)) for name, spec in row.inputs))
        text = " ".join(format_row(row) or ())
        if text not in self.rows and len(self.rows) >= _MOST_ROWS:
            raise Inexpressible(f"the capture already has {_MOST_ROWS:,} distinct rows")
        # Reading values would break a CUDA graph that is being recorded.
        readable = not (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing())
        digests = self._keep(row, tensors) if readable and text not in self.rows else [None] * len(tensors)
        written = set(map(id, written_tensors(op, bind(op, args, kwargs))))
        uses = [
            Use(view, view[0].writes, id(tensor) in written, _integers(tensor) if readable else None, digest)
            for view, tensor, digest in zip(views, tensors, digests, strict=True)
        ]
        sources = {number for memory, spec in views for number in (memory.producers.get(spec), memory.writer)}
        self._calls += 1
        self._recent.pop(self._calls - _WINDOW, None)
        if self._calls % _WINDOW == 0:
            self._sweep()
        return Event(self._calls, row, text, uses, sources={number for number in sources if number is not None})

    def _note_writes(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], event: Event | None) -> None:
        """A call that is left out still ends the chains through what it wrote to."""
        if event is not None:
            written = {use.view[0] for use in event.uses if use.written}
        else:
            tensors = written_tensors(op, bind(op, args, kwargs))
            written = {self._memory(tensor) for tensor in tensors if _is_real(tensor) and obstacle(tensor) is None}
        for memory in written:
            memory.writes += 1
            memory.writer = event.number if event else None

    def _end(self, event: Event, op: OpOverload, arguments: dict[str, Any], result: Any) -> None:
        for tensor in (each for each in tensors_in(result) if not is_generator_state(op, each)):
            if (cause := obstacle(tensor) if _is_real(tensor) else "a meta or fake tensor") is not None:
                raise Inexpressible(f"it returns {cause}")
        self.rows.setdefault(event.text, Seen((event,))).count += 1
        if not self._wants_chains or not _is_chainable(op, arguments, result):
            return
        event.unpacks = isinstance(result, tuple | list)
        event.results = [] if result is None else [self._view(part) for part in flatten(result)]
        # The sizes in a later call hold for these values alone, so a data-dependent call can only end a chain.
        if not _has_dynamic_shape(op, arguments):
            self._recent[event.number] = event
            for memory, spec in filter(None, event.results):
                memory.producers[spec] = event.number
        for key, events in chains_ending_in(event, self._recent):
            if key in self.chains or len(self.chains) < _MOST_CHAINS:
                self.chains.setdefault(key, Seen(events)).count += 1

    def _view(self, tensor: Tensor | None) -> View | None:
        return None if tensor is None else (self._memory(tensor), spec_of(tensor))

    def _memory(self, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = Memory(StorageWeakRef(storage))
        return self._memories[storage._cdata]

    def _sweep(self) -> None:
        self._memories = {key: memory for key, memory in self._memories.items() if not memory.reference.expired()}
        for memory in self._memories.values():
            memory.producers = {spec: number for spec, number in memory.producers.items() if number in self._recent}

    def _keep(self, row: Program, tensors: list[Tensor]) -> list[str | None]:
        """Keep the values of all of a call's arguments, or of none."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if not 0 < size <= min(self._room, self._cap // _SHARE):
            return [None] * len(tensors)
        digests: list[str | None] = []
        for (_, spec), tensor in zip(row.inputs, tensors, strict=True):
            content = _copy(tensor).view(torch.uint8).numpy().tobytes() if spec.numel else b""
            digest = digest_of(spec.dtype, content)
            if digest not in self.values:
                self.values[digest] = content
                self._room -= len(content)
            digests.append(digest)
        return digests


def reason(error: Exception) -> str:
    if isinstance(error, Inexpressible | ParseError | InvalidCall):
        return str(error)
    return " ".join(f"difftest failed to record it: {type(error).__name__}: {error}".split())[:200]


@functools.cache
def _refusal(op: OpOverload) -> str | None:
    try:
        operator_name(str(op))
    except ParseError:
        return "it acts on more than tensors" if op.namespace == "aten" else "it is not an ATen operator"
    return None


def _without_generator(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A replay has a generator of its own. Where the overload requires the argument, it is None."""
    keywords = {key: value for key, value in kwargs.items() if not isinstance(value, torch.Generator)}
    keywords |= {key: None for key in kwargs if key not in keywords and not parameters(op)[key].has_default_value()}
    signed = [value.view(torch.int64) if is_generator_state(op, value) else value for value in args]
    return [None if isinstance(value, torch.Generator) else value for value in signed], keywords


def _is_real(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def _aligned(spec: TensorSpec) -> TensorSpec:
    return spec if spec.offset < _ALIGNMENT else replace(spec, offset=spec.offset % _ALIGNMENT)


def _copy(tensor: Tensor) -> Tensor:
    """The elements in row-major order, on the CPU."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor.detach()).view(-1)


def _integers(tensor: Tensor) -> Tensor | None:
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return _copy(tensor) if is_exact and tensor.numel() <= MOST_INTEGERS else None


def _is_chainable(op: OpOverload, arguments: dict[str, Any], result: Any) -> bool:
    """Later calls take the result of any other call as an input."""
    if op in _UNCHAINABLE or torch.Tag.inplace_view in op.tags:
        return False
    # Attention has this tag with or without dropout.
    if torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0:
        return False
    # Compiled code makes such calls, on buffers that its own kernels write to unseen.
    if any(argument.is_out for argument in op._schema.arguments):
        return False
    parts = result if isinstance(result, tuple | list) else [result]
    return all(part is None or (isinstance(part, Tensor) and not (part.is_conj() or part.is_neg())) for part in parts)


def _has_dynamic_shape(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments["indices"]))
    return torch.Tag.dynamic_output_shape in op.tags
