"""Starting one backend: torch's settings, the user's setup files and the adapter."""

import logging
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from difftest.backend.failures import summary
from difftest.backend.passes import HasPasses
from difftest.backend.protocol import Absent, Backend, Target, Unavailable
from difftest.cache.fingerprints import code_digest
from difftest.cache.installation import other_modules
from difftest.registry import registered
from difftest.results.hello import Hello
from difftest.results.verdicts import Phase
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.worker.baseline import Baseline
from difftest.worker.harness import Harness
from difftest.worker.requests import TRIVIAL
from difftest.worker.service import Service

# Under --in-process all backends share a process, and a patch must not be applied twice.
_set_up: dict[str, ModuleType] = {}


def _configure(settings: Settings) -> str:
    """Set torch up alike for every backend, and return the device."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # A setup file or `compile:openvino` may import OpenVINO, which reports home unless this import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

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


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def numeric_settings(device: str) -> dict[str, str | bool | None]:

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


def run_setup(path: str) -> None:
    """As a module, so that torch can pickle the passes that it defines. It may import its neighbours."""
    if path in _set_up:
        return
    sys.path.append(os.path.dirname(path))
    module = _set_up[path] = ModuleType(f"difftest_setup_{len(_set_up)}")
    module.__file__, sys.modules[module.__name__] = path, module
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise Unavailable(f"--setup {path}{f':{line}' if line else ''}: {summary(error)}") from None


def _is_generated(path: str) -> bool:
    return path.startswith(os.environ["TORCHINDUCTOR_CACHE_DIR"] + os.sep)


def open_service(
    spec: BackendSpec, settings: Settings, announce: Callable[[Phase], None]
) -> tuple[Service | None, Hello]:
    """The service, or None with the reason in the greeting."""
    try:
        device = _configure(settings)
        harness = Harness(settings, device, announce)
        for path in spec.setup:
            run_setup(path)
        backend = _open_backend(spec, device, settings.threads)
        harness.backend_started()
        service = (Baseline if spec.label == EAGER else Service)(backend, harness)
        versions = dict(backend.versions())
        hello = Hello(device, hardware(device), versions, numeric_settings(device), sorted(service.features))
        hello.passes = {} if isinstance(backend, HasPasses) else None
        # A user's own backend, options or patch may be broken on purpose. That is a verdict, not a failure to start.
        if settings.warms_up and spec.argument is None and spec.name != EAGER:
            service.warm_up(TRIVIAL, strict=not spec.options and not spec.setup)
        harness.is_disturbed = False  # a new process would be the same
        modules = {name: path for name, path in other_modules().items() if path not in spec.setup}
        hello.other_code = {name: code_digest(path) for name, path in modules.items() if not _is_generated(path)}
    except ModuleNotFoundError as error:
        fix = "install difftest's cpu or cuda extra: pip install '.[cpu]' in its checkout"
        return None, Hello(problem=f"{error.name} is not installed; {fix}", not_installed=True)
    except Unavailable as error:
        is_absent = isinstance(error, Absent) or isinstance(error.__cause__, ModuleNotFoundError)
        return None, Hello(problem=str(error), not_installed=is_absent)
    except Exception as error:
        return None, Hello(problem=summary(error))
    return service, hello
