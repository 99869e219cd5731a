"""Options, and refusing to run anywhere but where it was asked to."""

import os
import subprocess
import sys

import pytest
import torch

from difftest.backend import Target, Unavailable
from difftest_backends.ort import OnnxRuntime, session


def options_of(**target):
    return session.open_session(session.trivial_model(), session.configure(Target(**target))).get_session_options()


def test_defaults():
    options = options_of(threads=3)
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert options.graph_optimization_level.name == "ORT_ENABLE_ALL"
    assert options_of(variants=frozenset({"noopt"})).graph_optimization_level.name == "ORT_DISABLE_ALL"


def test_options_reach_the_session():
    given = {"graph_optimization_level": "ORT_ENABLE_BASIC", "enable_mem_pattern": "false"}
    options = options_of(options=given | {"session.disable_prepacking": "1"})
    assert options.graph_optimization_level.name == "ORT_ENABLE_BASIC"
    assert not options.enable_mem_pattern
    assert options.get_session_config_entry("session.disable_prepacking") == "1"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_tf32": "1"}, "unknown ONNX Runtime option 'use_tf32'"),
        ({"graph_optimization_level": "most"}, "is one of disable_all, "),
        ({"enable_mem_pattern": "perhaps"}, "is one of 1, true"),
        ({"session.disable_cpu_ep_fallback": "1"}, "Check the options session.disable_cpu_ep_fallback"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(Unavailable, match=words):
        OnnxRuntime(Target(options=options))


def test_cuda_has_tf32_off_and_takes_provider_options():
    settings = session._settings(Target(device="cuda:1", options={"cudnn_conv_algo_search": "HEURISTIC"}))
    assert settings.provider_options == {"device_id": "1", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
class TestWithoutGpu:
    def test_cuda_is_refused(self):
        with pytest.raises(Unavailable, match=r"would run on the CPU.*pip install 'onnxruntime-gpu"):
            OnnxRuntime(Target(device="cuda"))

    def test_a_provider_that_is_listed_but_does_not_load_is_refused(self, monkeypatch):
        # The GPU wheel lists it on any machine.
        listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        monkeypatch.setattr(session.onnxruntime, "get_available_providers", lambda: listed)
        with pytest.raises(Unavailable, match="CUDAExecutionProvider did not load"):
            OnnxRuntime(Target(device="cuda"))


def test_both_wheels_in_one_folder_are_refused(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"both installed.*pip uninstall -y onnxruntime onnxruntime-gpu"):
        OnnxRuntime(Target())


def test_telemetry_is_off_before_the_runtime_is_imported():
    script = """
import os, sys
def watch(event, args):
    if event == "import" and args[0] == "onnxruntime":
        os._exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)
sys.addaudithook(watch)
import difftest_backends.ort
sys.exit(2)
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_nodes_that_another_provider_took_are_named():
    on_cpu = session.configure(Target())
    opened = session.open_session(session.trivial_model(), on_cpu)
    assert session.placed_elsewhere(opened, on_cpu) == []
    assert session.placed_elsewhere(opened, session._settings(Target(device="cuda"))) == ["Neg"]
