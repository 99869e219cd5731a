"""A reproducer for a fault in one of torch's decompositions. It calls torch's own, so it passes once that is mended."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from difftest.backend import Script, literal

from ..decompositions import in_core, is_widened
from ..graph import Functional, Layout, Meta, Region, constant, steered
from ..rules.registry import overloads

# The graph's tensors are dense, and these ops depend on that.
_ON_DENSE = frozenset(overloads("as_strided as_strided_scatter view view.dtype _unsafe_view view_as_complex"))
_CORE = "_core_aten_decompositions_post_autograd"


class _Text(str):
    """Stands in the source without quotes."""

    def __repr__(self) -> str:
        return str(self)


def torch_script(functional: Functional, inputs: Sequence[Tensor], op: OpOverload) -> Script:
    """`functional` has `op` whole. The script runs it in eager, but for `op`, which goes through its decomposition."""
    names = {node: _Text(f"v{n}") for n, node in enumerate(functional.graph.nodes)}

    def place(region: Region) -> str:
        strided = "" if region.layout == Layout.of(inputs[region.input]) else f".as_strided{region.layout[:3]}"
        return f"inputs[{region.input}]{strided}"

    lines, leaves = [], {}
    for node, name in names.items():
        if node.op == "placeholder":
            lines.append(f"{name} = {place(node.meta['region'])}{'.clone()' * bool(functional.writes)}")
            if node.meta["region"] in (functional.gradients or ()):
                lines[-1] += ".detach().requires_grad_()"
                leaves[node.meta["region"]] = name
        elif node.op != "output":
            lines.append(f"{name} = {_call(node, names, op)}")
    returned: Any = fx.map_arg(functional.graph.output_node().args, names.__getitem__)
    values, counts, contents = returned[0]
    written = zip(functional.writes, contents, strict=True)
    lines += [f"{place(region)}.copy_({name}{'.detach()' * bool(leaves)})" for region, name in written]
    outputs = [name if count is None else f"{name}[:{count}]" for name, count in zip(values, counts, strict=True)]
    results = f"[{', '.join(map(str, outputs))}]"
    if functional.gradients is not None:
        lines += [
            f"pairs = [(y, g) for y, g in zip({results}, inputs[-{len(outputs)}:]) if y.requires_grad]",
            "torch.autograd.backward([y for y, _ in pairs], [g for _, g in pairs])",
        ]
        results += f" + [{', '.join(f'{leaves[region]}.grad' for region in functional.gradients)}]"
    lines.append(f"return {results}")
    helper = f"{inspect.getsource(steered)}\n\n" * any(node.target is steered for node in names)
    table = _CORE if in_core(op) else "decomposition_table"
    head = f"aten = torch.ops.aten\ndecomposition = {table}{'()' * in_core(op)}[{op}]\n\n\n{helper}def run(inputs):\n"
    imports = ["import torch", *["from torch import Tensor"] * bool(helper), f"from torch._decomp import {table}"]
    return Script(imports, head + "".join(f"    {x}\n" for x in lines))


def _call(node: fx.Node, names: dict[fx.Node, _Text], blamed: OpOverload) -> str:
    target: Any = node.target
    first: Any = node.args[0] if node.args else None
    if target is constant:
        made = f"torch.tensor({literal(first.tolist())}, dtype={first.dtype}, device={str(first.device)!r})"
        return made + f".reshape({list(first.shape)})" * (0 in first.shape)
    if target is steered:
        return f"steered({', '.join(names[source] for source in node.args)})"  # type: ignore[index]
    if target is operator.getitem:
        cast = f".to({node.meta['type'].dtype})" if first.target is blamed and _is_narrow(node) else ""
        return f"{names[first]}[{node.args[1]}]{cast}"

    def operand(source: fx.Node) -> _Text:
        if source is first and target in _ON_DENSE:
            return _Text(f"{names[source]}.clone(memory_format=torch.contiguous_format)")
        return _Text(names[source] + ".float()" * (target is blamed and is_widened(blamed) and _is_narrow(source)))

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    arguments = ", ".join([*map(literal, args), *(f"{key}={literal(value)}" for key, value in kwargs.items())])
    if target is not blamed:
        return f"{target}({arguments})"
    return f"decomposition({arguments})" + (f".to({node.meta['type'].dtype})" if _is_narrow(node) else "")


def _is_narrow(node: fx.Node) -> bool:
    meta = node.meta["type"]
    return isinstance(meta, Meta) and meta.dtype in (torch.float16, torch.bfloat16)
