"""A precompiled header for Inductor's kernels in which g++ has already instantiated the templates.

GCC puts off instantiating a function template until the end of the translation unit, and writes a precompiled header
before that. So with Inductor's own header, every kernel pays again for all that ATen's inline functions mention, which
is most of its compile time. A plugin, loaded only while the header is built, has GCC do that work there.
"""

import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PREFIX = "torch/csrc/inductor/cpp_prefix.h"
# A kernel needs at most a few symbols of these, yet reading their tables takes the linker longer than all else.
_LIBRARIES = ("torch", "torch_cpu", "torch_python")
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")

# GCC's plugin headers are rarely installed. A GCC that lacks these two functions refuses to load the plugin.
_PLUGIN = """
struct cpp_reader;
void c_register_pragma(const char*, const char*, void (*)(cpp_reader*));
void instantiate_pending_templates(int);
int plugin_is_GPL_compatible;
extern "C" int plugin_init(void*, void*) {
  c_register_pragma("difftest", "instantiate", [](cpp_reader*) { instantiate_pending_templates(0); });
  return 0;
}
"""
_LOAD = "-fplugin=./instantiate.so"
# This function formats the message of a failed TORCH_CHECK. It is never inlined, and dwarfs most kernels.
_FORMATTER = """
#include <c10/util/StringUtil.h>
{template} std::string c10::detail::_str_wrapper<
    const char*, const char*, const char*, const char*, const int&, const char*, const char*>::call(
    const char* const&, const char* const&, const char* const&, const char* const&, const int&,
    const char* const&, const char* const&);
"""
# After the prefix come the headers of the Python binding that ends each kernel's file.
_HEADER = f"""
#include <{PREFIX}>
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cerrno>
#include <sstream>
#pragma difftest instantiate
"""
RECIPE = hashlib.sha256((_PLUGIN + _FORMATTER + _HEADER).encode()).hexdigest()


@dataclass(frozen=True)
class Header:
    path: Path
    link: tuple[str, ...]
    """What to link a kernel with, in place of `replaces`."""
    replaces = tuple(f"-l{name}" for name in _LIBRARIES)


def succeeds(command: Sequence[str | Path], cwd: str | Path) -> bool:
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
    return done.returncode == 0


def loads_plugin(compiler: str, home: Path) -> bool:
    """A yes is remembered on disk, since asking takes two runs of the compiler."""
    with _folder(compiler, (), home) as folder:
        if not (folder / "loads").exists() and _has_plugin(compiler, folder):
            (folder / "loads").touch()
        return (folder / "loads").exists()


def header_for(compiler: str, flags: Sequence[str], home: Path) -> Header | None:
    """Built once for all processes, and again when a file that it includes changes. None if the compiler cannot."""
    with _folder(compiler, flags, home) as folder:
        return _stored(folder) or _built(compiler, flags, folder)


@contextmanager
def _folder(compiler: str, flags: Sequence[str], home: Path) -> Iterator[Path]:
    search = [os.environ.get(name) for name in _SEARCH_PATHS]
    key = [_stamp(shutil.which(compiler) or compiler), flags, search, _PLUGIN, _FORMATTER, _HEADER]
    folder = home / f"difftest-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _stamp(path: str) -> list[str | int]:
    status = os.stat(path)
    return [path, status.st_size, status.st_mtime_ns]


def _stored(folder: Path) -> Header | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_text())
        if all(_stamp(stamp[0]) == stamp for stamp in manifest["files"]):
            return Header(folder / "prefix.h", tuple(manifest["link"]))
    except (OSError, ValueError):
        pass
    return None


def _build(compiler: str, folder: Path, name: str, source: str, *options: str) -> bool:
    (folder / name).write_text(source)
    return succeeds([compiler, *options, name], folder)


def _has_plugin(compiler: str, folder: Path) -> bool:
    built = _build(compiler, folder, "instantiate.cpp", _PLUGIN, "-shared", "-fPIC", "-o", "instantiate.so")
    return built and _build(compiler, folder, "empty.cpp", "", _LOAD, "-fsyntax-only")


def _built(compiler: str, flags: Sequence[str], folder: Path) -> Header | None:
    build = functools.partial(_build, compiler, folder)
    if not _has_plugin(compiler, folder):
        return None
    # Empty libraries with the real ones' names: the loader then finds the real ones, which torch has loaded.
    libraries = [f"lib{name}.so" for name in _LIBRARIES]
    if not all(build("empty.cpp", "", "-shared", "-nostdlib", f"-Wl,-soname,{so}", "-o", so) for so in libraries):
        return None
    link = ["-Wl,--push-state,--no-as-needed", *(str(folder / so) for so in libraries), "-Wl,--pop-state"]
    if build("empty.cpp", "", "-shared", "-fuse-ld=gold", *link, "-o", "empty.so"):
        link.append("-fuse-ld=gold")
    options = (*flags, "-w", _LOAD, "-MD", "-MF", "prefix.d", "-o", "new.gch", "-x", "c++-header")
    with ThreadPoolExecutor(1) as beside:
        formatter = beside.submit(build, "formatter.cpp", _FORMATTER.format(template="template"), *flags, "-c")
        is_built = build("prefix.h", _FORMATTER.format(template="template <>") + _HEADER, *options)
    if formatter.result():
        link.insert(0, str(folder / "formatter.o"))
    else:
        is_built = build("prefix.h", _HEADER, *options)
    if not is_built:
        return None
    (folder / "new.gch").replace(folder / "prefix.h.gch")
    included = re.findall(r"(?:\\ |[^\s\\])+", (folder / "prefix.d").read_text().partition(": ")[2])
    files = [name.replace("\\ ", " ") for name in included] + ["prefix.h.gch", *libraries]
    files += [item for item in link if item.endswith(".o")]
    manifest = {"link": link, "files": [_stamp(str(folder / name)) for name in files]}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return _stored(folder)
