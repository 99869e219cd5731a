"""In a worker: the modules, libraries and files that its backend has used."""

import os
import sys
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from difftest.cache.fingerprints import package_of
from difftest.cache.kernels import generated_folders
from difftest.results.hello import Footprint

_REACHES_OUT = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "socket.connect"})
# What these start reads only their own packages and the toolchain. An extension's build reads the user's headers.
_TRUSTED = frozenset({"torch", "triton", "jax", "jaxlib", "numpy", "onnxruntime", "difftest", "difftest_backends"})
_UNTRUSTED = "torch.utils.cpp_extension"
_PROBES = frozenset({"platform", "ctypes.util", "uuid"})
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")


def _caller(frame: FrameType | None) -> str:
    """The nearest module that is not just the standard library doing as it is told."""
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name in _PROBES or name.partition(".")[0] not in sys.stdlib_module_names:
            return name
        frame = frame.f_back
    return ""


class Tracker:
    def __init__(self, foreign: bool) -> None:
        """A `foreign` backend may do anything, so its files and processes are watched too, from now on."""
        self.doubt: str | None = None
        self._foreign = foreign
        self._ignored = ("/proc/", "/sys/", "/dev/", "/memfd:", *(f"{folder}/" for folder in generated_folders()))
        self._opened: dict[str, bool] = {}
        self._written: set[str] = set()
        self._modules: set[str] = set()
        self._used: dict[str, bool] = {}
        self._told: set[str] = set()
        if foreign:
            sys.addaudithook(self._heard)

    def _heard(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if isinstance(args[0], str | bytes | os.PathLike):
                self._note_open(os.path.abspath(os.fsdecode(args[0])), args[2], sys._getframe(1))
        elif event in _REACHES_OUT:
            caller = _caller(sys._getframe(1))
            if caller == _UNTRUSTED or not (caller in _PROBES or caller.partition(".")[0] in _TRUSTED):
                self.doubt = f"{caller} {'uses a socket' if event == 'socket.connect' else 'starts other programs'}"

    def _note_open(self, path: str, flags: int, frame: FrameType) -> None:
        if path.endswith(".pyc") and os.path.basename(os.path.dirname(path)) == "__pycache__":
            path = f"{os.path.dirname(os.path.dirname(path))}/{os.path.basename(path).partition('.')[0]}.py"
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(path)
        elif flags & os.O_ACCMODE != os.O_WRONLY and path not in self._written and not os.path.isdir(path):
            # difftest's own data is a case's inputs, which belong to that case's key.
            is_input = not path.endswith(".py") and _caller(frame).startswith("difftest.")
            if not is_input:
                self._opened.setdefault(path, os.path.exists(path))

    def _libraries(self) -> set[str]:
        try:
            lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        except OSError:
            self.doubt = "this system does not list a process's libraries"
            return set()
        rows = (line.split(maxsplit=5) for line in lines if "xp " in line)
        return {row[5].removesuffix(" (deleted)") for row in rows if len(row) == 6 and row[5].startswith("/")}

    def _new_modules(self) -> list[str]:
        modules = sys.modules.copy()
        fresh = [modules[name] for name in modules.keys() - self._modules]
        self._modules.update(modules)
        # A lazy module would load itself if it were asked.
        spaces = [object.__getattribute__(m, "__dict__") for m in fresh if issubclass(type(m), ModuleType)]
        archives = [getattr(space.get("__loader__"), "archive", None) for space in spaces]
        paths = [archive or space.get("__file__") for space, archive in zip(spaces, archives, strict=True)]
        return [path for path in paths if isinstance(path, str) and os.path.isabs(path)]

    def whole(self) -> Footprint:
        libraries = {path for path in self._libraries() if not path.startswith(self._ignored)}
        opened, self._opened = self._opened, {}
        paths = {path: True for path in (*self._new_modules(), *libraries) if path not in self._written} | opened
        used = self._used
        for path, existed in paths.items():
            if not path.startswith(self._ignored):
                used.setdefault(package_of(path) if existed else path, existed)
        # A new file in one of these folders could be found in place of one that was used, or of none.
        searched = {*map(os.path.abspath, sys.path), *map(os.path.dirname, libraries - self._written)}
        used |= {f"{folder}/": False for folder in searched}
        if self._foreign and any(name in sys.modules for name in _SPAWNERS):
            self.doubt = "it starts other programs"
        return Footprint(dict(used), self.doubt)

    def news(self) -> Footprint:
        """What has been used since the last call."""
        fresh = {name: existed for name, existed in self.whole().used.items() if name not in self._told}
        self._told.update(fresh)
        return Footprint(fresh, self.doubt)
