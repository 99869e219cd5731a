"""The parts of a recorded model that may hold a fault, as programs with their real inputs, for triage to try."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from difftest.inputs import copy_of
from difftest.models.exact import device_of, stream
from difftest.models.recording import Recording
from difftest.program import Mode, Program
from difftest.sources.notation import spec_of

Part = tuple[Program, list[Tensor]]
# The reducer starts from no more elements, in all of a part's values.
_MOST_ELEMENTS = 2**24


def _own(tensor: Tensor) -> Tensor:
    is_dense = tensor.untyped_storage().nbytes() <= 4 * tensor.nbytes
    return copy_of(tensor.detach(), "cpu") if is_dense else tensor.detach().cpu().clone()


def _part(program: Program, values: dict[str, Tensor], constants: Collection[str]) -> Iterator[Part]:
    """Nothing, if a trace could not hold it."""
    if program.calls and program.outputs and all(call.op.startswith("aten.") for call in program.calls):
        own = {name: _own(tensor) for name, tensor in values.items()}
        specs = tuple((name, replace(spec_of(t), constant=name in constants)) for name, t in own.items())
        yield replace(program, inputs=specs), list(own.values())


def whole(recording: Recording) -> Iterator[Part]:
    if not recording.flaw and recording.elements <= _MOST_ELEMENTS:
        yield from _part(
            recording.program, dict(zip(dict(recording.program.inputs), recording.inputs, strict=True)), ()
        )


def _between(recording: Recording, start: int, stop: int, mode: Mode, constants: Collection[str]) -> Iterator[Part]:
    program = recording.program
    calls = program.calls[start:stop]
    made = [name for call in calls for name in call.names]
    needed = tuple(dict.fromkeys(name for call in calls for name in call.uses if name not in made))
    if sum(recording.sizes.get(name, 0) for name in (*made, *needed)) > _MOST_ELEMENTS:
        return
    rest = zip(program.calls[stop:], recording.places[stop:], strict=True)
    later = {*program.outputs, *(name for call, place in rest if not place.backward for name in call.uses)}

    def plain(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    before = replace(program, calls=program.calls[:start], outputs=needed)
    values = dict(zip(needed, stream(before, recording.inputs, device_of(recording), plain), strict=True))
    outputs = tuple(name for name in made if name in later and name in recording.sizes)
    yield from _part(Program((), calls, outputs, mode=mode), values, constants if mode == "eval" else ())


def around(recording: Recording, module: str | None, mode: Mode, constants: Collection[str]) -> Iterator[Part]:
    """The forward pass of the module's first call, then that of each module around it."""
    names, seen = module.split(".") if module else [], set()
    for depth in reversed(range(len(names) + 1)) if not recording.flaw else ():
        prefix = "".join(f"{name}." for name in names[:depth])
        inside = [
            p.module is not None and f"{p.module}.".startswith(prefix) and not p.backward for p in recording.places
        ]
        if True in inside:
            start = inside.index(True)
            stop = [*inside, False].index(False, start)
            if (start, stop) not in seen:
                seen.add((start, stop))
                yield from _between(recording, start, stop, mode, constants)
