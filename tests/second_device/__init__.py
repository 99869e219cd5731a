"""A device other than the CPU on any machine, for tests that nothing mixes devices.

Its tensors live in the host's memory and use the CPU's kernels. As on CUDA, a call raises if it has tensors or a
generator of both devices, NumPy cannot read its tensors, and `torch.Generator(DEVICE)` draws numbers of its own.

    def _adds():
        return (torch.ones(2, device=second_device.DEVICE) + 1).tolist()

    def test_adds():
        assert second_device.run(_adds) == [2, 2]
"""

import functools
import hashlib
import inspect
import multiprocessing
import os
import runpy
import subprocess
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

DEVICE = "second"
_SOURCE = Path(__file__).with_name("device.cpp")


def _library():
    """It is compiled once, and kept beside the kernels that the tests share."""
    root = Path(torch.__file__).parent
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{root} {torch.__version__}".encode()).hexdigest()[:16]
    path = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", tempfile.gettempdir()), f"second_device_{digest}.so")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([os.environ.get("CXX", "c++"), _SOURCE, *flags, "-o", path.with_suffix(".part")], check=True)
            path.with_suffix(".part").rename(path)
    return path


def start():
    """Give this process the device, for good. It becomes torch's accelerator, so a test calls `run` instead."""
    torch.ops.load_library(_library())
    torch.utils.rename_privateuse1_backend(DEVICE)
    module = types.ModuleType(DEVICE)
    # Without a generator of their own, calls on the device draw from the CPU's, which torch seeds and restores.
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=0: torch.get_rng_state(),
        set_rng_state=lambda state, device=0: torch.set_rng_state(state),
    )
    torch._register_device_module(DEVICE, module)
    torch.set_num_threads(1)


def mixed_calls():
    """How many calls of this process have mixed devices, even if their exceptions were caught."""
    return torch.ops.second_device.mixed_calls()


def run(function, *args):
    """Call a top-level function of a test file in a process that has the device. Fails if any call mixed devices."""
    return _process().submit(_call, inspect.getfile(function), function.__name__, args).result()


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=start)


_read = functools.cache(runpy.run_path)


def _call(path, name, args):
    before = mixed_calls()
    result = _read(path)[name](*args)
    assert mixed_calls() == before, "a call mixed devices, and its exception was caught"
    return result
