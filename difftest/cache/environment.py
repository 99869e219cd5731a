"""What may steer a backend from outside its process, found without starting one."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from difftest.cache.fingerprints import digest, stamp

# Any variable may steer a compiler, or a user's backend. These only name a terminal, a login, a job or a cache.
_INERT = re.compile(
    r"_|PWD|OLDPWD|SHLVL|PS\d|COLUMNS|LINES|DISPLAY|WINDOWID|STY|COLORTERM|LS_COLORS|HOSTNAME|TMPDIR|GPG_TTY|MAIL|"
    r"TORCHINDUCTOR_CACHE_DIR|TRITON_CACHE_DIR|PYTEST_CURRENT_TEST|INVOCATION_ID|JOURNAL_STREAM|"
    r"(TERM|TMUX|HIST).*|(DIFFTEST_CACHE|SSH|XDG|DBUS|VSCODE|ITERM|KITTY|WEZTERM|GNOME|KONSOLE|"
    r"SLURM|SLURMD|PBS|LSB|GITHUB|RUNNER|ACTIONS|CI|BUILDKITE)_.*"
)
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


def toolchain() -> str:
    """The C++ compiler that Inductor would use, and the headers that the environment adds."""
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    headers = [stamp(folder).exact for variable in _INCLUDE_PATHS for folder in _folders(variable)]
    if compiler is None:
        return digest(headers)
    proper = _said(compiler, "-print-prog-name=cc1plus")
    programs = [stamp(path).exact for path in (compiler, proper) if os.path.isabs(path)]
    return digest(headers, programs, _said(compiler, "--version"))


@functools.cache
def gpus() -> str:
    return _said("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")


def _processor() -> list[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return [platform.machine(), str(os.cpu_count()), *sorted({line for line in lines if line.startswith(_CPU_FACTS)})]


def surroundings() -> str:
    """A hash, so that no variable's value is ever stored."""
    variables = {name: value for name, value in os.environ.items() if not _INERT.fullmatch(name)}
    named = [stamp(value).exact for _, value in sorted(variables.items()) if os.path.isfile(value)]
    libraries = [stamp(f"{folder}/").exact for folder in _folders("LD_LIBRARY_PATH")]
    return digest(variables, named, libraries, sys.executable, sys.path, toolchain(), _processor(), gpus())
