"""Calling an operator in f64 so that it means what it does in the recorded dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils._pytree import tree_map

from difftest.aten import bind
from difftest.aten.dtypes import FP8, promoted
from difftest.aten.interpret import tensors_in
from difftest.aten.tables import Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import widened
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.exemptions import ROOT_OF_MINUS_INFINITY, ROUNDED_OPERAND, Exemption

# The dtype that a value has when the program runs as recorded.
DTypeOf = Callable[[Tensor], torch.dtype]
Call = tuple[list[Any], dict[str, Any]]

_COMPARISONS = Trait("eq ne lt le gt ge")
_CASTS_FIRST = Trait("sum nansum mean nanmean prod cumsum cumprod")
# On every device eager keeps a factor in f32, so one that 16 bits cannot hold is not lost.
_TAKES_A_FACTOR = Trait("mul div")
_POWERS = Trait("pow")
# Values for the arguments whose meaning depends on the dtype.
_pinned: Table[Callable[[dict[str, Any], DTypeOf], dict[str, Any]]] = Table()
_as_recorded: Table[Callable[[OpOverload, Call, DTypeOf], Tensor | None]] = Table()


def first_cast(op: OpOverload, call: Call) -> torch.dtype | None:
    """The dtype to which a reduction or scan converts its operand before it starts."""
    return call[1].get("dtype") if op in _CASTS_FIRST and call[0] else None


def why_also_right(op: OpOverload, call: Call, dtype_of: DTypeOf) -> Exemption:
    """The exemption of the other results that `widen` gave with this call."""
    return ROOT_OF_MINUS_INFINITY if op in _POWERS and _is_root_in_f16(bind(op, *call), dtype_of) else ROUNDED_OPERAND


def widen(
    op: OpOverload, call: Call, dtype_of: DTypeOf, result: torch.dtype | None, others: bool = True
) -> tuple[Call, list[Tensor]]:
    """The arguments for the reference and, if wanted, other results that are as right as theirs."""
    pinned = pin(bind(op, *call), dtype_of) if (pin := _pinned.get(op)) else {}
    call = tree_map(lambda value: widened(value) if isinstance(value, torch.dtype) else value, call)
    arguments = bind(op, *call)
    if pinned:
        call = list((arguments | pinned).values()), {}
    if not others and op not in _COMPARISONS:
        return call, []
    if op in _POWERS and _is_root_in_f16(arguments, dtype_of):
        base = arguments["self"]
        return call, [base.pow(torch.full_like(base, arguments["exponent"]))]
    common = _common_dtype(call, dtype_of, result) if is_elementwise(op) else None
    if common is None or not common.is_floating_point or (rounded := _rounded(op, call, dtype_of, common)) is None:
        return call, []
    # Comparing with a number must round it, or eq(x, 0.1) would never hold. Elsewhere a kernel may skip the cast.
    if op in _COMPARISONS and len(operands := tensors_in(call[0])) == 1 and is_inexact(operands[0].dtype):
        return rounded, []
    # A kernel that computes 16-bit calls in f32 may convert straight to that.
    halfway = _rounded(op, call, dtype_of, torch.float32) if common.itemsize < 4 else None
    copies = tree_map(lambda v: v.clone() if isinstance(v, Tensor) else v, list(filter(None, (rounded, halfway))))
    return call, [op(*args, **kwargs) for args, kwargs in copies]


def as_recorded(op: OpOverload, call: Call, dtype_of: DTypeOf) -> Tensor | None:
    """The result in the recorded dtype, for an operator whose f64 result would be another one, not a finer one."""
    rule = _as_recorded.get(op)
    return rule(op, call, dtype_of) if rule else None


@_as_recorded("nan_to_num")
def _replace_overflows(op: OpOverload, call: Call, dtype_of: DTypeOf) -> Tensor | None:
    """It replaces what has overflowed in the recorded dtype, and keeps the finer digits of the rest."""
    (values, *args), kwargs = call
    if not values.is_floating_point():
        return None
    stored = values.to(dtype_of(values))
    replaced: Tensor = op(torch.where(stored.isinf(), stored, values), *args, **kwargs)
    return replaced


@_as_recorded("nextafter upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _choose_by_dtype(op: OpOverload, call: Call, dtype_of: DTypeOf) -> Tensor:
    """These round nothing, but choose by the dtype: the next number, or the pixel at a coordinate."""
    args, kwargs = tree_map(lambda v: v.to(dtype_of(v), copy=True) if isinstance(v, Tensor) else v, call)
    result: Tensor = op(*args, **kwargs)
    return result


def _is_root_in_f16(a: dict[str, Any], dtype_of: DTypeOf) -> bool:
    """Eager takes a root for an exponent of 0.5 or -0.5, but in f16 on the CPU a power. The two differ at -inf."""
    return (
        not isinstance(a["exponent"], Tensor) and a["exponent"] in (0.5, -0.5) and dtype_of(a["self"]) == torch.float16
    )


@_pinned("_softmax _log_softmax")
def _no_widening(a: dict[str, Any], dtype_of: DTypeOf) -> dict[str, Any]:
    return {"half_to_float": False} if a["half_to_float"] else {}


@_pinned("rms_norm _fused_rms_norm")
def _default_eps(a: dict[str, Any], dtype_of: DTypeOf) -> dict[str, Any]:
    if a["eps"] is not None:
        return {}
    return {"eps": torch.finfo(promoted(dtype_of(a["input"]), torch.float32)).eps}


@_pinned("_scaled_mm.default")
def _unused_scale(a: dict[str, Any], dtype_of: DTypeOf) -> dict[str, Any]:
    """Only a result of 8 bits is scaled."""
    return {} if (a["out_dtype"] or dtype_of(a["self"])) in FP8 else {"scale_result": None}


@_pinned("nan_to_num")
def _default_extremes(a: dict[str, Any], dtype_of: DTypeOf) -> dict[str, Any]:
    if not is_inexact(a["self"].dtype):
        return {}
    top = torch.finfo(dtype_of(a["self"])).max
    return {key: sign * top for key, sign in (("posinf", 1), ("neginf", -1)) if a[key] is None}


def _common_dtype(call: Call, dtype_of: DTypeOf, result: torch.dtype | None) -> torch.dtype:
    """The dtype in which an elementwise call computes."""
    numbers = [value for value in call[0] if isinstance(value, Tensor | int | float)]
    stand_ins = [torch.empty([1] * min(v.dim(), 1), dtype=dtype_of(v)) if isinstance(v, Tensor) else v for v in numbers]
    common = elementwise_dtypes(*stand_ins, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
    if not any(is_inexact(tensor.dtype) for tensor in tensors_in(numbers)):
        # Integers become the default dtype, which is f64 only while the reference runs.
        return torch.float32 if common.is_floating_point or (result and result.is_floating_point) else common
    return common


def _rounded(op: OpOverload, call: Call, dtype_of: DTypeOf, common: torch.dtype) -> Call | None:
    """The arguments rounded to `common`, if that changes any."""
    changed = False

    def rounded(value: Any) -> Any:
        nonlocal changed
        if isinstance(value, Tensor) and value.dtype != torch.bool and not _holds(common, dtype_of(value)):
            narrow = value.to(common).double()
            if not torch.equal(narrow, value.double()):
                changed, value = True, narrow
        elif type(value) in (int, float):
            number = torch.tensor(float(value)).to(common).item()
            if op in _TAKES_A_FACTOR and not abs(number - value) <= torch.finfo(common).eps * abs(value):
                number = torch.tensor(float(value)).to(promoted(common, torch.float32)).item()
            if number != value and value == value:
                changed, value = True, number
        return value

    values: Call = tree_map(rounded, call)
    return values if changed else None


def _holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and promoted(dtype, wide) == wide
