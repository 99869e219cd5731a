"""A jaxpr as a plain list of steps, with calls inlined and dead code removed, for printing and evaluating."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core

from ..graph import Functional
from ..translate import argument_types, translate

# Calls, by the parameter that holds what they call.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_IDENTITIES = ("copy", "stage", "stop_gradient")


@dataclass(frozen=True, eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: Any


Value: TypeAlias = Variable | np.ndarray


class Step(NamedTuple):
    primitive: core.Primitive
    operands: list[Value]
    params: Mapping[str, Any]
    results: list[Variable]

    @property
    def name(self) -> str:
        return str(self.primitive.name)


class Block(NamedTuple):
    inputs: list[Variable]
    steps: list[Step]
    outputs: list[Value]

    def uses(self, variable: Variable) -> bool:
        return any(variable is used for used in (*self.outputs, *(v for step in self.steps for v in step.operands)))


def traced(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Block, Any]:
    """A function's steps for arguments of these types, and the structure of its results. XLA takes no part."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return block_of(jaxpr), jax.tree.structure(shapes)


def translated(functional: Functional) -> tuple[Block, Any]:
    """The whole program. Its first input is the random seed."""
    return traced(translate(functional), argument_types(functional))


def block_of(jaxpr: Any) -> Block:
    inputs = [_variable(var) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
    steps: list[Step] = []
    outputs = _inline(jaxpr, inputs, steps)
    live, kept = set(map(id, outputs)), []
    for step in reversed(steps):
        if not live.isdisjoint(map(id, step.results)):
            live.update(map(id, step.operands))
            kept.append(step)
    return Block(inputs, kept[::-1], outputs)


def _variable(var: Any) -> Variable:
    return Variable(tuple(var.aval.shape), var.aval.dtype)


def _params(equation: Any) -> Mapping[str, Any]:
    """JAX 0.11 groups a scan's operands in a tree, where 0.10 counts them."""
    params: Mapping[str, Any] = equation.params
    if equation.primitive.name != "scan" or "ft_in" not in params:
        return params
    constants, carry, _ = params["ft_in"].unpack()
    return {**params, "num_consts": len(constants), "num_carry": len(carry)}


def _inline(closed: Any, arguments: Sequence[Value], steps: list[Step]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[var] = np.array(constant, var.aval.dtype)

    def read(atom: Any) -> Value:
        return np.array(atom.val, _variable(atom).dtype) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
        only_drops_weak_type = name == "convert_element_type" and operands[0].dtype == equation.params["new_dtype"]
        results: Sequence[Value]
        if name in _CALLS:
            results = _inline(equation.params[_CALLS[name]], operands, steps)
        elif name in _IDENTITIES or only_drops_weak_type:
            results = operands
        else:
            results = made = [_variable(var) for var in equation.outvars]
            steps.append(Step(equation.primitive, operands, _params(equation), made))
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
