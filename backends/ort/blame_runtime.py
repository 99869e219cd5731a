"""Naming the graph optimiser or the kernel of ONNX Runtime that a failure needs."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import ModelProto, inliner

from difftest.backend import Blame

from .evaluate import Engine, node_by_node, reference, runtime
from .export import Exported
from .optimizers import RULE_BASED, RULES, transformers
from .session import trivial_model
from .trial import Trial, first_remedy


def fails_unoptimized(trial: Trial, exported: Exported) -> bool | None:
    off = trial.settings.unoptimized()
    return off == trial.settings or trial.fails_on("ONNX Runtime, graph optimisers off", runtime(off), exported)


def optimizer(trial: Trial, exported: Exported) -> Blame | None:
    lab, settings = trial.lab, trial.settings
    if fails_unoptimized(trial, exported) is not False:
        return None

    def without(names: Sequence[str]) -> bool | None:
        which = names[0] if len(names) == 1 else f"the {len(names)} optimisers from {names[0]} to {names[-1]}"
        engine = runtime(settings.without(names))
        return trial.fails_on(f"ONNX Runtime without {which}", engine, exported)

    def needed(names: Sequence[str]) -> str | None:
        # From the end, because an early optimiser may only clear the way for the faulty one.
        position = first_remedy(len(names), lambda n: without(names[-1 - n :]))
        return None if position is None else names[-1 - position]

    # If loading this model kills the process, a trivial one still tells which optimisers there are.
    name = needed(
        lab.recall("optimisers that act", lambda: transformers(exported.model, settings, acting=True))
        or lab.recall("optimisers", lambda: transformers(trivial_model(), settings, acting=False))
        or []
    )
    if name is None:
        return Blame("optimizer", "a graph optimisation that cannot be disabled by name", "onnxruntime")
    if RULE_BASED in name:
        name = needed(RULES) or name
    if without([name]) is not False:
        return Blame("optimizer", f"the graph optimiser {name}, or a later one in its absence", "onnxruntime")
    culprit = None if RULE_BASED in name else f"ONNX Runtime's {name}"
    return Blame("optimizer", f"the graph optimiser {name}", "onnxruntime", culprit)


def operators(model: ModelProto) -> list[str]:
    nodes = inliner.inline_local_functions(model).graph.node
    return list(dict.fromkeys(node.op_type for node in nodes if node.op_type != "Constant"))


def kernel_that_breaks(trial: Trial, exported: Exported) -> Blame:
    """For a model that the reference evaluator gets right: give ONNX Runtime one operator at a time."""
    kernels, inlined = runtime(trial.settings.unoptimized()), _inlined(exported)
    for op in operators(exported.model):
        name = f"ONNX's reference evaluator, with ONNX Runtime's {op}"
        if trial.fails_on(name, _mixed(op, kernels, reference), inlined):
            return _kernel(trial, op)
    detail = "ONNX Runtime: the reference evaluator is right, but no kernel fails alone"
    return Blame(detail=detail, project="onnxruntime")


def kernel_to_replace(trial: Trial, exported: Exported) -> Blame | None:
    """For a model that the reference evaluator cannot do as a whole: give it one operator at a time."""
    kernels, inlined = runtime(trial.settings.unoptimized()), _inlined(exported)
    if trial.fails_on("ONNX Runtime, node by node", node_by_node(lambda _: kernels), inlined):
        for op in operators(exported.model):
            name = f"ONNX Runtime, with the reference evaluator's {op}"
            if trial.fails_on(name, _mixed(op, reference, kernels), inlined) is False:
                return _kernel(trial, op)
    return None


def _inlined(exported: Exported) -> Exported:
    return replace(exported, model=inliner.inline_local_functions(exported.model))


def _mixed(op: str, its: Engine, others: Engine) -> Engine:
    return node_by_node(lambda node: its if node.op_type == op else others)


def _kernel(trial: Trial, op: str) -> Blame:
    kernel = f"the {op} kernel of {trial.settings.provider}"
    return Blame("kernel", kernel, "onnxruntime", kernel)
