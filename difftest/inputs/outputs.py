"""Naming each result, so that every output of a program is one value that its operator defines."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from difftest.aten.attention import CUDA_FORWARD
from difftest.aten.shapes import Shapes, Step
from difftest.aten.tables import Arguments, Table
from difftest.program import Program, Ref

# Each rule says, result by result, whether the operator promises anything about it.
_defined: Table[Callable[[Arguments], Sequence[bool]]] = Table()


@_defined("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(a: Arguments) -> Sequence[bool]:
    """The last three results are scratch space for the same device's backward kernel; fast paths leave them empty."""
    return [True, False, False, False]


@_defined("_cudnn_rnn")
def _cudnn_rnn(a: Arguments) -> Sequence[bool]:
    """The reserve and the weight buffer have cuDNN's private layout."""
    return [True, True, True, False, False]


@_defined("cudnn_batch_norm")
def _cudnn_batch_norm(a: Arguments) -> Sequence[bool]:
    """The reserve has cuDNN's private layout."""
    return [True, a.training, a.training, False]


@_defined("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(a: Arguments) -> Sequence[bool]:
    """Outside training nothing reads the saved statistics: they are empty on CPU and filled on CUDA."""
    training = getattr(a, "training", False)
    return [True, training, training]


@_defined("nll_loss_forward nll_loss2d_forward")
def _nll_loss(a: Arguments) -> Sequence[bool]:
    """The total weight serves the mean alone; without a reduction, kernels differ in whether they fill it."""
    return [True, a.reduction != 0]


@_defined(CUDA_FORWARD.keys)
def _attention(a: Arguments) -> Sequence[bool]:
    """The logsumexp is filled only on request. The rest, such as the generator's state, is for the backward kernel."""
    return [True, getattr(a, "compute_log_sumexp", True), *[False] * (7 if hasattr(a, "return_debug_mask") else 2)]


def _wanted(step: Step, count: int) -> list[bool]:
    rule = _defined.get(step.op)
    # A gradient that the mask turns off is None from some kernels and a tensor from others.
    mask = rule(step.arguments) if rule else getattr(step.arguments, "output_mask", None)
    wanted = [bool(flag) for flag in mask] if mask is not None and len(mask) == count else [True] * count
    if step.result is not None:
        wanted = [flag and value is not None for flag, value in zip(wanted, step.result, strict=True)]
    return wanted


def name_results(program: Program, shapes: Shapes) -> Program:
    """Unpack results that are tuples or lists, and return only the parts that are defined."""
    parts: dict[str, tuple[str, ...]] = {}
    undefined: set[str] = set()
    calls = []
    for step in shapes.steps:
        call = step.call.map_leaves(lambda leaf: _spread(leaf, parts))
        returns = step.op._schema.returns
        count = len(step.result) if isinstance(step.result, tuple | list) else len(returns) * (len(returns) > 1)
        is_list = len(returns) == 1 and isinstance(returns[0].type, torch.ListType) and step.result is not None
        if isinstance(call.target, str) and (count or is_list or not returns):
            parts[call.target] = tuple(program.fresh_name(f"{call.target}_{n}") for n in range(count))
            call = replace(call, target=parts[call.target])
        if count and call.names:
            undefined |= {name for name, wanted in zip(call.names, _wanted(step, count), strict=True) if not wanted}
        calls.append(call)
    outputs = [part for name in program.outputs for part in parts.get(name, (name,)) if part not in undefined]
    return replace(program, calls=tuple(calls), outputs=tuple(outputs))


def _spread(leaf: Any, parts: dict[str, tuple[str, ...]]) -> Any:
    return tuple(map(Ref, parts[leaf.name])) if isinstance(leaf, Ref) and leaf.name in parts else leaf
