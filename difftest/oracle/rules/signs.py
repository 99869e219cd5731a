"""Where IEEE 754 defines the sign of a zero."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from difftest.aten.interpret import tensors_in
from difftest.aten.tables import Table, Trait
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.ledger import Ledger
from difftest.oracle.scans import any_of, is_equal

COPIES = Trait(
    "clone copy _to_copy _unsafe_view cat stack flip roll repeat index.Tensor index_select gather take embedding"
)
"""Each element of their result is one of an operand's."""

_FOLLOWS_SIGNS = Trait(
    f"{COPIES.keys} neg copysign mul div.Tensor div.Scalar div_.Tensor div_.Scalar reciprocal sqrt "
    "ceil floor trunc round.default round_.default"
)
_POSITIVE = Trait("abs")
_ADDS = Trait("add.Tensor add_.Tensor sub.Tensor sub_.Tensor")
# The argument whose values are overwritten.
_UNREAD = Table({"copy": "self"})


def defines_sign(ledger: Ledger, op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    """Whether every zero that the call is about to give has one right sign."""
    if op not in _FOLLOWS_SIGNS and op not in _ADDS:
        return op in _POSITIVE
    operands = tensors_in([value for name, value in arguments.items() if name != _UNREAD.get(op)])
    if op in _ADDS:
        # x + 0 is rewritten to x, and terms that were rounded need not cancel.
        is_plain = len(operands) == 2 and arguments["alpha"] == 1
        return is_plain and all(ledger.is_signed(each) and ledger.get(each) is None for each in operands)
    return all(_has_sure_signs(ledger, each) for each in operands)


def _has_sure_signs(ledger: Ledger, tensor: Tensor) -> bool:
    bound, is_signed = ledger.get(tensor), ledger.is_signed(tensor)
    if tensor.is_complex() or (bound is None and is_signed):
        return not tensor.is_complex()
    if not tensor.is_floating_point():
        return bound is None
    if bound is not None and not all_finite(bound):
        return False
    sure = tensor.abs() > (0 if bound is None else bound)
    return not any_of(~(sure | is_equal(tensor, 0) if is_signed else sure))
