"""Check the XLA rules against eager on OpInfo's samples: in f64 and c128, and exactly for integers and booleans.
Each sample must also lower for CUDA, which needs no GPU.

    python benchmarks/xla_rules.py [--op GLOB] [--per-op N] [--log FILE]

With --log, finished samples are kept in FILE, and the same command carries on where it stopped.
"""

import argparse
import fnmatch
import gc
import random
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import bind, execute, resolve
from difftest.backend import Declined, Program, Target, Unsupported
from difftest.inputs import copy_of
from difftest.inputs.preparing import prepare
from difftest.program import case_id, format_row
from difftest.sources.opinfo import Recorded, database, record
from difftest_backends.xla import Xla
from difftest_backends.xla.decompose import decompose
from difftest_backends.xla.decompositions import OURS, from_torch
from difftest_backends.xla.rules import RULES
from difftest_backends.xla.translate import argument_types, translate

DTYPES = (torch.float64, torch.int64, torch.bool, torch.complex128)
# Every sample of an op with a rule is checked, and this many of an op that torch decomposes.
DECOMPOSED_SAMPLES = 14
# Narrower results, such as an integer's sine, get torch.testing's defaults for their dtype.
F64_TOLERANCE = {"rtol": 1e-9, "atol": 1e-12}
# These only shorten LLVM's work; XLA's own passes all run.
QUICK = Target(threads=1, options={"xla_backend_optimization_level": "0", "xla_llvm_disable_expensive_passes": "true"})


class Known(NamedTuple):
    """A disagreement that no rule of ours causes. It is still run, and counted apart."""

    op: str
    applies: Callable[[Recorded], bool]
    reason: str


KNOWN = [
    Known(
        "aten.hardsigmoid_backward.*",
        lambda call: call.tensors[0].dtype == torch.float64,
        "eager multiplies f64 gradients by 1/6 rounded to f32",
    ),
]


def translated(op: OpOverload) -> bool:
    return op in RULES or op in OURS or from_torch(op) is not None


def samples(
    infos: Iterable[Any],
    wanted: Callable[[OpOverload], bool],
    dtypes: Sequence[torch.dtype] = DTYPES,
    most: int | None = None,
) -> dict[str, list[Recorded]]:
    """Each op's distinct calls: from the OpInfos named after it, or where there are none, from all that call it.

    `most` bounds the samples of each OpInfo and dtype.
    """
    own: dict[str, dict[str, Recorded]] = defaultdict(dict)
    incidental: dict[str, dict[str, Recorded]] = defaultdict(dict)
    for info in infos:
        for dtype in (dtype for dtype in dtypes if dtype in info.supported_dtypes("cpu")):
            for call in record(info, dtype, 0, wanted, most):
                named = info.name.rpartition(".")[2] == call.op.overloadpacket.__name__
                (own if named else incidental)[str(call.op)].setdefault(case_id(call.program), call)
    return {op: list(calls.values()) for op, calls in sorted((incidental | own).items())}


def for_cuda(program: Program, tensors: Sequence[Tensor]) -> str:
    """The StableHLO that a GPU would be given. Some rules, and some of JAX's own, differ by device."""
    try:
        functional = decompose(program, tensors, "cuda")
    except (Declined, RuntimeError) as error:
        # A torch without CUDA cannot index even fake CUDA tensors. The rules then get the CPU's graph.
        if "not linked with support for cuda" not in str(error):
            raise
        functional = replace(decompose(program, tensors, "cpu"), device="cuda")
    traced = jax.jit(translate(functional)).trace(*argument_types(functional))
    return str(traced.lower(lowering_platforms=("cuda",)).as_text())


def check(xla: Xla, program: Program, tensors: Sequence[Tensor]) -> tuple[str, str]:
    """`agreed`, `declined` or `disagreed`, and why."""
    program = prepare(program, "cpu", budget=None).program
    ours, eagers = [copy_of(x) for x in tensors], [copy_of(x) for x in tensors]
    memory = [x.detach() for x in eagers]  # unaffected by a change of metadata
    names = execute(program, eagers, "cpu")
    expected = [names[name] for name in program.outputs]
    try:
        executable = xla.compile(program, ours)
        actual = list(executable.fetch(executable.run(executable.load(ours)), ours))
        for_cuda(program, tensors)
    except (Declined, Unsupported) as refusal:
        # A rule that raised has a bug, which must not pass for a limit.
        return "disagreed" if "XLA was not asked" in str(refusal) else "declined", str(refusal)
    except Exception as error:
        return "disagreed", f"{type(error).__name__}: {error}"
    try:
        _compare(program, [*actual, *ours], [*expected, *memory])
    except AssertionError as difference:
        return "disagreed", " ".join(str(difference).split())
    return "agreed", ""


def _compare(program: Program, actual: list[Tensor], expected: list[Tensor]) -> None:
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected], (
        f"types {[(list(x.shape), x.dtype) for x in actual]}, not {[(list(x.shape), x.dtype) for x in expected]}"
    )
    call = program.calls[-1]
    name = call.op.split(".")[1]
    if "empty" in name or (torch.Tag.nondeterministic_seeded in resolve(call.op).tags and "attention" not in name):
        return  # any values are right; the tests check each distribution
    given = bind(resolve(call.op), call.args, dict(call.kwargs))
    if name in ("topk", "sort") and not given.get("stable") and actual[2].ndim:
        # Any of several equal elements may be chosen, and in any order unless the result is sorted.
        (values, indices, source), dim = actual, given["dim"]
        assert (indices.sort(dim)[0].diff(dim=dim) != 0).all(), "an index is repeated"
        actual, expected = [values, source.gather(dim, indices)], [expected[0], values]
        if not given.get("sorted", True):
            actual[0], expected[0] = actual[0].sort(dim)[0], expected[0].sort(dim)[0]
    for got, want in zip(actual, expected, strict=True):
        tolerance: Any = F64_TOLERANCE if want.dtype in (torch.float64, torch.complex128) else {}
        torch.testing.assert_close(got, want, equal_nan=True, **tolerance)


def judge(xla: Xla, call: Recorded) -> tuple[str, str]:
    outcome, detail = check(xla, call.program, call.tensors)
    for known in KNOWN if outcome == "disagreed" else ():
        if fnmatch.fnmatchcase(str(call.op), known.op) and known.applies(call):
            return "known", known.reason
    return outcome, detail


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--op", action="append", help="a glob such as 'aten.add.*'; repeatable")
    parser.add_argument("--per-op", type=int, help="check a seeded sample of this many calls of each op")
    parser.add_argument("--log", type=Path, help="samples in this file that agreed are not run again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def wanted(op: OpOverload) -> bool:
        return translated(op) and any(fnmatch.fnmatchcase(str(op), glob) for glob in options.op or ["*"])

    xla, found = Xla(QUICK), samples(database(), wanted)
    rules = sorted(str(op) for op in {*RULES, *OURS} if wanted(op))
    gc.freeze()  # or each collection would walk all the samples
    done = set(options.log.read_text().split()) if options.log and options.log.exists() else set()
    counts: Counter[str] = Counter()
    reasons: Counter[tuple[str, str]] = Counter()
    for op, calls in found.items():
        limit = options.per_op or (len(calls) if op in rules else DECOMPOSED_SAMPLES)
        for call in random.Random(op).sample(calls, min(len(calls), limit)):
            key = case_id(call.program)
            outcome, detail = ("agreed", "") if key in done else judge(xla, call)
            counts[outcome] += 1
            if outcome == "disagreed":
                print(f"disagreed: {' '.join(format_row(call.program) or ())}\n    {detail[:300]}", flush=True)
            elif outcome != "agreed":
                reasons[outcome, detail] += 1
            elif options.log and key not in done:
                with options.log.open("a") as log:
                    print(key, file=log)
    for (outcome, detail), count in sorted(reasons.items()):
        print(f"{outcome} {count}: {detail}")
    unsampled = [op for op in rules if op not in found]
    print(f"rules {len(rules)}, and {len(found.keys() - rules)} ops through torch's decompositions")
    print(f"samples {counts.total()}: agreed {counts['agreed']}, declined {counts['declined']}, ", end="")
    print(f"disagreed for a known reason {counts['known']}, disagreed {counts['disagreed']}")
    print(f"rules with no OpInfo sample {len(unsampled)}: {' '.join(unsampled)}")
    return int(counts["disagreed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
