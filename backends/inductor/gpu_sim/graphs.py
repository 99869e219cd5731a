"""Dynamo traces the real CPU tensors. From AOTAutograd on, every stage is shown CUDA tensors in their place."""

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dynamo.backends import common
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses.meta_utils import MetaTensorDescriber

from difftest.backend import Declined, summary

from .card import CPU, CUDA
from .library import Library, forms_on

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler")


def _moved(value: Any) -> Any:
    return CUDA if isinstance(value, torch.device | str) and value in (CPU, "cpu") else value


def _relocate(module: fx.GraphModule) -> None:
    """Dynamo has written `x.device` as the CPU."""
    for graph in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.graph.nodes:
            if node.target is not torch.amp._enter_autocast:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _moved)
            elif node.args[2:3] != (False,):
                raise Declined("autocast casts other operators on CUDA than it does in the CPU's reference")
        graph.recompile()


def _on_the_card(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """The inputs' storages, but for the tensors in which Dynamo wraps Python's floats."""
    arguments = [node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder")]
    numbers = {id(value) for value, how in zip(inputs, arguments, strict=False) if how and how.pass_arg_as_tensor}
    tensors = (*inputs, *module.parameters(), *module.buffers())
    return {t.untyped_storage()._cdata for t in tensors if isinstance(t, Tensor) and id(t) not in numbers}


def _require_valid(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Some operators take less on CUDA than on the CPU, as `_scaled_mm` does."""
    try:
        forms_on(CUDA, module, *(each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs))
    except Exception as error:
        if "_meta_registrations" in "".join(frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            raise Declined(f"eager does not take it on CUDA: {summary(error)}") from None


def _in_library(compiler: Callable[..., Any], library: Callable[[], Library]) -> Callable[..., Any]:
    """For a backend such as aot_eager, whose graphs call eager's kernels."""

    def compile_graph(*args: Any) -> Callable[..., Any]:
        compiled = compiler(*args)
        boxed = compiled if getattr(compiled, "_boxed_call", False) else make_boxed_func(compiled)

        def run(*inputs: Any) -> Any:
            with library():
                return boxed(list(inputs))

        return make_boxed_func(run)

    return compiler if isinstance(compiler, SerializableAOTDispatchCompiler) else compile_graph


@contextmanager
def relocating(library: Callable[[], Library]) -> Iterator[None]:
    trace, describe = common.aot_module_simplified, MetaTensorDescriber.describe_tensor

    def trace_for_card(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        storages = _on_the_card(module, inputs)

        def describe_on_card(describer: MetaTensorDescriber, tensor: Tensor, **options: Any) -> Any:
            found = describe(describer, tensor, **options)
            is_moved = tensor.layout == torch.strided and tensor.untyped_storage()._cdata in storages
            return dataclasses.replace(found, device=CUDA) if is_moved else found

        _relocate(module)
        settings |= {name: _in_library(settings[name], library) for name in _COMPILERS}
        try:
            with patch.object(MetaTensorDescriber, "describe_tensor", describe_on_card):
                return trace(module, inputs, **settings)
        except RuntimeError:
            _require_valid(module, inputs)
            raise

    with patch.object(common, "aot_module_simplified", trace_for_card):
        yield
