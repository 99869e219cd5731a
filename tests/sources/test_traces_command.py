import json
import subprocess
import sys

RELU = "((T([7], f16),), {})"
TABLE = f'op_name,args,model\naten.relu,"{RELU}",[red]a\naten.relu,"{RELU}",b\naten.neg,"{RELU}",b\n'
BAD = 'aten.relu,"((T([7], f17),), {})",b\naten.from_file,"((\'a\',), {})",b\n'


def traces(*arguments, text="", python=()):
    command = [sys.executable, *python, "-m", "difftest", "traces", *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120, check=False)


def test_the_bundled_traces_are_summarised_without_torch():
    done = traces(python=["-X", "importtime"])
    lines = done.stdout.splitlines()
    assert done.returncode == 0
    assert lines[0].split() == ["operator", "cases", "rows", "models"]
    assert lines[-1].endswith("synthetic), 223 ops, 99 models")
    assert done.stdout.isascii()
    assert "\x1b" not in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_json_counts_the_selection_and_lists_what_was_left_out():
    done = traces("--traces", "-", "--json", "--skip-invalid", "--op", "relu", text=TABLE + BAD)
    summary = json.loads(done.stdout)
    assert [summary[key] for key in ("rows", "cases", "ops", "models")] == [2, 1, 1, 2]
    assert summary["by_op"] == {"aten.relu.default": {"cases": 1, "rows": 2, "models": 2}}
    assert summary["by_model"] == {"[red]a": 1, "b": 1}
    assert [problem["origin"] for problem in summary["invalid"]] == ["<stdin>:5", "<stdin>:6"]


def test_a_few_cases_are_listed_and_names_are_not_markup():
    done = traces("--traces", "-", text="Program: [/bold]:smile:\nr = aten.ones.default([2])\nreturn r\n")
    assert "[/bold]:smile:: aten.ones.default" in done.stdout
    assert done.stdout.endswith("1 row, 1 case, 1 op, 0 models\n")


def test_every_bad_row_and_unknown_operator_is_listed():
    done = traces("--traces", "-", text=f'{TABLE}{BAD}aten.rleu,"{RELU}",b\n')
    assert (done.returncode, done.stdout) == (2, "")
    assert "<stdin>:5: unknown dtype 'f17'" in done.stderr
    assert "<stdin>:6: aten.from_file is refused" in done.stderr
    assert "<stdin>:7: unknown operator aten.rleu" in done.stderr
    assert "Traceback" not in done.stderr
