"""Finding the elements that depend on more than rounding, whose allowance noisy runs cannot measure.

One more run puts NaN wherever a value is random, uninitialised, undefined or near an overflow, and sees where it ends.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import attention, bind, flatten, traits
from difftest.aten.dtypes import promoted
from difftest.aten.interpret import written_tensors
from difftest.aten.tables import Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.bounds import elementwise, overwrites
from difftest.oracle.exemptions import TWO_WRITES
from difftest.oracle.reference.compute import reference
from difftest.oracle.reference.noisy_runs import NoisyRuns, Unmeasurable, address, made_by, moves, operands_of
from difftest.oracle.rules.latitude import is_unconstrained
from difftest.program import Call, Program, Ref
from difftest.sources.notation import spec_of

# A score that a mask has made -inf, or hugely negative, is an ordinary operand of these.
_TAKES_MASKS = Trait("add sub mul div eq isinf isneginf exp *softmax _scaled_dot_product_*")
# Every kernel of these gives NaN wherever a NaN is among the terms.
_CARRIES_NAN = Trait(
    "mm bmm mv dot addmm baddbmm sum mean var var_mean _softmax _log_softmax native_layer_norm native_group_norm"
)
# They write to part of a tensor, or all of it, without reading what was there.
_REPLACES = Trait("copy fill zero where masked_fill")
# The sign of a computed zero need not be the reference's.
_READS_SIGNS = Trait("signbit copysign atan2 angle")


def spoilt(runs: NoisyRuns) -> list[Tensor]:
    """For each tensor of a run, a mask."""
    marks = _Marks(runs)
    return [marks.of(tensor, runs.dtype(exact)) for tensor, exact in zip(runs.run(marks.step), runs.exact, strict=True)]


def _largest(dtype: torch.dtype) -> float:
    """Up to here a value fits, and so does a product of two inside a call."""
    return float(min(torch.finfo(dtype).max, torch.finfo(promoted(dtype, torch.float32)).max ** 0.5 / 2**10))


class _Marks:
    def __init__(self, runs: NoisyRuns) -> None:
        self._runs = runs
        self._whole: dict[int, Tensor] = {}
        """The spoilt storages that cannot hold NaN, each kept alive by a tensor."""

    def of(self, tensor: Tensor, dtype: torch.dtype, takes_masks: bool = False) -> Tensor:
        if not is_inexact(tensor.dtype):
            return torch.full_like(tensor, address(tensor) in self._whole, dtype=torch.bool)
        return ~((tensor if takes_masks and not tensor.is_complex() else tensor.abs()) <= _largest(dtype))

    def step(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (dtypes := self._runs.operand_dtypes(index)) is None:
            return op(*args, **kwargs)
        arguments, operands = bind(op, args, kwargs), operands_of(args, kwargs)
        takes_masks = moves(op) or op in _TAKES_MASKS
        marks = [self.of(tensor, dtype, takes_masks) for tensor, dtype in zip(operands, dtypes, strict=True)]
        for tensor, mark in zip(operands, marks, strict=True) if op in attention.CUDA_BACKWARD else ():
            if tensor is arguments["logsumexp"]:  # nothing depends on the infinities that pad it
                mark[:, :, arguments["query"].shape[2] :] = False
        marked = [(tensor, mark) for tensor, mark in zip(operands, marks, strict=True) if mark.any()]
        had_infinity = takes_masks and any(tensor.isinf().any() for tensor in operands)
        is_open = is_unconstrained(op, arguments) or self._is_undefined(index, op, args, kwargs)
        is_open |= op in _READS_SIGNS and not all(tensor.all() for tensor in operands)
        result = self._runs.called(index, op, args, kwargs)
        if (marked or is_open) and isinstance(result, int | float):
            raise Unmeasurable("a number that is read from a tensor depends on more than rounding")
        made = made_by(result, written_tensors(op, arguments), args, kwargs)
        is_floating = all(is_inexact(t.dtype) for t in (*made, *(tensor for tensor, _ in marked)))
        is_mapped = elementwise.is_elementwise(op) and op not in _REPLACES
        only_nan = all(tensor[mark].isnan().all() for tensor, mark in marked) if not is_mapped else False
        carries = op in _CARRIES_NAN and arguments.get("alpha") != 0 and arguments.get("beta") != 0
        is_followed = is_floating and (is_mapped or (only_nan and (carries or moves(op))))
        for tensor in made:
            if not is_inexact(tensor.dtype):
                if marked or is_open:
                    self._whole[address(tensor.zero_())] = tensor
            elif is_open or (marked and not is_followed):
                tensor.fill_(math.nan)
            elif is_mapped:
                for _, mark in marked:
                    tensor.masked_fill_(mark, math.nan)
                if not had_infinity and -math.inf not in [leaf for leaf in args if type(leaf) is float]:
                    tensor.masked_fill_(tensor.isinf(), math.nan)  # such as the quotient by a zero of either sign
        return result

    def _is_undefined(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the analysis of this call alone is unsure of an integer, or of a place with two writes."""
        operands, declared = operands_of(args, kwargs), self._runs.declared(index)
        is_whole = declared is not None and not is_inexact(declared) and declared != torch.bool
        may_clash = overwrites.RULES.get(op) and not bind(op, args, kwargs).get("accumulate")
        if not operands or not (may_clash or (is_whole and (op in traits.CASTS or not moves(op)))):
            return False
        call: Call = self._runs.program.calls[index]
        given = zip(call.leaves, flatten([args, list(kwargs.values())]), strict=False)
        inputs = {leaf.name: value for leaf, value in given if isinstance(leaf, Ref)}
        if not all(isinstance(value, Tensor) for value in inputs.values()):
            return True
        tensors = [tensor.contiguous().clone() for tensor in inputs.values()]
        alone = Program(tuple(zip(inputs, map(spec_of, tensors), strict=True)), (call,), call.names)
        found = reference(alone, tensors, operands[0].device)
        bounds = [expected.bound for expected in (*found.outputs, *found.written.values())]
        return TWO_WRITES.id in found.exemptions or any(bound is not None and bound.any() for bound in bounds)
