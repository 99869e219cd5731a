"""`repro.py`: the backend's script, with the inputs and a check around it. And running it, to confirm it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from difftest.aten import traits
from difftest.aten.source import literal, safe_names
from difftest.backend.triage import Script
from difftest.oracle.judge.evidence import Evidence, Subject
from difftest.processes.nursery import Nursery
from difftest.program import Program
from difftest.results import Result, Verdict
from difftest.results.verdicts import OUT_OF_BOUNDS
from difftest.sources.notation import spec_of
from difftest.triage.findings import Confirmation
from difftest.triage.literals import Writer, wrapped

_ON_ERROR = """\
def cannot_run(*error):
    sys.__excepthook__(*error)
    sys.exit(2)


sys.excepthook = cannot_run"""
CANNOT_RUN = 2
_LONGEST_OUTPUT = 4000


def _comment(text: str) -> str:
    lines = textwrap.wrap(re.sub(r"[^\x20-\x7e]", " ", text), 110)
    return "\n".join(f"# {line}" for line in lines)


def with_setup(script: Script, paths: Sequence[str]) -> Script:
    """The script loads the user's own files, and not copies, so that it passes once they are mended."""
    lines = [
        f"sys.path.append({os.path.dirname(path)!r})\n_setup{n} = runpy.run_path({path!r})\n"
        for n, path in enumerate(paths)
    ]
    return (
        replace(script, imports=["import runpy", *script.imports], body="".join(lines) + script.body)
        if paths
        else script
    )


def _maker(name: str, call: Program, tensors: Sequence[Tensor], writer: Writer) -> str:
    """A function that returns one call's arguments."""
    names, count = safe_names(call), len(call.inputs)
    specs = {names[key]: replace(spec, shares=spec.shares and names[spec.shares]) for key, spec in call.inputs}
    lines = writer.tensors(specs, tensors[:count])
    lines += [f"{names[key]} = {literal(number)}" for key, number in call.numbers]
    cotangents = {call.fresh_name(f"grad_output{n}"): spec_of(tensor) for n, tensor in enumerate(tensors[count:])}
    lines += writer.tensors(cotangents, tensors[count:])
    lines.append(f"return [{', '.join([*specs, *(names[key] for key, _ in call.numbers), *cotangents])}]")
    return f"def {name}():\n" + textwrap.indent("\n".join(lines), "    ")


def source(
    title: str,
    calls: Sequence[tuple[Program, Sequence[Tensor]]],
    device: str,
    script: Script,
    result: Result,
    evidence: Evidence | None,
    timeout: float,
) -> str:
    """Each of the `calls` comes with its inputs and cotangents. The last is the one that fails."""
    writer = Writer(script.arrays, device)
    makers = [*(f"earlier_inputs_{n}" for n in range(1, len(calls))), "make_inputs"]
    make = [_maker(name, *call, writer) for name, call in zip(makers, calls, strict=True)]
    if evidence is not None:
        has_numbers = any(call.op in traits.READS_A_NUMBER for call in calls[-1][0].calls)
        check = _compares(evidence, script, has_numbers)
    else:
        check = failure_check(result, timeout)
    before = "".join(f"\\1run({name}())\n" for name in makers[:-1])
    check = re.sub(r"(?m)^( *)(?=run\(make_inputs|inputs = make_inputs)", before + r"\1", check)
    own = ["import torch" if script.arrays == "torch" else "import numpy as np", *writer.imports]
    return assembled(title, [*script.imports, *own], [script.body.strip(), *make, check])


def failure_check(result: Result, timeout: float) -> str:
    """For an error, a crash, a hang or a stray access of `run(make_inputs())`."""
    if result.kind == OUT_OF_BOUNDS:
        return _STAYS_IN_BOUNDS
    if result.verdict == "error":
        return _raises(result.message or "")
    return _SURVIVES if result.verdict == "crash" else _ends_within(timeout)


def assembled(title: str, imports: Sequence[str], parts: Sequence[str]) -> str:
    """The last part is the check."""
    body, check = "\n\n\n".join(parts).strip(), parts[-1]
    more = ["import faulthandler"] * ("faulthandler." in check) + ["import re"] * ("re.search" in check)
    imports = list(dict.fromkeys([*imports, *more]))
    constants = ", ".join(name for name in ("inf", "nan") if re.search(rf"\b{name}\b", body))
    first = ["import sys", *[f"from math import {constants}"] * bool(constants)]
    head = _comment(title) + "\n# Exits with 1 while the bug is there, 0 once it is fixed, and 2 if it cannot run."
    rest = "\n".join(line for line in imports if line not in first and line != "from math import inf, nan")
    return (
        f"{head}\n"
        + "\n".join(first)
        + f"\n\n\n{_ON_ERROR}\n\n{rest}\n\n\n{body}\n".replace("\n\n\naten =", "\n\naten =")
    )


def _name(subject: Subject) -> str:
    return f"{subject[0]}[{subject[1]}]"


def _observed(evidence: Evidence, arrays: str) -> str:
    """An expression in `inputs` and `outputs`."""
    it, is_torch = _name(evidence.subject), arrays == "torch"
    it = it if is_torch else f"np.asarray({it})"
    match evidence.aspect:
        case "count":
            return "len(outputs)"
        case "absence":
            return f"{_name(evidence.subject)} is None"
        case "shape":
            return f"list({it}.shape)"
        case "dtype":
            return f'str({it}.dtype).removeprefix("torch.")' if is_torch else f"{it}.dtype.name"
        case "strides":
            return f"[step for step, size in zip({it}.stride(), {it}.shape) if size > 1]"
        case "aliasing":
            assert evidence.other is not None
            return f"{it}.untyped_storage().data_ptr() == {_name(evidence.other)}.untyped_storage().data_ptr()"
        case "moments":
            wide, spread = (f"{it}.double()", "correction=0") if is_torch else (f"{it}.astype(float)", "")
            return f"[{wide}.mean().item(), {wide}.std({spread}).item()]"
        case "zeros":
            return f"list(map(str, {it}.flatten()[{evidence.places}].tolist()))"
        case "storage":
            it = f"{it}.as_strided([{max(evidence.places or [0]) + 1}], [1], 0)"
    if evidence.sort_dim is not None:
        it = f"{it}.sort({evidence.sort_dim}).values" if is_torch else f"np.sort({it}, {evidence.sort_dim})"
    return f"{it}.flatten(){'' if evidence.places is None else f'[{evidence.places}]'}.tolist()"


_MEANINGS = {
    "aliasing": "whether the two share their storage",
    "absence": "whether the gradient is None",
    "strides": "the strides in eager",
    "moments": "the mean and deviation of eager's sample",
    "values": "from the same program in f64, or exact",
    "zeros": "as text, so that the sign counts",
    "storage": "the memory as it was",
}


def _compares(evidence: Evidence, script: Script, has_numbers: bool) -> str:
    arrays = script.arrays
    lines = ["def observe(run):", "    inputs = make_inputs()", "    outputs = run(inputs)"]
    if has_numbers and arrays == "torch":
        as_tensor = "torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None)"
        lines.append(f"    outputs = [{as_tensor} for x in outputs]")
    lines.append(f"    return {_observed(evidence, arrays)}\n\n")
    lines += [f"# {_MEANINGS[evidence.aspect].capitalize()}."] if evidence.aspect in _MEANINGS else []
    lines += [wrapped(f"expected = {literal(evidence.expected)}"), 'print("expected:", expected)']
    lines += ["actual = observe(run)", 'print("actual:  ", actual)']
    lines += [f'print("eager:   ", observe({script.eager}))'] if script.eager else []
    if evidence.aspect not in ("values", "storage", "moments"):
        return "\n".join([*lines, "sys.exit(0 if actual == expected else 1)"])
    if isinstance(evidence.tolerance, list):
        lines.append(wrapped(f"tolerance = {literal(evidence.tolerance)}  # what rounding can explain"))
        each, close = "a, e, t in zip(actual, expected, tolerance, strict=True)", " or abs(a - e) <= t"
    else:
        lines += [f"tolerance = {literal(evidence.tolerance)}  # what rounding can explain"] * bool(evidence.tolerance)
        each, close = (
            "a, e in zip(actual, expected, strict=True)",
            " or abs(a - e) <= tolerance" * bool(evidence.tolerance),
        )
    both_nan = " or (a != a and e != e)" * any(value != value for value in evidence.expected)
    return "\n".join([*lines, f"right = all(a == e{both_nan}{close} for {each})", "sys.exit(0 if right else 1)"])


def _raises(message: str) -> str:
    """The bug is there if the error has the longest run of plain words from its message."""
    kind, _, rest = message.partition(": ")
    # Libraries' wrappers and line breaks differ between a worker and a script, so few words are asked for.
    runs = re.findall(r"[A-Za-z]+(?: [A-Za-z]+){1,4}", rest.split(": ", 1)[-1]) or [kind]
    words = max(runs, key=len).split()
    pattern = r"\s+".join(map(re.escape, words))
    return f"""\
print("expected: no error")
try:
    run(make_inputs())
except Exception as error:
    text, cause = "", error
    while cause is not None:
        text, cause = f"{{text}}{{type(cause).__name__}}: {{cause}}\\n", cause.__cause__ or cause.__context__
    if not re.search({pattern!r}, text):
        raise
    print("actual:  ", text)
    sys.exit(1)
print("actual:   no error")"""


_SURVIVES = """\
faulthandler.enable()
print("expected: the process lives", flush=True)
for _ in range(20):  # damage to the heap may take a while to show
    run(make_inputs())
print("actual:   it lives")"""


_STAYS_IN_BOUNDS = """\
# A stray access seldom faults, so the script runs itself again under NVIDIA's checker.
if os.getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
    print("expected: no invalid access", flush=True)
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    os.execvp("compute-sanitizer", ["compute-sanitizer", "--error-exitcode=1", sys.executable, __file__])
run(make_inputs())
torch.cuda.synchronize()"""


def _ends_within(timeout: float) -> str:
    return f"""\
print("expected: an answer within {timeout:g} s", flush=True)
faulthandler.dump_traceback_later({timeout:g}, exit=True)  # exits with 1
run(make_inputs())
print("actual:   an answer")"""


def confirm(path: Path, verdict: Verdict, nursery: Nursery, timeout: float, tries: int) -> Confirmation:
    """Run the script in a new process that cannot import difftest."""
    # A None in sys.modules makes an import fail.
    boot = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['difftest', 'difftest_backends']));"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    found = Confirmation()
    for _ in range(tries):
        process = nursery.spawn(
            [sys.executable, "-c", boot, str(path)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE", "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": "1"},
        )
        output = errors = b""
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=timeout)
        status = process.returncode
        nursery.end(process)
        died = status is not None and status not in (0, CANNOT_RUN, -signal.SIGTERM) and b"it lives" not in output
        is_there = died if verdict == "crash" else status == 1
        # Libraries' warnings would bury the values.
        output += b"" if is_there and verdict in ("mismatch", "error") else errors
        text = output.decode(errors="replace").strip()
        text = text if len(text) <= _LONGEST_OUTPUT else f"{text[:_LONGEST_OUTPUT]}\n..."
        found = {"confirmed": is_there, "status": status, "output": text}
        if is_there:
            break
    return found
