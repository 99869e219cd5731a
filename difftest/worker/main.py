"""A worker process: it starts one backend, then answers the coordinator's calls."""

import faulthandler
import gc
import logging
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from difftest.backend.failures import summary
from difftest.backend.protocol import Backend, Target, Unavailable
from difftest.cache.footprint import Tracker
from difftest.cache.kernels import use_kernel_cache
from difftest.registry import is_bundled, registered
from difftest.results.outcomes import Hello, Poisoned
from difftest.settings import EAGER, BackendSpec, Settings


def _configure(settings: Settings) -> str:
    """Set torch up alike for every backend, and return the device."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    use_kernel_cache()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch

    torch.set_num_threads(settings.threads)
    # The newer fp32_precision switches would break torch.export, which reads these.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if torch.version.cuda is None:
        raise Unavailable(f"torch {torch.__version__} is built without CUDA: install a CUDA build, or use --device cpu")
    if not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu")
    return "cuda"


def _hardware(device: str) -> str:
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def _numeric_settings(device: str) -> dict[str, Any]:
    import torch

    if device == "cpu":
        return {"instruction set": torch.backends.cpu.get_cpu_capability()}
    names = ("allow_tf32", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    found = {f"matmul.{name}": getattr(torch.backends.cuda.matmul, name) for name in names}
    return found | {"cudnn.allow_tf32": torch.backends.cudnn.allow_tf32, "cuda": torch.version.cuda}


def _open_backend(spec: BackendSpec, device: str, threads: int) -> Backend:
    adapter = registered()[spec.name].load()
    if unknown := set(spec.variants) - adapter.variants:
        known = ", ".join(f"{spec.name}+{name}" for name in sorted(adapter.variants)) or "none"
        raise Unavailable(f"there is no variant {min(unknown)!r}; the variants are: {known}")
    argument = spec.located or spec.argument
    backend: Backend = adapter(Target(device, threads, frozenset(spec.variants), argument, spec.options))
    return backend


def open_service(spec: BackendSpec, settings: Settings, announce: Callable[[str], None]) -> tuple[Any, Hello]:
    """The service, or None with the reason in the greeting."""
    try:
        device = _configure(settings)
        tracker = Tracker(foreign=not is_bundled(spec) and not settings.in_process)
        backend = _open_backend(spec, device, settings.threads)
        if not getattr(backend, "cacheable", True):
            tracker.doubt = "its adapter says so"
        hello = Hello(device, _hardware(device), dict(backend.versions()), _numeric_settings(device))
        from difftest.worker.baseline import BaselineService
        from difftest.worker.service import Service

        service = (BaselineService if spec.label == EAGER else Service)(backend, settings, device, announce)
        # A user's own backend or options may be broken on purpose, and that is a verdict, not a failure to start.
        if spec.argument is None and spec.name != EAGER:
            service.warm_up(strict=not spec.options)
        service.tracker, hello.footprint = tracker, tracker.whole()
    except ModuleNotFoundError as error:
        fix = "install difftest's cpu or cuda extra: pip install '.[cpu]' in its checkout"
        return None, Hello(problem=f"{error.name} is not installed; {fix}", not_installed=True)
    except Unavailable as error:
        return None, Hello(problem=str(error), not_installed=isinstance(error.__cause__, ModuleNotFoundError))
    except Exception as error:
        return None, Hello(problem=summary(error))
    return service, hello


def main() -> None:
    serve(int(sys.argv[2]))


def serve(descriptor: int) -> NoReturn:
    faulthandler.enable()
    connection = Connection(descriptor)
    os.set_inheritable(connection.fileno(), False)
    try:
        spec, settings = connection.recv()
        # The libraries' millions of objects would otherwise be scanned again and again.
        gc.disable()
        service, hello = open_service(spec, settings, lambda phase: connection.send(("phase", phase)))
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        connection.send(("answer", hello))
        while True:
            method, args = connection.recv()
            try:
                reply = ("answer", getattr(service, method)(*args))
            except Poisoned as error:
                reply = ("poisoned", str(error))
            except Exception:
                reply = ("fault", traceback.format_exc())
            connection.send(reply)
    except (EOFError, BrokenPipeError):
        os._exit(0)
