"""Programs that almost are a compiler's pattern. A rewrite that checks too little takes them for it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from difftest.aten import SHORT_NAMES, InvalidCall, traits, with_arguments
from difftest.aten.interpret import tensors_in
from difftest.aten.schema import parameters
from difftest.aten.shapes import Shapes, Step
from difftest.aten.tables import Trait
from difftest.fuzz.choices import Choices, kind
from difftest.program import Call, Program, Ref, Symbol, TensorSpec, Value, format_program

_TRIES = 30
_AXES = frozenset({"dim", "dims", "dim0", "dim1", "dim2"})
_EXTENTS = frozenset({"start", "end", "step", "index", "offset", "diagonal", "pad", "padding", "stride", "dilation"})
# Another value for one of these makes a program random, or the tensors that it is given invalid.
_TIED = frozenset(
    {"p", "dropout_p", "train", "training", "momentum", "transposed", "half_to_float"}
    | {"pin_memory", "non_blocking", "implicit", "cudnn_enabled", "cudnn_enable"}
)
_WORDS: Mapping[str, tuple[Value, ...]] = {"approximate": ("none", "tanh"), "rounding_mode": (None, "floor", "trunc")}
_FACTORS = (0, 0.0, 1, 1.0, -1, -1.0, 2, 2.0, 3, 0.5, -0.5, 0.125, 2.5, -3.0, 1e-3, 100.0)
_SCALED_PRODUCTS = Trait("addmm addmv addbmm baddbmm addr")

Change = Callable[[Program, Shapes, Choices], Program | None]


def near_miss(program: Program, random: Choices) -> Program:
    """With one or two changes that meta tensors accept. Eager may still reject it."""
    for _ in range(random.pick(1, 1, 2)):
        program = _changed(program, random)
    return program


def _changed(program: Program, random: Choices) -> Program:
    shapes, text = Shapes(program), format_program(program)
    for attempt in range(_TRIES):
        # A kind of change gets several tries, or those that are seldom valid would seldom be made.
        if attempt % 3 == 0:
            (change,) = random.choices(list(CHANGES), list(CHANGES.values()))
        found = change(program, shapes, random)
        if found is not None and format_program(found) != text and _is_plausible(found, shapes.complete):
            used = {*found.outputs, *(name for call in found.calls for name in call.uses)}
            used |= {spec.shares for _, spec in found.inputs if spec.shares}
            return replace(found, name=None, inputs=tuple(each for each in found.inputs if each[0] in used))
    return program


def _is_plausible(program: Program, has_shapes: bool) -> bool:
    try:
        shapes = Shapes(program)
    except InvalidCall:
        return False
    return (shapes.complete or not has_shapes) and all(map(_is_defined, shapes.steps))


def _is_defined(step: Step) -> bool:
    """PyTorch does not say what a fractional factor of an integer product means."""
    if step.op not in _SCALED_PRODUCTS or step.arguments.self is None or step.arguments.self.is_floating_point():
        return True
    return all(float(factor).is_integer() for factor in (step.arguments.alpha, step.arguments.beta))


def _with_call(program: Program, position: int, *calls: Call) -> Program:
    return replace(program, calls=(*program.calls[:position], *calls, *program.calls[position + 1 :]))


def _an_argument(
    program: Program, shapes: Shapes, random: Choices, other: Callable[[Step, str, Any], Value]
) -> Program | None:
    """`other` gives an argument's new value, or None to leave it. Those left at their defaults count too."""
    options = [
        (position, name, new)
        for position, step in enumerate(shapes.steps)
        for name, value in vars(step.arguments).items()
        if name not in _TIED and (new := other(step, name, value)) is not None
    ]
    if not options:
        return None
    position, name, new = random.choice(options)
    return _with_call(program, position, with_arguments(program.calls[position], {name: new}))


def _rank(step: Step) -> int:
    return max((tensor.dim() for tensor in tensors_in(list(vars(step.arguments).values()))), default=0)


def _axis(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    def other(step: Step, name: str, value: Any) -> Value:
        if name not in _AXES or step.call.op == "aten.permute.default":
            return None
        return tuple(random.dims(_rank(step))) if isinstance(value, list) else random.dim(_rank(step))

    return _an_argument(program, shapes, random, other)


def _permutation(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    def swapped(dims: list[int]) -> tuple[int, ...]:
        a, b = random.sample(range(len(dims)), 2)
        dims[a], dims[b] = dims[b], dims[a]
        return tuple(dims)

    def other(step: Step, name: str, value: Any) -> Value:
        is_order = step.call.op == "aten.permute.default" and name == "dims" and len(value) > 1
        return swapped(list(value)) if is_order else None

    if random.chance(0.8) and (found := _an_argument(program, shapes, random, other)):
        return found
    position = random.randrange(len(program.calls))
    call = program.calls[position]
    if not (names := [name for name in call.uses if getattr(shapes.names[name], "ndim", 0) > 1]):
        return None
    old, new = Ref(random.choice(names)), Ref(program.fresh_name("turned"))
    turn = Call("aten.permute.default", (old, swapped(list(range(shapes.names[old.name].ndim)))), (), new.name)
    return _with_call(program, position, turn, call.map_leaves(lambda leaf: new if leaf == old else leaf))


def _number(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    def other(step: Step, name: str, value: Any) -> Value:
        declared = str(parameters(step.op)[name].real_type).removeprefix("Optional[").removesuffix("]")
        if name == "eps":
            return random.pick(1e-12, 1e-3, 0.5)
        if declared in ("number", "float") or (declared == "Tensor" and type(value) in (int, float)):
            near = (-value, value * 2, value + 1, value * 1.01) if value and abs(value) < 1e6 else (1,)
            number = random.choice(near if random.chance(0.35) else _FACTORS)
            is_whole = not any(tensor.is_floating_point() for tensor in tensors_in(step.result))
            return None if is_whole and name == "other" and number in (0, -1) else number  # it may be a divisor
        return None

    return _an_argument(program, shapes, random, other)


def _setting(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """A flag, a mode, or a bound that is off by one."""

    def other(step: Step, name: str, value: Any) -> Value:
        if name in _WORDS:
            return random.choice(_WORDS[name])
        if name in _EXTENTS and step.op not in traits.ADDRESSES_BY_STRIDES:
            if isinstance(value, list):
                return tuple(each + random.pick(-1, 0, 1) for each in value)
            return value + random.pick(-1, 1) if type(value) is int and abs(value) < 2**31 else random.pick(1, -1)
        return not value if str(parameters(step.op)[name].real_type) == "bool" else None

    return _an_argument(program, shapes, random, other)


def _retyped(spec: TensorSpec, dtype: str) -> TensorSpec:
    return replace(spec, dtype=dtype, grad=spec.grad and kind(dtype) == "f")


def _dtype(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """That of one input, of one cast, or of everything that has it."""
    drawn = {name: spec for name, spec in program.inputs if spec.is_drawn}
    new = random.dtype("f" if program.mode == "train" or random.chance(0.6) else "fib")
    if not drawn or random.chance(0.3):
        return _an_argument(program, shapes, random, lambda _, name, __: Symbol(new) if name == "dtype" else None)
    chosen = random.choice(list(drawn))
    if random.chance(0.4):
        return program.with_input(chosen, _retyped(drawn[chosen], new))
    old = drawn[chosen].dtype
    inputs = tuple((name, _retyped(s, new) if name in drawn and s.dtype == old else s) for name, s in program.inputs)
    calls = tuple(call.map_leaves(lambda leaf: Symbol(new) if leaf == Symbol(old) else leaf) for call in program.calls)
    return replace(program, inputs=inputs, calls=calls)


def _broadcast(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """An input has fewer or more dimensions, or another one of size 1."""
    if not (drawn := [(name, spec) for name, spec in program.inputs if spec.is_drawn and not spec.shares]):
        return None
    name, spec = random.choice(drawn)
    sizes = [size for tensor in shapes.results() for size in tensor.shape] or [2]
    shape = random.pick(
        tuple(1 if random.flag() else size for size in spec.shape),
        tuple(random.choice(sizes) if size == 1 else size for size in spec.shape),
        spec.shape[random.randint(0, len(spec.shape)) :],
        (*spec.shape, *[1] * random.randint(1, 2)),
        (random.pick(1, random.choice(sizes)), *spec.shape),
    )
    return program.with_input(name, replace(spec, shape=shape, stride=None)) if shape != spec.shape else None


def _tensor_for_number(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """A factor that differs from element to element, where the pattern has one number."""
    name, specs = program.fresh_name("factor"), {}

    def other(step: Step, argument: str, value: Any) -> Value:
        result = step.result
        if str(parameters(step.op)[argument].real_type) != "Tensor" or type(value) not in (int, float):
            return None
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return None
        shape = tuple(1 if random.flag() else size for size in result.shape[random.randint(0, result.dim()) :])
        specs[step.call.names] = TensorSpec(shape, SHORT_NAMES[result.dtype], constant=random.chance(0.3))
        return Ref(name)

    if (found := _an_argument(program, shapes, random, other)) is None:
        return None
    user = next(call for call in found.calls if name in call.uses)
    return replace(found, inputs=(*found.inputs, (name, specs[user.names])))


def _operands(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """Two of a call's tensors change places, or one of them takes both."""
    if not (positions := [n for n, call in enumerate(program.calls) if len(set(call.uses)) > 1]):
        return None
    call = program.calls[position := random.choice(positions)]
    leaves = call.leaves
    a, b = random.sample([n for n, leaf in enumerate(leaves) if isinstance(leaf, Ref)], 2)
    leaves[a], leaves[b] = leaves[b], leaves[a] if random.chance(0.8) else leaves[b]
    return _with_call(program, position, call.with_leaves(leaves))


def _extra_user(program: Program, shapes: Shapes, random: Choices) -> Program | None:
    """An intermediate is returned too, or is used again."""
    made = [name for call in program.calls for name in call.names if name not in program.outputs]
    if not (made := [name for name in made if isinstance(shapes.names[name], Tensor)]):
        return None
    name = random.choice(made)
    if random.flag():
        return replace(program, outputs=(*program.outputs, name))
    partners: list[Value] = [2, *map(Ref, program.outputs)]
    partner = random.choice(partners)
    again = Call(
        random.pick("aten.mul.Tensor", "aten.add.Tensor"), (Ref(name), partner), (), program.fresh_name("again")
    )
    return replace(program, calls=(*program.calls, again), outputs=(*program.outputs, *again.names))


CHANGES: dict[Change, float] = {
    _axis: 3,
    _permutation: 3,
    _number: 3,
    _setting: 1.5,
    _dtype: 3,
    _broadcast: 3,
    _tensor_for_number: 1,
    _operands: 1.5,
    _extra_user: 2,
}
