"""The adapters' scripts, executed."""

import os
import subprocess
import sys

import pytest
import torch
from lab import investigate

from difftest.backend import Target
from difftest.program import parse_program
from difftest.results.blame import Blame
from difftest_backends.eager import Eager
from difftest_backends.inductor import Inductor
from difftest_backends.kernels import Kernels
from difftest_backends.torch_compile import TorchCompile

RELU = "x = T([64], f32)\ny = aten.neg.default(x)\nr = aten.relu.default(y)\nreturn r"
WITHOUT_DIFFTEST = "import sys\nsys.modules['difftest'] = sys.modules['difftest_backends'] = None"
COMPARE = "x = torch.linspace(-1, 1, 64)\nprint('right' if torch.equal(run([x])[0], x.neg().relu()) else 'wrong')"


def script_of(backend):
    return backend.script(parse_program(RELU), [torch.ones(64)], Blame())


def in_a_process(script, folder, **env):
    path = folder / "elsewhere" / "repro.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([WITHOUT_DIFFTEST, *script.imports, script.body, COMPARE]))
    return subprocess.run([sys.executable, path], cwd=folder, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def is_right(monkeypatch):
    """Runs a script in this process, and undoes its settings."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    threads = torch.get_num_threads()

    def run(script):
        names, x = {}, torch.linspace(-1, 1, 64)
        exec("\n".join([*script.imports, script.body]), names)
        return torch.equal(names["run"]([x])[0], x.neg().relu())

    yield run
    torch.set_num_threads(threads)


def test_inductor_carries_its_variant_options_threads_and_code(tmp_path):
    options = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    backend = Inductor(Target(threads=3, variants=frozenset({"dynamic"}), options=options))
    blame, lab = investigate(backend, RELU)
    script = backend.script(lab.program, lab.inputs(), blame)
    assert "fullgraph=True, dynamic=True" in script.body
    assert script.threads == ["torch.set_num_threads(3)"] and script.threads[0] in script.body
    assert "cpp_fused_neg_relu" in script.files["output_code.py"]
    done = in_a_process(script, tmp_path)
    assert done.stdout == "wrong\n", done.stderr


def test_a_users_backend_is_found_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "scripted_backend.py").write_text("def run(graph, inputs):\n    return lambda x: (x + 1,)\n")
    monkeypatch.syspath_prepend(tmp_path)
    script = script_of(TorchCompile(Target(argument="scripted_backend:run")))
    done = in_a_process(script, tmp_path)
    assert done.stdout == "wrong\n", done.stderr


def test_it_refuses_to_run_eager_instead(is_right, monkeypatch):
    script = script_of(TorchCompile(Target(argument="aot_eager")))
    with torch.compiler.config.patch(force_disable_caches=False):
        assert is_right(script)
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        with pytest.raises(AssertionError, match="is off"):
            is_right(script)


def test_kernels_come_from_the_users_file_as_it_is_now(tmp_path, is_right):
    path = tmp_path / "mine.py"
    path.write_text("import torch\nKERNELS = {torch.ops.aten.relu.default: torch.abs}\n")
    script = script_of(Kernels(Target(argument=str(path))))
    assert not is_right(script)
    path.write_text("import torch\nKERNELS = {torch.ops.aten.relu.default: torch.relu}\n")
    assert is_right(script)


def test_eager(is_right):
    assert is_right(script_of(Eager(Target())))


def test_tf32_is_off_on_cuda():
    body = script_of(Eager(Target(device="cuda"))).body
    assert "torch.backends.cuda.matmul.allow_tf32 = False" in body
    assert "torch.backends.cudnn.allow_tf32 = False" in body
