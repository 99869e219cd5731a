"""Check difftest on a GPU, offline, from a checkout that need not be installed.

Each part is reported as pass, fail or not installed. The status is 1 if any fails, and 2 if torch sees no GPU.
"""

import argparse
import functools
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpu_commands import (
    LIBRARIES,
    ROOT,
    TESTS,
    Part,
    Problems,
    Record,
    Run,
    Stop,
    is_installed,
    link_checkout,
    versions,
)

PROGRAMS = ROOT / ".ci" / "gpu_check.prog"
RIGHT = ("match", "imprecise")
QUICK = ("--values", "normal", "--no-timing")


def described(result: Record) -> str:
    what = f"{result['backend']} on {result['name']} ({result['mode']}, {result['values']} values)"
    return f"{what}: {result['verdict']}" + (f": {result['reason']}" if result["reason"] else "")


def right_and_timed(results: Sequence[Record], device: str) -> Problems:
    for result in results:
        is_exact = result["name"].startswith("exact") and result["values"] == "normal"
        if result["verdict"] not in (("match",) if is_exact else RIGHT):
            yield described(result)
        elif result["device"] != device or not result["speedup"]:
            yield f"{described(result)}, on {result['device']} and with the speedup {result['speedup']}"


def on_the_card(part: Part, result: Record) -> Problems:
    """What only a GPU's results have."""
    if result["cpu_nodes"]:
        yield f"{described(result)}, with {', '.join(result['cpu_nodes'])} on the CPU"
    elif not result["device_time_us"]:
        yield f"{described(result)}, but the profiler gave no time on the GPU's own clock"
    elif result["backend"] == "eager" and not 0.8 < (result["kernel_speedup"] or 0) < 1.25:
        yield f"{described(result)}, but on the GPU's clock it is {result['kernel_speedup']} times as fast as itself"
    if result["shared_through"] == "file":
        yield f"{described(result)}, but its inputs came through the disk"
    elif result["shared_through"]:
        part.notes.append(f"inputs are shared through the {result['shared_through']}")


def backend(name: str, part: Part) -> Problems:
    """It is right on each program, on the device, and is timed."""
    if (device := part.device_for(name)) != part.device:
        part.difftest(
            "run",
            "--device",
            "cuda",
            "--backends",
            name,
            "--traces",
            PROGRAMS,
            "--out",
            part.folder / "refused",
            status=2,
        )
        part.notes.append("on the CPU only: onnxruntime-gpu is not installed, and --device cuda is refused")
    results = part.run("run", name, "--traces", PROGRAMS, device=device).of(name)
    if len(results) != (wanted := 2 * PROGRAMS.read_text().count("\nProgram:")):
        raise Stop(f"there are {len(results)} results, not {wanted}")
    yield from right_and_timed(results, device)
    named = {result["name"]: result for result in results if result["values"] == "normal"}
    if device == "cuda":
        yield from on_the_card(part, named["pointwise"])
    if name == "inductor" and named["pointwise"]["executed_as"] != "generated":
        yield "pointwise was not generated code"
    if time_us := named["exact-matmul"]["time_us"]:
        part.notes.append(f"a small matmul takes {time_us:,.0f} us")


def kernels(part: Part) -> Problems:
    """The oracle raises no false alarm on the device's own algorithms, and judges each of them."""
    # The CPU's attention in 16 bits is wrong where a score is infinite, as docs/bugs.md shows.
    options = ("--mode", "eval,train", *(QUICK if part.device == "cpu" else ["--no-timing"]))
    run = part.run("run", "eager", "--traces", ROOT / ".ci" / "gpu_kernels.prog", *options)
    for result in run.of("eager"):
        if result["verdict"] not in RIGHT + ("inconclusive", "skipped") * (result["values"] == "special"):
            yield described(result)


def faults(part: Part) -> Problems:
    """A wrong result, a segfault and a poisoned context each cost one case, on the backend that has the fault."""
    planted = {"wrong": "mismatch", "segfault": "crash", "poison": "crash"}
    labels = {f"compile:planted:{fault}": verdict for fault, verdict in planted.items()}
    run = part.run("run", ",".join(labels), "--traces", part.programs(before="sin", faulty="neg", after="cos"), *QUICK)
    if len(run.results) != (wanted := 3 * (len(planted) + 1)):
        yield f"there are {len(run.results)} results, not {wanted}"
    for result in run.results:
        verdict = labels.get(result["backend"], "match") if result["name"] == "faulty" else "match"
        if result["verdict"] != verdict:
            yield f"{described(result)}; it should be {verdict}"


def check(part: Part) -> Problems:
    """A whole model is right on each backend, and Inductor's kernels are judged one by one."""
    model = ROOT / "examples" / "models" / "encoder.py"
    results = part.run("check", "inductor", model, "--values", "normal").of("inductor")
    yield from right_and_timed(results, part.device)
    if {result["mode"] for result in results if result["kernels_judged"]} != {"eval", "train"}:
        yield "Inductor's kernels were not judged in both modes"
    for name in filter(is_installed, ("xla", "onnxruntime")):
        device = part.device_for(name)
        run = part.run("check", name, model, "--values", "normal", "--mode", "eval", device=device)
        yield from right_and_timed(run.of(name), device)


def explained(part: Part, run: Run, fault: Path, op: str, stage: str) -> Problems:
    """The planted fault is one finding of one call, whose reproducer fails until the fault is mended."""
    findings = part.triage(run)
    if len(findings) != 1:
        raise Stop(f"{fault.name} gave {len(findings)} findings, not one: {'; '.join(map(described, run.results))}")
    ((script, finding),) = findings.items()
    if (found := (finding["verdict"], finding["ops"], finding["blame"]["stage"])) != ("mismatch", [op], stage):
        yield f"{finding['id']} is {found}, not a mismatch of {op} in {stage}"
    if not finding["reproducer"].get("confirmed"):
        yield f"the reproducer of {finding['id']} is not confirmed: {finding['reproducer']}"
    fault.write_text("")
    yield from part.exits(script, 0, "without the fault")


def triage(part: Part) -> Problems:
    """A wrong lowering in Inductor, and wrong code in XLA's backward pass."""
    fault, programs = part.fault("wrong_erf.py"), part.programs(chain="sin erf neg")
    run = part.run("run", "inductor", "--traces", programs, "--setup", fault, *QUICK)
    yield from explained(part, run, fault, "aten.erf.default", "lowering")
    if is_installed("xla"):
        fault, programs = part.fault("wrong_xla_cosine.py"), part.programs(sine="sin")
        run = part.run("run", "xla", "--traces", programs, "--setup", fault, "--mode", "train", *QUICK)
        yield from explained(part, run, fault, "aten.sin.default", "codegen")


def model_triage(part: Part) -> Problems:
    """A wrong kernel in a model is placed in its module, and comes down to one call."""
    fault = part.fault("wrong_erf.py")
    run = part.run("check", "inductor", TESTS / "model_files" / "blocks.py", "--setup", fault, "--mode", "eval", *QUICK)
    for result in run.of("inductor"):
        if not ((result["where"] or {}).get("module") or "").startswith("blocks.0"):
            yield f"{described(result)}; it should be a mismatch in blocks.0, and is placed at {result['where']}"
    yield from explained(part, run, fault, "aten.erf.default", "lowering")


def simulation(part: Part) -> Problems:
    """The simulated card gives the verdicts of the real one, on which its findings' reproducers fail."""
    fault = part.fault("wrong_erf.py")
    bugs = TESTS / "programs" / "wrong-inductor-gpu.prog"
    traces = (PROGRAMS, ROOT / ".ci" / "gpu_training.prog", bugs, part.programs(planted="erf"))
    options: list[str | Path] = [*(word for path in traces for word in ("--traces", path)), "--setup", fault]
    options += ["--option", "inductor.triton.mix_order_reduction_non_strict_mode=true"]
    run = part.run("run", "inductor+gpu-sim", *options, device="cpu")
    simulated = {(result["name"], result["values"]): result for result in run.of("inductor+gpu-sim")}
    for (name, _), result in simulated.items():
        # Which of Inductor's own bugs show depends on the version of torch.
        allowed = RIGHT + ("mismatch",) * (f"Program: {name}\n" in bugs.read_text())
        if result["verdict"] not in (("mismatch",) if name == "planted" else allowed):
            yield described(result)
        if not result["simulated"] or result["device"] != "cpu" or result["time_us"]:
            yield f"{described(result)}; it could pass for a result of a card"
    if part.device == "cuda":
        for real in part.run("run", "inductor", *options, "--no-timing").of("inductor"):
            if (result := simulated[real["name"], real["values"]])["verdict"] != real["verdict"]:
                yield f"{described(result)}; but on the card: {described(real)}"
    else:
        part.notes.append("not compared with a card")
    findings = part.triage(run, "--budget", "5s")
    part.notes.append(f"{len(findings)} findings")
    for script in findings:
        yield from part.exits(script, *((1, "on the card") if part.device == "cuda" else (2, "without a card")))
    planted = [script for script, finding in findings.items() if finding["ops"] == ["aten.erf.default"]]
    if len(planted) != 1:
        raise Stop(f"the planted fault gave {len(planted)} findings, not one")
    if part.device == "cuda":
        fault.write_text("")
        yield from part.exits(planted[0], 0, "without the fault")


PARTS: dict[str, Callable[[Part], Problems]] = {
    **{name: functools.partial(backend, name) for name in ("eager", "inductor", "xla", "onnxruntime")},
    "kernels": kernels,
    "faults": faults,
    "check": check,
    "triage": triage,
    "model-triage": model_triage,
    "gpu-sim": simulation,
}


def passes(name: str, part: Part) -> bool:
    if not is_installed(name):
        print(f"{name}: not installed: it needs {LIBRARIES[name]}", flush=True)
        return True
    start, problems = time.monotonic(), []
    try:
        for problem in PARTS[name](part):
            problems.append(problem)
    except Stop as stop:
        problems.append(str(stop))
    notes = "".join(f"; {note}" for note in part.notes)
    print(f"{name}: {'fail' if problems else 'pass'} in {time.monotonic() - start:.0f} s{notes}")
    print("".join(f"    {line}\n" for problem in problems for line in problem.splitlines()), end="", flush=True)
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--part", action="append", choices=PARTS, help="Only this part. Repeatable.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Keep the runs and their reports in this folder.")
    given = parser.parse_args()
    print(f"Python {platform.python_version()}", *(" ".join(each) for each in versions().items()), sep=", ")
    if "plotly" not in versions():
        print("plotly is not installed, so the reports have no charts.")
    with tempfile.TemporaryDirectory() as name:
        link_checkout(scratch := Path(name))
        # With empty caches, nothing that an earlier run compiled or concluded can pass for this machine's work.
        environment = {key: value for key, value in os.environ.items() if key != "TORCHINDUCTOR_CACHE_DIR"}
        path = os.pathsep.join([name, str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment |= {"PYTHONPATH": path, "DIFFTEST_CACHE_DIR": str(scratch / "cache")}
        if given.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        else:
            card = Part("cuda", scratch, environment).python("-c", "import torch; print(torch.cuda.get_device_name())")
            if card.returncode:
                print("torch sees no GPU, so nothing was checked:", *card.stderr.strip().splitlines()[-1:])
                return 2
            print(card.stdout.strip())
        failed = []
        for part in given.part or PARTS:
            (folder := (given.out or scratch).resolve() / part).mkdir(parents=True, exist_ok=True)
            if not passes(part, Part(given.device, folder, environment)):
                failed.append(part)
    print(f"Failed on {given.device}: {', '.join(failed)}." if failed else f"Passed on {given.device}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
