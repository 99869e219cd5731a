"""Making a plain program train, hold constants, run under autocast, or be called again."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from difftest.aten import InvalidCall, resolve, with_arguments
from difftest.aten.schema import parameters
from difftest.aten.shapes import written_inputs
from difftest.aten.tables import Trait
from difftest.backend.eager import in_eager
from difftest.fuzz.builder import Builder, DeadEnd
from difftest.fuzz.choices import FP8, Choices, kind
from difftest.fuzz.mutations import relaid
from difftest.fuzz.orders import Style
from difftest.inputs import NotRunnable, copies, draw_calls, prepare, validate
from difftest.inputs.drawing import constrained, saved
from difftest.inputs.editing import recorded
from difftest.inputs.other_sizes import with_other_sizes
from difftest.inputs.training import cotangents
from difftest.program import Program, Ref, Scalar

# Their numbers decide a size, are a rate of random draws, or are valid only in a narrow range.
_KEEPS_ITS_NUMBERS = Trait("arange linspace *dropout* *shift* pow upsample* _upsample* linalg_vector_norm *dist*")
# Dynamo takes a number for a constant at first, and makes it an input once it has changed.
_FACTORS = (2, 3, 5)


def styled(program: Program, style: Style, random: Choices) -> Program:
    """It may be invalid."""
    if style.mode == "train":
        program = _trained(program, random)
    if style.constants:
        program = _with_constants(program, random)
    return replace(program, autocast=style.autocast)


def _trained(program: Program, random: Choices) -> Program:
    """Mostly every floating input has a gradient, but for those that are written to, which are a model's buffers."""
    bound, written = constrained(program) | saved(program), written_inputs(program)
    floats = [name for name, s in program.inputs if kind(s.dtype) == "f" and s.dtype not in FP8 and name not in bound]
    if not floats:
        raise DeadEnd
    wanted = [name for name in floats if random.chance(0.2 if name in written else 0.85)] or [random.choice(floats)]
    inputs = tuple((name, replace(spec, grad=name in wanted)) for name, spec in program.inputs)
    return replace(program, inputs=inputs, mode="train")


def _with_constants(program: Program, random: Choices) -> Program:
    """The first input is the data, and most of the others are weights."""
    written = written_inputs(program)
    free = [name for name, spec in program.inputs[1:] if name not in written and not spec.grad]
    if not free:
        raise DeadEnd
    chosen = [name for name in free if random.chance(0.85)] or free
    return replace(program, inputs=tuple((name, replace(s, constant=name in chosen)) for name, s in program.inputs))


def _other_sizes(program: Program, random: Choices) -> Program:
    return with_other_sizes(program)


def _other_strides(program: Program, random: Choices) -> Program:
    return program.followed_by([relaid(program, random) for _ in range(random.pick(1, 2))])


def _overlapping(program: Program, random: Choices) -> Program:
    """An input that is written to lies apart from another in some calls, and overlaps it in the others."""
    written, bound = written_inputs(program), constrained(program) | saved(program)
    free = [(name, spec) for name, spec in program.inputs if name not in bound and spec.is_drawn and not spec.constant]
    pairs = [
        (first, second, spec)
        for n, (first, other) in enumerate(free)
        for second, spec in free[n + 1 :]
        if spec.dtype == other.dtype and spec.numel and other.numel and written & {first, second}
    ]
    if not pairs:
        return program
    first, second, spec = random.choice(pairs)
    calls = [program]
    for offset in random.sample([0, 1, 2, spec.span // 2, dict(free)[first].span], 2):
        calls.append(program.with_input(second, replace(spec, shares=first, offset=offset)))
    if random.chance(0.4):
        random.shuffle(calls)
    return calls[0].followed_by(calls[1:])


def _other_numbers(program: Program, random: Choices) -> Program:
    """Numbers among the arguments become the function's own. Some floats are given to several calls."""
    numbers: dict[str, Scalar] = {}

    def given(value: Any) -> Ref:
        floats = [name for name, number in numbers.items() if type(number) is type(value) is float and number > 0]
        if floats and value > 0 and random.chance(0.6):
            return Ref(random.choice(floats))
        name = replace(program, numbers=tuple(numbers.items())).fresh_name("n")
        numbers[name] = value
        return Ref(name)

    calls = []
    for call in program.calls:
        known = parameters(resolve(call.op))
        changes = {
            name: given(value)
            for name, value in ({} if call.op in _KEEPS_ITS_NUMBERS else vars(recorded(call))).items()
            if type(value) in (int, float)
            and 0 < abs(value) < math.inf
            and str(known[name].real_type).removeprefix("Optional[").rstrip("]") in ("number", "float", "Tensor")
            and (not known[name].has_default_value() or value != known[name].default_value)
        }
        calls.append(with_arguments(call, changes) if changes else call)
    if not numbers:
        return program
    later = tuple(tuple((name, number * factor) for name, number in numbers.items()) for factor in _FACTORS)
    return replace(program, calls=tuple(calls), numbers=tuple(numbers.items()), later=later)


def called_again(program: Program, random: Choices, require: Callable[[Program], None]) -> Program:
    """With later calls that `require` accepts. Few programs can overlap, so those mostly do."""
    ways = random.sample([_other_sizes, _other_strides, _other_numbers], 3)
    ways.insert(0 if random.chance(0.8) else 3, _overlapping)
    for way in ways:
        try:
            if any((found := way(program, random)).later):
                require(found)
                return found
        except DeadEnd:
            continue
    raise DeadEnd


def require_valid(program: Program, random: Choices) -> None:
    """Raise `DeadEnd` unless PyTorch defines what each call does, and eager runs it, backward pass included."""
    try:
        validate(program)
        runnable = prepare(program, "cpu", None, None).program
        for number, tensors in enumerate(draw_calls(runnable)):
            call = runnable.at(number).inlined()
            Builder(random, lambda _: None).replay(call, copies(tensors))
            if call.mode == "train" or call.autocast:
                starts = cotangents(call, tensors, "cpu") if call.mode == "train" else []
                results = in_eager(call, "cpu").run([*tensors, *starts])
                if call.mode == "train" and all(each is None for each in results[len(call.outputs) :]):
                    raise DeadEnd
    except (InvalidCall, NotRunnable, RuntimeError, IndexError, ValueError):
        raise DeadEnd from None
