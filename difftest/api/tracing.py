"""From a torch function and example tensors to a program."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from difftest.aten import SHORT_NAMES, flatten
from difftest.errors import UsageError
from difftest.program import Call, ParseError, Program, Ref, Symbol, TensorSpec, Value
from difftest.program.model import dense_strides
from difftest.program.operators import operator_name

# Written-out values travel with every request to a worker.
_MOST_VALUES = 2**18


def trace(function: Callable[..., Any], examples: Sequence[Tensor], redraw: bool) -> Program:
    """Tensors that the function closes over, such as a module's weights, become inputs after the examples."""
    name = getattr(function, "__name__", type(function).__name__)
    if not all(isinstance(example, Tensor) for example in examples):
        raise UsageError(f"the examples of {name} must be tensors: bind other arguments with a lambda")
    specs = [_spec(example, redraw) for example in examples]
    storages = [example.untyped_storage().data_ptr() for example in examples if example.numel()]
    if len(set(storages)) < len(storages):
        raise UsageError(f"some examples of {name} share memory: pass their base, and take the views in the function")
    try:
        with torch.no_grad():
            module = make_fx(lambda *tensors: function(*tensors))(*map(_copy, examples))
    except Exception as error:
        raise UsageError(f"{name} cannot be traced: {type(error).__name__}: {error}") from error
    try:
        return _program(module, specs, redraw, name)
    except ParseError as error:
        raise UsageError(f"{name} cannot be checked: {error}") from None


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which decide what `reshape` and its kin call. The function may write to it."""
    storage = tensor.untyped_storage().clone()
    return tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _spec(tensor: Tensor, redraw: bool) -> TensorSpec:
    if tensor.layout != torch.strided or tensor.dtype not in SHORT_NAMES or tensor.is_meta:
        raise UsageError(f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device} cannot be an input")
    if tensor.is_conj() or tensor.is_neg():
        raise UsageError("a lazily conjugated or negated tensor cannot be an input: pass its clone")
    # Integers and masks are often indices or lengths, whose valid values only the caller knows.
    is_drawn = not tensor.numel() or (redraw and (tensor.is_floating_point() or tensor.is_complex()))
    if not is_drawn and tensor.numel() > _MOST_VALUES:
        raise UsageError(
            f"a tensor of {tensor.numel():,} elements is too large to pass by value; the limit is {_MOST_VALUES:,}. "
            "Make it smaller or, if it holds floats, give redraw=True"
        )
    shape = tuple(tensor.shape)
    stride = None if tensor.stride() == dense_strides(shape) else tuple(tensor.stride())
    values = None if is_drawn else tuple(tensor.detach().flatten().tolist())
    return TensorSpec(shape, SHORT_NAMES[tensor.dtype], stride, int(tensor.storage_offset()), values)


def _program(module: fx.GraphModule, specs: Sequence[TensorSpec], redraw: bool, name: str) -> Program:
    inputs: dict[str, TensorSpec] = {}
    calls: list[Call] = []
    names: dict[fx.Node, str] = {}
    constants: dict[str, str] = {}
    outputs: list[str] = []

    def value(item: Any) -> Value:
        if isinstance(item, fx.Node):
            return Ref(names[item])
        if isinstance(item, list | tuple):
            return tuple(map(value, item))
        if isinstance(item, torch.dtype) and item in SHORT_NAMES:
            return Symbol(SHORT_NAMES[item])
        if isinstance(item, torch.layout | torch.memory_format):
            return Symbol(str(item))
        if isinstance(item, torch.device):
            return item.type
        if item is None or isinstance(item, bool | int | float | complex | str):
            return item
        raise ParseError(f"a program cannot hold the argument {item!r}")

    for node in module.graph.nodes:
        if node.op == "placeholder":
            names[node] = f"x{len(inputs)}"
            inputs[names[node]] = specs[len(inputs)]
        elif node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            if not isinstance(held, Tensor):
                raise ParseError(f"a program cannot hold a {type(held).__name__}")
            names[node] = constants.setdefault(node.target, f"x{len(inputs)}")
            inputs[names[node]] = _spec(held, redraw and isinstance(held, torch.nn.Parameter))
        elif node.op == "output":
            outputs = [names[item] for item in flatten(node.args[0]) if isinstance(item, fx.Node)]
        elif node.target is operator.getitem:
            names[node] = f"{names[node.args[0]]}_{node.args[1]}"
        elif isinstance(node.target, OpOverload):
            names[node] = f"t{len(calls)}"
            # This is how a trace says that torch.tensor() made a constant.
            op = torch.ops.aten.clone.default if node.target is torch.ops.aten.lift_fresh_copy.default else node.target
            kwargs = tuple((key, value(item)) for key, item in node.kwargs.items())
            calls.append(Call(operator_name(str(op)), tuple(map(value, node.args)), kwargs, _target(node, names[node])))
        else:
            raise ParseError(f"{node.target} is not an ATen operator")
    if not calls:
        raise ParseError("it calls no operator")
    if not outputs and not any(map(_writes, names)):
        raise ParseError("it returns no tensor, and writes to none")
    return Program(tuple(inputs.items()), tuple(calls), tuple(outputs), name)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _target(node: fx.Node, name: str) -> str | tuple[str, ...] | None:
    result = node.meta.get("val")
    if isinstance(result, list | tuple):
        return tuple(f"{name}_{position}" for position in range(len(result)))
    return name if node.users else None
