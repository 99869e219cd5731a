"""The command on the real backends."""

import importlib.metadata
import re
from pathlib import Path

import pytest

from difftest.program import parse_programs

TESTS = Path(__file__).parents[1]
BACKENDS = ("eager", "inductor", "xla", "onnxruntime")
ROWS = """\
Operator: aten.native_batch_norm_backward.default
cnt: 2, ((T([64, 96, 14, 14], f16), T([64, 96, 14, 14], f16), T([96], f16), T([96], f16), T([96], f16), \
T([96], f32), T([96], f32), True, 1e-05, [True, True, True]), {})
Operator: aten.silu_.default
cnt: 1, ((T([9, 35], f16, stride=(40, 1)),), {})
Operator: aten._to_copy.default
cnt: 1, ((T([0, 4], f16),), {'dtype': f32, 'device': 'cuda'})
Operator: aten._unsafe_view.default
cnt: 1, ((T([4, 6], f16), [24]), {})
Operator: aten._sparse_coo_tensor_with_dims_and_tensors.default
cnt: 1, ((1, 1, [11, 8], T([1, 40], i64), T([40, 8], f16)), \
{'dtype': f16, 'layout': torch.sparse_coo, 'device': 'cuda'})
"""


def has_bugs(**versions):
    """For a test of upstream bugs: the versions that are known to have them."""
    differs = any(importlib.metadata.version(name).split("+")[0] != version for name, version in versions.items())
    return pytest.mark.skipif(differs, reason=f"these bugs are known in {versions}")


def names(file):
    return [program.name for _, program in parse_programs((TESTS / "programs" / file).read_text())]


@pytest.fixture(scope="module")
def rows(cli):
    return cli.run(cli.file(ROWS, "model_training.txt"), "--backends", "inductor,xla,ort")


@pytest.fixture(scope="module")
def programs(cli):
    """The known programs, and four of them again with difftest's own values."""
    text = "\n".join(path.read_text() for path in sorted((TESTS / "programs").glob("*.prog")))
    drawn = [
        re.sub(r", values=\[.*?\]", "", f"Program: drawn-{body}")
        for body in text.split("Program: ")
        if body.startswith(("remainder", "amin", "addmm", "amax"))
    ]
    return cli.run(
        text + "\n" + "\n".join(drawn), "--backends", "inductor,xla,onnxruntime", "--no-timing", "--jobs", 1
    ).worst()


def test_every_backend_compares_and_times_every_row(rows):
    assert (rows.status, rows.stderr) == (0, "")
    assert len(rows.results) == 5 * 4 * 2
    for result in rows.results:
        assert result["verdict"] in ("match", "imprecise"), result
        assert result["speedup_low"] <= result["speedup"] <= result["speedup_high"]
        assert result["speedup"] == pytest.approx(result["eager_time_us"] / result["time_us"])
        assert (result["device"], result["seed"], result["threads"] >= 2) == ("cpu", 0, True)
        assert None not in (result["max_abs"], result["max_rel"], result["max_ulp"], result["ref_max_ulp"])


def test_results_say_what_ran(rows):
    results = rows.worst()
    sparse, norm = "aten._sparse_coo_tensor_with_dims_and_tensors.default", "aten.native_batch_norm_backward.default"
    assert ["dense equivalent" in (results[sparse, name]["ran_as"] or "") for name in BACKENDS] == [
        False,
        True,
        True,
        True,
    ]
    assert "scaled down" in results[norm, "xla"]["ran_as"] and "in f32" in results[norm, "xla"]["ran_as"]
    assert results[norm, "xla"]["args"].startswith("((T([64, 96, 14, 14], f16)")
    assert results["aten.silu_.default", "inductor"]["ran_as"] is None
    assert results["aten.silu_.default", "inductor"]["executed_as"] == "generated"
    assert results["aten._unsafe_view.default", "inductor"]["executed_as"] == "view"
    assert results["aten._to_copy.default", "xla"]["weak"] and not results[norm, "xla"]["weak"]


def test_piped_output_is_plain_and_ends_with_the_table_and_the_report(rows):
    assert "\x1b" not in rows.stdout
    assert [line.split()[0] for line in rows.stdout.splitlines()[-5:]] == [*BACKENDS, "Report:"]
    assert Path(rows.stdout.split("Report: ")[1].strip()).is_file()


@has_bugs(torch="2.13.0")
@pytest.mark.parametrize(
    "name",
    [
        *names("wrong-inductor.prog"),
        "drawn-remainder-huge-quotient",
        "drawn-amin-of-bytes",
        "drawn-addmm-float-zero-beta",
    ],
)
def test_known_inductor_bugs_are_found(programs, name):
    assert programs[name, "eager"]["verdict"] in ("match", "imprecise")
    assert programs[name, "inductor"]["verdict"] == "mismatch"


@has_bugs(torch="2.13.0", onnxscript="0.7.2", onnxruntime="1.32.0")
@pytest.mark.parametrize("name", [*names("wrong-onnxruntime.prog"), "drawn-amax-drops-nan"])
def test_known_onnx_runtime_bugs_are_found(programs, name):
    assert (programs[name, "inductor"]["verdict"], programs[name, "onnxruntime"]["verdict"]) == ("match", "mismatch")


@pytest.mark.parametrize("name", names("benign.prog"))
def test_what_only_looks_wrong_raises_no_alarm(programs, name):
    verdicts = {backend: programs[name, backend]["verdict"] for backend in BACKENDS}
    if name == "attention-backward-huge-score":  # torch 2.13's exporter raises for an aminmax of a whole tensor
        assert verdicts.pop("onnxruntime") in ("error", "match", "inconclusive")
        assert set(verdicts.values()) <= {"match", "imprecise", "inconclusive"}
    else:
        assert set(verdicts.values()) <= {"match", "imprecise"}


@has_bugs(torch="2.13.0")
def test_a_bug_of_dynamic_shapes_needs_the_variant(cli, programs):
    (name,) = names("wrong-inductor-dynamic.prog")
    run = cli.run(TESTS / "programs" / "wrong-inductor-dynamic.prog", "--backends", "inductor+dynamic", "--no-timing")
    assert run.worst()[name, "inductor+dynamic"]["verdict"] in ("mismatch", "crash")
    assert programs[name, "inductor"]["verdict"] == "match"
