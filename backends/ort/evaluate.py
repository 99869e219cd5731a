"""Ways to evaluate an ONNX model: whole or node by node, by ONNX Runtime or by ONNX's reference evaluator."""

import pickle
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from .arrays import run_in_any_dtype
from .errors import SessionError, blamed_on
from .session import Settings, open_session
from .specified import OPERATORS

Values = Mapping[str, Any]
"""Arrays, or lists of them for ONNX's sequences, by name."""
Engine = Callable[[ModelProto, Values], list[Any]]

_MOST_RUNS = 40
_REPEAT_FOR = 0.1  # seconds


def runtime(settings: Settings) -> Engine:
    """ONNX Runtime. It runs the model many times and answers with the rarest result, so that a race shows."""

    def evaluate(model: ModelProto, values: Values) -> list[Any]:
        session = open_session(model, settings)
        feed = {argument.name: values[argument.name] for argument in session.get_inputs()}
        beyond_numpy = any(
            re.search("bfloat16|float8", each.type) for each in (*session.get_inputs(), *session.get_outputs())
        )
        seen: Counter[bytes] = Counter()
        deadline = time.monotonic() + _REPEAT_FOR
        while not seen or (seen.total() < _MOST_RUNS and time.monotonic() < deadline):
            with blamed_on("ONNX Runtime", SessionError):
                results = run_in_any_dtype(session, feed) if beyond_numpy else session.run(None, feed)
            seen[pickle.dumps(results)] += 1
        return list(pickle.loads(min(seen, key=seen.__getitem__)))

    return evaluate


def reference(model: ModelProto, values: Values) -> list[Any]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        feed = {each.name: values[each.name] for each in model.graph.input}
        results = ReferenceEvaluator(model, new_ops=OPERATORS).run(None, feed)
    return [result if isinstance(result, list) else np.asarray(result) for result in results]


def node_by_node(choose: Callable[[NodeProto], Engine], pinned: Values | None = None) -> Engine:
    """Each node as a model of its own, on the engine chosen for it. `pinned` values replace those of the same name."""

    def evaluate(model: ModelProto, given: Values) -> list[Any]:
        values = {constant.name: numpy_helper.to_array(constant) for constant in model.graph.initializer} | dict(given)
        for node in model.graph.node:
            names = [name for name in node.output if name]
            # A constant has no kernel: a session turns it into an initializer.
            engine = reference if node.op_type == "Constant" else choose(node)
            values |= zip(names, engine(_alone(node, model, values), values), strict=True)
            values |= {name: pinned[name] for name in names if pinned and name in pinned}
        return [values[output.name] for output in model.graph.output]

    return evaluate


def failing_node(model: ModelProto, values: Values, engine: Engine) -> int | None:
    """The position of the first node that the engine raises on. A node that it does not implement is no failure."""
    reached: list[NodeProto] = []

    def choose(node: NodeProto) -> Engine:
        reached.append(node)
        return engine

    try:
        node_by_node(choose)(model, values)
    except NotImplementedError:
        return None
    except Exception:
        return list(model.graph.node).index(reached[-1]) if reached else None
    return None


def complaint(model: ModelProto) -> str:
    """What ONNX's checker has against the model, types and shapes included. Empty for a valid one."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())
    return ""


def agree(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    """Whether two evaluations differ by no more than rounding."""
    return len(first) == len(second) and all(map(_close, first, second))


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.dtype.kind in "biu":
        return bool(np.array_equal(a, b))
    tolerance = {"float16": 2**-8, "bfloat16": 2**-5, "float32": 2**-16}.get(a.dtype.name, 2**-40)
    a, b = a.astype(np.float64), b.astype(np.float64)
    sizes = np.abs(b[np.isfinite(b)])
    typical = np.median(sizes) if sizes.size else 0.0
    return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True))


def _alone(node: NodeProto, model: ModelProto, values: Values) -> ModelProto:
    read = [name for name in dict.fromkeys(_reads(node)) if name in values]
    # Constants stay constants, since a kernel may prepare those ahead of the run.
    constants = {constant.name: constant for constant in model.graph.initializer if constant.name in read}
    inputs = [_declared(name, values[name]) for name in read if name not in constants]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "alone", inputs, outputs, list(constants.values()))
    return helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )


def _reads(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and what its branches or its loop body read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
