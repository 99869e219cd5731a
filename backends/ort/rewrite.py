"""Replacing the calls that the exporter lacks with calls that it has."""

import operator
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from difftest.backend import Declined, bind, is_slip

from . import (  # noqa: F401 (they fill the table)
    rules_attention,
    rules_convolution,
    rules_indexing,
    rules_linear,
    rules_pointwise,
    rules_resampling,
)
from .errors import root_cause
from .export import can_export
from .rules import RULES


def to_rewrite(module: fx.GraphModule) -> dict[fx.Node, OpOverload]:
    return {
        node: op
        for node in module.graph.nodes
        if isinstance(op := node.target, OpOverload) and op in RULES and (RULES[op].always or not can_export(op))
    }


def rewrite(module: fx.GraphModule, inputs: Sequence[Tensor], only: Container[OpOverload] = RULES) -> list[str]:
    """Rewrite the module in place, and return a note for each operator replaced.

    Rules are traced here and not during export, so that a failure of ours is never the exporter's error.
    """
    calls = {node: op for node, op in to_rewrite(module).items() if op in only}
    if not calls:
        return []
    examples = Examples(module, inputs)
    for node, op in calls.items():
        try:
            operands = [examples.of(operand) for operand in node.all_input_nodes]
            replacement = _trace(node, op, operands, examples.of(node) if _is_read(node) else None)
        except Exception as error:
            if isinstance(error, Declined) or is_slip(error):
                raise
            raise Declined(f"difftest could not rewrite {op} for the ONNX exporter: {root_cause(error)}") from error
        module.add_submodule(name := f"rewritten_{node.name}", replacement)
        operand_nodes = tuple(node.all_input_nodes)
        node.op, node.target, node.args, node.kwargs = "call_module", name, operand_nodes, {}
    module.recompile()
    return [f"{op} rewritten as {RULES[op].into}" for op in dict.fromkeys(calls.values())]


def _is_read(node: fx.Node) -> bool:
    """Whether a later call takes the node's result."""
    return any(_is_read(user) if user.target is operator.getitem else user.op != "output" for user in node.users)


def _trace(node: fx.Node, op: OpOverload, operands: Sequence[Tensor], original: Any) -> fx.GraphModule:
    def call(*tensors: Tensor) -> Any:
        given = dict(zip(node.all_input_nodes, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return _laid_out_as(original, RULES[op].function(*bind(op, args, kwargs).values()))

    return make_fx(call, tracing_mode="fake")(*operands)


def _laid_out_as(original: Any, result: Any) -> Any:
    """The result with the original operator's order of strides, which a later `view` may rely on."""
    if original is None or result is None:
        return result
    if isinstance(result, tuple):
        return tuple(map(_laid_out_as, original, result))
    if result.stride() == original.stride():
        return result
    order = sorted(range(original.dim()), key=original.stride, reverse=True)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


class Examples:
    """Tensors without data, shaped like the nodes' values. Only what a rule reads is worked out."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> None:
        self._mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self._calls = {node: (node.target, node.args, node.kwargs) for node in module.graph.nodes}
        self._values: dict[fx.Node, Any] = {
            node: self._mode.from_tensor(tensor, static_shapes=True)
            for node, tensor in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        }

    def of(self, node: fx.Node) -> Any:
        if node not in self._values:
            function, args, kwargs = self._calls[node]
            args, kwargs = map_arg((args, kwargs), self.of)
            with self._mode:
                self._values[node] = function(*args, **kwargs)
        return self._values[node]
