"""The sentences about models, known issues and comparisons that the terminal, Markdown and HTML share."""

from collections.abc import Mapping
from typing import Any

from difftest.results import KnownRecord, Result
from difftest.results.blame import Stage
from difftest.store.changes import Change, Code, CodeChange, Comparison

STAGES: dict[Stage, str] = {
    "eager": "eager's own kernel",
    "dynamo": "tracing the model's Python",
    "aot-autograd": "deriving the backward pass, and removing mutation",
    "exporter": "exporting the model",
    "decomposition": "rewriting an operator as simpler ones",
    "graph-pass": "a pass that rewrites the graph",
    "hlo-pass": "one of XLA's passes",
    "optimizer": "the runtime's graph optimiser",
    "lowering": "turning operators into loops",
    "codegen": "generating a kernel's code",
    "kernel": "a kernel of the backend's",
    "importer": "translating ATen into the compiler's own operators",
    "compiler": "compiling or running what was imported",
    "backend": "somewhere in the backend",
    "difftest": "difftest's own code",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def whereabouts(result: Result) -> dict[str, str]:
    """What is known of where a model went wrong, by label."""
    if (where := result.where) is None:
        return {}
    stage = where["stage"]
    parts = {
        "call": where["call"] and f"{where['call']}{f' of {result.calls}' if result.calls else ''}",
        "tensor": where["tensor"],
        "module": "the model's own forward" if where["module"] == "" else where["module"],
        "source": where["source"],
        "line": result.source_text,
        "kernel": where["kernel"],
        "stage": f"{stage} ({STAGES[stage]})" if stage in STAGES else stage,
    }
    return {label: str(text) for label, text in parts.items() if text}


def place(result: Result) -> str:
    """The same in one short line, which is empty if nothing is known."""
    if (where := result.where) is None:
        return ""
    source = where["source"] and where["source"].rpartition("/")[2]
    return ", ".join(filter(None, [where["module"], source, where["kernel"], where["stage"]]))


BY_DEVICE_TIME = "An operator's or program's speedup is by the GPU's own time, where the profiler saw its kernels."


def speedup(result: Result) -> str:
    """With its interval."""
    low, high = result.speedup_low, result.speedup_high
    return f"{result.speedup:.2f}x" + (f" ({low:.2f} to {high:.2f})" if low and high else "")


def main_versions(versions: Mapping[str, Mapping[str, str]]) -> list[tuple[str, str]]:
    """The first library that each backend names."""
    return list(dict.fromkeys(next(iter(each.items())) for each in versions.values() if each))


def setting(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {setting(item)}" for key, item in value.items())
    return ", ".join(map(setting, value)) if isinstance(value, list) else str(value)


def known_state(record: KnownRecord) -> str:
    if record.labelled:
        return f"seen in {counted(len(record.labelled), 'case')}"
    if record.other_versions:
        return f"fits {counted(len(record.other_versions), 'case')}, but is not listed for these versions"
    return f"no longer reproduces on {', '.join(record.passed)}"


def headline(comparison: Comparison) -> str:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in comparison.counts.items() if count)
    regressions = counted(len(comparison.regressions), "regression") if comparison.regressions else "No regressions"
    return f"{regressions} in {counted(comparison.shared, 'shared result')}" + (f": {counts}" if counts else "")


def context(comparison: Comparison) -> list[str]:
    """What a reader needs beside the list of changes."""
    lines = [f"Differs: {difference}" for difference in comparison.differences]
    lines = [*(lines or ["The versions and settings are the same."]), *comparison.caveats]
    lines += [f"{new} is compared with {old}." for new, old in comparison.pairs.items()]
    for name, only in ((comparison.old, comparison.only_old), (comparison.new, comparison.only_new)):
        if only:
            parts = (f"{counted(len(cases), 'case')} on {backend}" for backend, cases in only.items())
            lines.append(f"Only {name} has results of {', '.join(parts)}.")
    for backend, speed in comparison.speed.items():
        lines.append(
            f"{backend}: {speed.ratio:.2f} times the old speedup, on average over {counted(speed.cases, 'case')}. "
            f"One case's change counts beyond a factor of {speed.margin:,.1f} and {speed.margin_us:,.0f} us."
        )
    return lines + [f"{backend}: {_code_tally(code)}" for backend, code in comparison.code.items()]


def _code_tally(code: Code) -> str:
    if not code.changed + code.same:
        return "the runs do not both have its generated code."
    text = f"the generated code changed in {code.changed:,} of {counted(code.changed + code.same, 'case')}"
    text += f", and is not known for {code.unknown:,} more." if code.unknown else "."
    if code.ratio is None:
        return text
    ratio = f"{code.ratio:.2f} times the old speedup over {counted(code.timed, 'case')}"
    if code.low is None or code.high is None:
        return f"{text} Too few were timed to tell whether it is faster: {ratio}."
    state = "faster" if code.low > 1 else "slower" if code.high < 1 else "not clearly faster or slower"
    return f"{text} The changed code is {state}: {ratio} (95%: {code.low:.2f} to {code.high:.2f})."


def code_effect(change: CodeChange) -> str:
    """The verdict, the error and the time, before and after."""
    old, new = change.old, change.new
    parts = [new.verdict if old.verdict == new.verdict else f"{old.verdict}, then {new.verdict}"]
    if old.ref_max_ulp is not None and new.ref_max_ulp is not None:
        parts.append(f"{old.ref_max_ulp:.3g} ULP, then {new.ref_max_ulp:.3g}")
    if old.time_us and new.time_us:
        parts.append(f"{old.time_us:,.0f} us, then {new.time_us:,.0f}")
        parts.append(f"speedup {old.speedup:.3g}x, then {new.speedup:.3g}x")
    return "; ".join(parts)


def change_label(change: Change) -> str:
    if change.known:
        return f"{change.kind} (known: {change.known})"
    return f"{change.kind} (regression)" if change.regression else change.kind
