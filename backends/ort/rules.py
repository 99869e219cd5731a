"""The table of rewrites. A rule takes an operator's arguments, in its schema's order, and calls other operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    into: str
    """What runs in the operator's place, for the result's note."""
    always: bool
    """The exporter's tables list the operator, but lead to one that it lacks. Other rules yield to those tables."""


RULES: dict[OpOverload, Rule] = {}


def rewrites(op: OpOverload, into: str, *, always: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if op in RULES:
            raise ValueError(f"{op} has two rewrites")
        RULES[op] = Rule(function, into, always)
        return function

    return register


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that ATen accumulates it in."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    """ATen lets one value stand for every spatial axis."""
    return list(values) * axes if len(values) == 1 else list(values)
