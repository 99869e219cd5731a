"""Naming the step of `torch.onnx.export` at fault, from tracing to its own optimiser."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from difftest.backend import Blame, torchs_decomposition

from .arrays import to_numpy
from .caches import exporter_tables, reused_tables
from .evaluate import Values, complaint, failing_node, node_by_node, runtime
from .export import OPSET, Exported, export, quiet
from .trial import Trial, first_remedy

KILLS = "torch.onnx.export kills the process or does not finish"
_OPTIMIZER = "onnxscript's optimiser"
_TARGET = re.compile(r"target=torch\.ops\.([\w.]+)")
_LONGEST_COMPLAINT = 200


def exporter(detail: str, culprit: str | None = None) -> Blame:
    return Blame("exporter", detail, "pytorch-onnx", culprit)


def attempt(trial: Trial) -> Exported | Blame:
    """The model as the adapter exports it, or the step that keeps it from being made."""

    def find() -> Exported | Blame:
        try:
            return export(trial.module(), trial.lab.inputs(), optimize=trial.settings.optimize)
        except Exception as error:
            if trial.lab.verdict != "error":
                return Blame(detail="the export failed when it was repeated")
            return _step_that_raises(trial, error)

    found = trial.lab.recall("the exported model", find)
    return found or (exporter(KILLS) if trial.lab.verdict in ("crash", "timeout") else Blame())


def _step_that_raises(trial: Trial, error: BaseException) -> Blame:
    messages = [str(error)]
    while error.__cause__ is not None:
        error = error.__cause__
        messages.append(str(error))
    text = "\n".join(messages)
    if "step 1/3" in text:
        return exporter("torch.export raises")
    if "step 2/3" in text:
        return exporter("a torch decomposition or the exporter's type promotion raises")
    if "step 3/3" in text:
        return _translation(_target(text.partition("Error when translating node")[2]), " raises")
    return exporter(f"{_OPTIMIZER if _unoptimized(trial) else 'torch.onnx.export'} raises")


def before_onnx(trial: Trial) -> Blame | None:
    """Run in eager the ATen graphs that the exporter makes on its way."""
    name = "eager, on the ATen graph that the exporter translates"
    if not trial.eager_is_sound or not trial.fails_in_torch(name, lambda: _function(trial.unoptimized[1])):
        return None

    @cache
    def traced() -> ExportedProgram:
        with quiet(), reused_tables():
            return torch.export.export(trial.module(), tuple(trial.lab.inputs()), strict=False)

    def decomposed(wanted: Callable[[OpOverload], bool]) -> Callable[..., list[Any]]:
        with quiet(), reused_tables():
            table = {op: function for op, function in exporter_tables(OPSET)[1].items() if wanted(op)}
            return _function(traced().run_decompositions(table))

    if trial.fails_in_torch("eager, after torch.export", lambda: _function(traced())):
        return exporter("torch.export traces the program wrongly")
    verdict = trial.fails_in_torch("eager, after torch's decompositions", partial(decomposed, lambda _: True))
    if verdict is False:
        return exporter("the exporter's type promotion pass")
    if verdict is None:
        return exporter("a torch decomposition or the exporter's type promotion")
    if trial.fails_in_torch("eager, after functionalisation alone", partial(decomposed, lambda _: False)):
        return exporter("torch.export's functionalisation")
    # An in-place call is decomposed under the name of its functional twin.
    with quiet(), reused_tables():
        ops = dict.fromkeys(node.target for node in _calls(traced().run_decompositions({})))
    for op in ops:
        without = partial(decomposed, partial(operator.ne, op))
        if trial.fails_in_torch(f"eager, after every decomposition but that of {op}", without) is False:
            return exporter(torchs_decomposition(op), torchs_decomposition(op))
    return exporter("torch's decompositions")


def invalid_model(trial: Trial, exported: Exported) -> Blame:
    plain = _unoptimized(trial)
    objection = complaint(plain.model) if plain else ""
    how = f" makes an invalid model: {(objection or complaint(exported.model))[:_LONGEST_COMPLAINT]}"
    if plain and not objection:
        return exporter(_OPTIMIZER + how)
    named = {node.name: node for node in plain.model.graph.node} if plain else {}
    return _translation(
        next((_origin(named[word]) for word in re.findall(r"\w+", objection) if word in named), None), how
    )


def wrong_model(trial: Trial, exported: Exported) -> Blame:
    """For a model that ONNX Runtime and the reference evaluator get wrong alike."""
    kernels, plain = runtime(trial.settings.unoptimized()), _unoptimized(trial)
    verdict = plain and trial.fails_on(f"ONNX Runtime, on the model from before {_OPTIMIZER}", kernels, plain)
    if verdict is False and trial.settings.optimize:
        return exporter(_OPTIMIZER)
    if plain is None or not verdict:
        return exporter(f"the translation to ONNX or {_OPTIMIZER}")
    if trial.lab.verdict == "error":
        position = trial.lab.recall("the node that raises", lambda: failing_node(plain.model, trial.feed(), kernels))
        return _translation(None if position is None else _origin(plain.model.graph.node[position]))
    return _translation(_mistranslated(trial, plain))


def _mistranslated(trial: Trial, plain: Exported) -> str | None:
    """Give the model eager's results for ever more of the ATen calls. The call that puts it right is the one."""
    traced, kernels = trial.unoptimized[1], runtime(trial.settings.unoptimized())
    calls = _calls(traced)
    if len(ops := {str(call.target) for call in calls}) == 1:
        return ops.pop()

    def fails(position: int) -> bool | None:
        def engine(model: ModelProto, feed: Values) -> list[Any]:
            values = _interpret(traced, trial.lab.inputs())
            pinned = {name: array for call in calls[: position + 1] for name, array in _results(call, values).items()}
            return node_by_node(lambda _: kernels, pinned)(model, feed)

        name = f"ONNX Runtime, with eager's results up to call {position + 1}, {calls[position].target}"
        return trial.fails_on(name, engine, plain)

    if not trial.fails_on("ONNX Runtime, node by node", node_by_node(lambda _: kernels), plain):
        return None
    position = first_remedy(len(calls), fails)
    return None if position is None else str(calls[position].target)


def _results(call: fx.Node, values: dict[str, Any]) -> Values:
    """A call's results, under each name that the exporter may give them."""
    value = values[call.name]
    named = {call.name: value}
    if isinstance(value, list | tuple):
        named = {f"{call.name}__{n}": part for n, part in enumerate(value)}
        named |= {user.name: values[user.name] for user in call.users if user.target is operator.getitem}
    return {name: to_numpy(part) for name, part in named.items() if isinstance(part, Tensor)}


def _translation(op: str | None, how: str = "") -> Blame:
    culprit = op and f"the translation of {op} to ONNX"
    return exporter((culprit or "the translation to ONNX") + how, culprit)


def _unoptimized(trial: Trial) -> Exported | None:
    try:
        return trial.unoptimized[0]
    except Exception:
        return None


def _origin(node: NodeProto) -> str | None:
    """The ATen operator that an ONNX node was made for."""
    return _target(next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.fx_node"), ""))


def _target(printed_call: str) -> str | None:
    found = _TARGET.search(printed_call)
    return found[1] if found else None


def _calls(traced: ExportedProgram) -> list[fx.Node]:
    return [node for node in traced.graph.nodes if isinstance(node.target, OpOverload)]


def _interpret(traced: ExportedProgram, inputs: Sequence[Tensor]) -> dict[str, Any]:
    """The value of every node, by name."""
    given, held = iter(inputs), {**traced.state_dict, **traced.constants}
    specs = traced.graph_signature.input_specs
    interpreter = fx.Interpreter(traced.graph_module, garbage_collect_values=False)
    interpreter.run(*(next(given) if spec.kind == InputKind.USER_INPUT else held[str(spec.target)] for spec in specs))
    return {node.name: value for node, value in interpreter.env.items()}


def _function(traced: ExportedProgram) -> Callable[..., list[Any]]:
    """The outputs are those that the signature names. The exporter goes by it, even where the graph returns others."""

    def function(*inputs: Tensor) -> list[Any]:
        values = _interpret(traced, inputs)
        return [values[name] if isinstance(name, str) else name for name in traced.graph_signature.user_outputs]

    return function
