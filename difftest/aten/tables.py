"""Rule tables keyed by operator."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from torch._ops import OpOverload

from difftest.aten.schema import bind

Rule = TypeVar("Rule")
# A call's arguments as attributes, by the names in its schema.
Arguments = SimpleNamespace
# The operators that return a tensor's one element as a Python number.
READS_A_NUMBER = ("_local_scalar_dense", "item")


def named(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    return Arguments(**bind(op, args, kwargs))


def base_name(op: OpOverload | str) -> str:
    """`add` for `aten.add.Tensor` and for `aten.add_.Scalar`."""
    name = str(op).split(".")[1]
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def functional(op: OpOverload) -> OpOverload | None:
    """The overload that returns what this one writes to its first argument."""
    packet = getattr(torch.ops.aten, base_name(op), None) if op._schema.name.endswith("_") else None
    wanted = [str(argument.type) for argument in op._schema.arguments]
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((o for o in overloads if [str(argument.type) for argument in o._schema.arguments] == wanted), None)


class Table(Generic[Rule]):
    """A key is one overload (`max.dim`), or a base name that covers all overloads and their in-place forms."""

    def __init__(self) -> None:
        self.rules: dict[str, Rule] = {}

    def __call__(self, keys: str) -> Callable[[Rule], Rule]:
        """Register a rule for each of the space-separated keys."""

        def register(rule: Rule) -> Rule:
            for key in keys.split():
                if key in self.rules:
                    raise ValueError(f"a second rule for {key}")
                self.rules[key] = rule
            return rule

        return register

    def get(self, op: OpOverload | str) -> Rule | None:
        exact = self.rules.get(str(op).removeprefix("aten."))
        return self.rules.get(base_name(op)) if exact is None else exact
