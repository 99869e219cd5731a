"""Building Inductor's C++ kernels sooner, from the same source with the same flags.

This hooks two private functions. Where torch lacks them, or the quick way fails for any reason, Inductor's own command
runs, so an error that is reported is always that command's.
"""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa

from .header import PREFIX, header_for, succeeds

_PLACEHOLDER = "difftest-deferred-header-"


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
                    return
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


def _skip_probe() -> None:
    """Inductor compiles a program to learn whether libtorch was built for the CPU's vectors. Torch can just say so."""
    found = cpu_vec_isa.x86_isa_checker()
    widest = next((name for name in ("avx512", "avx2") if name in found), None)
    if config.cpp.vec_isa_ok is None and torch.backends.cpu.get_cpu_capability().lower() == widest:
        config.cpp.vec_isa_ok = True


@functools.cache
def build_quickly() -> None:
    """For the rest of this process."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(AttributeError):
        _skip_probe()
    with contextlib.suppress(AttributeError):
        builder = QuickBuilder(codecache._precompile_header, cpp_builder.run_compile_cmd, Path(codecache._HEADER_DIR))
        cpp_builder.run_compile_cmd = builder.run
        codecache._precompile_header = builder.precompile  # type: ignore[assignment]
