"""One call of a program: its values come from its own kernel, and its bounds from the analysis of its formula."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from difftest.aten import attention, bind, flatten
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.tables import Arguments, Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.bounds.analysis import Analysis
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.exemptions import GRADIENT_AT_NAN
from difftest.oracle.ledger import OPEN, either, escapes_of, plus, rounding
from difftest.oracle.rules.branches import SLOPES
from difftest.oracle.scans import is_equal, is_finite

# The reference takes the values of these from their formulas, for these reasons.
_FROM_FORMULA = Table(
    {
        f"_grouped_mm _scaled_mm.default {attention.ON_CUDA.keys}": "They have no f64 kernels.",
        "_cdist_forward": "Its kernel may use a matmul, which cancels even in f64, and loses a NaN if p is infinite.",
        "_pdist_forward": "Its kernel loses a NaN if p is infinite.",
        "ldexp": "Its kernel wraps an exponent that is past 32 bits.",
    }
)
# It works from either end, and only one of the two subtracts an infinity from itself.
_MIXES_INFINITIES = Trait("lerp")


def bounded_call(
    analysis: Analysis, op: OpOverload, args: list[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Tensor]]:
    """The operator's own result, and each tensor that it made or wrote. The ledger has their bounds."""
    ledger, limits, arguments = analysis.ledger, analysis.precision, bind(op, args, kwargs)
    targets = written_tensors(op, arguments)
    copies = {id(tensor): ledger.clone(tensor) for tensor in targets}
    trial_args, trial_kwargs = tree_map(lambda value: copies.get(id(value), value), (args, kwargs))
    branches = _branches_at_nan(analysis, op, arguments)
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
    for real, model in pairs:
        if not isinstance(model, Tensor) or model.numel() != real.numel():
            ledger.set(real, rounding(real.double(), 16 * limits.unit, limits.smallest))
            continue
        bound, escapes = ledger.radius(model), ledger.escapes(model)
        bound, escapes = (None if each is None else each.reshape(real.shape) for each in (bound, escapes))
        if analysis.rewritten and is_inexact(real.dtype):
            mixes = not is_elementwise(op) or op in _MIXES_INFINITIES
            bound, escapes = _reconciled(analysis, real, model.reshape(real.shape), bound, escapes, mixes)
        elif real is model:
            continue
        ledger.set(real, *(each.clone() if real is model and each is not None else each for each in (bound, escapes)))
    if branches is not None:
        (gradient, _), (at_nan, others, slack) = pairs[0], branches
        others = [torch.where(at_nan, other, gradient) for other in others]
        analysis.admit(GRADIENT_AT_NAN, gradient, others, torch.where(at_nan, slack, 0.0))
    return result, [real for real, _ in pairs]


def _branches_at_nan(
    analysis: Analysis, op: OpOverload, arguments: dict[str, Any]
) -> tuple[Tensor, list[Tensor], Tensor] | None:
    """Where an activation's gradient is taken at NaN, what each branch gives there, and the bound of those."""
    rule = SLOPES.get(op)
    if rule is None:
        return None
    gradient, point = tensors_in(list(arguments.values()))[:2]
    if all_finite(point):
        return None
    slopes, precision = rule(Arguments(**arguments)), analysis.precision
    steepest = max(abs(slope) for slope in slopes if not math.isnan(slope))
    own = rounding(gradient, 4 * precision.unit, precision.smallest + precision.flush_below)
    slack = plus(own, analysis.operand_bound(gradient))
    assert slack is not None
    others = [gradient * slope if slope else torch.zeros_like(gradient) for slope in slopes]
    return point.isnan(), others, slack * steepest if steepest else torch.zeros_like(slack)


def _reconciled(
    analysis: Analysis, real: Tensor, model: Tensor, bound: Tensor | None, escapes: Tensor | None, mixes: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The radius and escapes for the operator's own result, from those of its formula."""
    if all_finite(real) and all_finite(model):
        return bound, escapes
    bound = torch.zeros_like(real, dtype=torch.float64) if bound is None else bound
    if escapes is not None:
        # The kernel took an escape that the formula did not.
        taken = (escapes != 0) & model.isfinite() & ~real.isfinite()
        escapes = either(escapes, escapes_of(real) * taken)
        real.copy_(torch.where(taken, model, real))
        bound = bound.masked_fill((escapes != 0) & real.isfinite() & ~model.isfinite(), OPEN)
    lost, model_lost = ~is_finite(real), ~is_finite(model)
    known = torch.where(model_lost, rounding(real, 16 * analysis.precision.unit, 0.0), bound)
    loose = lost & (mixes or model_lost & ~is_equal(bound, 0))
    found = torch.where(is_equal(bound, OPEN), OPEN, torch.where(lost, 0.0, known))
    return analysis.ledger.either_not_finite(found, loose), escapes
