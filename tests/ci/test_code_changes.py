"""Differences of generated code between runs, and backends of different names."""

import pytest
from stored_runs import result, store, where

from difftest.ci.compare import compare_runs
from difftest.ci.pairing import parse_pairs
from difftest.ci.status import failures
from difftest.errors import UsageError
from difftest.report import wording
from difftest.store.changes import Comparison

PROGRAMS = """Program: gelu
x = T([64, 100], f32)
r = aten.gelu.default(x)
return r

Program: view
x = T([4, 6], f32)
r = aten.t.default(x)
return r
"""


def timed(name, speedup):
    figures = {"time_us": 1000 / speedup, "speedup": speedup, "speedup_low": speedup / 1.02}
    return result(name, eager_time_us=1000, speedup_high=speedup * 1.02, ref_max_ulp=1.0, **figures)


def test_only_real_differences_count_and_each_comes_with_its_effect(tmp_path):
    before = {"a": "# AOT ID 0\nf()", "b": "#pragma omp simd\nf()", "c": "f()", "model": "f()"}
    after = {"a": "# AOT ID 7\n\nf()", "b": "f()", "model": "the wrong kernel"}
    wrong = [result("b", "mismatch", ref_max_ulp=900.0), result("model", "mismatch", where=where(kernel="k"))]
    old = store(tmp_path / "old", [timed(n, 1) for n in before], code={(n, "inductor"): c for n, c in before.items()})
    new = store(
        tmp_path / "new", [result("a"), result("c"), *wrong], code={(n, "inductor"): c for n, c in after.items()}
    )
    found = compare_runs(old, new, "old", "new")
    (change,) = found.code_changes
    assert (change.case, change.diff) == ("b", "@@ -1,2 +1 @@\n-#pragma omp simd\n f()")
    assert wording.code_effect(change) == "match, then mismatch; 1 ULP, then 900"
    assert "inductor: the generated code changed in 1 of 2 cases, and is not known for 2 more." in wording.context(
        found
    )
    assert Comparison.from_json(found.to_json()) == found


@pytest.mark.parametrize(
    ("speedups", "words"),
    [
        ([1.1, 1.12, 1.15], "The changed code is faster: 1.12 times"),
        ([0.9, 0.88, 0.92], "The changed code is slower"),
        ([1.4, 0.9, 1.2], "not clearly faster or slower"),
        ([1.3, 1.3], "Too few were timed"),
    ],
)
def test_the_changed_cases_together_are_faster_or_slower_only_beyond_their_spread(tmp_path, speedups, words):
    def run(name, figures):
        results = [*(timed(str(n), each) for n, each in enumerate(figures)), timed("same", 9 if name == "new" else 1)]
        return store(tmp_path / name, results, code={r.key[:2]: "f()" if r.case == "same" else name for r in results})

    found = compare_runs(run("old", [1] * len(speedups)), run("new", speedups), "old", "new")
    assert words in wording.context(found)[-1]


def test_code_that_is_wrong_on_any_values_earns_no_speed(tmp_path):
    old = store(tmp_path / "old", [timed("a", 1), result(values="special")], code={("a", "inductor"): "f()"})
    results = [timed("a", 9), result(verdict="mismatch", values="special")]
    found = compare_runs(old, store(tmp_path / "new", results, code={("a", "inductor"): "g()"}), "old", "new")
    assert (found.code["inductor"].changed, found.code["inductor"].ratio) == (1, None)


def test_two_runs_with_one_compiler_each_are_paired_and_others_by_name(tmp_path):
    old = store(tmp_path / "old", [result(backend="eager"), result(backend="onnxruntime")])
    new = store(tmp_path / "new", [result(backend="eager"), result("a", "mismatch", "xla")])
    several = store(tmp_path / "several", [*new.results, result(backend="inductor")])
    assert [(c.kind, c.backend) for c in compare_runs(old, new, "old", "new").changes] == [("broken", "xla")]
    with pytest.raises(UsageError, match="--pair OLD=NEW"):
        compare_runs(old, several, "old", "new")
    found = compare_runs(old, several, "old", "new", parse_pairs(["ort=xla"]))
    assert (found.pairs, len(found.regressions), found.only_new) == ({"xla": "onnxruntime"}, 1, {"inductor": ["a"]})
    with pytest.raises(UsageError, match=r"old has no backend tvm\. It has eager, onnxruntime"):
        compare_runs(old, several, "old", "new", {"xla": "tvm"})
    with pytest.raises(UsageError, match="must be OLD=NEW"):
        parse_pairs(["xla"])


def test_a_fault_that_both_of_a_runs_own_pair_have_still_fails_it(tmp_path):
    run = store(tmp_path, [result("a", "mismatch", backend) for backend in ("xla", "xla+noopt")])
    run.meta["comparison"] = compare_runs(run, run, "it", "it", {"xla+noopt": "xla"}).to_json()
    assert run.comparison.changes == [] and len(failures(run)) == 2


def test_real_code_is_the_same_wherever_a_case_comes_in_a_run(cli):
    options = ("--backends", "inductor,xla,onnxruntime", "--values", "normal", "--no-timing")
    first, *rest = PROGRAMS.split("\n\n")
    old = cli.run(f"x = T([3], f32)\nr = aten.sin.default(x)\nreturn r\n\n{''.join(rest)}\n{first}", *options)
    new = cli.run(PROGRAMS, *options, "--baseline", old.out, "--option", "inductor.cpp.simdlen=1")
    for line in ("inductor: the generated code changed in 1 of", "xla: the generated code changed in 0 of 2"):
        assert line in new.stdout
    assert "onnxruntime: the generated code changed in 0 of 2" in new.stdout
    shown = cli("compare", old.out, new.out, "--diff").stdout
    assert "code changed inductor" in shown and any(
        "at::vec" in line for line in shown.splitlines() if line[:5] == "    -"
    )
