"""From a torch function and example tensors to a program."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from difftest.aten import flatten
from difftest.errors import UsageError
from difftest.program import Call, ParseError, Program, Ref, TensorSpec
from difftest.program.operators import operator_name
from difftest.sources.notation import Inexpressible, call_of, spec_of

# Written-out values travel with every request to a worker.
_MOST_VALUES = 2**18
_PLAINER = {
    # This is how a trace says that torch.tensor() made a constant.
    torch.ops.aten.lift_fresh_copy.default: torch.ops.aten.clone.default,
    # Some derivatives are zeros without memory.
    torch.ops.aten._efficientzerotensor.default: torch.ops.aten.zeros.default,
}


def trace(function: Callable[..., Any], examples: Sequence[Tensor], redraw: bool) -> Program:
    """Tensors that the function closes over, such as a module's weights, become inputs after the examples."""
    name = getattr(function, "__name__", type(function).__name__)
    if not all(isinstance(example, Tensor) for example in examples):
        raise UsageError(f"the examples of {name} must be tensors: bind other arguments with a lambda")
    try:
        specs = {f"x{n}": _with_values(example, redraw) for n, example in enumerate(examples)}
        storages = [example.untyped_storage().data_ptr() for example in examples if example.numel()]
        if len(set(storages)) < len(storages):
            raise UsageError(
                f"some examples of {name} share memory: pass their base, and take the views in the function"
            )
        try:
            with torch.no_grad():
                module = make_fx(lambda *tensors: function(*tensors))(*map(_copy, examples))
        except Exception as error:
            raise UsageError(f"{name} cannot be traced: {type(error).__name__}: {error}") from error
        program = program_of(module, specs, redraw)
        if not program.calls:
            raise Inexpressible("it calls no operator")
        if not program.outputs and not any(map(_writes, module.graph.nodes)):
            raise Inexpressible("it returns no tensor, and writes to none")
    except Inexpressible as error:
        raise UsageError(f"{name} cannot be checked: {error}") from None
    return replace(program, name=name)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which decide what `reshape` and its kin call. The function may write to it."""
    storage = tensor.untyped_storage().clone()
    return tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _with_values(tensor: Tensor, redraw: bool) -> TensorSpec:
    if tensor.is_meta:
        raise Inexpressible("it takes a meta tensor, which has no values")
    spec = replace(spec_of(tensor), offset=int(tensor.storage_offset()))
    # Integers and masks are often indices or lengths, whose valid values only the caller knows.
    if not tensor.numel() or (redraw and (tensor.is_floating_point() or tensor.is_complex())):
        return spec
    if tensor.numel() > _MOST_VALUES:
        raise Inexpressible(
            f"a tensor of {tensor.numel():,} elements is too large to pass by value; the limit is {_MOST_VALUES:,}. "
            "Make it smaller or, if it holds floats, give redraw=True"
        )
    return replace(spec, values=tuple(tensor.detach().flatten().tolist()))


def program_of(
    module: fx.GraphModule, given: Mapping[str, TensorSpec], redraw: bool = False, stem: str = ""
) -> Program:
    """A graph from `make_fx`, whose placeholders are the `given` inputs. The other names start with `stem`."""
    inputs, placeholders = dict(given), iter(given)
    calls: list[Call] = []
    names: dict[fx.Node, str] = {}
    constants: dict[str, str] = {}
    outputs: list[str] = []
    for node in module.graph.nodes:
        if node.op == "placeholder":
            names[node] = next(placeholders)
        elif node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if not isinstance(held, Tensor):
                raise Inexpressible(f"a program cannot hold a {type(held).__name__}")
            names[node] = constants.setdefault(node.target, f"{stem}x{len(inputs)}")
            inputs[names[node]] = _with_values(held, redraw and isinstance(held, torch.nn.Parameter))
        elif node.op == "output":
            outputs = [names[item] for item in flatten(node.args[0]) if isinstance(item, fx.Node)]
        elif node.target is operator.getitem:
            names[node] = f"{names[node.args[0]]}_{node.args[1]}"
        elif isinstance(node.target, OpOverload):
            names[node] = f"{stem}t{len(calls)}"
            call = call_of(_operator(node.target), node.args, node.kwargs, lambda source: Ref(names[source]))
            calls.append(replace(call, target=_target(node, names[node])))
        else:
            raise Inexpressible(f"{node.target} is not an ATen operator")
    return Program(tuple(inputs.items()), tuple(calls), tuple(outputs))


def _operator(op: OpOverload) -> OpOverload:
    try:
        operator_name(str(op))
    except ParseError as error:
        raise Inexpressible(error.cause) from None
    return _PLAINER.get(op, op)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _target(node: fx.Node, name: str) -> str | tuple[str, ...] | None:
    result = node.meta.get("val")
    if isinstance(result, list | tuple):
        return tuple(f"{name}_{position}" for position in range(len(result)))
    return name if node.users else None
