"""Score difftest's oracle and three common comparison rules on the same outputs: planted faults, and correct backends.

    python benchmarks/oracle.py --log oracle.jsonl      # resumes from the log, then prints the tables
    python benchmarks/oracle.py --log fresh.jsonl --seed 1 --fresh-shapes

Every rule sees every draw of both value profiles, and the inputs' final contents as well as the outputs.
"""

import argparse
import json
import logging
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from faults import FAULTS, Fault, Trial, run_eager, run_in_f32
from torch import Tensor
from torch._dynamo.utils import same

from difftest.aten.shapes import Shapes
from difftest.aten.tables import base_name
from difftest.backend.protocol import Executable, Target
from difftest.inputs import NotRunnable, copy_of, draw, draws, prepare
from difftest.inputs.gradients import refit_gradients
from difftest.inputs.resizing import AxisKey, Resizer
from difftest.inputs.tensors import chunks
from difftest.oracle.arithmetic import ulp
from difftest.oracle.expected import Observation, Reference
from difftest.oracle.judge import judge
from difftest.oracle.judge.elements import same_bits
from difftest.oracle.judge.structure import as_declared
from difftest.oracle.reference import reference
from difftest.oracle.rules.latitude import is_unconstrained
from difftest.program import Program
from difftest.registry import registered
from difftest.sources import load

DTYPES = ("f16", "bf16", "f32")
# These are not correct backends for these operators, so they set no bar and raise no false alarm there.
NOT_CORRECT = {("xla", "max"): "XLA 0.10.2 drops NaNs from a long maximum on the CPU"}
# Every rule but ours needs eager's result.
NO_EAGER = {"grid_sampler_2d": "eager's 16-bit CPU kernel can crash", "grid_sampler_2d_backward": "likewise"}


@dataclass
class Setting:
    """One draw: what the rules compare against."""

    trial: Trial
    eager: Observation
    reference: Reference
    correct: dict[str, Observation]

    def tensors(self, seen: Observation) -> list[Tensor]:
        return [*seen.outputs, *map(as_declared, seen.inputs, self.trial.inputs)]

    @property
    def exact(self) -> list[Tensor]:
        written = self.reference.written
        inputs = [written[n].value if n in written else tensor for n, tensor in enumerate(self.trial.inputs)]
        return [*(expected.value for expected in self.reference.outputs), *inputs]


def _assert_close(seen: Observation, setting: Setting, **tolerances: float) -> bool:
    try:
        torch.testing.assert_close(setting.tensors(seen), setting.tensors(setting.eager), equal_nan=True, **tolerances)  # type: ignore[arg-type]
    except AssertionError:
        return False
    return True


def _dynamo_same(seen: Observation, setting: Setting) -> bool:
    exact = [t.double() if t.is_floating_point() else t for t in setting.exact]
    return same(setting.tensors(setting.eager), setting.tensors(seen), exact, equal_nan=True, log_error=lambda *_: None)


OTHER_RULES: dict[str, Callable[[Observation, Setting], bool]] = {
    "assert_close": _assert_close,
    "0.01": lambda seen, setting: _assert_close(seen, setting, atol=0.01, rtol=0.01),
    "dynamo same": _dynamo_same,
}
RULES = ("difftest", *OTHER_RULES)


def _gap(first: Tensor, second: Tensor) -> Tensor:
    wide = torch.promote_types(first.dtype, torch.float64)
    first, second = first.to(wide), second.to(wide)
    equal = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(equal, 0.0)


def counts(seen: Observation, setting: Setting) -> bool:
    """Whether some element moved by more than 4 ULP, and by more than four times the worst correct error there."""
    backends = [setting.tensors(observation) for observation in setting.correct.values()]
    base = setting.tensors(setting.trial.correct)
    for n, (got, before, exact) in enumerate(zip(setting.tensors(seen), base, setting.exact, strict=True)):
        for index in chunks(got.shape, 2**16):
            if not same_bits(got[index], before[index]) and _moved(
                got[index], before[index], exact[index], [t[n][index] for t in backends]
            ):
                return True
    return False


def _moved(got: Tensor, before: Tensor, exact: Tensor, correct: list[Tensor]) -> bool:
    inexact = got.is_floating_point() or got.is_complex()
    spacing = ulp(exact.abs().double().nan_to_num(0.0), got.dtype) if inexact else torch.zeros(())
    worst = torch.stack([_gap(tensor, exact) for tensor in correct]).amax(0)
    # A result that overflows its dtype is rightly infinite.
    worst = worst.masked_fill(torch.stack([t == exact.to(got.dtype) for t in correct]).all(0) & before.isinf(), 0)
    return bool((_gap(got, before) > 4 * torch.maximum(spacing, worst)).any())


def _observed(executable: Executable, inputs: Sequence[Tensor]) -> Observation:
    own = [copy_of(tensor) for tensor in inputs]
    return Observation(list(executable.fetch(executable.run(executable.load(own)), own)), own)


def _settings(program: Program, backends: dict[str, Any], seed: int) -> Iterator[Setting]:
    op = base_name(program.calls[0].op)
    executables = {
        n: each.compile(program, draw(program)) for n, each in backends.items() if (n, op) not in NOT_CORRECT
    }
    for which in draws(program, "normal") + draws(program, "special"):
        inputs = draw(program, seed, which)
        try:
            eager = run_eager(program, inputs)
        except RuntimeError:  # not a valid input, such as a fill value that overflows
            continue
        ideal = run_in_f32(program, inputs, eager)
        correct = {"eager": eager, "f32, rounded": ideal} | {n: _observed(e, inputs) for n, e in executables.items()}
        expected = reference(program, inputs, "cpu", [output.dtype for output in eager.outputs])
        yield Setting(Trial(program, inputs, ideal), eager, expected, correct)


def _update(entry: dict[str, Any], seen: Observation, setting: Setting) -> None:
    if entry["difftest"] != "mismatch" and (verdict := judge(seen, setting.reference).verdict) != "match":
        entry["difftest"] = verdict
    for name, passes in OTHER_RULES.items():
        entry[name] = entry[name] or not passes(seen, setting)


def score(
    program: Program, backends: dict[str, Any], faults: Sequence[Fault] = FAULTS, seed: int = 0
) -> list[dict[str, Any]]:
    """One entry for each correct backend, and for each fault that counts on some draw."""
    entries: dict[str, dict[str, Any]] = {}

    def entry(name: str, kind: str) -> dict[str, Any]:
        blank = {"name": name, "kind": kind, "counts": False, "difftest": "match"}
        return entries.setdefault(name, blank | dict.fromkeys(OTHER_RULES, False))

    for setting in _settings(program, backends, seed):
        for name, seen in setting.correct.items():
            _update(entry(name, "correct"), seen, setting)
        for fault in faults if setting.trial.output.numel() else ():
            found = entry(fault.name, fault.kind)
            settled = found["counts"] and found["difftest"] == "mismatch" and all(found[name] for name in OTHER_RULES)
            if not settled and (seen := fault.plant(setting.trial)) is not None and counts(seen, setting):  # type: ignore[assignment]
                found["counts"] = True
                _update(found, seen, setting)
    return [found for found in entries.values() if found["counts"] or found["kind"] == "correct"]


def reshaped(program: Program, seed: int) -> Program:
    """The program with each free axis between half and one and a half times as long, where that leaves it valid."""
    if not all(spec.is_drawn for _, spec in program.inputs):
        return program
    resizer, chance = Resizer(program), random.Random(f"{seed} {program.calls[0].op}")
    sizes: dict[AxisKey, int] = {}
    for key, axis in resizer.axes.items():
        options = [n for n in range(max(axis.least, 2, axis.size // 2), axis.size * 3 // 2 + 2) if n != axis.size]
        for size in chance.sample(options, min(len(options), 4)):
            if (found := resizer.resize(sizes | {key: size})) is not None:
                sizes[key], program = size, refit_gradients(found[0])
                break
    return program


def _cases(shapes_seed: int | None) -> Iterator[tuple[str, str, Program]]:
    """The first synthetic row of each operator in every dtype, then the calls at real sizes."""
    small = {case.op: case for case in reversed(load(["bundled"]).cases) if case.synthetic}
    real = load([str(Path(__file__).with_name("real_sizes.prog"))]).cases
    for size, cases, dtypes in (
        ("small", sorted(small.values(), key=lambda c: str(c.op)), DTYPES),
        ("real", real, ("f16", "f32")),
    ):
        for case in cases:
            has_f16 = any(spec.dtype == "f16" for _, spec in case.program.inputs)
            for dtype in dtypes if has_f16 else dtypes[-1:]:
                try:
                    program = prepare(case.program, "cpu", dtype, None).dense().program
                    program = program if shapes_seed is None else reshaped(program, shapes_seed)
                except NotRunnable:
                    continue
                step = Shapes(program).steps[0]
                has_eager = dtype == "f32" or base_name(step.op) not in NO_EAGER
                # A random or uninitialised element has no right value to be moved from.
                if has_eager and len(program.calls) == 1 and not is_unconstrained(step.op, vars(step.arguments)):
                    yield f"{size} {case.op or case.program.name} {dtype}", dtype, program


def _hit(entry: dict[str, Any], rule: str) -> bool:
    if rule != "difftest":
        return bool(entry[rule])
    return entry[rule] == "mismatch" or (entry[rule] == "imprecise" and entry["kind"] == "precision")


def _row(label: str, entries: Sequence[dict[str, Any]]) -> str:
    hits = [sum(_hit(entry, rule) for entry in entries) for rule in RULES]
    return f"| {label} | {len(entries):,} | " + " | ".join(f"{n:,} ({n / len(entries):.1%})" for n in hits) + " |"


def tables(entries: Sequence[dict[str, Any]]) -> Iterator[str]:
    planted = [entry for entry in entries if entry["kind"] != "correct"]
    correct = [entry for entry in entries if entry["kind"] == "correct"]
    for title, chosen in (("Faults caught", planted), ("False alarms", correct)):
        yield f"\n| {title} | Cases | {' | '.join(RULES)} |\n|---|{'--:|' * (len(RULES) + 1)}"
        yield _row("**All**", chosen)
        for key in ("dtype", "size", "name"):
            for value in Counter(entry[key] for entry in chosen):
                yield _row(value, [entry for entry in chosen if entry[key] == value])
    imprecise = Counter(entry["name"] for entry in correct if entry["difftest"] == "imprecise")
    yield f"\nCorrect backends that difftest calls imprecise: {dict(imprecise)}"
    for entry in entries:
        if _hit(entry, "difftest") == (entry["kind"] == "correct"):
            label = "False alarm" if entry["kind"] == "correct" else "Missed"
            yield f"{label}: {entry['name']}, {entry['case']}: {entry['difftest']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log", type=Path, required=True, help="results so far, one case on each line")
    parser.add_argument("--backends", default="xla", help="compilers to add to the correct backends")
    parser.add_argument("--only", default="", help="just the cases whose label contains this")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs; the oracle was tuned on 0")
    parser.add_argument("--fresh-shapes", action="store_true", help="draw other sizes for each case, from the seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # Eager stands for a correct backend here, so it runs ATen's own kernels. The libraries' kernels differ from one
    # processor to the next, and some of oneDNN's for AVX-512 are wrong on special values.
    torch.backends.mkldnn.set_flags(False)
    torch.backends.nnpack.set_flags(False)
    backends = {name: registered()[name].load()(Target()) for name in options.backends.split(",") if name}
    done = dict(map(json.loads, options.log.read_text().splitlines())) if options.log.exists() else {}
    variant = f", seed {options.seed}" * bool(options.seed) + ", fresh shapes" * options.fresh_shapes
    if any(label.partition(",")[2] != variant[1:] for label in done):
        parser.error(f"{options.log} is from another seed or other shapes")
    for name, dtype, program in _cases(options.seed if options.fresh_shapes else None):
        label = name + variant
        if label not in done and options.only in label:
            about = {"case": label, "dtype": dtype, "size": f"{label.split()[0]} size"}
            done[label] = [entry | about for entry in score(program, backends, seed=options.seed)]
            with options.log.open("a") as log:
                print(json.dumps([label, done[label]]), file=log)
    print("\n".join(tables([entry for entries in done.values() for entry in entries])))


if __name__ == "__main__":
    main()
