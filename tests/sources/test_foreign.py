"""Files that are no traces are named, with the command that takes them."""

import gzip
import json

import onnx
import pytest
import torch

from difftest.errors import UsageError
from difftest.sources import content, load

MODEL = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        y = torch.relu(x)
        return y

def get_init_inputs(): return []
def get_inputs(): return [torch.ones(3)]
"""
SCRIPT = "import torch\nx = torch.ones(3)\nprint(torch.compile(torch.sin)(x))\n"
PROGRAM = "x = T([7], f16)\ny = aten.relu.default(x)\nreturn y\n"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """As their own libraries write them."""
    folder = tmp_path_factory.mktemp("foreign")
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), folder / "net.pt2")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.ones(3).sin()
    profile.export_chrome_trace(str(folder / "trace.json"))
    trace = (folder / "trace.json").read_bytes()
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [], [])
    return {
        "net.py": MODEL.encode(),
        "train.py": SCRIPT.encode(),
        "net.pt2": (folder / "net.pt2").read_bytes(),
        "net.onnx": onnx.helper.make_model(graph).SerializeToString(),
        "trace.json": trace,
        "trace.json.gz": gzip.compress(trace),
        "events.json": json.dumps(json.loads(trace)["traceEvents"]).encode(),
        "table.txt": profile.key_averages().table().encode(),
    }


SAID = {
    "net.py": r"a model's Python file.*difftest check /",
    "train.py": r"a Python script.*difftest capture --out DIR /.*difftest watch /",
    "net.pt2": r"a \.pt2 archive.*difftest check /",
    "net.onnx": "an ONNX model, which no command",
    **dict.fromkeys(
        ["trace.json", "trace.json.gz", "events.json", "table.txt"], "a profiler's trace, which no command"
    ),
}


@pytest.mark.parametrize("name", SAID)
def test_it_is_named_under_any_name(read, files, name):
    for called in (name, "sample"):
        with pytest.raises(UsageError, match=f"{called}: it is {SAID[name]}"):
            read(files[name], called)


@pytest.mark.parametrize("name", ["net.pt2", "trace.json.gz"])
def test_its_size_is_not_what_is_held_against_it(read, files, monkeypatch, name):
    monkeypatch.setattr(content, "MAX_FILE_BYTES", len(files[name]) - 1 + 2 * name.endswith(".gz"))
    with pytest.raises(UsageError, match=SAID[name]):
        read(files[name])


def test_a_script_is_known_by_its_name_alone(read):
    with pytest.raises(UsageError, match=r"a Python script.*difftest watch '/.*my script\.py'"):
        read("print(1)\n", "my script.py")


@pytest.mark.parametrize("name", ["a.py", "a.pt2", "a.onnx", "trace.json.gz"])
def test_traces_load_and_keep_their_own_errors_under_those_names(read, name):
    assert len(read(f'# import torch, "traceEvents": []\n{PROGRAM}', name).cases) == 1
    assert len(read("Operator: aten.ones.default\ncnt: 1, (([3],), {})\n", name).cases) == 1
    (problem,) = read(PROGRAM.replace("(x)", "(z)"), name).problems
    assert problem.origin.endswith(f"{name}:2")


def test_in_a_folder_each_is_one_problem(tmp_path):
    for name, text in {"a.prog": PROGRAM, "net.py": MODEL, "train.py": SCRIPT}.items():
        (tmp_path / name).write_text(text)
    traces = load([str(tmp_path)])
    assert len(traces.cases) == 1
    assert [problem.origin for problem in traces.problems] == [str(tmp_path / name) for name in ("net.py", "train.py")]
