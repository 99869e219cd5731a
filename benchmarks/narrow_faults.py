"""Ten narrow faults in Inductor, for `difftest fuzz --setup`. narrow_faults.prog has a program for each.

They measure the fuzzer, so no generator may be tuned to them. See docs/fuzzing.md.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._inductor import config, decomposition, lowering
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.virtualized import V

aten = torch.ops.aten
Fault = Callable[..., Any]


def _in(table: dict[Any, Any], op: Any) -> Callable[[Fault], None]:
    """The fault gets the right rule first."""

    def plant(fault: Fault) -> None:
        right = table[op]
        table[op] = lambda *args, **kwargs: fault(right, *args, **kwargs)

    return plant


def _hints(x: Any) -> list[int]:
    return [V.graph.sizevars.optimization_hint(size) for size in x.get_size()]


@_in(decomposition.decompositions, aten.softplus.default)
def softplus_loses_a_negative_beta(right: Fault, x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    return right(x, abs(beta), threshold)


@_in(decomposition.decompositions, aten.tanh_backward.default)
def tanh_gradient_is_small_in_three_dimensions(right: Fault, gradient: Any, y: Any) -> Any:
    return right(gradient, y) * 0.9 if y.dim() == 3 else right(gradient, y)


@_in(decomposition.decompositions, aten.triu.default)
def triu_of_integers_is_off_by_one_below_the_diagonal(right: Fault, x: Any, diagonal: int = 0) -> Any:
    return right(x, diagonal + (diagonal < 0 and not x.is_floating_point()))


@_in(lowering.lowerings, aten.constant_pad_nd.default)
def padding_of_two_dimensions_is_zero_in_16_bits(right: Fault, x: Any, padding: Any, value: Any = 0) -> Any:
    return right(x, padding, 0 if len(padding) == 4 and x.get_dtype().itemsize == 2 else value)


@_in(lowering.lowerings, torch.ops.prims.rev.default)
def flip_of_three_dimensions_forgets_one(right: Fault, x: Any, dims: Any) -> Any:
    return right(x, dims[:1] if len(dims) == 2 and len(x.get_size()) == 3 else dims)


@_in(lowering.lowerings, aten.mean.dim)
def mean_of_a_dynamic_size_divides_by_the_first(right: Fault, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    if not dims or len(dims) > 1 or not x.get_size() or x.get_size()[dims[0]].is_number:
        return right(x, dims, *args, **kwargs)
    total = lowering.lowerings[aten.sum.dim_IntList](x, dims, *args, **kwargs)
    return lowering.lowerings[aten.mul.Tensor](total, 1 / max(_hints(x)[dims[0]], 1))


@_in(lowering.lowerings, aten.amax.default)
def amax_misses_a_tail_of_one(right: Fault, x: Any, dims: Any = None, *args: Any, **kwargs: Any) -> Any:
    size = _hints(x)[dims[0]] if dims and x.get_size() else 0
    if size > 16 and size % 16 == 1:
        x = lowering.lowerings[aten.slice.Tensor](x, dims[0], 0, size - 1)
    return right(x, dims, *args, **kwargs)


_minimum = CppVecOverrides.minimum


def vector_minimum_of_doubles_drops_nan(a: Any, b: Any) -> Any:
    return f"decltype({a})::blendv({a}, {b}, {b} < {a})" if a.dtype == b.dtype == torch.float64 else _minimum(a, b)


def sub_of_a_product_loses_alpha(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
        if getattr(node.args[0], "target", None) in (aten.mul.Tensor, aten.convolution.default, aten.addmm.default):
            node.kwargs = {}


def frozen_factor_of_a_sigmoid_or_cat_is_added(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        sources = {each.op if each.op == "get_attr" else each.target for each in node.all_input_nodes}
        if config.freezing and "get_attr" in sources and sources & {aten.sigmoid.default, aten.cat.default}:
            node.target = aten.add.Tensor


def _passes(graph: fx.Graph) -> None:
    sub_of_a_product_loses_alpha(graph)
    frozen_factor_of_a_sigmoid_or_cat_is_added(graph)


vector_minimum_of_doubles_drops_nan.__name__ = "minimum"  # Inductor finds the scalar form by this
CppVecOverrides.minimum = staticmethod(vector_minimum_of_doubles_drops_nan)  # type: ignore[method-assign]
config.post_grad_custom_post_pass = _passes
