"""The quick way to build Inductor's kernels, with a small header in place of torch's."""

import ctypes
import shlex
import shutil
import subprocess
import sysconfig

import pytest

from difftest_backends.inductor.build import QuickBuilder
from difftest_backends.inductor.header import PREFIX

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
KERNEL = f'#include <{PREFIX}>\nextern "C" int kernel() {{ return answer<int>(); }}'


class Bench:
    def __init__(self, folder):
        self.folder, self.own_commands, self.count = folder, [], 0
        self.answer(1)

    def answer(self, number):
        header = self.folder / "include" / PREFIX
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(f"#pragma once\ntemplate <class T> T answer() {{ return {number}; }}")

    def build(self, source=KERNEL, compiler="g++"):
        """As a new process would. Returns the library."""
        builder = QuickBuilder(lambda *_: "own.h", lambda line, _: self.own_commands.append(line), self.folder / "home")
        self.count += 1
        path, library = self.folder / "kernel.cpp", self.folder / f"kernel{self.count}.so"
        path.write_text(source)
        flags = ["-shared", "-fPIC", f"-I{self.folder / 'include'}", f"-I{sysconfig.get_path('include')}"]
        rest = ["-include", builder.precompile(PREFIX, "flags"), "-o", str(library)]
        command = [compiler, str(path), *flags, *rest, "-ltorch", "-ltorch_cpu", "-ltorch_python"]
        builder.run(shlex.join(command), str(self.folder))
        return library


@pytest.fixture
def bench(tmp_path):
    (folder := tmp_path / "with a space").mkdir()
    return Bench(folder)


def test_the_header_is_built_once_and_again_after_an_edit_and_errors_are_inductors_own(bench):
    library = bench.build()
    if bench.own_commands and subprocess.run(["g++", "-v"], capture_output=True).stderr.count(b"--enable-plugin") == 0:
        pytest.skip("this g++ loads no plugins")
    (header,) = bench.folder.glob("home/*/prefix.h.gch")
    built = header.stat().st_mtime_ns
    assert ctypes.CDLL(library).kernel() == ctypes.CDLL(bench.build()).kernel() == 1
    assert header.stat().st_mtime_ns == built
    bench.answer(22)
    assert ctypes.CDLL(bench.build()).kernel() == 22
    assert not bench.own_commands
    bench.build("this is not C++")
    (command,) = bench.own_commands
    assert "-include own.h" in command


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_another_compiler_gets_inductors_own_command(bench, compiler):
    bench.build(compiler=compiler)
    (command,) = bench.own_commands
    assert command.startswith(compiler)
    assert command.endswith("-ltorch -ltorch_cpu -ltorch_python")
