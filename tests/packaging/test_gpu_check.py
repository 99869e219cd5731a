"""That the check can fail. `.ci/run` shows that it can pass."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / ".ci" / "gpu_check.py"


def gpu_check(*args, **env):
    return subprocess.run([sys.executable, SCRIPT, *args], env=os.environ | env, capture_output=True, text=True)


def test_a_backend_that_is_installed_but_cannot_start_fails():
    done = gpu_check("--device", "cpu", "--part", "inductor", CXX="/bin/false")
    assert done.returncode == 1, done.stderr
    assert "inductor: fail" in done.stdout and "the backend inductor cannot run" in done.stdout


def test_nothing_passes_without_a_gpu():
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "torch sees no GPU" in done.stdout and "pass" not in done.stdout
