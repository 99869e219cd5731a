"""The reference result of a program, computed within a bounded amount of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from difftest.aten import execute, traits, written
from difftest.aten.dtypes import promoted
from difftest.aten.foreach import unrolled
from difftest.aten.shapes import Shapes, shapes_of
from difftest.inputs.domains import is_inexact
from difftest.inputs.editing import recorded
from difftest.inputs.scaling import elements
from difftest.inputs.tensors import copy_of, share_memory
from difftest.oracle.arithmetic import Arithmetic, precision
from difftest.oracle.bounds import elementwise, sums
from difftest.oracle.exemptions import Exemption
from difftest.oracle.expected import Expected, Reference
from difftest.oracle.reference.f64_run import F64Run
from difftest.oracle.reference.slicing import Cut, cut_of
from difftest.oracle.rules.answers import Answers
from difftest.oracle.rules.latitude import latitude
from difftest.oracle.rules.signs import COPIES
from difftest.program import Program, Ref, TensorSpec

SLICE_ELEMENTS = 2**21
# The analysis of a composite operator holds about this many bytes for each element.
_ANALYSIS_BYTES = 160
# Inputs, a backend's copy of them, its outputs, eager's outputs, the reference and its bounds.
_COPIES = 5


def _only_moves(shapes: Shapes) -> bool:
    """Whether the program rounds nothing, so that a wider dtype could not change its result."""
    return all(
        (step.op.is_view or elementwise.RULES.get(step.op))
        and step.op not in traits.CASTS
        and not written(step.op, vars(step.arguments))
        and not latitude(step.op, vars(step.arguments))
        for step in shapes.steps
    )


def _cut(shapes: Shapes) -> Cut | None:
    return cut_of(shapes.steps[0]) if len(shapes.steps) == 1 else None


def memory_needed(program: Program, nbytes: int) -> int:
    """An estimate of the bytes that it takes to check a program whose own tensors have `nbytes`."""
    shapes = shapes_of(program)
    size = elements(program, shapes)
    at_once = min(size, 2 * SLICE_ELEMENTS) if _only_moves(shapes) or _cut(shapes) else size
    return _COPIES * nbytes + _ANALYSIS_BYTES * at_once


def reference(
    program: Program,
    inputs: Sequence[Tensor],
    device: torch.device | str = "cpu",
    dtypes: Sequence[torch.dtype] = (),
    arithmetic: Arithmetic = Arithmetic.SOUND,
    without: Exemption | None = None,
) -> Reference:
    """`dtypes` are those of eager's outputs, if it gave any. Raises whatever the operators raise.

    `without` is for the counter-test of an exemption.
    """
    program = unrolled(program)
    device, shapes = torch.device(device), shapes_of(program)
    named = dict(zip(program.outputs, dtypes, strict=False))
    size = elements(program, shapes)
    if size > 2 * SLICE_ELEMENTS:
        if _only_moves(shapes):
            names = execute(
                program,
                [tensor.to(device) if tensor.is_contiguous() else copy_of(tensor, device) for tensor in inputs],
                device,
            )
            copies = all(step.op.is_view or step.op in COPIES for step in shapes.steps)
            outputs: list[Expected] = [
                Answers(value, None, value.dtype, signed=copies and value.is_floating_point())
                for value in (names[name] for name in program.outputs)
            ]
            return Reference(program, list(inputs), outputs)
        if (cut := _cut(shapes)) is not None and not share_memory(inputs):
            return _in_slices(program, inputs, device, named, arithmetic, cut, -(-size // SLICE_ELEMENTS))
    return F64Run(program, shapes, arithmetic, named, without).run(inputs, device)


def _in_slices(
    program: Program,
    inputs: Sequence[Tensor],
    device: torch.device,
    named: Mapping[str, torch.dtype],
    arithmetic: Arithmetic,
    cut: Cut,
    count: int,
) -> Reference:
    (call,) = program.calls
    arguments = vars(recorded(call))
    by_name = {ref.name: dim for name, dim in cut.arguments.items() if isinstance(ref := arguments.get(name), Ref)}
    input_dims = [by_name.get(name) for name, _ in program.inputs]
    output_dims = [
        cut.results[call.names.index(name)] if name in call.names else by_name.get(name) for name in program.outputs
    ]
    length = next(tensor.shape[dim] for tensor, dim in zip(inputs, input_dims, strict=True) if dim is not None)
    step = max(1, length // count)
    outputs: dict[int, Expected] = {}
    changed: dict[int, Expected] = {}
    peaks: dict[int, Tensor] = {}
    drifts: dict[int, Tensor] = {}
    used: frozenset[str] = frozenset()
    for start in range(0, length, step):
        width = min(step, length - start)
        parts = [
            t if dim is None else t.narrow(dim, start, width).clone() for t, dim in zip(inputs, input_dims, strict=True)
        ]
        specs = [
            (name, TensorSpec(tuple(t.shape), spec.dtype))
            for (name, spec), t in zip(program.inputs, parts, strict=True)
        ]
        piece = replace(program, inputs=tuple(specs))
        found = F64Run(piece, shapes_of(piece), arithmetic, named).run(parts, device)
        used |= found.exemptions
        for n, expected in enumerate(found.outputs):
            outputs[n] = _joined(outputs.get(n), expected, output_dims[n], start, length)
            if output_dims[n] is None and is_inexact(expected.dtype):
                so_far = outputs[n].value.abs().nan_to_num_(0.0, 0.0)
                peaks[n] = torch.maximum(peaks.get(n, so_far), so_far)
                drifts[n] = drifts.get(n, 0.0) + _drift(expected, arithmetic, cut.terms, width / length)
        for n, expected in found.written.items():
            is_result = len(call.names) == 1 and program.outputs == call.names
            changed[n] = outputs[0] if is_result else _joined(changed.get(n), expected, input_dims[n], start, length)
    # A running sum goes on from one slice to the next, so a term is also rounded at the size of the earlier slices.
    for n, peak in peaks.items():
        if (bound := outputs[n].bound) is not None:
            carried = sums.walk(precision(arithmetic, outputs[n].dtype), peak.new_tensor(cut.terms)) * peak
            outputs[n].bound = torch.hypot(bound, carried) + drifts[n]
    return Reference(program, list(inputs), list(outputs.values()), changed, found.has_sums, exemptions=used)


def _drift(part: Expected, arithmetic: Arithmetic, terms: float, share: float) -> Tensor:
    """What a slice loses in one running sum of all the terms, as far as its own bound shows that they round one way."""
    limits, size = precision(arithmetic, part.dtype), part.value.abs().double().nan_to_num_(0.0, 0.0)
    # Under a narrow arithmetic the bound is large for other reasons too.
    if arithmetic is not Arithmetic.CARELESS or part.bound is None:
        return torch.zeros_like(size)
    rate = limits.sum_unit * terms / 2
    aligned = (part.bound.double() / (size * rate * share)).nan_to_num_(0.0).clamp_(max=1)
    return size * aligned.square() * min(rate, 1)


def _joined(whole: Expected | None, part: Expected, dim: int | None, start: int, length: int) -> Expected:
    if dim is None:
        value = part.value.to(promoted(part.value.dtype, torch.float64)) if part.bound is not None else part.value
        # The slices' errors are independent, so their bounds add in quadrature.
        bound = None if part.bound is None else part.bound.double()
        if whole is None:
            return Expected(value, bound, part.dtype)
        if whole.bound is not None and bound is not None:
            bound = torch.hypot(whole.bound, bound)
        return Expected(whole.value + value, bound, part.dtype)
    if whole is None:
        shape = list(part.value.shape)
        shape[dim] = length
        whole = Answers(part.value.new_empty(shape), None, part.dtype, part.rule, signed=True)
    assert isinstance(whole, Answers)
    whole.signed &= isinstance(part, Answers) and part.signed
    # A whole tensor for each choice would take too much memory, so only their bound is kept.
    for name in ("value", "bound", "escapes", "radius"):
        if (piece := getattr(part, name, None)) is not None:
            joined = piece.new_zeros(whole.value.shape) if getattr(whole, name) is None else getattr(whole, name)
            # A slice with huge values is kept in a wider dtype than the others.
            joined = joined.to(promoted(joined.dtype, piece.dtype))
            joined.narrow(dim, start, piece.shape[dim]).copy_(piece)
            setattr(whole, name, joined)
    return whole
