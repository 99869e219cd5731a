"""The functional graph that passes from `decompose` to `translate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only


class Meta(NamedTuple):
    """A value's type. Every node has one, or a list of them, in `node.meta["type"]`."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()), tensor.dtype)

    @classmethod
    def flat(cls, size: int, dtype: torch.dtype) -> "Layout":
        return cls((size,), (1,), 0, dtype)

    @property
    def span(self) -> int:
        """The elements of storage that the tensor needs."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def order(self) -> list[int]:
        """The dimensions, outermost in memory first."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])

    def covers(self, size: int) -> bool:
        """Whether each of a storage's `size` elements appears exactly once."""
        step = 1
        for dim in reversed(self.order):
            if self.shape[dim] != 1 and self.stride[dim] != step:
                return False
            step *= self.shape[dim]
        return self.offset == 0 and math.prod(self.shape) == size


class Region(NamedTuple):
    """Part of the memory of one of the program's inputs."""

    input: int
    layout: Layout

    def within(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[self.input].as_strided(self.layout.shape, self.layout.stride, self.layout.offset)


@dataclass(frozen=True)
class Functional:
    """A program without mutation or aliasing, in operators that have rules.

    The graph takes one dense tensor for each of `reads`. It returns three lists: the program's outputs; for each
    output, None or the number of its leading rows that are not padding; and the new contents of each of `writes`.
    """

    graph: fx.Graph
    reads: list[Region]
    writes: list[Region]
    device: str
    only_views: bool
    expanded: Mapping[OpOverload, bool]
    """The operators that were decomposed, innermost first, and whether each could be a node instead."""


def constant(value: Tensor) -> Tensor:
    """The target of a node that holds a literal from one of torch's decompositions."""
    return value


def run_eagerly(
    functional: Functional, inputs: Sequence[Tensor], stand_ins: Mapping[Any, Callable[..., Any]] | None = None
) -> Any:
    """The graph's three lists as eager computes them, which shows whether decomposing kept the program's meaning.

    A stand-in for an operator takes the node and the values so far.
    """

    def dense(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    arguments = (dense(region.within(inputs)) for region in functional.reads)
    values: dict[fx.Node, Any] = {}
    for node in functional.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if stand_ins and node.target in stand_ins:
            result = stand_ins[node.target](node, values)
        else:
            result = next(arguments) if node.op == "placeholder" else node.target(*args, **kwargs)
        values[node] = tree_map_only(Tensor, dense, result)
    raise AssertionError("the graph has no output")
