"""Changing a recorded program: its sizes, dtypes, layouts and arguments."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from difftest.aten import resolve, traits, with_arguments
from difftest.aten.schema import parameters
from difftest.aten.tables import Trait
from difftest.fuzz.builder import DeadEnd
from difftest.fuzz.choices import Choices, kind
from difftest.inputs import prepare
from difftest.inputs.drawing import constrained, saved
from difftest.inputs.editing import recorded
from difftest.inputs.gradients import refit_gradients
from difftest.inputs.resizing import Resizer
from difftest.program import DTYPES, Program, Symbol, TensorSpec

_SCALED = 2**11
# These take their operands' layout for granted.
_ASSUMES_LAYOUT = Trait(f"{traits.ADDRESSES_BY_STRIDES.keys} *group_norm*")
# Changing one of these alone would make other arguments, or the saved tensors, invalid.
_TIED = frozenset({"training", "train", "transposed", "half_to_float", "self_is_result", "is_result", "eps", "scale"})
# If one of these is not finite, the result at 0 depends on which of two equal branches a kernel takes.
_COEFFICIENTS = frozenset({"alpha", "beta", "input_scale", "negative_slope"})


def mutated(seed: Program, random: Choices) -> Program:
    """With one to three changes. It may be invalid."""
    inputs = tuple((name, TensorSpec(s.shape, s.dtype, s.stride, s.offset, s.values)) for name, s in seed.inputs)
    program = prepare(replace(seed, inputs=inputs, name=None), "cpu", None, _SCALED).dense().program
    changes: list[Callable[[Program, Choices], Program]] = [_sizes, _dtypes, relaid, _arguments]
    for change in random.sample(changes, random.randint(1, 3)):
        program = change(program, random)
    return program


def _sizes(program: Program, random: Choices) -> Program:
    if any(spec.values is not None for _, spec in program.inputs):
        return program
    resizer = Resizer(program)
    sizes = {
        key: random.size(axis.least * (axis.least > 4)) for key, axis in resizer.axes.items() if key[0] != "pinned"
    }
    if sizes and random.chance(0.1):
        sizes = {key: min(size, 3) for key, size in sizes.items()} | {random.choice(list(sizes)): random.long_size()}
    resized = resizer.resize(sizes)
    return resized[0] if resized else program


def _dtypes(program: Program, random: Choices) -> Program:
    """Every tensor of one dtype, or for a mixture only one of them."""
    bound = constrained(program)
    free = [(name, spec) for name, spec in program.inputs if spec.values is None and kind(spec.dtype) != "c"]
    free = [(name, spec) for name, spec in free if name not in bound or kind(spec.dtype) == "f"]
    if not free:
        return program
    chosen, old = random.choice([(name, spec.dtype) for name, spec in free])
    is_network = any(call.op in traits.BACKWARD for call in program.calls) or any(name in bound for name, _ in free)
    new = random.dtype("f" if is_network else "fib")
    names = {chosen} if random.chance(0.25) and not is_network else {name for name, s in free if s.dtype == old}
    inputs = tuple((name, replace(spec, dtype=new) if name in names else spec) for name, spec in program.inputs)
    calls = tuple(call.map_leaves(lambda leaf: Symbol(new) if leaf == Symbol(old) else leaf) for call in program.calls)
    return replace(program, inputs=inputs, calls=calls)


def relaid(program: Program, random: Choices) -> Program:
    if any(call.op in _ASSUMES_LAYOUT for call in program.calls):
        return program
    bound = constrained(program) | saved(program)

    def other(spec: TensorSpec) -> TensorSpec:
        return replace(random.laid_out(spec.shape, spec.dtype, plain=0.3), grad=spec.grad)

    inputs = tuple((name, s if name in bound or s.values or s.constant else other(s)) for name, s in program.inputs)
    return replace(program, inputs=inputs)


def _arguments(program: Program, random: Choices) -> Program:
    position = random.randrange(len(program.calls))
    call = program.calls[position]
    dtype = next((spec.dtype for _, spec in program.inputs if kind(spec.dtype) != "c"), "f32")
    options = {
        name: value
        for name, parameter in parameters(resolve(call.op)).items()
        if name not in _TIED
        and (value := _other(name, str(parameter.real_type), getattr(recorded(call), name), dtype, random)) is not None
    }
    if not options:
        return program
    name = random.choice(sorted(options))
    if name == "other" and options[name] in (0, -1) and not all(kind(s.dtype) == "f" for _, s in program.inputs):
        raise DeadEnd  # it may be an integer divisor
    changed = with_arguments(call, {name: options[name]})
    return refit_gradients(replace(program, calls=(*program.calls[:position], changed, *program.calls[position + 1 :])))


def _other(name: str, declared: str, value: Any, dtype: str, random: Choices) -> Any:
    """Another value for the argument, or None."""
    if declared == "bool":
        return not value
    if declared in ("number", "Tensor", "Optional[number]") and type(value) in (int, float):
        if random.chance(0.3) and float(value).is_integer():
            return float(value) if type(value) is int else int(value)
        number = random.number(dtype, exact=True)
        return number if math.isfinite(number) or name not in _COEFFICIENTS else None
    if name == "dim" and type(value) is int:
        return random.pick(0, 1, -1, -2)
    if name in ("stride", "padding", "dilation") and isinstance(value, tuple):
        return tuple(random.randint(name != "padding", 2) for _ in value)
    if name == "divisor_override":
        return random.pick(1, 3)
    if name == "dtype" and isinstance(value, Symbol) and value.name in DTYPES:
        return Symbol(random.dtype("f" if kind(value.name) == "f" else "fi"))
    return None
