"""Seeded input tensors for a program."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from difftest.aten import TORCH_DTYPES, flatten, traits
from difftest.aten.dtypes import promoted
from difftest.aten.shapes import Step, shapes_of
from difftest.aten.tables import Arguments
from difftest.inputs.adapting import NotRunnable
from difftest.inputs.domains import Domain, Ordinary
from difftest.inputs.editing import recorded
from difftest.inputs.nans import narrowed
from difftest.inputs.profiles import THEMES, Draw, Slot
from difftest.inputs.randomness import random_for
from difftest.inputs.saved_rules import saved_rules
from difftest.inputs.tensors import allocate, chunks, distinct, fill
from difftest.inputs.value_rules import value_rules
from difftest.program import Program, Ref, TensorSpec, format_program
from difftest.sources.entries import Unreadable
from difftest.sources.values import read_values

# Far from any seed that a user would give.
_NEXT_CALL = 2**40


@dataclass(frozen=True)
class _Plan:
    steps: list[Step]
    domains: dict[str, Domain]
    scalars: tuple[float, ...]


def _plan(program: Program) -> _Plan:
    program = program.at(0).inlined()
    return _remembered(program, format_program(program))


@functools.lru_cache(maxsize=4)
def _remembered(program: Program, text: str) -> _Plan:
    """`text` completes the cache's key, since programs that differ only in 0 and 0.0 are equal."""
    steps = shapes_of(program).steps
    domains: dict[str, Domain] = {}

    def constrain(value: Any, domain: Any) -> None:
        if isinstance(value, tuple):
            for item, each in zip(value, domain if isinstance(domain, list) else [domain] * len(value), strict=True):
                constrain(item, each)
        elif isinstance(value, Ref) and (value.name not in domains or domain.strict > domains[value.name].strict):
            domains[value.name] = domain

    for step in reversed(steps):
        if step.op.is_view or step.op in traits.PASSES_VALUES:
            for name in step.call.names:
                if name in domains and step.call.args:
                    constrain(step.call.args[0], domains[name])
        rule = value_rules.get(step.op)
        if rule is not None:
            try:
                wanted = rule(step.arguments)
            except (AttributeError, IndexError, TypeError):  # the call is invalid, which eager will say better
                if step.result is not None:
                    raise
                wanted = {}
            for name, domain in wanted.items():
                constrain(vars(recorded(step.call)).get(name), domain)
    leaves = [leaf for step in steps for leaf in flatten(list(vars(step.arguments).values()))]
    return _Plan(steps, domains, tuple(dict.fromkeys(leaf for leaf in leaves if type(leaf) is float)))


def draw(
    program: Program,
    seed: int = 0,
    which: Draw | None = None,
    given: Mapping[str, Tensor] | None = None,
    device: str = "cpu",
) -> list[Tensor]:
    """The first call's inputs, on the device, with their exact strides. The same arguments give the same bits.

    Values that are `given` count as written out.
    """
    return _draw(program, seed, which or Draw("normal", "ordinary"), given or {}, device)[0]


def draw_calls(program: Program, seed: int = 0, which: Draw | None = None, device: str = "cpu") -> list[list[Tensor]]:
    """The inputs of each of the program's calls. All but the constants have new values each time."""
    first = draw(program, seed, which, device=device)
    constants = constants_of(program, first)
    later = (
        draw(program.at(n), seed + n * _NEXT_CALL, which, constants, device) for n in range(1, program.times_called)
    )
    return [first, *later]


def constants_of(program: Program, inputs: Sequence[Any]) -> dict[str, Tensor]:
    return {name: tensor for (name, spec), tensor in zip(program.inputs, inputs, strict=False) if spec.constant}


def constrained(program: Program) -> set[str]:
    """The inputs, such as indices, for which some values are invalid."""
    return {name for name, domain in _plan(program).domains.items() if domain.strict}


def saved(program: Program) -> set[str]:
    """The inputs that a forward call would have computed."""
    if not any(saved_rules.get(call.op) for call in program.calls):
        return set()
    return _draw(program, 0, Draw("normal", "ordinary"), {}, "cpu")[1]


def _draw(
    program: Program, seed: int, which: Draw, given: Mapping[str, Tensor], device: str
) -> tuple[list[Tensor], set[str]]:
    plan = _plan(program)
    tensors = allocate(dict(program.inputs), device)
    for position, (name, spec) in enumerate(program.inputs):
        tensor = tensors[name]
        if spec.numel == 0:
            continue
        if name in given or not spec.is_drawn:
            fill(tensor, given[name] if name in given else _written_out(spec))
            continue
        theme = "ordinary" if spec.constant else which.theme
        key = hashlib.sha256(f"{seed} {position} {spec.shape} {theme}".encode()).digest()
        domain, whole = plan.domains.get(name, Ordinary()), distinct(tensor)
        slot = Slot(tensor.dtype, plan.scalars, random_for(whole.numel(), int.from_bytes(key[:7]), device))
        # A strict domain's values may depend on one another, so they are not drawn in parts.
        for index in chunks(whole.shape, whole.numel() if domain.strict else slot.random.part):
            values = domain.sample(whole[index].shape, tensor.dtype, slot.random)
            if not domain.strict and which.only in (None, name):
                values = THEMES[theme](values, slot)
            fill(whole[index], values)
    free = {name: spec for name, spec in program.inputs if spec.is_drawn and name not in given}
    computed = {name for step in plan.steps for name in _fill_saved(free, step, tensors, device)}
    return list(tensors.values()), computed


def stored_values(spec: TensorSpec) -> tuple[str, bytes]:
    """The dtype and bytes of an input's `data`. Raises `NotRunnable` if its file is gone or has changed."""
    try:
        return read_values(spec)
    except Unreadable as error:
        raise NotRunnable(str(error)) from None


def _written_out(spec: TensorSpec) -> Tensor:
    dtype = TORCH_DTYPES[spec.dtype]
    if spec.data is not None:
        kept_as, content = stored_values(spec)
        return torch.frombuffer(bytearray(content), dtype=TORCH_DTYPES[kept_as]).to(dtype).view(spec.shape)
    assert spec.values is not None
    if dtype.is_floating_point or dtype.is_complex:
        values = narrowed(torch.tensor(spec.values, dtype=promoted(dtype, torch.float64)), dtype)
    else:
        values = torch.tensor([int(value.real) for value in spec.values], dtype=dtype)
    return values.repeat(-(-spec.numel // len(values)))[: spec.numel].view(spec.shape)


def _fill_saved(free: Mapping[str, TensorSpec], step: Step, tensors: dict[str, Tensor], device: str) -> list[str]:
    rule = saved_rules.get(step.op)
    if rule is None or step.result is None:
        return []
    names = {argument: value.name for argument, value in vars(recorded(step.call)).items() if isinstance(value, Ref)}
    values = vars(step.arguments).copy()
    names = {argument: name for argument, name in names.items() if isinstance(values[argument], Tensor)}
    for argument, name in names.items():
        # What an earlier call computes is not known yet. Any values of its shape give saved tensors that are valid.
        meta = values[argument]
        values[argument] = (
            tensors[name] if name in tensors else torch.zeros(meta.shape, dtype=meta.dtype, device=device)
        )
    filled = []
    for argument, result in rule(Arguments(**values)).items():
        spec = free.get(names.get(argument, ""))
        if spec is not None and spec.numel == result.numel():
            fill(tensors[names[argument]], result.reshape(spec.shape))
            filled.append(names[argument])
    return filled
