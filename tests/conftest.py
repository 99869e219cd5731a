import gc
import getpass
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# Spinning threads would take the cores from the other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# By default, the collector would walk the libraries' millions of objects again and again.
gc.set_threshold(50_000)
TESTS = Path(__file__).parent
# Compiled kernels are shared by all tests, and by later runs of them.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["DIFFTEST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def triton_compiles():
    """The `kernels` adapter switches its whole process to Triton's interpreter."""
    yield
    os.environ.pop("TRITON_INTERPRET", None)


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path | None

    @property
    def results(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        lines = (self.out / "results.jsonl").read_text().splitlines()
        return [json.loads(line, parse_constant=refuse) for line in lines]

    def worst(self):
        """The worst result of each (program name or op, backend)."""
        from difftest.results import VERDICTS

        ordered = sorted(self.results, key=lambda result: VERDICTS.index(result["verdict"]))
        return {(result["name"] or result["op"], result["backend"]): result for result in ordered}


class Command:
    """The real command, in a process of its own."""

    def __init__(self, folders):
        self._folders = folders

    def options(self, args, env):
        """Unless `env` names a cache, the command gets an empty one, and so really runs its programs."""
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "DIFFTEST_CACHE_DIR": str(self._folders.mktemp("cache"))}
        environment = os.environ | own | {key: str(value) for key, value in (env or {}).items()}
        return {"args": [sys.executable, "-m", "difftest", *map(str, args)], "env": environment, "text": True}

    def __call__(self, *args, env=None, cwd=None, out=None):
        done = subprocess.run(**self.options(args, env), capture_output=True, cwd=cwd or self._folders.mktemp("cwd"))
        return Finished(done.returncode, done.stdout, done.stderr, out)

    def start(self, *args, env=None):
        return subprocess.Popen(**self.options(args, env), stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def file(self, text, name="programs.prog"):
        path = self._folders.mktemp("traces") / name
        path.write_text(text)
        return path

    def run(self, traces, *args, out=None, env=None):
        """`traces` is a path, or the text of programs."""
        out = out or self._folders.mktemp("run")
        path = traces if isinstance(traces, Path) else self.file(traces)
        return self("run", "--traces", path, "--device", "cpu", "--out", out, *args, env=env, out=out)


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    return Command(tmp_path_factory)
