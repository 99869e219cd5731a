"""Seeing every ATen call without changing which calls are made.

A `TorchDispatchMode` would change them: while one is active, ATen takes the paths that it keeps for tensor subclasses,
and `svdvals`, `eigvalsh` and the gradient of `prod` give other bits. So the tap is a kernel on a dispatch key
that torch leaves free, just above the devices' kernels. The key is thread-local state, which autograd hands on to its
own threads.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext
from torch._ops import OpOverload

from difftest.aten.interpret import tensors_in
from difftest.errors import UsageError
from difftest.sources.notation import obstacle

Listener = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]
"""Makes the call, and returns its result."""

_KEY_NAME = "Fake"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
# They compute nothing, and making a Parameter or another subclass needs their results never to have been in Python.
_UNSEEN = ("aten::detach", "aten::alias", "aten::lift_fresh")
_tapped = set(_UNSEEN)
_listener: Listener | None = None


def listen(listener: Listener) -> Callable[[], None]:
    """Pass it the calls of this thread, and of threads started from now on. Returns what ends that."""
    global _listener
    if _listener is not None:
        raise UsageError("a capture is already running in this process")
    _install()
    _tap_new_operators(len(sys.modules), len(torch.library._defs))
    _listener, profiler = listener, threading.getprofile()

    def join(*_: Any) -> None:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
        sys.setprofile(profiler)

    def stop() -> None:
        _forget()
        if threading.getprofile() is join:
            threading.setprofile(profiler)

    threading.setprofile(join)
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    return stop


def _forget() -> None:
    global _listener
    _listener = None
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, False)


@functools.cache
def _library(namespace: str) -> Any:
    """Registrations last as long as their library. torch.library's would end before a script's exit handlers."""
    return torch._C._dispatch_library("IMPL", namespace, "")


@functools.cache
def _install() -> None:
    """Nothing that is registered here has an effect in a thread without the key."""
    if torch._C._dispatch_has_backend_fallback(_KEY):
        raise UsageError(f"cannot capture: the dispatch key {_KEY_NAME} is taken in this process")
    # One Python fallback would be simpler than a kernel for each operator, but torch cannot call it on fake tensors.
    _library("_").fallback(_KEY_NAME, torch.library.fallthrough_kernel, False)
    # Operators such as cond are dispatched in Python, and know no fallbacks.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_KEY)
    # Below a compiled function, Dynamo would try to compile the recorder too.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    os.register_at_fork(after_in_child=_forget)


@functools.lru_cache(maxsize=1)
def _tap_new_operators(modules: int, definitions: int) -> None:
    """Runs again when either number changes, since operators come with imports and with torch.library."""
    for name in set(torch._C._dispatch_get_all_op_names()) - _tapped:
        _tapped.add(name)
        _library(name.partition("::")[0]).impl(name, _KEY_NAME, functools.partial(_kernel, name), False)


def _kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    listener = _listener if CompileContext.try_get() is None else None
    if listener is not None:
        _tap_new_operators(len(sys.modules), len(torch.library._defs))
    with torch._C.DisableTorchFunction():
        if listener is not None and _is_composite(op) and all(map(_is_plain, tensors_in(args))):
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_KEYS):
            return op(*args, **kwargs) if listener is None else listener(op, args, kwargs)


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    """Whether its only kernel calls other operators. Such a call gets this far where autograd is off altogether."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = ("CPU", "CUDA", "XPU", "MPS", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not any(map(has, own))


def _is_plain(tensor: Tensor) -> bool:
    return not tensor.is_meta and obstacle(tensor) is None
