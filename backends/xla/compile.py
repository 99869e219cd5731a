"""The third stage: XLA compiles a translated function ahead of time."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np

from difftest.backend import Target, Unavailable, Unsupported

from .graph import Functional
from .translate import argument_types

Options = Mapping[str, Any]

# XLA cannot compile without its expanders and layout passes, so only the passes that rewrite arithmetic are dropped.
_NO_OPTIMISATION = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_allow_excess_precision": False,
    "xla_disable_hlo_passes": "algsimp,constant_folding,simplify-fp-conversions",
}
_NO_OPTIMISATION_ON: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_experimental_ynn_fusion_type": ""},
    "gpu": {"xla_gpu_autotune_level": 0},
}


def start(target: Target) -> jax.Device:
    """Configure JAX and return the device asked for. The first call in a process fixes the thread pool."""
    os.environ["PJRT_NPROC"] = str(target.threads)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    kind, _, index = target.device.partition(":")
    try:
        return jax.devices(kind)[int(index or 0)]
    except (RuntimeError, IndexError) as error:
        raise Unavailable(
            f"JAX has no device {target.device} and would run on {jax.default_backend()} ({error}). "
            "Install its CUDA plugin with: pip install 'jax[cuda13]'; check that JAX_PLATFORMS is not set and that "
            "nvidia-smi shows the GPU; or pass --device cpu"
        ) from error


def compiler_options(target: Target, device: jax.Device) -> Options:
    """The target's options in the types that XLA wants, tried on a trivial program."""
    options: dict[str, Any] = {}
    if "noopt" in target.variants:
        options |= _NO_OPTIMISATION | _NO_OPTIMISATION_ON[device.platform]
    options |= {key: _typed(text) for key, text in target.options.items()}
    if options:
        try:
            with jax.default_device(device):
                jax.jit(lambda x: x).lower(np.float32(0)).compile(compiler_options=options)
        except Exception as error:
            raise Unavailable(f"XLA rejects its options: {str(error).splitlines()[0]}") from error
    return options


def _typed(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def lower(function: Callable[..., Any], functional: Functional, device: jax.Device) -> jax.stages.Lowered:
    """Run the rules. The result's `as_text()` is the StableHLO that XLA is given."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    with refusals(), jax.default_device(device):
        return jax.jit(function, out_shardings=sharding).lower(*argument_types(functional, sharding))


def compile_lowered(lowered: jax.stages.Lowered, options: Options) -> jax.stages.Compiled:
    with refusals():
        return lowered.compile(compiler_options=dict(options) or None)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Tell XLA's and JAX's own "not implemented" apart from their errors."""
    try:
        yield
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, NotImplementedError) or str(error).startswith("UNIMPLEMENTED"):
            raise Unsupported(str(error).partition("\n")[0]) from error
        raise


def executed_as(hlo: str) -> Literal["generated", "library"]:
    """`library` if XLA hands the main work to cuBLAS, cuDNN, Eigen, YNNPACK or the like, and not to its own code."""
    entry = hlo[hlo.find("\nENTRY ") :]
    calls = re.search(r" (custom-call|dot|convolution|fft)\(|__(ynn|xnn|onednn|cudnn)\$?_?fusion", entry)
    return "library" if calls else "generated"
