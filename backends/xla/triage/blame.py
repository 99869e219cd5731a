"""Which stage is at fault. Evaluating the translated function in NumPy tells XLA from all that precedes it."""

import tempfile
from functools import partial

from torch._ops import OpOverload

from difftest.backend import Blame, Lab, torchs_decomposition

from ..compile import Options
from ..decompositions import OURS
from ..passes import Dump, dumping, take_dump, without
from ..rules import DERIVATIVES, RULES
from .variants import Variants

_OURS = "the fault is difftest's own, not XLA's"
# Code generation relies on what these leave, and aborts or corrupts memory without it.
_STRUCTURAL = (
    "layout-assignment",
    "copy-insertion",
    "fusion-wrapper",
    "flatten-call-graph",
    "call-inliner",
    "sharding-remover",
)
_LIBRARIES: dict[str, dict[str, Options]] = {
    "cpu": {"YNNPACK fusion": {"xla_cpu_experimental_ynn_fusion_type": ""}},
    "gpu": {"Triton GEMM fusion": {"xla_gpu_enable_triton_gemm": False}},
}
_GENERATORS: dict[str, dict[str, Options]] = {
    "cpu": {
        "fast math": {"xla_cpu_enable_fast_math": False, "xla_cpu_enable_fast_min_max": False},
        "LLVM's optimiser": {"xla_backend_optimization_level": 0},
    },
    "gpu": {"autotuning": {"xla_gpu_autotune_level": 0}, "LLVM's optimiser": {"xla_backend_optimization_level": 0}},
}
_MOST_PRIMITIVES = 16


def blame(lab: Lab, variants: Variants) -> Blame:
    if lab.recall("the program translates", lambda: bool(variants.translation)) is None:
        return Blame("difftest", f"the process dies while the program is translated to JAX: {_OURS}", "difftest")
    in_numpy = lab.fails("the JAX function evaluated in NumPy, without XLA", variants.numpy)
    if in_numpy is False or (in_numpy is None and lab.verdict != "mismatch"):
        return _within_xla(lab, variants, is_certain=True)
    in_eager = lab.fails("the decomposed graph in eager", variants.graph)
    if in_eager:
        return _decomposing(lab, variants)
    if in_numpy is None:
        return _within_xla(lab, variants, is_certain=False)
    return _rule(lab, variants) if in_eager is False else Blame()


def blamed_decomposition(found: Blame) -> str | None:
    """The operator whose decomposition by torch is blamed."""
    return found.culprit.rpartition(" ")[2] if found.stage == "decomposition" and found.culprit else None


def _decomposing(lab: Lab, variants: Variants) -> Blame:
    # Inner operators come first, since leaving an operator whole also hides all that its decomposition calls.
    expanded = variants.functional.expanded
    separable = [op for op, can_stay_whole in expanded.items() if can_stay_whole]
    for count, op in enumerate(separable, 1):
        name = f"the graph in eager, {'also ' * (count > 1)}without decomposing {op}"
        if lab.fails(name, partial(variants.graph, separable[:count])) is not False:
            continue
        if op in OURS:
            return Blame("difftest", f"difftest's decomposition of {op}: {_OURS}", "difftest", f"our rewrite of {op}")
        if lab.result.subject and lab.result.subject["role"] == "gradient":  # torch promises only the values
            detail = f"difftest differentiates torch's decomposition of {op}: {_OURS}"
            return Blame("difftest", detail, "difftest", f"our derivative of {op}")
        return Blame("decomposition", torchs_decomposition(op), "pytorch", torchs_decomposition(op))
    if lab.fails("the program in eager", variants.eager) is not False:
        return Blame(detail="the program fails in eager too, so eager cannot check the stages before XLA")
    suspects = [*(f"decomposition of {op}" for op in expanded if op not in separable), "functionalisation"]
    return Blame("difftest", f"difftest's {' or '.join(suspects)}: {_OURS}", "difftest")


def _rule(lab: Lab, variants: Variants) -> Blame:
    targets = dict.fromkeys(node.target for node in variants.functional.graph.nodes)
    for op in (target for target in targets if isinstance(target, OpOverload) and target in RULES | DERIVATIVES):
        if lab.fails(f"the graph in eager, with only {op} by difftest's rule, in NumPy", partial(variants.rule, op)):
            return Blame("difftest", f"difftest's rule for {op}: {_OURS}", "difftest", f"our rule for {op}")
    return Blame(detail="it fails without XLA too, but no one rule of difftest's makes it fail")


def _dump(lab: Lab, variants: Variants, every_pass: bool) -> tuple[bool | None, Dump | None]:
    name = f"XLA, dumping {'after every pass' if every_pass else 'what its passes change'}"
    folder = lab.recall(f"{name}: the folder", lambda: tempfile.mkdtemp(prefix="difftest-xla-"))
    assert folder is not None
    failed = lab.fails(name, partial(variants.xla, dumping(folder, every_pass)))
    return failed, lab.recall(name, partial(take_dump, folder))


def _within_xla(lab: Lab, variants: Variants, is_certain: bool) -> Blame:
    """`is_certain` says that the function which XLA was given is cleared."""
    failed, dump = _dump(lab, variants, every_pass=False)
    if not failed or dump is None:
        return Blame(detail="XLA does not fail in the same way when it compiles the program again")
    if not dump.started and lab.verdict != "mismatch":
        return Blame("codegen", "JAX's lowering to HLO: it stops before XLA's first pass", "jax")
    if dump.stopped_in and lab.verdict != "mismatch":
        failed, exact = _dump(lab, variants, every_pass=True)
        if failed and exact and exact.stopped_in not in (None, "pipeline-end"):
            return Blame("hlo-pass", f"compilation stops in XLA's pass {exact.stopped_in}", "jax")
        return Blame(detail="compilation stops between two of XLA's passes", project="jax")

    def mended(name: str, changes: Options) -> bool | None:
        failed = lab.fails(f"XLA without {name}", partial(variants.xla, changes))
        return None if failed is None else not failed

    steps = variants.translation[0].steps
    for library, changes in _LIBRARIES[variants.device.platform].items():
        if mended(library, changes):
            heavy = sorted({step.name for step in steps if step.name.startswith(("reduce_", "dot_", "conv_"))})
            what = f"{library} of {heavy[0]}" if len(heavy) == 1 else library
            option, value = next(iter(changes.items()))
            detail = f"XLA's {what}: the result is right with {option}={value!r}"
            return Blame("hlo-pass", detail, "jax", what if " of reduce_" in what else None)
    needed: list[str] = []
    for name in (name for name in dump.passes if name not in _STRUCTURAL):
        answer = mended(f"the pass {name}", without(variants.options, name))
        if answer:
            # Disabling a pass can also hide the fault of an earlier one, by sending its result down another path.
            doubt = f"; it follows {', '.join(needed)}, which cannot be disabled" if needed else ""
            return Blame(
                "hlo-pass", f"XLA's pass {name}: the result is right when it is disabled{doubt}", "jax", cure=name
            )
        needed += [name] * (answer is None)
    if not is_certain:
        return Blame(detail="no HLO pass explains it, and NumPy cannot tell difftest's rules from XLA's code")
    switch = next((name for name, off in _GENERATORS[variants.device.platform].items() if mended(name, off)), None)
    if needed and not switch:
        detail = f"XLA's code generation, or a pass that it cannot do without: {', '.join(needed)}"
        return Blame(detail=detail, project="jax")
    primitive = _primitive(lab, variants)
    detail = f"XLA's code for {primitive}" if primitive else "XLA's code generation"
    detail += f": the result is right without {switch}" if switch else ": disabling no one pass mends it"
    return Blame("codegen", detail, "jax")


def _primitive(lab: Lab, variants: Variants) -> str | None:
    """The primitive that fails when XLA compiles nothing else."""
    names = list(dict.fromkeys(step.name for step in variants.translation[0].steps))
    for name in names[:_MOST_PRIMITIVES]:
        if lab.fails(f"NumPy, with only {name} compiled by XLA", partial(variants.numpy, name)):
            return name
    return None
