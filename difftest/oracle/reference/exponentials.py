"""Exponentials that overflow even in f64, and what a compiler that works on their exponents gets from them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from difftest.aten import traits
from difftest.aten.tables import Table, Trait
from difftest.oracle.arithmetic import Precision, all_finite
from difftest.oracle.ledger import Ledger, plus, rounding

_LOG_OF_BASE = Table({"exp expm1": 1.0, "exp2": math.log(2)})
_LOGARITHMS = Table({"log log1p": 1.0, "log2": math.log(2), "log10": math.log(10)})
_COPIES = Trait(f"clone {traits.CASTS.keys}", but="copy")
# The factor by which each operand's exponent enters that of the result.
_WEIGHTS: Table[Callable[[dict[str, Any]], dict[str, Any]]] = Table(
    {
        "sqrt": lambda a: {"self": 0.5},
        "rsqrt": lambda a: {"self": -0.5},
        "pow": lambda a: {"self": a["exponent"]},
        "mul": lambda a: {"self": 1, "other": 1},
        "div.Tensor div_.Tensor": lambda a: {"self": 1, "other": -1},
    }
)
Exponent = tuple[Tensor, Tensor]
"""A tensor's natural logarithm, and the bound of that."""


class Exponentials:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known = WeakIdKeyDictionary()

    def exponent(self, op: OpOverload, a: dict[str, Any], precision: Precision) -> Exponent | None:
        """That of the result of a call that is about to be made, if it is an exponential."""
        relative = 4 * precision.fine_unit + precision.stored_unit
        if (base := _LOG_OF_BASE.get(op)) and a["self"].is_floating_point():
            bound = plus(self._ledger.get(a["self"]), rounding(a["self"], relative, 0.0))
            assert bound is not None
            return a["self"] * base, bound * base
        if not self._known:
            return None
        if op in _COPIES:
            return self._of(a["self"])
        weights = rule(a) if (rule := _WEIGHTS.get(op)) else {}
        terms = [(known, weight) for name, weight in weights.items() if (known := self._of(a[name]))]
        if not terms or len(terms) < len(weights) or any(torch.as_tensor(w).is_complex() for _, w in terms):
            return None
        return sum(value * w for (value, _), w in terms), sum(bound * abs(w) for (_, bound), w in terms)  # type: ignore[return-value]

    def cancelled(self, op: OpOverload, a: dict[str, Any], exponent: Exponent | None) -> Exponent | None:
        """The value and bound that the exponents give for a call that is about to be made, if one of them overflows."""
        if not self._known or all(all_finite(value) for value in a.values() if self._of(value)):
            return None
        if (base := _LOGARITHMS.get(op)) and (known := self._of(a["self"])):
            return known[0] / base, known[1] / base
        if exponent is None or not _WEIGHTS.get(op):
            return None
        value = exponent[0].exp()
        return value, (value * exponent[1].expm1()).nan_to_num_(0.0, 0.0)

    def note(self, result: Any, exponent: Exponent | None) -> None:
        if exponent is not None and result.is_floating_point():
            slots = result.untyped_storage().nbytes() // result.element_size()
            shadows = [result.new_full((slots,), math.nan) for _ in exponent]
            for shadow, values in zip(shadows, exponent, strict=True):
                _view(shadow, result).copy_(values)
            self._known[result.untyped_storage()] = shadows

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(tensor.untyped_storage(), None)

    def _of(self, value: Any) -> Exponent | None:
        is_real = isinstance(value, Tensor) and value.is_floating_point()
        shadows = self._known.get(value.untyped_storage()) if is_real else None
        return None if shadows is None else (_view(shadows[0], value), _view(shadows[1], value))


def _view(shadow: Tensor, tensor: Tensor) -> Tensor:
    return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
