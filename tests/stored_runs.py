"""Runs with chosen results, stored without starting a backend."""

from contextlib import closing

from difftest.results import CaseRecord, Result
from difftest.store import RunStore, read_run


def case(name, op="aten.neg.default", dtype="f32"):
    return CaseRecord(name, f"x = T([8], {dtype})\nr = {op}(x)\nreturn r\n", [op], op=op)


def model(name, mode="eval", text="class Model: ...\n", **fields):
    """Its id is its name, with `+` in train mode."""
    given = {"id": name + "+" * (mode == "train"), "file": f"/models/{name}.py", **fields}
    return CaseRecord(program=text, ops=[], name=name, mode=mode, **given)


def where(**known):
    return dict.fromkeys(["call", "tensor", "module", "source", "stage", "kernel"]) | known


def result(name="a", verdict="match", backend="inductor", values="normal", **fields):
    return Result(name, backend, values, verdict, **{"reason": None if verdict == "match" else "it is off", **fields})


def store(folder, results, cases=None, torch="2.13.0", code=None, passes=None, **settings):
    backends = list(dict.fromkeys(result.backend for result in results))
    identity = {
        "backends": backends,
        "versions": {backend: {"torch": torch} for backend in backends},
        "device": "cpu",
        "hardware": "a CPU",
        "seed": 0,
        "timing": True,
        "cases": "some",
        "values": sorted({result.values for result in results}),
    }
    cases = cases or [case(name) for name in dict.fromkeys(result.case for result in results)]
    with closing(RunStore(folder)) as run:
        run.begin(
            identity | settings,
            {"command": "difftest run", "started": "today", "invalid": [], "passes": passes or {}},
            cases,
        )
        run.add(results, code or {})
    return read_run(folder)
