"""The other ways to run a program, each with some stage left out or changed."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from difftest.backend import Executable, Program, in_eager

from ..compile import Options, compile_lowered, lower
from ..decompose import decompose
from ..execute import executable
from ..graph import Functional, run_eagerly
from ..rules import Site
from ..rules.registry import JAX_DTYPES, is_inexact
from ..transfer import to_numpy, to_torch
from ..translate import apply_differentiably, apply_rule, pulled_back, translate
from .evaluate import Arrays, evaluate
from .steps import Block, Step, Variable, traced, translated


class Variants:
    def __init__(
        self, program: Program, inputs: Sequence[Tensor], place: str, device: jax.Device, options: Options
    ) -> None:
        self._program, self._inputs, self._place, self.device, self.options = program, inputs, place, device, options

    @functools.cached_property
    def functional(self) -> Functional:
        return decompose(self._program, self._inputs, self._place)

    @functools.cached_property
    def translation(self) -> tuple[Block, Any]:
        return translated(self.functional)

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        return lower(translate(self.functional), self.functional, self.device)

    def eager(self) -> Executable:
        return in_eager(self._program, self._place)

    def graph(self, whole: Collection[OpOverload] = ()) -> Executable:
        """The functional graph in eager, with these operators not decomposed."""
        functional = decompose(self._program, self._inputs, self._place, whole) if whole else self.functional
        return _eagerly(functional, {})

    def rule(self, op: OpOverload) -> Executable:
        """The functional graph in eager, but for one operator, whose rule is evaluated in NumPy."""
        return _eagerly(self.functional, {op: self._by_rule})

    def numpy(self, compiled: str | None = None) -> Executable:
        """The translated function in NumPy, but for one primitive, which XLA compiles on its own."""
        block, structure = self.translation

        def function(*arguments: jax.Array) -> Any:
            results = evaluate(block, arguments, {compiled: self._by_xla} if compiled else None)
            return jax.tree.unflatten(structure, [self._placed(result) for result in results])

        return executable(function, self.functional, self.device)

    def xla(self, changes: Options) -> Executable:
        return executable(compile_lowered(self.lowered, {**self.options, **changes}), self.functional, self.device)

    def _placed(self, x: np.ndarray) -> jax.Array:
        placed: jax.Array = jax.device_put(x.copy(), self.device)
        return placed

    def _by_xla(self, step: Step, operands: Arrays) -> Sequence[Any]:
        # Constants stay constants, and an operand that is used twice stays one, since the code depends on both.
        given = {at: x for at, x in zip(step.operands, operands, strict=True) if isinstance(at, Variable)}

        def alone(*arrays: jax.Array) -> Any:
            values = dict(zip(given, arrays, strict=True))
            arguments = [values[at] if isinstance(at, Variable) else at for at in step.operands]
            return step.primitive.bind(*arguments, **step.params)

        with jax.default_device(self.device):
            compiled = jax.jit(alone, compiler_options=dict(self.options))
            return jax.tree.leaves(compiled(*map(self._placed, given.values())))

    def _by_rule(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        sources, trains = node.all_input_nodes, self.functional.gradients is not None

        def function(*arrays: Any) -> Any:
            args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(sources, arrays, strict=True)).__getitem__)
            site = Site(node, self._place, jax.numpy.uint32(0), 0)
            return (apply_differentiably if trains else apply_rule)(site, args, kwargs)

        tensors = [values[source] for source in sources]
        results = self._in_numpy(function, tensors)
        return self._with_history(function, tensors, results) if trains else results

    def _with_history(self, function: Callable[..., Any], tensors: Sequence[Tensor], results: Any) -> Any:
        """The function's results, joined to torch's autograd by JAX's derivative of it."""
        leaves, structure = jax.tree.flatten(results)
        moving = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]
        inexact = [n for n, leaf in enumerate(leaves) if is_inexact(JAX_DTYPES[leaf.dtype])]

        def gradients(*arrays: Any) -> Any:
            def forward(*moved: Any) -> Any:
                given = dict(enumerate(arrays[: len(tensors)])) | dict(zip(moving, moved, strict=True))
                found = jax.tree.leaves(function(*given.values()))
                return [found[n] for n in inexact], None

            return pulled_back(forward, [arrays[n] for n in moving], arrays[len(tensors) :])[1]

        in_numpy = self._in_numpy

        class Joined(torch.autograd.Function):
            forward = staticmethod(lambda *_: tuple(leaves))

            @staticmethod
            def backward(ctx: Any, *cotangents: Any) -> Any:
                return tuple(in_numpy(gradients, [*tensors, *(cotangents[n] for n in inexact)]))

        return jax.tree.unflatten(structure, Joined.apply(*(tensors[n] for n in moving)))

    def _in_numpy(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        arguments = [to_numpy(tensor) for tensor in tensors]
        block, structure = traced(function, arguments)
        results = jax.tree.unflatten(structure, evaluate(block, arguments))
        return tree_map_only(np.ndarray, self._tensor, results)

    def _tensor(self, x: np.ndarray) -> Tensor:
        dtype = next(theirs for theirs, ours in JAX_DTYPES.items() if ours == x.dtype)
        return to_torch(self._placed(x), dtype, self._place)


def _eagerly(functional: Functional, stand_ins: dict[Any, Callable[..., Any]]) -> Executable:
    def fetch(result: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        values, counts, contents = result
        for region, content in zip(functional.writes, contents, strict=True):
            region.within(inputs).copy_(content)
        return [rows if count is None else rows[: int(count)] for rows, count in zip(values, counts, strict=True)]

    return Executable(lambda inputs: run_eagerly(functional, inputs, stand_ins), fetch=fetch)
