"""The process-wide settings that change numbers, and that a backend can leave changed."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

State = dict[str, Any]
_C = ctypes.CDLL(None)


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Unlike the public switches, these can be read whichever of torch's two interfaces set them."""
    return (
        lambda: torch._C._get_fp32_precision_getter(backend, op),
        lambda value: torch._C._set_fp32_precision_setter(backend, op, value),
    )


def _autocast(device: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: torch.is_autocast_enabled(device), lambda value: torch.set_autocast_enabled(device, value)


# How to read each, and how to set it.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "flushing of subnormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "rounding mode": (_C.fegetround, _C.fesetround),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "oneDNN": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "f16 reductions": _flag(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16 reductions": _flag(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    **{f"autocast on {device}": _autocast(device) for device in ("cpu", "cuda")},
    **{f"f32 {op} in {on}": _precision(on, op) for on in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")},
}


def current() -> State:
    return {name: read() for name, (read, _) in _SETTINGS.items()}


def change(now: State, wanted: State) -> None:
    for name, value in wanted.items():
        if now[name] != value:
            _SETTINGS[name][1](value)
