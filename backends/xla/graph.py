"""The functional graph that passes from `decompose` to `translate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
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

    def addresses(self) -> np.ndarray:
        """Each element's place in the storage."""
        steps = np.indices(self.shape, sparse=True)
        start = np.full(self.shape, self.offset, np.int64)
        return np.asarray(sum((index * step for index, step in zip(steps, self.stride, strict=True)), start))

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
    gradients: list[Region] | None = None
    """In `train` mode, the inputs whose gradients are wanted. A gradient reaches an input through this read alone."""

    @property
    def outputs(self) -> list[Meta]:
        return [node.meta["type"] for node in self.graph.output_node().args[0][0]]  # type: ignore[index, union-attr]

    @property
    def cotangents(self) -> dict[int, Meta]:
        """The outputs that the backward pass starts from, by position."""
        outputs = enumerate(self.outputs if self.gradients is not None else ())
        return {n: meta for n, meta in outputs if meta.dtype.is_floating_point or meta.dtype.is_complex}

    @property
    def arguments(self) -> list[Meta]:
        """What a translated function takes after its seed."""
        return [*(Meta(at.shape, at.dtype) for _, at in self.reads), *self.cotangents.values()]

    def given(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Those tensors, from a call's arguments. The cotangent of a padded output is padded with zeros."""
        tensors = [region.within(arguments) for region in self.reads]
        for n, meta in self.cotangents.items():
            cotangent = arguments[n - len(self.outputs)]
            if cotangent.shape != meta.shape:
                cotangent = torch.cat([cotangent, cotangent.new_zeros(meta.shape)[len(cotangent) :]])
            tensors.append(cotangent)
        return tensors


def constant(value: Tensor) -> Tensor:
    """The target of a node that holds a literal from one of torch's decompositions."""
    return value


def steered(value: Tensor, path: Tensor) -> Tensor:
    """The first tensor's values, with the second's derivative."""
    result = path.clone()
    result.data.copy_(value.detach())
    return result


def run_eagerly(
    functional: Functional, inputs: Sequence[Tensor], stand_ins: Mapping[Any, Callable[..., Any]] | None = None
) -> Any:
    """The graph's three lists as eager computes them, which shows whether decomposing kept the program's meaning.

    In `train` mode the outputs end with the gradients, by torch's autograd. A stand-in for an operator takes the node
    and the values so far.
    """
    given = [_dense(tensor) for tensor in functional.given(inputs)]
    if functional.gradients is None:
        return _forward(functional.graph, given, stand_ins)
    reads = dict(zip(functional.reads, given, strict=False))
    leaves = [reads[region].requires_grad_() for region in functional.gradients]
    with torch.enable_grad():
        values, counts, contents = _forward(functional.graph, given, stand_ins)
    cotangents = dict(zip(functional.cotangents, given[len(functional.reads) :], strict=True))
    roots = [n for n in cotangents if values[n].requires_grad]
    torch.autograd.backward([values[n] for n in roots], [cotangents[n] for n in roots])
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return [*values, *gradients], [*counts, *[None] * len(leaves)], [content.detach() for content in contents]


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _forward(graph: fx.Graph, given: Sequence[Tensor], stand_ins: Mapping[Any, Callable[..., Any]] | None) -> Any:
    arguments = iter(given)
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if stand_ins and node.target in stand_ins:
            result = stand_ins[node.target](node, values)
        elif node.target is torch.ops.aten.copy.default:  # autograd knows only the form that writes
            result = args[0].clone().copy_(args[1])
        else:
            result = next(arguments) if node.op == "placeholder" else node.target(*args, **kwargs)
        values[node] = tree_map_only(Tensor, _dense, result)
    raise AssertionError("the graph has no output")
