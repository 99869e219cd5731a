"""Running Inductor's loops as they were lowered, with eager's kernels in place of scheduling and code generation.

This tells a wrong lowering from wrong code for a right one. Each value is a tensor over the whole of a loop's
iteration space. Whatever has no certain meaning here raises `NotImplementedError`, so that it decides nothing.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import OpsWrapper, V

from difftest.backend import OutOfBounds

from .nodes import real

_MOST_ITERATIONS = 2**24

_AS_IN_TORCH = """abs add bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil
    copysign eq floor fmod ge gt isinf isnan ldexp le logical_and logical_not logical_or logical_xor lt maximum minimum
    mul ne neg nextafter pow reciprocal relu remainder round sign signbit sqrt square sub trunc"""
_TRANSCENDENTAL = """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp exp2 expm1 hypot lgamma log
    log10 log1p log2 rsqrt sigmoid sin sinh tan tanh"""


def _rounded_once(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Eager's own last bit depends on where an element lies in a vector, which is a matter of code generation."""
    is_single = all(operand.dtype == torch.float32 for operand in operands)
    return function(*(operand.double() for operand in operands)).float() if is_single else function(*operands)


_POINTWISE: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _AS_IN_TORCH.split()} | {
    **{name: functools.partial(_rounded_once, getattr(torch, name)) for name in _TRANSCENDENTAL.split()},
    "and_": torch.bitwise_and,
    "or_": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "truediv": torch.true_divide,
    "div_rn": torch.true_divide,
    "floordiv": torch.floor_divide,
    "truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
    "mod": torch.fmod,
    "fma": lambda x, y, z: (x.double() * y.double() + z.double()).to(z.dtype),
    "identity": lambda x: x,
    "where": lambda condition, x, y: torch.where(condition.bool(), x, y),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"max": torch.amax, "min": torch.amin} | {
    name: getattr(torch, name) for name in ("sum", "prod", "any", "argmax", "argmin")
}
_INDEXING: dict[str, Callable[..., Tensor]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *terms: functools.reduce(operator.mul, terms),
    "Max": lambda *terms: functools.reduce(torch.maximum, terms),
    "Min": lambda *terms: functools.reduce(torch.minimum, terms),
    "Pow": torch.pow,
    "FloorDiv": torch.floor_divide,
    "CleanDiv": torch.floor_divide,
    "Mod": torch.remainder,
    "PythonMod": torch.remainder,
    "ModularIndexing": lambda x, divisor, modulus: x // divisor % modulus,
    "Identity": lambda x: x,
}


def _computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _evaluate(expression: Any, symbols: dict[Any, Tensor]) -> Tensor:
    if isinstance(expression, int | sympy.Integer):
        return torch.tensor([int(expression)])
    if expression in symbols:
        return symbols[expression]
    if (function := _INDEXING.get(type(expression).__name__)) is None:
        raise NotImplementedError(f"the index {expression} is not interpreted")
    return function(*(_evaluate(term, symbols) for term in expression.args))


def flattened(tensor: Tensor) -> Tensor:
    """The memory from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span if tensor.numel() else 0], [1])


class Memory:
    """Each buffer as a flat tensor, and the values of the symbolic sizes."""

    def __init__(self, graph: GraphLowering, arguments: Sequence[Any], keeps: bool = True) -> None:
        """Unless it `keeps` the arguments, it takes only their sizes."""
        self.graph = graph
        self.symbols: dict[Any, Tensor] = {}
        self._flat: dict[str, Tensor] = {}
        self.hold(graph.constants if keeps else {})
        for name, value in zip(graph.graph_input_names, arguments, strict=False):
            node: Any = graph.graph_inputs[name]
            if isinstance(value, Tensor) and name in graph.graph_inputs_original:
                self.hold({name: value} if keeps else {})
                layout = graph.graph_inputs_original[name].get_layout()
                pairs = list(zip([*layout.size, *layout.stride], [*value.shape, *value.stride()], strict=True))
            else:
                pairs = [(node, value)]
            self.symbols |= {key: torch.tensor([n]) for key, n in pairs if isinstance(key, sympy.Symbol)}

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        self._flat |= {name: flattened(tensor) for name, tensor in tensors.items()}

    def integers(self, expressions: Sequence[Any]) -> list[int]:
        return [int(_evaluate(expression, self.symbols)) for expression in expressions]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._flat:
            layout = self.graph.get_buffer(name).get_layout()
            if isinstance(layout, ir.MutationLayoutSHOULDREMOVE):
                flat = self[layout.get_buffer().get_name()]
            elif isinstance(layout, ir.NonOwningLayout):
                flat = flattened(self.view(layout.view))
            else:
                size, stride = self.integers(layout.size), self.integers(layout.stride)
                flat = flattened(torch.empty_strided(size, stride, dtype=layout.dtype, device=real(layout.device)))
                flat.fill_(math.nan if flat.is_floating_point() else 113)  # what is never written must show
            self._flat[name] = flat
        return self._flat[name]

    def result(self, node: Any) -> Any:
        """A training graph also returns sizes for its backward pass, and None for gradients that there are not."""
        if isinstance(node, ir.NoneAsConstantBuffer):
            return None
        return self.integers([node.expr])[0] if isinstance(node, ir.ShapeAsConstantBuffer) else self.view(node)

    def view(self, node: Any) -> Tensor:
        flat, layout = self[node.get_name()], node.get_layout()
        if layout.dtype != flat.dtype:
            raise NotImplementedError("a view as another dtype is not interpreted")
        offset = flat.storage_offset() + self.integers([layout.offset])[0]
        return flat.as_strided(self.integers(layout.size), self.integers(layout.stride), offset)


class _Loop:
    """A handler of Inductor's `ops` for one loop nest. Values are on the CPU, wherever the buffers are."""

    def __init__(self, memory: Memory, outer: list[int], reduced: list[int]) -> None:
        self._memory, self._symbols = memory, dict(memory.symbols)
        self._outer, self._shape = outer, outer + reduced
        if math.prod(self._shape) > _MOST_ITERATIONS:
            raise NotImplementedError("the loop is too long to interpret")
        self._mask = torch.tensor([True])
        self.variables = [
            self._bind(torch.arange(size).reshape([size] + [1] * (len(self._shape) - axis - 1)))
            for axis, size in enumerate(self._shape)
        ]

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name not in _POINTWISE:
            raise NotImplementedError(f"ops.{name} is not interpreted")
        return _POINTWISE[name]

    def _bind(self, values: Tensor) -> sympy.Symbol:
        symbol = sympy.Symbol(f"i{len(self._symbols)}", integer=True, nonnegative=True)
        self._symbols[symbol] = values
        return symbol

    def _addresses(self, name: str, index: Any) -> tuple[Tensor, Tensor]:
        where, mask = torch.broadcast_tensors(_evaluate(index, self._symbols), self._mask)
        if (mask & ((where < 0) | (where >= len(self._memory[name])))).any():
            raise OutOfBounds(f"the lowered loops go outside {name}")
        return where * mask, mask

    def constant(self, value: Any, dtype: torch.dtype) -> Tensor:
        exact = torch.tensor([value], dtype=torch.float64 if isinstance(value, float) else None)
        return exact.to(_computed_in(dtype))

    def index_expr(self, index: Any, dtype: torch.dtype) -> Tensor:
        return _evaluate(index, self._symbols).to(_computed_in(dtype))

    value_expr = index_expr

    def to_dtype(self, x: Tensor, dtype: torch.dtype, src_dtype: Any = None, use_compute_types: bool = True) -> Tensor:
        return x.to(dtype).to(_computed_in(dtype))

    def indirect_indexing(self, x: Tensor, size: Any, check: bool = True, wrap_neg: bool = True) -> sympy.Symbol:
        x = x.long()
        return self._bind(torch.where(x < 0, x + _evaluate(size, self._symbols), x) if wrap_neg else x)

    def masked(self, mask: Tensor, body: Callable[[], Any], other: Any) -> Tensor:
        outer, self._mask = self._mask, self._mask & mask.bool()
        value = OpsWrapper._unwrap(body())
        self._mask = outer
        return torch.where(mask.bool(), value, self.constant(other, value.dtype))

    def load(self, name: str, index: Any) -> Tensor:
        flat = self._memory[name]
        return flat.cpu()[self._addresses(name, index)[0]].to(_computed_in(flat.dtype))

    def store(self, name: str, index: Any, value: Tensor, mode: str | None = None) -> None:
        if mode not in (None, "atomic_add"):
            raise NotImplementedError(f"the store mode {mode} is not interpreted")
        flat = self._memory[name]
        parts = [*self._addresses(name, index), value]
        where, mask, value, _ = torch.broadcast_tensors(*parts, torch.empty(()).expand(self._shape))
        flat.index_put_([where[mask].to(flat.device)], value[mask].to(flat), accumulate=mode is not None)

    store_reduction = store

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, kind: str, value: Any) -> Any:
        def rows(tensor: Tensor) -> Tensor:
            return tensor.expand(self._shape).reshape(*self._outer, -1)

        def kept(tensor: Tensor) -> Tensor:
            shape = self._outer + [1] * (len(self._shape) - len(self._outer))
            return tensor.reshape(shape).to(_computed_in(dtype))

        if kind in ("argmax", "argmin") and isinstance(value, tuple):
            values, indices = map(rows, value)
            return kept(indices.gather(-1, _REDUCTIONS[kind](values, -1, keepdim=True)))
        if kind == "welford_reduce":
            values = rows(value).double()
            mean = values.mean(-1, keepdim=True)
            return kept(mean), kept((values - mean).square().sum(-1)), kept(torch.full_like(mean, values.shape[-1]))
        if kind not in _REDUCTIONS:
            raise NotImplementedError(f"the reduction {kind} is not interpreted")
        return kept(_REDUCTIONS[kind](rows(value), -1))


def _run(memory: Memory, step: Any) -> None:
    if isinstance(step, ir.NopKernel):
        return
    if not isinstance(step, ir.ComputedBuffer) or not isinstance(step.data, ir.Pointwise | ir.Reduction):
        raise NotImplementedError(f"{type(getattr(step, 'data', step)).__name__} is not interpreted")
    outer, reduced = memory.integers(step.data.get_pointwise_size()), memory.integers(step.get_reduction_size())
    if 0 not in outer:
        loop: Any = _Loop(memory, outer, reduced)
        variables = [loop.variables[: len(outer)], loop.variables[len(outer) :]]
        with V.set_ops_handler(loop):
            step.get_store_function()(*variables[: 2 if step.get_reduction_type() else 1])


def _call(graph: GraphLowering, arguments: list[Any]) -> list[Any]:
    with V.set_graph_handler(graph):
        memory = Memory(graph, arguments)
        for step in graph.operations:
            _run(memory, step)
        return [memory.result(output) for output in graph.graph_outputs]


class PartialMemory(Memory):
    """It runs the loops of a buffer that it lacks, when that is first read."""

    def __getitem__(self, name: str) -> Tensor:
        self.hold({name: self.graph.constants[name]} if name in self.graph.constants else {})
        if name not in self._flat:
            buffer = self.graph.get_buffer(name)
            if name in self.graph.mutated_buffers or not isinstance(buffer, ir.ComputedBuffer):
                raise NotImplementedError(f"{name} is not known")
            super().__getitem__(name)
            try:
                _run(self, buffer)
            except Exception:
                del self._flat[name]
                raise
        return self._flat[name]


def loops_of(memory: PartialMemory, box: ir.IRNode) -> Tensor:
    """The value of what one node was lowered to."""
    shape = memory.integers(box.get_size())
    loop: Any = _Loop(memory, shape, [])
    with V.set_ops_handler(loop):
        value: Tensor = OpsWrapper._unwrap(box.make_loader()(loop.variables))
    return value.expand(shape or [1]).reshape(shape)


@contextmanager
def interpreting() -> Iterator[None]:
    """What Inductor compiles in this block is interpreted when it is called."""

    def module(graph: GraphLowering) -> SimpleNamespace:
        vars(graph)["scheduler"] = SimpleNamespace(nodes=[])  # Inductor's statistics go through them
        return SimpleNamespace(call=lambda arguments: _call(graph, arguments))

    with patch.object(GraphLowering, "compile_to_module", module):
        yield
