"""Rewritten graphs and ONNX models as text that a reproducer can hold."""

import operator
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper
from torch import fx
from torch.fx.node import map_arg

from difftest.backend import literal


@dataclass(frozen=True, repr=False)
class _Variable:
    name: str

    def __repr__(self) -> str:
        return self.name


def graph_source(module: fx.GraphModule, name: str, prefix: str = "c") -> str:
    """A function in plain torch, after the constants and the rewritten operators that it uses."""
    constants: list[str] = []
    helpers: list[str] = []
    parameters: list[str] = []
    lines: list[str] = []
    names: dict[fx.Node, str] = {}

    def variable(node: fx.Node) -> Any:
        return _Variable(names[node])

    def text(value: Any) -> str:
        return literal(map_arg(value, variable))

    for node in module.graph.nodes:
        names[node] = f"t{len(lines)}"
        if node.op == "placeholder":
            names[node] = f"x{len(parameters)}"
            parameters.append(names[node])
        elif node.op == "get_attr":
            tensor, names[node] = getattr(module, node.target), f"{prefix}_{len(constants)}"
            values = f"{literal(tensor.tolist())}, dtype={tensor.dtype}, device={str(tensor.device)!r}"
            constants.append(f"{names[node]} = torch.tensor({values})\n")
        elif node.op == "output":
            lines.append(f"return {text(node.args[0])}")
        elif node.target is operator.getitem:
            lines.append(f"{names[node]} = {text(node.args[0])}[{node.args[1]}]")
        else:
            if node.op == "call_module":
                helpers.append(graph_source(getattr(module, node.target), node.target, f"{prefix}{len(helpers)}"))
            arguments = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
            function = str(node.target)
            function = f"torch.ops.{function}" if node.op == "call_function" and "aten." not in function else function
            lines.append(f"{names[node]} = {function}({', '.join(arguments)})")
    definition = f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    return "\n\n".join(filter(None, ["".join(constants), *helpers, definition]))


def model_source(model: ModelProto) -> str | None:
    """The model in ONNX's text syntax, or None if that does not read back with the very same numbers."""
    plain = ModelProto()
    plain.CopyFrom(model)
    for field in ("producer_name", "producer_version", "metadata_props"):
        plain.ClearField(field)
    constants = {constant.name for constant in plain.graph.initializer}
    annotations = [info for info in model.graph.value_info if info.name not in constants]
    plain.graph.ClearField("value_info")
    plain.graph.value_info.extend(annotations)
    for node in plain.graph.node:
        node.ClearField("name")
    text = onnx.printer.to_text(plain)
    try:
        is_faithful = _numbers(onnx.parser.parse_model(text).graph) == _numbers(model.graph)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError):
        return None
    return text if is_faithful else None


def _numbers(graph: GraphProto) -> list[Any]:
    def contents(tensor: TensorProto) -> tuple[Any, ...]:
        return tensor.data_type, list(tensor.dims), numpy_helper.to_array(tensor).tobytes()

    return [*map(contents, graph.initializer)] + [
        (
            repr([attribute.f, *attribute.floats]),
            attribute.HasField("t") and contents(attribute.t),
            _numbers(attribute.g),
        )
        for node in graph.node
        for attribute in node.attribute
    ]
