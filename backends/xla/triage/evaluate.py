"""Running a translated function without XLA. JAX op by op would not do, since that compiles each op with XLA."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from difftest.backend import Declined

from ..rules.registry import is_complex, is_float
from .primitives import ON_BITS, PRIMITIVES, windows
from .steps import Block, Step, Variable, block_of

Arrays = Sequence[np.ndarray]
StandIns = Mapping[str, Callable[[Step, Arrays], Sequence[Any]]]


def evaluate(block: Block, arguments: Sequence[Any], stand_ins: StandIns | None = None) -> list[np.ndarray]:
    """Each step is computed in double precision and rounded once. Raise `Declined` at a primitive with no meaning here.

    `stand_ins` compute the primitives that they name in NumPy's place.
    """
    values = dict(zip(block.inputs, map(np.asarray, arguments), strict=True))
    for step in block.steps:
        operands = [values[value] if isinstance(value, Variable) else value for value in step.operands]
        with np.errstate(all="ignore"):
            results = (stand_ins or {}).get(step.name, _compute)(step, operands)
            for variable, result in zip(step.results, results, strict=True):
                values[variable] = np.asarray(result).astype(variable.dtype)
    return [values[value] if isinstance(value, Variable) else value for value in block.outputs]


def _compute(step: Step, operands: Arrays) -> Sequence[Any]:
    if step.name in _WITH_BODIES:
        return _WITH_BODIES[step.name](step, operands)
    if step.name in ON_BITS:
        return [ON_BITS[step.name](*operands, **step.params).reshape(step.results[0].shape)]
    if step.name not in PRIMITIVES:
        raise Declined(f"difftest cannot evaluate {step.name} in NumPy")
    result = PRIMITIVES[step.name](*map(_double, operands), **step.params)
    return result if step.primitive.multiple_results else [result]


def _double(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64 if is_float(x.dtype) else np.complex128 if is_complex(x.dtype) else x.dtype, copy=False)


def _scan(step: Step, operands: Arrays) -> Arrays:
    body, fixed, carried = block_of(step.params["jaxpr"]), step.params["num_consts"], step.params["num_carry"]
    constants, carry, rows = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
    stacks = [np.empty(result.shape, result.dtype) for result in step.results[carried:]]
    for index in range(step.params["length"])[:: -1 if step.params["reverse"] else 1]:
        results = evaluate(body, [*constants, *carry, *(x[index] for x in rows)])
        carry = results[:carried]
        for stack, result in zip(stacks, results[carried:], strict=True):
            stack[index] = result
    return [*carry, *stacks]


def _while(step: Step, operands: Arrays) -> Arrays:
    test, body = block_of(step.params["cond_jaxpr"]), block_of(step.params["body_jaxpr"])
    first, second = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]
    carry = operands[second:]
    while evaluate(test, [*operands[:first], *carry])[0]:
        carry = evaluate(body, [*operands[first:second], *carry])
    return carry


def _reduce_window(step: Step, operands: Arrays) -> Arrays:
    body, half = block_of(step.params["jaxpr"]), len(operands) // 2
    best = operands[half:]
    parts = (windows(x, fill, **step.params) for x, fill in zip(operands[:half], best, strict=True))
    for elements in zip(*parts, strict=True):  # the body is elementwise, so it takes every window at once
        best = evaluate(body, [*best, *elements])
    return best


_WITH_BODIES: StandIns = {"scan": _scan, "while": _while, "reduce_window": _reduce_window}
