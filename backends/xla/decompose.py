"""The first stage: from a program to a functional graph of operators that have rules.

The program runs on fake tensors, which have eager's shapes, dtypes and strides but no values to leak into the result.
"""

import logging
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.backend import (
    Declined,
    Program,
    bind,
    flatten,
    foreach_forms,
    functional,
    is_slip,
    is_view,
    single_calls,
    to_graph,
    written,
)

from .decompositions import OURS, SHAPES, Padded, from_torch
from .graph import Functional, Layout, Meta, Region, constant, steered
from .memory import Memory
from .rules import DERIVATIVES, RULES
from .rules.registry import overloads

aten = torch.ops.aten
_FOREACH = foreach_forms()
_BY_STRIDES = frozenset(overloads("as_strided as_strided_"))
# Autograd gives their other floating results no gradient.
_ONLY_FIRST = frozenset(
    overloads(
        """
        native_layer_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats
        _native_batch_norm_legit_no_training _fused_rms_norm _weight_norm_interface log_sigmoid_forward
        nll_loss_forward nll_loss2d_forward multilabel_margin_loss_forward _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        """
    )
)

# Fake tensors log a traceback for each error that they also raise.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


def decompose(
    program: Program, inputs: Sequence[Tensor], device: str, whole: Collection[OpOverload] = ()
) -> Functional:
    """Raise `Declined` if some call has neither a rule nor a decomposition. Only constants' values are read.

    The operators in `whole` are not decomposed, which gives a graph that only eager can run.
    """
    module = to_graph(program, device)
    _return_numbers_as_tensors(module)
    layouts = [Layout.of(tensor) for tensor in inputs[: len(program.inputs)]]
    gradients = [Region(n, layouts[n]) for n in program.gradients] if program.mode == "train" else None
    tracer = _Tracer(whole, gradients)
    try:
        with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
            fakes = [torch.empty(at.span, dtype=at.dtype, device=device).as_strided(*at[:3]) for at in layouts]
            for index, fake in enumerate(fakes):
                tracer.memory.add_input(index, fake, index in program.gradients)
            with tracer:
                outputs = flatten(module.forward(*fakes))
            tracer.finish(outputs)
    except Exception as error:
        if isinstance(error, Declined) or is_slip(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Declined(f"difftest could not decompose {tracer.current or 'the program'} for XLA: {cause}") from error
    for node in tracer.memory.graph.find_nodes(op="placeholder"):
        region = node.meta["region"]
        if program.inputs[region.input][1].constant and region not in (gradients or ()):
            _freeze(node, region.within(inputs).clone())
    return tracer.functional(device)


def _freeze(placeholder: fx.Node, value: Tensor) -> None:
    with placeholder.graph.inserting_after(placeholder):
        node = placeholder.graph.call_function(constant, (value,))
    node.meta["type"] = placeholder.meta["type"]
    placeholder.replace_all_uses_with(node)
    placeholder.graph.erase_node(placeholder)


def _return_numbers_as_tensors(module: fx.GraphModule) -> None:
    """A number that no call reads can stay on the device, in the dtype that Python would hold it in."""
    for node in module.graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        if all(user.op == "output" for user in node.users):
            node.target = _as_number
            module.recompile()


def _as_number(x: Tensor) -> Tensor:
    inexact = x.is_floating_point() or x.is_complex()
    dtype = (
        x.dtype if x.dtype == torch.bool else torch.promote_types(x.dtype, torch.float64 if inexact else torch.int64)
    )
    return x[(0,) * x.ndim].to(dtype, copy=True)


class _Tracer(TorchDispatchMode):
    def __init__(self, whole: Collection[OpOverload], gradients: list[Region] | None) -> None:
        super().__init__()
        self._gradients, self._trains = gradients, gradients is not None
        self._writes: list[Region] = []
        self.memory = Memory()
        self.current: OpOverload | None = None
        self._padded: dict[int, Padded] = {}
        self._only_views = True
        self._whole = whole
        self._expanded: dict[OpOverload, bool] = {}

    def finish(self, outputs: Sequence[Any]) -> None:
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Declined("an output of the program is not a tensor")
        read, graph = self.memory.read, self.memory.graph
        values = [read(output) for output in outputs]
        counts = [read(self._padded[id(output)].count) if id(output) in self._padded else None for output in outputs]
        writes = self.memory.input_writes()
        graph.output((values, counts, [node for _, node in writes]))
        self._writes = [region for region, _ in writes]
        for node in reversed(graph.nodes):
            if node.op != "output" and not node.users and not node.meta.get("is_leaf"):
                graph.erase_node(node)

    def functional(self, device: str) -> Functional:
        graph, only_views = self.memory.graph, self._only_views and not self._trains
        reads = [node.meta["region"] for node in graph.nodes if node.op == "placeholder"]
        return Functional(graph, reads, self._writes, device, only_views, self._expanded, self._gradients)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        if any(id(leaf) in self._padded for leaf in tree_leaves((args, kwargs))):
            raise Declined(f"{op} takes a tensor whose shape depends on data, and XLA's shapes are static")
        outer, self.current = self.current, self.current or op
        result = self._as_autograd(op, args, kwargs) if self._trains else self._call(op, args, kwargs)
        self.current = outer
        return result

    def _as_autograd(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call through which gradients flow only where they do in eager."""
        if op is aten.detach.default and isinstance(args[0], FakeTensor):
            (x,) = args
            alias = x.new_empty(x.untyped_storage().nbytes() // x.element_size()).as_strided(*Layout.of(x)[:3])
            self.memory.detach(alias, x)
            return alias
        if op is aten.detach_.default:
            raise Declined("the program detaches a tensor in place, which JAX cannot differentiate")
        before = aten.alias(args[0]) if op in _BY_STRIDES else None
        result = self._call(op, args, kwargs)
        if before is not None and self.memory.escapes(result, before):
            raise Declined(f"{op} reaches outside a view, where eager drops the gradient and JAX does not")
        for tensor in result[1:] if op in _ONLY_FIRST else ():
            if isinstance(tensor, Tensor):
                self.memory.redefine(tensor, self.memory.stopped(self._node(tensor)))
        return result

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            result = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
            self.memory.define(result, self._node(args[0]))
            return result
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self._only_views &= is_view(op)
        if op in self._whole:
            return self._record(op, args, kwargs)
        if op in _FOREACH:
            results = [self._call(*call) for call in single_calls(op, bind(op, args, kwargs))]
            return results if op._schema.returns else None
        if op in OURS:
            given = bind(op, args, kwargs)
            with self:
                result = OURS[op](*given.values())
            if result is not NotImplemented:
                is_plain = not isinstance(result, Padded) and not written(op, given)
                self._expanded[op] = is_plain and self._expanded.get(op, True)
            if isinstance(result, Padded):
                self._padded[id(result.rows)] = result
                return result.rows
            if result is not NotImplemented:
                return result
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if op in RULES and op is not aten.as_strided.default:  # that rule takes a storage, which `Memory` supplies
            return self._record(op, args, kwargs)
        composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
        if op.is_view and not composite:  # its strides say all there is to say
            return op(*args, **kwargs)
        if not op.is_view and (decomposition := from_torch(op)) is not None:
            return self._expand(op, decomposition, args, kwargs)
        if composite:
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        raise self._no_rule(op)

    def _no_rule(self, op: OpOverload) -> Declined:
        needed = "" if op is self.current else f", which {self.current} needs"
        return Declined(f"difftest has no XLA rule for {op}{needed}")

    def _node(self, tensor: Tensor) -> fx.Node:
        if isinstance(tensor, FakeTensor):
            return self.memory.read(tensor)
        return self.memory.emit(constant, [tensor], _type(tensor))

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = SHAPES[op](bind(op, args, kwargs)) if op in SHAPES else op(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self._node, (args, kwargs))
        self._define(result, self.memory.emit(op, args, _type(result), kwargs))
        return result

    def _define(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.memory.define(result, node)
        elif isinstance(result, Sequence):
            for position, part in enumerate(result):
                self._define(part, self.memory.emit(operator.getitem, [node, position], _type(part)))

    def _expand(self, op: OpOverload, decomposition: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """The values come from the decomposition, but dtypes, strides and aliasing stay the operator's own."""
        result = op(*args, **kwargs)
        path = None
        if self._trains and op in DERIVATIVES:
            operands, keywords = tree_map_only(Tensor, self._node, (args, kwargs))
            path = self.memory.emit(op, operands, _type(result), keywords)
        with self:
            computed = decomposition(*args, **kwargs)
        if computed is NotImplemented:
            raise self._no_rule(op)
        self._expanded.setdefault(op, True)
        for position, (tensor, value) in enumerate(zip(flatten(result), flatten(computed), strict=True)):
            if tensor is not None:
                if tensor.shape != value.shape:
                    raise Declined(f"torch's decomposition of {op} gives the wrong shape")
                node = self.memory.converted(self._node(value), tensor.dtype)
                if path is not None:
                    meta = _type(tensor)
                    part = path if tensor is result else self.memory.emit(operator.getitem, [path, position], meta)
                    node = self.memory.emit(steered, [node, part], meta)
                self.memory.define(tensor, node)
        return result

    def _mutate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An in-place or out= call is its functional twin followed by a write."""
        twin = functional(op)
        if twin is None:
            raise self._no_rule(op)
        given = bind(op, args, kwargs)
        targets = [given[p.name] for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]
        positional = [given[p.name] for p in twin._schema.arguments if not p.kwarg_only]
        keywords = {p.name: kwargs[p.name] for p in twin._schema.arguments if p.kwarg_only and p.name in kwargs}
        if op.overloadpacket in (aten.cumsum_, aten.cumprod_) or ("out" in given and given.get("dtype", 0) is None):
            keywords["dtype"] = keywords.get("dtype") or targets[0].dtype  # they accumulate in the target's dtype
        results = flatten(self._call(twin, positional, keywords))
        if any(id(result) in self._padded for result in results):
            raise Declined(f"{op} writes a result whose shape depends on data, and XLA's shapes are static")
        values = [self._node(result) for result in results]
        for target, result, value in zip(flatten(targets), results, values, strict=True):
            if target.shape != result.shape:
                target.resize_(result.shape)
            self.memory.write(target, value)
        return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)


def _type(result: Any) -> Any:
    if isinstance(result, Tensor):
        return Meta(tuple(result.shape), result.dtype)
    return [_type(part) for part in result] if isinstance(result, Sequence) else None
