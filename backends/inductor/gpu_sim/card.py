"""What makes torch believe in an H100, far enough to compile for one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.codecache import CppCodeCache
from torch._inductor.runtime import triton_helpers

from ..nodes import real

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    gcnArchName="",
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)


@functools.cache
def _switch() -> Callable[[bool], object]:
    """It makes torch's C++ take fake CUDA tensors."""
    source = Path(__file__).with_suffix(".cpp").read_text()
    with config.patch({"cpp.simdlen": 1, "cpp_cache_precompile_headers": False}):
        library: Any = CppCodeCache.load_async(source, extra_flags=["-Wl,--no-as-needed", "-lc10"])()
    pretend: Callable[[bool], object] = library.pretend
    return pretend


def _on_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **real(kwargs))


def _always(answer: Any) -> Any:
    return staticmethod(lambda *_, **__: answer)


@contextmanager
def pretending() -> Iterator[None]:
    switch, capability = _switch(), (H100.major, H100.minor)
    replaced: list[tuple[Any, str, Any]] = [
        (torch.cuda, "is_available", _always(False)),
        (torch.cuda, "_lazy_init", _always(None)),
        (torch.cuda, "current_device", _always(0)),
        (torch.cuda, "get_device_properties", _always(H100)),
        (torch.cuda, "get_device_capability", _always(capability)),
        (torch.cuda, "is_bf16_supported", _always(True)),
        (CudaInterface, "current_device", _always(0)),
        (CudaInterface, "get_device_properties", _always(H100)),
        (CudaInterface, "is_bf16_supported", _always(True)),
        (CudaInterface.Worker, "get_device_properties", _always(H100)),
        (CudaInterface.Worker, "current_device", _always(0)),
        (scheduler, "has_triton", _always(True)),
        (triton_helpers, "set_driver_to_gpu", _always(None)),
        (torch.utils._triton, "triton_hash_with_backend", _always("simulated")),
    ]
    with ExitStack() as stack:
        for owner, name, value in replaced:
            stack.enter_context(patch.object(owner, name, value))
        # Inductor makes some real tensors while it compiles.
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(op, functools.partial(_on_cpu, op), "CUDA", allow_override=True)
        # It pads a matrix product if timing that on the card shows a gain.
        stack.enter_context(config.patch(shape_padding=False))
        stack.callback(switch, False)
        switch(True)
        yield
