import gzip
import io
import subprocess
import sys
import types

import pytest

from difftest.errors import UsageError
from difftest.sources import load, unknown_operators
from difftest.sources.known import RETIRED

RELU = "((T([7], f16),), {})"
LOG = f"Operator: aten.relu.default\ncnt: 3, {RELU}\n"
BODY = "x = T([7], f16)\ny = aten.relu.default(x)\nreturn y\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def test_a_folder_of_logs_names_its_models(tmp_path):
    logs = ["hf_train/A_training.txt", "timm_train/b.1_training.txt", "torchbench_train/c_training.txt", "mine/d.txt"]
    root = write(tmp_path, dict.fromkeys(logs, LOG) | {"e_training.txt.gz": gzip.compress(LOG.encode())})
    (case,) = load([root]).cases
    assert case.models == dict.fromkeys(["HuggingFace/A", "TIMM/b.1", "TorchBench/c", "mine/d", "e"], 3)
    assert (case.rows, case.count) == (5, 15)
    assert load([f"{root}/{logs[0]}"]).cases[0].models == {"HuggingFace/A": 3}


def test_a_folder_passes_over_notes_and_reports_damage(tmp_path):
    notes = dict.fromkeys(["LICENSE", "README.md", ".DS_Store", ".git/config", "Thumbs.db"], "Some words.")
    damaged = {"cut.gz": gzip.compress(LOG.encode())[:-9], "empty.txt": "", "readme_training.txt": "???"}
    root = write(tmp_path, {"good.txt": LOG} | notes | damaged)
    (tmp_path / "gone.txt").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    traces = load([root])
    assert [case.rows for case in traces.cases] == [1]
    assert {problem.origin for problem in traces.problems} == {f"{root}/{name}" for name in [*damaged, "gone.txt"]}


def test_a_file_named_twice_counts_once(tmp_path):
    root = write(tmp_path, {"a.txt": LOG})
    assert load([root, f"{root}/a.txt", root]).cases[0].models == {"a": 3}


@pytest.mark.parametrize(
    ("source", "cause"),
    [("missing.csv", "no such file"), ("notes", "holds no trace files"), ("ftp://host.invalid/a", "only addresses")],
)
def test_a_bad_source_is_a_usage_error(tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(write(tmp_path, {"notes/README": "Some words."}))
    with pytest.raises(UsageError, match=f"cannot read {source}: .*{cause}"):
        load([source])


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(LOG.encode()))))
    (case,) = load(["-"]).cases
    assert (case.origin, case.count, case.models) == ("<stdin>:2", 3, {})


def test_one_body_under_several_names_keeps_them_all(read):
    (case,) = read(f"Program: first\n{BODY}Program: second\n{BODY.replace('y', 'z')}Program: first\n{BODY}").cases
    assert (case.program.name, case.aliases, case.rows) == ("first", ["second"], 3)


@pytest.mark.parametrize("step", [1, -1])
def test_rows_and_programs_merge_in_either_order(tmp_path, step):
    files = {"a.prog": f"Program: mine\n{BODY}", "b.txt": LOG, "c.csv": f'op_name,args,count\naten.relu,"{RELU}",0\n'}
    root = write(tmp_path, files)
    (case,) = load([f"{root}/{name}" for name in files][::step]).cases
    assert "mine" in (case.program.name, *case.aliases)
    assert (case.args, case.models, case.rows, case.synthetic) == (RELU, {"b": 3}, 3, False)


def test_opinfo_gets_the_seed_and_ops_and_its_cases_merge(read, monkeypatch):
    cases, asked = read(LOG).cases + read(LOG).cases, []
    module = types.SimpleNamespace(opinfo_cases=lambda *given: asked.append(given) or cases)
    monkeypatch.setitem(sys.modules, "difftest.sources.opinfo", module)
    assert [case.rows for case in load(["opinfo"], seed=5, ops=["relu"]).cases] == [2]
    assert asked == [(5, ["relu"])]


def test_unknown_operators():
    known = {"aten.add.Tensor", "aten.relu.default", "aten.relu.out", "aten.__and__.Tensor", *RETIRED}
    unknown = {"aten.rleu.default", "aten.add.Tensr"}
    assert unknown_operators(known | unknown) == unknown


def test_loading_imports_no_heavy_library():
    code = """
import sys
from difftest.sources import load, select, unknown_operators
unknown_operators(case.op for case in select(load([]).cases))
print(sorted({"torch", "torchgen", "numpy", "pyarrow", "huggingface_hub"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
