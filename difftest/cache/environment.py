"""What may steer a backend from outside its process, found without starting one."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from difftest.cache.fingerprints import digest, findable, stamp

# Any variable may steer a compiler, or a user's backend. These only name a terminal, a login, a job or a cache.
_INERT = re.compile(
    r"_|PWD|OLDPWD|SHLVL|PS\d|COLUMNS|LINES|DISPLAY|WINDOWID|STY|COLORTERM|LS_COLORS|HOSTNAME|TMPDIR|GPG_TTY|MAIL|"
    r"TORCHINDUCTOR_CACHE_DIR|TRITON_CACHE_DIR|PYTEST_CURRENT_TEST|INVOCATION_ID|JOURNAL_STREAM|"
    r"TERM|TERMINFO|TERMCAP|TMUX|HIST(FILE|SIZE|FILESIZE|CONTROL)|(TERM|TMUX|DIFFTEST_CACHE|SSH|XDG|DBUS|VSCODE|"
    r"ITERM|KITTY|WEZTERM|GNOME|KONSOLE|SLURM|SLURMD|PBS|LSB|GITHUB|RUNNER|ACTIONS|CI|BUILDKITE)_.*"
)
# Those that the compilers, and the libraries under them, are known to read.
_STEERING = re.compile(
    r"(PY)?TORCH.*|(TRITON|INDUCTOR|AOT|ATEN|XLA|JAX|PJRT|TF|ORT|ONNX|ONNXSCRIPT|OMP|GOMP|KMP|MKL|MKLDNN|ONEDNN|DNNL|"
    r"OPENBLAS|CUDA|CUBLAS|CUBLASLT|CUDNN|NVIDIA_TF32|GCC)_.*|CC|CXX|CFLAGS|CXXFLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|"
    r"LD_PRELOAD|GLIBC_TUNABLES"
)
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|AUTH|_KEY$")
_INCLUDE_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_CPU_FACTS = ("model name", "flags", "Features", "CPU implementer", "CPU part")


def _said(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def _folders(variable: str) -> list[str]:
    return [folder for folder in os.environ.get(variable, "").split(os.pathsep) if os.path.isabs(folder)]


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def _compiler_version() -> str:
    return _said(compiler, "--version") if (compiler := _compiler()) else ""


def toolchain() -> str:
    """The C++ compiler that Inductor would use, and the headers that the environment adds."""
    compiler = _compiler()
    headers = [stamp(folder) for variable in _INCLUDE_PATHS for folder in _folders(variable)]
    if compiler is None:
        return digest(headers)
    proper = _said(compiler, "-print-prog-name=cc1plus")
    programs = [stamp(path) for path in (compiler, proper) if os.path.isabs(path)]
    return digest(headers, programs, _compiler_version())


@functools.cache
def gpus() -> str:
    return _said("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")


def _processor() -> list[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return [platform.machine(), str(os.cpu_count()), *sorted({line for line in lines if line.startswith(_CPU_FACTS)})]


def variables() -> dict[str, str]:
    """A hash of each that may matter, so that no value is ever stored."""
    return {name: digest(name, value)[:8] for name, value in sorted(os.environ.items()) if not _INERT.fullmatch(name)}


def steering() -> dict[str, str]:
    """What is known to steer the compilers, for people to read. Which GPU of a kind is used does not."""
    names = [name for name in variables() if _STEERING.fullmatch(name) and name != "CUDA_VISIBLE_DEVICES"]
    found = {name: variables()[name] if _SECRET.search(name) else os.environ[name] for name in names}
    return found | ({"C++ compiler": version.partition("\n")[0]} if (version := _compiler_version()) else {})


def surroundings() -> str:
    """All that could steer a bundled backend from outside Python's packages."""
    paths = {part for name in variables() for part in os.environ[name].split(os.pathsep) if os.path.isfile(part)}
    paths |= {f"{folder}/{name}" for folder in _folders("LD_LIBRARY_PATH") for name, _ in findable(folder)}
    return digest(variables(), list(map(stamp, sorted(paths))), toolchain(), _processor(), gpus())
