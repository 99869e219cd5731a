"""Stamps, footprints, the database and the kernels' folder, on real files and processes but without torch."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from difftest.backend import Unsupported
from difftest.backend.failures import outcome_of
from difftest.cache.database import Cache
from difftest.cache.environment import surroundings
from difftest.cache.fingerprints import code_digest, findable, stamp
from difftest.results.combining import is_lasting
from difftest.results.outcomes import InternalFault, Outcome

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and ELF libraries")


def python(source, folder, **env):
    options = {"cwd": folder, "env": os.environ | {key: str(value) for key, value in env.items()}, "text": True}
    return subprocess.run([sys.executable, "-c", source], stdout=subprocess.PIPE, check=True, **options).stdout


def library(path):
    compiler = os.environ.get("CXX", "g++")
    subprocess.run(
        [compiler, "-shared", "-nostdlib", "-xc++", "-", "-o", path], input=b"int f() {return 1;}", check=True
    )


def test_a_stamp_sees_an_edit_that_keeps_size_and_time(tmp_path):
    header = tmp_path / "include" / "vec.h"
    header.parent.mkdir()
    header.write_text("a")
    before, status = stamp(str(tmp_path)), header.stat()
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "x.pyc").touch()
    assert stamp(str(tmp_path)) == before
    time.sleep(0.02)  # the file system's clock is coarse
    header.write_text("b")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp(str(tmp_path)) != before


def test_a_search_path_changes_with_a_new_module_but_not_with_a_report(tmp_path):
    before = findable(str(tmp_path))
    (tmp_path / "reports").mkdir()
    assert findable(str(tmp_path)) == before
    (tmp_path / "numpy.py").touch()
    assert findable(str(tmp_path)) != before


def test_the_hash_of_code_follows_its_content_and_not_its_place(tmp_path):
    def package(name, text):
        (tmp_path / name / ".libs").mkdir(parents=True)
        (tmp_path / name / ".libs" / "lib.so").write_text(text)
        (tmp_path / name / f"{name}.log").touch()
        return code_digest(str(tmp_path / name))

    assert package("one", "a") == package("two", "a") != package("three", "b")


def test_any_variable_counts_unless_it_is_known_not_to(monkeypatch, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f"#!/bin/sh\ncat {tmp_path}/version\n")
    compiler.chmod(0o755)
    seen = [surroundings()]
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    assert surroundings() == seen[0]
    for name, value in (("XLA_FLAGS", "--x"), ("MY_TILE_SIZE", "8"), ("CXX", str(compiler))):
        monkeypatch.setenv(name, value)
        seen.append(surroundings())
    (tmp_path / "version").write_text("15.1")
    assert len({*seen, surroundings()}) == 5


@pytest.mark.parametrize(
    ("outcome", "lasts"),
    [
        (Outcome("mismatch", "off"), True),
        (Outcome("mismatch", "off", flaky=True), False),
        (outcome_of(Unsupported("no kernel for this memory_format"), "compiling"), True),
        (Outcome("crash", "segfault"), False),
        (Outcome("timeout", "slow"), False),
        (InternalFault("KeyError").outcome, False),
        (outcome_of(MemoryError(), "running"), False),
        (outcome_of(RuntimeError("error: No space left on device"), "compiling"), False),
    ],
)
def test_what_lasts(outcome, lasts):
    assert is_lasting(outcome) is lasts


def test_processes_share_the_database(tmp_path):
    source = """
import os, pathlib
from difftest.cache.database import Cache
cache = Cache(pathlib.Path())
for n in range(50):
    cache.put({f"{os.environ['WHO']} {n}": n})
assert cache.problem is None, cache.problem
"""
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda who: python(source, tmp_path, WHO=who), "abc"))
    with closing(Cache(tmp_path)) as cache:
        assert [cache.get(f"{who} 49") for who in "abc"] == [49] * 3


def test_a_damaged_database_is_replaced_and_an_unwritable_one_is_done_without(tmp_path):
    with closing(Cache(tmp_path)) as cache:
        path = cache.path
    path.write_bytes(os.urandom(9000))
    for folder, kept in ((tmp_path, 1), (path / "below a file", None)):
        with closing(Cache(folder)) as cache:
            cache.put({"key": 1})
            cache.trim(2**20)
            assert (cache.get("key"), cache.problem is None) == (kept, kept is not None)


def test_the_results_used_longest_ago_go_first(tmp_path):
    with closing(Cache(tmp_path)) as cache:
        for n in range(100):
            cache.put({str(n): os.urandom(2000).hex()})
        cache.get("0")
        cache.trim(100_000)
        assert cache.path.stat().st_size <= 100_000
        assert [cache.get(key) is not None for key in ("0", "1", "99")] == [True, False, True]


@pytest.fixture
def apart(tmp_path):
    """An environment whose caches no other test uses."""
    names = ("TMPDIR", "DIFFTEST_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    for name in names:
        (tmp_path / name).mkdir()
    return {name: tmp_path / name for name in names}


USE = "import os\nfrom difftest.cache.kernels import *\nuse_kernel_cache()\n"
WHERE = USE + "print(os.environ['TORCHINDUCTOR_CACHE_DIR'], end='')"


@linux
def test_kernels_are_kept_apart_by_headers_and_a_truncated_one_is_removed(tmp_path, apart):
    (tmp_path / "headers").mkdir()
    env = apart | {"CPATH": tmp_path / "headers"}
    folder = tmp_path / python(WHERE, tmp_path, **env) / "ab"
    folder.mkdir()
    library(folder / "whole.so")
    (folder / "cut.so").write_bytes((folder / "whole.so").read_bytes()[:-100])
    assert python(WHERE, tmp_path, **env) == str(folder.parent)
    assert os.listdir(folder) == ["whole.so"]
    (tmp_path / "headers" / "vector").touch()
    assert python(WHERE, tmp_path, **env) != str(folder.parent)


def test_trimming_and_clearing_spare_other_work_and_kernels_in_use(cli, tmp_path, apart):
    theirs = apart["TORCHINDUCTOR_CACHE_DIR"] / "theirs.so"
    theirs.touch()
    folder = tmp_path / python(WHERE, tmp_path, **apart)
    for age, name in enumerate(("old", "new")):
        (folder / name).write_bytes(bytes(2**20))
        os.utime(folder / name, (age, age))
    Cache(apart["DIFFTEST_CACHE_DIR"]).close()
    assert python(USE + "print(trim_kernels(1))", tmp_path, **apart) == "False\n"
    python("from difftest.cache.kernels import *\ntrim_kernels(2**20)", tmp_path, **apart)
    assert os.listdir(folder) == ["new"]
    assert "1.0 MiB" in cli("cache", env=apart).stdout
    assert cli("cache", "--clear", env=apart).status == 0
    assert (theirs.exists(), folder.exists(), os.listdir(apart["DIFFTEST_CACHE_DIR"])) == (True, False, [])
    assert cli("cache", env=apart | {"DIFFTEST_CACHE_SIZE": "big"}).status == 2
