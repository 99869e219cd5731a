"""Overloads that the dataset recorded and torch has since removed, each with today's equivalent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from difftest.aten import InvalidCall
from difftest.program import Call, Program


def _same(*args: Any) -> tuple[Any, ...]:
    return args


def _upsample_backward(grad: Any, output_size: Any, input_size: Any, *rest: Any) -> tuple[Any, ...]:
    *flags, factors = rest
    if output_size is None:
        output_size = tuple(int(size * factor) for size, factor in zip(input_size[2:], factors, strict=True))
    return grad, output_size, input_size, *flags, *(factors or (None, None))


MIGRATIONS: dict[str, tuple[str, Callable[..., tuple[Any, ...]]]] = {
    "aten.sum.SymInt": ("aten.sum.dim_IntList", _same),
    "aten.im2col_backward.default": ("aten.col2im.default", _same),
    "aten.col2im_backward.default": ("aten.im2col.default", _same),
    "aten.upsample_nearest2d_backward.vec": ("aten.upsample_nearest2d_backward.default", _upsample_backward),
    "aten.upsample_bilinear2d_backward.vec": ("aten.upsample_bilinear2d_backward.default", _upsample_backward),
}


def _migrated(call: Call, notes: list[str]) -> Call:
    if call.op not in MIGRATIONS:
        return call
    op, convert = MIGRATIONS[call.op]
    try:
        args = convert(*call.args)
    except (TypeError, ValueError, OverflowError):
        raise InvalidCall(f"the arguments do not fit {call.op}") from None
    notes.append(f"{call.op} no longer exists; run as {op}")
    return replace(call, op=op, args=args)


def migrate(program: Program, notes: list[str]) -> Program:
    return replace(program, calls=tuple(_migrated(call, notes) for call in program.calls))
