"""One call of a program: its values come from its own kernel, and its bounds from the analysis of its formula."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from difftest.aten import bind, flatten, traits
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.tables import Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import Precision, all_finite
from difftest.oracle.bounds.analysis import Analysis
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.ledger import NOT_FINITE, OPEN, plus, rounding

# The reference takes the values of these from their formulas, for these reasons.
_FROM_FORMULA = Table(
    {
        "_grouped_mm": "It has no f64 kernel.",
        "_cdist_forward": "Its kernel may use a matmul, which cancels even in f64, and loses a NaN if p is infinite.",
        "_pdist_forward": "Its kernel loses a NaN if p is infinite.",
        "ldexp": "Its kernel wraps an exponent that is past 32 bits.",
    }
)
# It works from either end, and only one of the two subtracts an infinity from itself.
_MIXES_INFINITIES = Trait("lerp")


def bounded_call(
    analysis: Analysis, op: OpOverload, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[tuple[Tensor, Tensor | None]]]:
    """The operator's own result, and the bound of each tensor that it made or wrote."""
    ledger, limits, arguments = analysis.ledger, analysis.precision, bind(op, args, kwargs)
    targets = written_tensors(op, arguments)
    copies = {id(tensor): ledger.clone(tensor) for tensor in targets}
    trial_args, trial_kwargs = tree_map(lambda value: copies.get(id(value), value), (args, kwargs))
    sees_nan = _nan_in_gradient(op, arguments)
    try:
        modelled = analysis.apply(op, trial_args, trial_kwargs)
    except Exception:
        op(*args, **kwargs)  # an invalid call raises here, in the kernel's own words
        modelled = analysis.apply_opaque(op, trial_args, trial_kwargs)
    uses_kernel = _FROM_FORMULA.get(op) is None
    result = op(*args, **kwargs) if targets or (uses_kernel and analysis.rewritten) else modelled
    for target in () if uses_kernel else targets:
        target.copy_(copies[id(target)])
    operands = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(list(arguments.values()))}
    pairs = [(target, copies[id(target)]) for target in targets] + [
        (real, model)
        for real, model in zip(flatten(result), flatten(modelled), strict=False)
        if isinstance(real, Tensor) and real.untyped_storage().data_ptr() not in operands
    ]
    bounds: list[tuple[Tensor, Tensor | None]] = []
    for real, model in pairs:
        if not isinstance(model, Tensor) or model.numel() != real.numel():
            bounds.append((real, rounding(real.double(), 16 * limits.unit, limits.smallest)))
            continue
        bound = ledger.get(model)
        bound = None if bound is None else bound.reshape(real.shape).clone()
        if analysis.rewritten and is_inexact(real.dtype):
            mixes = not is_elementwise(op) or op in _MIXES_INFINITIES
            bound = _reconciled(real, model.reshape(real.shape), bound, limits, mixes)
        if sees_nan is not None:
            bound = plus(bound, torch.where(sees_nan, OPEN, 0.0).double())
        bounds.append((real, bound))
    return result, bounds


def _nan_in_gradient(op: OpOverload, arguments: dict[str, Any]) -> Tensor | None:
    """Where an activation's gradient is taken at NaN. Which branch applies there differs even within one kernel."""
    if not (is_elementwise(op) and op in traits.BACKWARD):
        return None
    point = tensors_in(list(arguments.values()))[-1]
    return None if all_finite(point) else point.isnan()


def _reconciled(real: Tensor, model: Tensor, bound: Tensor | None, limits: Precision, mixes: bool) -> Tensor | None:
    """The bound for the operator's own result, from that of its formula."""
    if all_finite(real) and all_finite(model):
        return bound
    bound = torch.zeros_like(real, dtype=torch.float64) if bound is None else bound
    known = torch.where(model.isfinite(), bound, rounding(real, 16 * limits.unit, 0.0))
    loose = torch.where(model.isfinite() | (bound == 0), NOT_FINITE if mixes else 0.0, NOT_FINITE)
    return torch.where(bound == OPEN, OPEN, torch.where(real.isfinite(), known, loose))
