"""Which stage is at fault: difftest, the exporter, one of the runtime's graph optimisers, or a kernel."""

from collections.abc import Callable
from functools import partial

from difftest.backend import Blame, Executable, Lab

from . import blame_exporter, blame_runtime
from .errors import ExportError
from .evaluate import agree, complaint, failing_node, reference, runtime
from .export import Exported
from .rewrite import to_rewrite
from .rules import RULES
from .session import Settings
from .trial import Trial

_CONFIRMATIONS = 3


def blame(lab: Lab, settings: Settings, adapter: Callable[[], Executable]) -> Blame:
    trial = Trial(lab, settings)
    if found := _our_graph(trial):
        return found
    exported = blame_exporter.attempt(trial)
    if isinstance(exported, Blame):
        return exported
    if lab.verdict == "error" and lab.result.exception == ExportError.__name__:
        # Export worked, so the adapter objected to the number or the types of the model's outputs.
        return blame_exporter.before_onnx(trial) or blame_exporter.exporter("the model has the wrong outputs")
    if trial.fails_on("ONNX Runtime, without difftest's I/O binding", runtime(settings), exported) is False:
        if all(lab.fails(f"the adapter again, run {n + 1}", adapter) for n in range(_CONFIRMATIONS)):
            return _ours("its I/O binding, since a plain session.run is right")
        return Blame(detail="the failure comes and goes, so the experiments do not decide")
    return (
        blame_runtime.optimizer(trial, exported)
        or blame_exporter.before_onnx(trial)
        or _model_or_kernel(trial, exported)
    )


def _ours(what: str, culprit: str | None = None) -> Blame:
    return Blame("difftest", f"the fault is difftest's own, not the backend's: {what}", "difftest", culprit)


def _our_graph(trial: Trial) -> Blame | None:
    """Run in eager what the adapter hands to the exporter."""
    if not trial.eager_is_sound or not trial.fails_in_torch("eager, on the graph that difftest exports", trial.module):
        return None
    if trial.fails_in_torch("eager, with only difftest's handling of writes", lambda: trial.module(())):
        return _ours("its handling of writes to inputs")
    ops = list(dict.fromkeys(to_rewrite(trial.plain()).values()))
    for op in ops:
        if trial.fails_in_torch(f"eager, with only {op} rewritten", partial(trial.module, [op])):
            return _ours(f"its rewrite of {op} as {RULES[op].into}", f"difftest's ONNX rewrite of {op}")
    return _ours(f"its rewrites of {', '.join(map(str, ops))}, together")


def _model_or_kernel(trial: Trial, exported: Exported) -> Blame:
    """The reference evaluator decides only by being right, or by failing just as ONNX Runtime does."""
    lab, model, kernels = trial.lab, exported.model, runtime(trial.settings.unoptimized())
    # The reference evaluator runs many an ill-typed model, and ONNX Runtime some that the checker rejects.
    if lab.verdict == "error" and lab.recall("the checker objects", lambda: bool(complaint(model))):
        return blame_exporter.invalid_model(trial, exported)
    verdict = trial.fails_on("ONNX's reference evaluator", reference, exported)
    if verdict is False:
        return blame_runtime.kernel_that_breaks(trial, exported)

    def same_failure() -> bool:
        feed = trial.feed()
        if lab.verdict == "error":
            position = failing_node(model, feed, kernels)
            return position is not None and position == failing_node(model, feed, reference)
        try:
            return agree(kernels(model, feed), reference(model, feed))
        except Exception:
            return False

    if lab.verdict in ("mismatch", "error"):
        if lab.recall("both evaluators fail alike", same_failure):
            return blame_exporter.wrong_model(trial, exported)
        if found := blame_runtime.kernel_to_replace(trial, exported):
            return found
    if blame_runtime.fails_unoptimized(trial, exported) is None:
        return Blame(detail="without the graph optimisers it fails in another way, so there may be two faults")
    how = "is wrong in another way" if verdict and lab.verdict == "mismatch" else "gives no usable answer"
    operators = ", ".join(blame_runtime.operators(model))
    return Blame(detail=f"the translation to ONNX or a kernel ({operators}): ONNX's reference evaluator {how}")
