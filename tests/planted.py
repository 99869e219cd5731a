"""torch.compile backends with real faults, used as `compile:planted:NAME`. Each goes wrong only on aten.neg."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import torch

_poisoned = _corrupted = False


def _faulty(fault):
    def backend(graph, example_inputs):
        affected = any("neg" in str(node.target) for node in graph.graph.nodes)

        def run(*inputs):
            if _poisoned:
                raise RuntimeError("CUDA error: device-side assert triggered")
            if _corrupted and not affected:
                ctypes.string_at(0)
            outputs = graph(*inputs)
            return (fault(*outputs, inputs[0]),) if affected else outputs

        return run

    return backend


def _first_time():
    """True once, across processes."""
    marker = Path(os.environ["PLANTED_MARKER"])
    first = not marker.exists()
    marker.touch()
    return first


@_faulty
def wrong(result, x):
    result.view(-1)[-1] += 1
    return result


@_faulty
def segfault(result, x):
    ctypes.string_at(0)


@_faulty
def abort(result, x):
    os.write(2, b"planted: giving up\n")
    os.abort()


@_faulty
def killed(result, x):
    os.kill(os.getpid(), signal.SIGKILL)


@_faulty
def hang(result, x):
    """Holds the interpreter lock, and leaves a child behind, as a stuck compiler would."""
    child = subprocess.Popen(["sleep", "600"])
    if "PLANTED_MARKER" in os.environ:
        Path(os.environ["PLANTED_MARKER"]).write_text(f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(600)


@_faulty
def hang_once(result, x):
    if _first_time():
        time.sleep(600)
    return result


@_faulty
def poison(result, x):
    """On a GPU, a real device-side assert. On the CPU, the same error from every later call in the process."""
    global _poisoned
    if x.is_cuda:
        return x[torch.full(x.shape, 10**6, device=x.device)]
    _poisoned = True
    raise RuntimeError("CUDA error: device-side assert triggered")


@_faulty
def scribble(result, x):
    """As a stray write does, it kills one process at once, and the next only when that runs another program."""
    global _corrupted
    if _first_time():
        ctypes.string_at(0)
    _corrupted = True
    return result


@_faulty
def raises(result, x):
    raise ValueError("<script>alert(1)</script> is no way to negate")


_calls = 0


@_faulty
def flaky(result, x):
    """Wrong on its second call, the first after compiling."""
    global _calls
    _calls += 1
    return result + (_calls == 2)


def zeros(graph, _inputs):
    return lambda *args: [torch.zeros_like(out) for out in graph(*args)]
