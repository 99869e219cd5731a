"""The end of `repro.py`: only the check that its symptom needs, and the exit status."""

import re
import textwrap
from collections.abc import Sequence

from difftest.aten.source import literal
from difftest.oracle.judge.evidence import Evidence, Subject
from difftest.results import Result
from difftest.results.verdicts import OUT_OF_BOUNDS
from difftest.triage.literals import wrapped

_MEANINGS = {
    "aliasing": "whether the two share their storage",
    "absence": "whether the gradient is None",
    "strides": "the strides in eager",
    "moments": "the mean and deviation of eager's sample",
    "values": "from the same program in f64, or exact",
    "zeros": "as text, so that the sign counts",
    "storage": "the memory as it was",
}

_RAISES = """\
print("expected: no error")
try:
{calls}
except Exception:
    if not re.search({pattern!r}, actual := traceback.format_exc(limit=0)):
        raise
    print("actual:  ", actual)
    sys.exit(1)
print("actual:   no error")"""

_SURVIVES = """\
faulthandler.enable()
print("expected: the process lives", flush=True)
for _ in range(20):  # damage to the heap may take a while to show
{calls}
print("actual:   it lives")"""

_STAYS_IN_BOUNDS = """\
# A stray access seldom faults, so the script runs itself again under NVIDIA's checker.
if os.getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
    print("expected: no invalid access", flush=True)
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    os.execvp("compute-sanitizer", ["compute-sanitizer", "--error-exitcode=1", sys.executable, __file__])
{calls}
torch.cuda.synchronize()"""

_ENDS = """\
print("expected: an answer within {timeout:g} s", flush=True)
faulthandler.dump_traceback_later({timeout:g}, exit=True)  # exits with 1
{calls}
print("actual:   an answer")"""


def failure_check(result: Result, timeout: float, calls: Sequence[str]) -> str:
    """For an error, a crash, a hang or a stray access in these statements."""
    flat = "\n".join(calls)
    if result.kind == OUT_OF_BOUNDS:
        return _STAYS_IN_BOUNDS.format(calls=flat)
    if result.verdict == "error":
        return _RAISES.format(calls=textwrap.indent(flat, "    "), pattern=_pattern(result.message or ""))
    if result.verdict == "crash":
        return _SURVIVES.format(calls=textwrap.indent(flat, "    "))
    return _ENDS.format(calls=flat, timeout=timeout)


def _pattern(message: str) -> str:
    """The longest run of plain words in the message."""
    kind, _, rest = message.partition(": ")
    # Libraries' wrappers and line breaks differ between a worker and a script, so few words are asked for.
    runs = re.findall(r"[A-Za-z]+(?: [A-Za-z]+){1,4}", rest.split(": ", 1)[-1]) or [kind]
    return r"\s+".join(map(re.escape, max(runs, key=len).split()))


def observed(evidence: Evidence, arrays: str, outputs: str, is_number: bool) -> str:
    """An expression for what is wrong, from one for the outputs, and `inputs`. The subject may be a Python number."""

    def tensor(subject: Subject) -> str:
        return f"{outputs if subject[0] == 'outputs' else 'inputs'}[{subject[1]}]"

    it, is_torch = tensor(evidence.subject), arrays == "torch"
    if is_number and is_torch and evidence.aspect == "values":
        it = f"torch.as_tensor({it}{', dtype=torch.float64' * (float in map(type, evidence.expected))})"
    elif is_number and is_torch:
        it = f"(lambda y: torch.as_tensor(y, dtype=torch.float64 if type(y) is float else None))({it})"
    it = it if is_torch else f"np.asarray({it})"
    match evidence.aspect:
        case "count":
            return f"len({outputs})"
        case "absence":
            return f"{tensor(evidence.subject)} is None"
        case "shape":
            return f"list({it}.shape)"
        case "dtype":
            return f'str({it}.dtype).removeprefix("torch.")' if is_torch else f"{it}.dtype.name"
        case "strides":
            return f"[step for step, size in zip({it}.stride(), {it}.shape) if size > 1]"
        case "aliasing":
            assert evidence.other is not None
            return f"{it}.untyped_storage().data_ptr() == {tensor(evidence.other)}.untyped_storage().data_ptr()"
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


def comparison(evidence: Evidence, eager: str | None) -> list[str]:
    """The lines that follow `actual = ...`. `eager` is an expression for the same in eager."""
    meaning = f"  # {_MEANINGS[evidence.aspect]}" if evidence.aspect in _MEANINGS else ""
    lines = [wrapped(f"expected = {literal(evidence.expected).replace('-nan', 'nan')}") + meaning]
    lines.append(r'print(f"expected: {expected}\nactual:   {actual}")')
    lines += [f'print("eager:   ", {eager})'] if eager else []
    values = evidence.expected if evidence.aspect in ("values", "storage", "moments") else []
    tests = ["a == e"] * (not evidence.tolerance or any(value == value and value - value != 0 for value in values))
    tests += ["(a != a and e != e)"] * any(value != value for value in values)
    each = "a, e in zip(actual, expected, strict=True)"
    if isinstance(evidence.tolerance, list):
        lines.append(wrapped(f"tolerances = {literal(evidence.tolerance)}") + "  # what rounding can explain")
        each, tests = "a, e, t in zip(actual, expected, tolerances, strict=True)", [*tests, "abs(a - e) <= t"]
    elif evidence.tolerance:
        tests.append(f"abs(a - e) <= {literal(evidence.tolerance)}")
    right = "actual == expected" if tests == ["a == e"] else f"all({' or '.join(tests)} for {each})"
    return [*lines, f"sys.exit(0 if {right} else 1)"]
