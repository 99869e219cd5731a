"""Eager's CPU kernels, standing in for its CUDA ones: their results get the dtypes and strides that CUDA's have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from difftest.backend import Declined, is_view, summary

from ..nodes import real
from .card import CUDA

# As cuDNN does. The CPU's kernels keep some of their sums in 16 bits.
_SUM_IN_F32 = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)


def forms_on(device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any] | None:
    """The results as fake tensors, were the arguments on that device. None if that takes their values."""

    def fake(tensor: Tensor) -> Tensor:
        whole = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=device)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    try:
        with _disable_current_modes(), FakeTensorMode(), enable_python_dispatcher(), torch.no_grad():
            args, kwargs = tree_map_only(Tensor, fake, (args, kwargs))
            return tree_leaves(function(*args, **kwargs))
    except _NEEDS_VALUES:
        return None


def _shaped(tensor: Tensor, form: Tensor) -> Tensor:
    """A result whose shape depends on the device is scratch space, or is empty on one of them."""
    made = torch.empty_strided(form.shape, form.stride(), dtype=form.dtype)
    return made.copy_(tensor) if tensor.shape == form.shape else made.zero_()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def as_from_cpu(outputs: Sequence[Any], on_card: Sequence[Any], here: Sequence[Any]) -> list[Any]:
    """Where eager itself gives another dtype or shape on CUDA, and the output has that, it gets the CPU's."""
    found = list(outputs)
    for n, (output, theirs, ours) in enumerate(zip(outputs, on_card, here, strict=False)):
        if isinstance(output, Tensor) and _form(output)[:2] == _form(theirs)[:2] != _form(ours)[:2]:
            found[n] = _shaped(output.detach(), ours)
    return found


class Library(TorchDispatchMode):
    def __init__(self, used: Callable[[], None]) -> None:
        super().__init__()
        self._used = used

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(op):
            return op(*args, **kwargs)
        self._used()
        forms = None if op._schema.is_mutable else forms_on(CUDA, op, *args, **kwargs)
        if op in _SUM_IN_F32:
            args = tree_map_only(Tensor, lambda x: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x, args)
        try:
            result = op(*real(args), **real(kwargs))
        except RuntimeError as error:
            raise Declined(f"the CPU's {op} cannot stand in for CUDA's: {summary(error)}") from None
        if forms is None:
            return result
        leaves, tree = tree_flatten(result)
        for n, (leaf, form) in enumerate(zip(leaves, forms, strict=True)):
            if isinstance(leaf, Tensor) and isinstance(form, Tensor) and _form(leaf) != _form(form):
                leaves[n] = _shaped(leaf, form)
        return tree_unflatten(leaves, tree)
