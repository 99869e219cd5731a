"""Which of Inductor's patterns fired in a run, out of those that can fire on this machine.

python benchmarks/patterns.py RUN_DIR... [--list]

A pattern is a name in `fired`, so the entries that share a handler count once. All that torch registers are counted,
less those that one of the reasons below keeps from firing with the default settings of inductor, +dynamic, +freezing
and +gpu-sim. None of the reasons asks whether the fuzzer has an example. A pattern that fired is never left out.
"""

import argparse
import fnmatch
import gc
import inspect
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch._inductor.pattern_matcher import PatternEntry
from torch._ops import OpOverload

from difftest.backend import Target
from difftest.report.fired import fired_by_case
from difftest.store import read_run
from difftest_backends.inductor import Inductor
from difftest_backends.inductor.examples.walked import calls_in
from difftest_backends.inductor.passes import pattern_of

UNAPPLIED = "in a table that only an option applies"
UNWRITABLE = "needs a call that no ATen program leads to: torch-level, quantised or higher-order"
SHADOWED = "an earlier pattern of its table matches all that it matches, and checks no more"
# What the patterns' own checks demand, from the source of torch 2.13.
DEMANDS = {
    "its check needs max_autotune": ["mm_plus_mm"],
    "its check needs cpp.enable_concat_linear, or freezing on a card": [
        "addmm_patterns_init.*",
        "_register_concat_linear_int8_woq_lowering.*",
    ],
    "its check needs efficient_conv_bn_eval_fx_passes": ["efficient_conv_bn_eval_*"],
    "pads a product after timing it on a card": ["mm_pattern_*", "bmm_pattern_*", "addmm_pattern_*"],
    "needs two devices in one program": ["fix_iota_device"],
}
# Besides ATen's own, Inductor makes these from ATen's.
DERIVED = ("aten.", "prims.", "mkldnn.", "onednn.qlinear_pointwise.")


def can_occur(op: Any) -> bool:
    return op is operator.getitem or (isinstance(op, OpOverload) and str(op).startswith(DERIVED))


def outputs_of(pattern: Any) -> list[Any]:
    return [each for each in getattr(pattern, "outputs", [pattern]) if each is not None]


def covers(first: Any, second: Any) -> bool:
    """Whether the first tree matches wherever the second does, at the same node."""
    free, open_ended = outputs_of(first), outputs_of(second)

    def unify(a: Any, b: Any, bound: dict[Any, Any]) -> bool:
        if isinstance(a, pm.Ignored | pm.Arg):
            return True
        if not isinstance(a, pm.PatternExpr):
            return not isinstance(b, pm.PatternExpr) and a == b
        key, value = (getattr(each, "name", each) for each in (a, b))
        if key in bound:
            return bound[key] == value
        bound[key] = value
        if isinstance(a, pm.KeywordArg):
            return True
        if not isinstance(a, pm.CallFunction) or not isinstance(b, pm.CallFunction):
            return False
        (mine, my_form), (theirs, their_form) = a.flat_args_kwargs, b.flat_args_kwargs
        has_users = a in free or (a.users == b.users and b not in open_ended)
        is_alike = a.fns == b.fns and my_form == their_form and has_users
        return is_alike and all(unify(x, y, bound) for x, y in zip(mine, theirs, strict=True))

    bound: dict[Any, Any] = {}
    for position, output in enumerate(free):
        for call in calls_in(second) if position else open_ended[:1]:
            if unify(output, call, trial := dict(bound)):
                bound = trial
                break
        else:
            return False
    return True


def checks_no_more(first: PatternEntry, second: PatternEntry) -> bool:
    """Every check of an attention pattern ends with `_sfdp_params_check`."""
    a, b = (inspect.getclosurevars(each.extra_check).nonlocals["extra_check"] for each in (first, second))
    if a is fuse_attention._sfdp_params_check and b.__qualname__.startswith("_sfdp_extra_check."):
        return True
    return a.__code__ is b.__code__ and inspect.getclosurevars(a).nonlocals == inspect.getclosurevars(b).nonlocals


def is_shadowed(entry: PatternEntry) -> bool:
    """Only a replacement is sure to take what it matches. A handler may leave it for the next."""
    root = outputs_of(entry.pattern)[0]
    rivals = joint_graph.patterns.patterns.get((root.op, root.fns[0]), [])
    replacements = [each for each in rivals if getattr(each, "pattern_name", None)]
    place = next((n for n, each in enumerate(replacements) if each is entry), 0)
    return any(covers(each.pattern, entry.pattern) and checks_no_more(each, entry) for each in replacements[:place])


def reason_against(name: str, entries: Sequence[PatternEntry], applied: Collection[str]) -> str | None:
    if not any(all(any(map(can_occur, call.fns)) for call in calls_in(entry.pattern)) for entry in entries):
        return UNWRITABLE
    if name not in applied:
        return UNAPPLIED
    if all(map(is_shadowed, entries)):
        return SHADOWED
    return next((why for why, globs in DEMANDS.items() if any(fnmatch.fnmatch(name, each) for each in globs)), None)


def registered() -> dict[str, str | None]:
    """Each pattern's name, and why it cannot fire."""
    backends = [Inductor(Target(variants=frozenset({variant}))) for variant in ("freezing", "gpu-sim")]
    applied = {each.name for backend in backends for each in backend.passes()}
    by_name: dict[str, list[PatternEntry]] = {}
    for each in gc.get_objects():
        if issubclass(type(each), PatternEntry) and not (found := pattern_of(each)).is_own:
            by_name.setdefault(found.name, []).append(each)
    return {name: reason_against(name, entries, applied) for name, entries in sorted(by_name.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR")
    parser.add_argument("--list", action="store_true", help="also name those that fired, and those that are left out")
    arguments = parser.parse_args()
    by_case = {key: names for run in arguments.runs for key, names in fired_by_case(read_run(run)).items()}
    reasons = registered()
    named = {name for (_, backend), names in by_case.items() if backend.startswith("inductor") for name in names or ()}
    fired = named & reasons.keys()
    able = {name for name, why in reasons.items() if why is None} | fired

    def show(heading: str, names: Collection[str], is_listed: bool) -> None:
        print(f"{len(names):4} {heading}", *(sorted(names) if is_listed else ()), sep="\n       ")

    show("patterns are registered", reasons, False)
    for reason in (UNWRITABLE, UNAPPLIED, *DEMANDS, SHADOWED):
        left_out = [name for name, why in reasons.items() if why == reason and name not in able]
        show(f"left out: {reason}", left_out, arguments.list)
    if surprises := [name for name in fired if reasons[name]]:
        show("fired in spite of such a reason", surprises, True)
    show("can fire", able, False)
    show("of those never fired", able - fired, True)
    shares = f"{len(fired) / len(able):.1%} of those that can, and {len(fired) / len(reasons):.1%} of all"
    show(f"fired: {shares}", fired, arguments.list)


if __name__ == "__main__":
    main()
