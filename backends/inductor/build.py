"""How Inductor's C++ kernels are built: the stock way, or sooner, from the same source with the same flags.

The quick way hooks private functions. Where torch lacks them, or it fails for any reason, Inductor's own command
runs, so an error that is reported is always that command's.
"""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import sympy
import torch
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa

from .header import PREFIX, RECIPE, header_for, loads_plugin, succeeds
from .simplifying import quickened

_SIMPLIFY = quickened(sympy.simplify)
_PLACEHOLDER = "difftest-deferred-header-"


def _mark(source: str | Path) -> Path:
    """It lies beside a kernel that was built the quick way, so that later runs know too."""
    return Path(source).with_suffix(".quick")


def compile_flags(command: Sequence[str]) -> tuple[str, ...]:
    """Of Inductor's command `COMPILER SOURCE FLAG...`, the flags that say how to compile."""
    words, flags = iter(command[2:]), []
    for word in words:
        if word in ("-o", "-include"):
            next(words)
        elif word != "-shared" and not word.startswith(("-l", "-L", "-Wl,")):
            flags.append(word)
    return tuple(flags)


class QuickBuilder:
    """Stands in for Inductor's `_precompile_header` and `run_compile_cmd`."""

    def __init__(self, precompile: Callable[..., str], run: Callable[[str, str], None], home: Path) -> None:
        self._precompile, self._run = precompile, run
        self._header = functools.cache(lambda compiler, flags: header_for(compiler, flags, home))
        self._placeholders: dict[str, str] = {}
        self._own_headers: dict[str, Callable[[], str]] = {}

    def precompile(self, header: str, command: str, **options: Any) -> str:
        """Inductor's own header takes seconds to build, so that waits until a command needs it."""
        if header != PREFIX:
            return self._precompile(header, command, **options)
        name = self._placeholders.setdefault(command, f"{_PLACEHOLDER}{len(self._placeholders)}")
        self._own_headers[name] = functools.partial(self._precompile, header, command, **options)
        return name

    def run(self, cmd_line: str, cwd: str) -> None:
        if _PLACEHOLDER in cmd_line:
            command = shlex.split(cmd_line)
            place = next(n for n, word in enumerate(command) if word in self._own_headers)
            with contextlib.suppress(OSError):
                if self._built(command, place, cwd):
                    _mark(command[1]).touch()
                    return
                _mark(command[1]).unlink(missing_ok=True)
            command[place] = self._own_headers[command[place]]()
            cmd_line = shlex.join(command)
        self._run(cmd_line, cwd)

    def _built(self, command: list[str], place: int, cwd: str) -> bool:
        if "-shared" not in command or "-c" in command or not command[1].endswith(".cpp"):
            return False
        header = self._header(command[0], compile_flags(command))
        if header is None or not set(header.replaces) <= set(command):
            return False
        quick = [*command[:place], str(header.path), *command[place + 1 :]]
        first = min(map(quick.index, header.replaces))
        rest = [word for word in quick[first:] if word not in header.replaces]
        return succeeds([*quick[:first], *header.link, *rest], cwd)


def _has_widest_vectors() -> bool:
    """Inductor compiles a program to learn whether libtorch was built for the CPU's vectors. Torch can just say so."""
    found = cpu_vec_isa.x86_isa_checker()
    widest = next((name for name in ("avx512", "avx2") if name in found), None)
    return torch.backends.cpu.get_cpu_capability().lower() == widest


def _quick_builder() -> QuickBuilder | None:
    try:
        home = Path(codecache._HEADER_DIR)
        if sys.platform == "linux" and loads_plugin(cpp_builder.get_cpp_compiler(), home):
            return QuickBuilder(codecache._precompile_header, cpp_builder.run_compile_cmd, home)
    except (AttributeError, OSError, RuntimeError):  # the last is for no compiler at all, which CUDA may not need
        pass
    return None


class Build:
    """One way to build kernels. Backends can share a process, so each calls `use` before it may compile."""

    _current: ClassVar["Build | None"] = None
    _hooks: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()

    def __init__(self, quick: bool) -> None:
        self._hooks.close()
        Build._current = None
        self._builder = _quick_builder() if quick else None
        self.name = "quick" if self._builder else "stock"
        self.sources: list[Path] = []
        """The kernels that were asked for since the list was last emptied, whether built or found in the cache."""

    def use(self) -> None:
        if Build._current is self:
            return
        self._hooks.close()
        Build._current = self
        self._hooks.enter_context(patch.object(codecache, "write", functools.partial(self._write, codecache.write)))
        if self._builder:
            self._hooks.enter_context(patch.object(cpp_builder, "run_compile_cmd", self._builder.run))
            self._hooks.enter_context(patch.object(codecache, "_precompile_header", self._builder.precompile))
            self._hooks.enter_context(patch.object(sympy, "simplify", _SIMPLIFY))
            if not torch.cuda.is_available():  # it hashes all of Triton, for the keys of a GPU's tunings
                self._hooks.enter_context(patch.object(codecache, "triton_key", lambda: None, create=True))
            with contextlib.suppress(AttributeError):
                if config.cpp.vec_isa_ok is None and _has_widest_vectors():
                    self._hooks.enter_context(config.patch({"cpp.vec_isa_ok": True}))
                    self._hooks.callback(cpu_vec_isa.valid_vec_isa_list.cache_clear)

    def _write(
        self, write: Callable[..., tuple[str, str]], content: Any, extension: str, extra: str = "", *a: Any, **k: Any
    ) -> tuple[str, str]:
        """A kernel's key in Inductor's caches also names the build, or one build would load the other's kernels."""
        if extension != "main.cpp":
            return write(content, extension, extra, *a, **k)
        key, path = write(content, extension, f"{extra} {RECIPE if self._builder else self.name}", *a, **k)
        self.sources.append(Path(path))
        return key, path

    def fell_back(self) -> bool:
        """Whether any of `sources` was built in the other way. It empties the list."""
        sources, self.sources = self.sources, []
        return self._builder is not None and not all(_mark(source).exists() for source in sources)
