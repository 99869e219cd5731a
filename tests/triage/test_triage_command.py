"""`difftest triage` from end to end, on faults planted in a user's kernels."""

import json
import random
import subprocess
import sys

import pytest

from difftest.program import parse_program

HEAD = "import os\nimport torch\n\naten = torch.ops.aten\n\n"


class Triaged:
    def __init__(self, cli, kernels, traces, *args):
        self.kernels = cli.file(HEAD + kernels, "kernels.py")
        self.run = cli.run(traces, "--backends", f"kernels:{self.kernels}", "--no-timing", *args)
        assert self.run.status in (0, 1), self.run.stderr
        self.done = cli("triage", self.run.out, "--jobs", "1")
        assert self.done.status == 0, self.done.stderr
        self.findings = [json.loads(path.read_text()) for path in sorted(self.run.out.glob("findings/*/finding.json"))]

    def of(self, op):
        (finding,) = [f for f in self.findings if op in f["ops"][-1]]
        return finding

    def file(self, finding, name):
        return self.run.out / "findings" / finding["id"] / name

    def program(self, finding):
        return parse_program(self.file(finding, "reduced.prog").read_text())

    def repro(self, finding):
        return subprocess.run([sys.executable, self.file(finding, "repro.py")], capture_output=True, text=True)


def rows(op, count, dtypes=("f32", "f16")):
    chance, programs = random.Random(1), []
    for n in range(count):
        shape = [chance.randint(1, 9) for _ in range(chance.randint(0, 2))] + [n + 1]
        programs.append(
            f"Program: {op}-{n}\nx = T({shape}, {chance.choice(dtypes)})\nr = aten.{op}.default(x)\nreturn r\n"
        )
    return "".join(programs)


def test_one_fault_in_a_hundred_rows_is_one_finding_whose_script_follows_the_fault(cli):
    triaged = Triaged(cli, 'KERNELS = {"aten.sin": lambda x: x.sin() * 1.05}', rows("sin", 100), "--values", "normal")
    (finding,) = triaged.findings
    assert (finding["verdict"], len(finding["cases"]), finding["blame"]["stage"]) == ("mismatch", 100, "kernel")
    assert finding["reproducer"]["confirmed"]
    assert triaged.program(finding).inputs[0][1].shape == (1,)
    assert "difftest" not in triaged.file(finding, "repro.py").read_text().replace(str(triaged.kernels), "")
    assert "set_num_threads" not in triaged.file(finding, "repro.py").read_text()
    assert "expected: [0.84147" in finding["reproducer"]["output"]
    assert "actual:   [0.88354" in finding["reproducer"]["output"]

    draft = triaged.file(finding, "issue.md")
    draft.write_text("my own words")
    assert cli("triage", triaged.run.out).status == 0
    assert draft.read_text() == "my own words"

    triaged.kernels.write_text(HEAD + 'KERNELS = {"aten.sin": lambda x: x.sin()}')
    assert triaged.repro(finding).returncode == 0
    triaged.kernels.unlink()
    assert triaged.repro(finding).returncode == 2


def test_a_script_compares_a_result_that_is_a_python_number(cli):
    kernels = 'KERNELS = {"aten._local_scalar_dense": lambda x: x.item() * 2}'
    triaged = Triaged(cli, kernels, "x = T([], f64)\nr = aten._local_scalar_dense.default(x)\nreturn r\n")
    assert triaged.of("scalar")["reproducer"]["confirmed"]


THREE_FAULTS = """
def tanh(x):
    result = x.tanh().nan_to_num(0.5)
    if x.dtype == torch.float16:
        result = torch.where(x.isnan(), result, result * 1.05)
    elif x.dtype == torch.float64:
        result.view(-1)[x.numel() // 8 * 8 :] = 7
    return result

KERNELS = {"aten.tanh": tanh}
"""


def test_three_faults_in_one_operator_are_three_findings(cli):
    triaged = Triaged(cli, THREE_FAULTS, rows("tanh", 30, ("f16", "f32", "f64")))
    needs = sorted(" ".join(finding["needs"]) for finding in triaged.findings)
    assert needs == ["only in f16 (f32 is right)", "only in f64 (f32 is right)", "only with a NaN in x"]
    failing = {result["case"] for result in triaged.run.results if result["verdict"] == "mismatch"}
    assert {case for finding in triaged.findings for case in finding["cases"]} == failing


TWO_FAULTS = """
KERNELS = {"aten.sin": lambda x: x.sin() * 1.05, "aten.cos": lambda x: x.cos() * 1.05}
KERNELS |= {"aten.neg": lambda x: -x, "aten.add.Tensor": lambda x, y: x + y}
"""


def test_a_known_cause_explains_a_longer_program_only_if_the_rest_is_right(cli):
    chain = (
        "x = T([9], f32)\ny = aten.neg.default(x)\nz = aten.sin.default(y)\n{}r = aten.add.Tensor(z, {})\nreturn r\n"
    )
    programs = f"Program: one\n{chain.format('', 'x')}Program: both\n" + chain.format("w = aten.cos.default(x)\n", "w")
    triaged = Triaged(cli, TWO_FAULTS, rows("sin", 1, ["f32"]) + programs, "--values", "normal")
    names = {result["case"]: result["name"] for result in triaged.run.results}
    sine, cosine = triaged.of("sin"), triaged.of("cos")
    assert [[names[case] for case in each["cases"]] for each in (sine, cosine)] == [["sin-0", "one"], ["both"]]
    assert sine["cause"] != cosine["cause"]
    assert len(sine["signatures"][0]["looks"]) == 1  # only the first was reduced


VARIOUS = """
def total(x, dim, keepdim=False):
    return x.sum(dim, keepdim) + (x.shape[dim[0]] >= 8 and not x.is_contiguous())

def add(x, y, alpha=1):
    if alpha != 1:
        raise ValueError(f"<b>cannot scale</b> `{x.numel()}` elements ``` for @someone")
    return x + y

def cos(x):
    if x.dtype == torch.float64:
        os.abort()
    return x.cos()

def exp(x):
    return x.exp_().clone() if x.dim() == 1 else x.exp()

KERNELS = {"aten.sum.dim_IntList": total, "aten.add.Tensor": add, "aten.cos": cos, "aten.exp": exp}
"""
PROGRAMS = """
Program: padded
x = T([300, 40], f32)
w = T([50], f32)
side = aten.sigmoid.default(w)
y = aten.mul.Tensor(x, 3.0)
t = aten.t.default(y)
r = aten.sum.dim_IntList(t, [1], True)
s = aten.neg.default(r)
return side, s

Program: raises
x = T([20, 30], f16)
y = T([30], f16)
r = aten.add.Tensor(x, y, alpha=3)
return r

Program: aborts
x = T([500], f64)
r = aten.cos.default(x)
return r

Program: writes
x = T([100], f32)
r = aten.exp.default(x)
return r
"""


@pytest.fixture(scope="module")
def various(cli):
    return Triaged(cli, VARIOUS, PROGRAMS, "--values", "normal")


def test_findings_are_ranked_and_each_script_shows_its_fault(various):
    assert [f["reproducer"]["confirmed"] for f in various.findings] == [True] * 4
    table = various.done.stdout.split("4 causes, the worst first:")[1]
    assert table.index("mismatch") < table.index("crash") < table.index("error")


def test_a_reduction_reaches_the_least_and_says_what_is_needed(various):
    finding = various.of("sum")
    program = various.program(finding)
    ((_, spec),) = program.inputs
    assert (len(program.calls), spec.shape, program.calls[0].args[1:]) == (1, (2, 8), ((1,),))
    assert "only at 8 or more along dimension 1 of t (7 is right)" in finding["needs"]
    assert "only with t transposed" in finding["needs"]


def test_errors_and_crashes_are_reduced_too(various):
    error, crash = various.of("add"), various.of("cos")
    assert (error["verdict"], error["needs"]) == ("error", ["only with alpha=2 in aten.add.Tensor"])
    assert [(spec.shape, spec.dtype) for _, spec in various.program(error).inputs] == [((1,), "f32")] * 2
    assert (crash["verdict"], crash["needs"]) == ("crash", ["only in f64 (f32 is right)"])
    assert various.program(crash).inputs[0][1].shape == (1,)


def test_a_changed_input_is_shown(various):
    assert various.of("exp")["reproducer"]["output"].startswith("expected: [1.0]\nactual:   [2.718")


def test_a_message_stays_text_in_the_draft(various):
    draft = various.file(various.of("add"), "issue.md").read_text()
    description = draft.split("### Reproducer")[0]
    assert r"\<b\>cannot scale\</b\>" in description
    assert "@someone" not in description
    assert "````\nexpected: no error" in draft


def test_a_failure_that_is_gone_is_said_to_be(cli):
    kernels = cli.file(HEAD + 'KERNELS = {"aten.sin": lambda x: x.cos()}', "kernels.py")
    run = cli.run(rows("sin", 1), "--backends", f"kernels:{kernels}", "--no-timing", "--values", "normal")
    kernels.write_text(HEAD + 'KERNELS = {"aten.sin": lambda x: x.sin()}')
    done = cli("triage", run.out)
    assert "not reproduced" in done.stdout
    assert "the libraries differ from the run's" in done.stderr
    assert not list(run.out.glob("findings/*/repro.py"))


def test_a_folder_that_is_no_run_is_refused(cli, tmp_path):
    done = cli("triage", tmp_path)
    assert done.status == 2
    assert "is not a run's folder" in done.stderr


AFTER_AN_INFINITY = """
def compiled(graph, inputs):
    seen = []

    def run(x):
        seen.append(bool(x.isinf().any()))
        is_wrong = torch.get_num_threads() > 1 and any(seen) and not seen[-1]
        return [y + is_wrong for y in graph(x)]

    return run
"""


def test_a_failure_keeps_the_earlier_draw_and_the_threads_that_it_needs(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(cli.file(HEAD + AFTER_AN_INFINITY, "stateful.py").parent), prepend=":")
    run = cli.run(rows("sin", 1, ["f32"]), "--backends", "compile:stateful:compiled", "--no-timing")
    assert cli("triage", run.out).status == 0
    (folder,) = (run.out / "findings").iterdir()
    finding = json.loads((folder / "finding.json").read_text())
    assert finding["reproducer"]["confirmed"]
    assert "only with an infinity in an earlier call" in finding["needs"]
    assert finding["needs"][-1].endswith("threads (1 is right)")
    assert "set_num_threads" in (folder / "repro.py").read_text()
    assert "inf" in (folder / "reduced.prog").read_text().split("return")[0]
