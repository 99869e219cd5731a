"""Inductor's wrapper runs unchanged. Only what its names stand for is replaced: memory, streams, kernels, libraries."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import extern_kernels

from .kernel import Kernel
from .library import Library
from .memory import bytes_of

_CUDA = SimpleNamespace(_DeviceGuard=lambda _: nullcontext(), set_device=lambda _: None, synchronize=lambda: None)


class _InLibrary:
    """A namespace, such as `torch`, whose functions are called in the stand-in for the library."""

    def __init__(self, target: Any, library: Callable[[], Library]) -> None:
        self._target, self._library = target, library

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if value is torch.cuda:
            return _CUDA
        is_passed = isinstance(value, ModuleType) or (callable(value) and not isinstance(value, type))
        return _InLibrary(value, self._library) if is_passed else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._library():
            return self._target(*args, **kwargs)


def _allocate(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Its bits are all set, which is NaN, so that reading what nothing wrote shows every time."""
    tensor = torch.empty_strided(size, stride, dtype=dtype)
    bytes_of(tensor).fill(1 if dtype == torch.bool else 255)
    return tensor


@contextmanager
def hosting(kernel_of: Callable[[str, str], Kernel], library: Callable[[], Library]) -> Iterator[None]:
    load = PyCodeCache.load_by_key_path

    def load_wrapper(*args: Any, **kwargs: Any) -> ModuleType:
        module = load(*args, **kwargs)
        if hasattr(module, "empty_strided_cuda"):
            names = {"torch": torch, "aten": torch.ops.aten, "extern_kernels": extern_kernels}
            vars(module).update({name: _InLibrary(target, library) for name, target in names.items()})
            vars(module).update(empty_strided_cuda=_allocate, get_raw_stream=lambda _: 0)
        return module

    with (
        patch.object(PyCodeCache, "load_by_key_path", load_wrapper),
        patch.object(AsyncCompile, "triton", lambda _, name, source, **__: kernel_of(name, source)),
        patch.dict(os.environ, TRITON_INTERPRET="0"),  # the kernels must be ones that can be compiled
        patch.object(torch._C, "_cuda_getCurrentRawStream", None, create=True),
    ):
        yield
