"""One selection, run locally, in shards and on a real cluster."""

import contextlib
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest
from ray_cluster import ADDRESS, Namespace, NoNamespace, kill, wait_for

from difftest.sources.values import digest_of, serialise_values
from difftest.store import read_run

KERNELS = """
import os, time
from pathlib import Path
from beside import OFFSET

sizes = set()

def stall(marker):
    Path(os.environ["MARKERS"], "partial").write_text(str(os.getpid()))
    Path(os.environ["MARKERS"], "partial").rename(Path(os.environ["MARKERS"], marker))
    time.sleep(900)

def neg(x):
    # The victim stalls in its third case, and the head waits for that. So the victim always dies in mid-run.
    sizes.add(x.numel())
    if os.environ.get("NODE") == "victim" and len(sizes) == 3:
        stall("doomed")
    while os.environ.get("NODE") == "head" and not Path(os.environ["MARKERS"], "doomed").exists():
        time.sleep(0.1)
    return -x + OFFSET if x.numel() % 3 == 0 else -x

KERNELS = {"aten.neg.default": neg, "aten.sin.default": lambda x: stall("stuck")}
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    (folder / "mine.py").write_text(KERNELS)
    (folder / "beside.py").write_text("OFFSET = 1\n")
    content = struct.pack("3f", 1.5, -2, 1234.5)
    digest = digest_of("f32", content)
    (folder / "cases.safetensors").write_bytes(serialise_values({digest: content}))
    inputs = [f"T([3], f32, data='{digest}')", *(f"T([{size}], f32)" for size in range(4, 27))]
    programs = (f"Program: p{n}\nx = {x}\nr = aten.neg.default(x)\nreturn r\n" for n, x in enumerate(inputs))
    (folder / "cases.prog").write_text("\n".join(programs))
    (folder / "stuck.prog").write_text("Program: stuck\nx = T([4], f32)\nr = aten.sin.default(x)\nreturn r\n")
    return folder


@pytest.fixture(scope="module")
def namespace():
    folder = Path(tempfile.mkdtemp(prefix="ray"))
    try:
        with contextlib.closing(Namespace(folder)) as made:
            yield made
    except NoNamespace as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no network namespace can be made: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def nodes(namespace, files):
    return {n: namespace.node(n, files, {"NODE": n, "MARKERS": namespace.folder}) for n in ("head", "victim")}


def command(files, out, traces="cases.prog"):
    options = ["--backends", f"kernels:{files / 'mine.py'}", "--device", "cpu", "--values", "normal", "--threads", 2]
    return ["run", "--traces", files / traces, *options, "--no-cache", "--out", out]


def verdicts(folder):
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    found = {(r["case"], r["backend"], r["values"]): (r["verdict"], r["reason"], r["ran_as"]) for r in lines}
    assert len(found) == len(lines) == len(read_run(folder).results)
    return found


@pytest.fixture(scope="module")
def local(cli, files, tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    done = cli(*command(files, out), "--jobs", 1, "--no-timing")
    assert done.status == 1, done.stderr
    assert Counter(verdict for verdict, _, _ in verdicts(out).values()) == {"match": 40, "mismatch": 8}
    return out


def test_merged_shards_are_the_local_run(cli, files, local, tmp_path):
    for number in (1, 2):
        done = cli(*command(files, tmp_path / str(number)), "--shard", f"{number}/2", "--no-timing")
        assert len(verdicts(tmp_path / str(number))) == 24, done.stderr
    merged = cli("report", tmp_path / "2", tmp_path / "1", "--out", tmp_path / "all")
    assert (merged.status, merged.stderr) == (0, "")
    assert verdicts(tmp_path / "all") == verdicts(local)
    compared = json.loads(cli("compare", local, tmp_path / "all", "--json").stdout)
    assert (compared["shared"], compared["changes"], compared["differences"]) == (48, [], [])


def stalled(namespace, marker, run):
    path = namespace.folder / marker
    wait_for(lambda: path.exists() or run.poll() is not None, "a kernel to stall")
    assert run.poll() is None, run.communicate()
    return psutil.Process(int(path.read_text()))


def test_a_killed_node_changes_no_verdict(namespace, nodes, files, local, tmp_path):
    run = namespace.difftest(*command(files, tmp_path), "--ray", ADDRESS)
    # The backend's process goes first, as if it had crashed.
    kill([stalled(namespace, "doomed", run), *nodes["victim"].children(recursive=True), nodes["victim"]])
    _, errors = run.communicate(timeout=600)
    assert run.returncode == 1 and errors.count("lost the node") == 1, errors
    assert verdicts(tmp_path) == verdicts(local)
    assert all(result.time_us for result in read_run(tmp_path).results if result.verdict == "match")


def test_ctrl_c_leaves_nothing_on_the_nodes(namespace, nodes, files, tmp_path):
    def ours():
        found = []
        for process in namespace.processes():
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                found += (
                    [line]
                    if any(s in line for s in ("ray::Agent", "difftest.processes", "difftest.worker", "janitor.py"))
                    else []
                )
        return found

    run = namespace.difftest(*command(files, tmp_path, "stuck.prog"), "--ray", ADDRESS)
    stalled(namespace, "stuck", run)
    assert any("ray::Agent" in line for line in ours())
    run.send_signal(signal.SIGINT)
    output, errors = run.communicate(timeout=300)
    assert run.returncode == 130 and "To resume" in output and "Traceback" not in errors, errors
    wait_for(lambda: not ours(), "the agents and workers to end", 60)
    assert not list((namespace.folder / "head").glob("difftest-*"))


def test_an_unreachable_cluster_and_a_missing_extra_are_bad_usage(namespace, tmp_path):
    def refusal(port=9, **options):
        run = namespace.difftest("run", "--ray", f"127.0.0.1:{port}", "--out", tmp_path / "out", **options)
        _, errors = run.communicate(timeout=120)
        assert run.returncode == 2 and not (tmp_path / "out").exists(), errors
        return errors

    assert "no Ray cluster answers at 127.0.0.1:9" in refusal()
    serve = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", 8265]
    with namespace.start(*serve, cwd=tmp_path, stdout=subprocess.PIPE) as dashboard:
        try:
            dashboard.stdout.readline()
            assert "no Ray cluster answers at 127.0.0.1:8265" in refusal(8265)
        finally:
            dashboard.kill()
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError(name='ray')")
    assert "ray extra" in refusal(env={"PYTHONPATH": tmp_path})
