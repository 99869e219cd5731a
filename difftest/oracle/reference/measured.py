"""The reference at any depth: where the analysis has grown loose, the allowance is measured. See docs/depth.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from difftest.aten import bind, resolve, traits
from difftest.aten.foreach import unrolled
from difftest.aten.interpret import arguments
from difftest.inputs.asserts import checked_operands
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import Arithmetic, kept
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.exemptions import EMPTY_ROW
from difftest.oracle.expected import Expected, Positions, Reference
from difftest.oracle.ledger import OPEN
from difftest.oracle.reference import compute
from difftest.oracle.reference.noisy_runs import CHOOSES, NoisyRuns, Unmeasurable, address, moves
from difftest.oracle.reference.spoiling import spoilt
from difftest.oracle.rules.answers import Answers
from difftest.oracle.rules.positions import positions
from difftest.oracle.sizes import sample, typical
from difftest.program import Call, Program, Ref

# A bound can grow only along a path with this many sums, or calls that round. It has surely done so after the last.
_FEWEST_SUMS, _FEWEST_CALLS, _HOPELESS_SUMS = 2, 6, 12
# A bound is loose above this part of its value, by the dtype's bits. A tensor is if this share of its bounds are.
_LOOSE, _LOOSE_SHARE = {16: 2**-5, 32: 2**-13, 64: 2**-36}, 1 / 32
# The analysis knows more ways to be imprecise than the runs do, so under those arithmetics it stands for longer.
_LOOSE_IF_IMPRECISE = 1 / 8
# No measured allowance is a smaller part of its value, since kernels have errors that the runs lack.
FLOOR = {16: 2**-11, 32: 2**-16, 64: 2**-40}
_SIGMAS = 6.5
# With errors this many times too large, once in each direction, a probe flips the steps that a backend might.
_GAIN = 6.0
_JUMP_MARGIN = 2.0
# Between these units a flip is rare, and must not pass for spread. The runs' errors are made too faint to cause one.
_FINE, _COARSE, _FAINT = 2**-40, 2**-20, 2**-10
# The floor makes up for few runs, but not in 16 bits. More probes follow the first few if those flipped anything.
_RUNS, _COARSE_RUNS, _FIRST_PROBES, _PROBES = 8, 16, 4, 8


@dataclass
class _Measure:
    """Of one tensor."""

    exact: Tensor
    dtype: torch.dtype
    allowance: Tensor
    """Open where more than rounding decides the element."""
    spread: float


def reference(
    program: Program,
    inputs: Sequence[Tensor],
    device: torch.device | str = "cpu",
    dtypes: Sequence[torch.dtype] = (),
    arithmetic: Arithmetic = Arithmetic.SOUND,
) -> Reference:
    """`dtypes` are those of eager's outputs, if it gave any. Raises whatever the operators raise."""
    with checked_operands(program, device):
        return _reference(program, inputs, torch.device(device), dtypes, arithmetic, None)


def loosened(known: Reference, device: torch.device, arithmetic: Arithmetic) -> Reference:
    """The reference under another arithmetic."""
    dtypes = [expected.dtype for expected in known.outputs]
    loose = None if known.is_measured else _LOOSE_IF_IMPRECISE
    with checked_operands(known.program, device):
        found = _reference(known.program, known.inputs, device, dtypes, arithmetic, loose)
    for new, old in zip(found.tensors, known.tensors, strict=True):
        bound = None if old.bound is None else old.bound.to(device)
        if old.spread is not None and new.spread is None:
            # The runs failed under this arithmetic, and the analysis alone would admit anything.
            new.bound, new.rule, new.spread = bound, old.rule, old.spread
        elif new.spread is not None and new.bound is not None and bound is not None:
            new.bound = torch.maximum(new.bound, bound)
    return found


def _reference(
    program: Program,
    inputs: Sequence[Tensor],
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    arithmetic: Arithmetic,
    loose: float | None,
) -> Reference:
    program = unrolled(program) if len(program.calls) > 1 else program
    sums, calls = _depth(program)
    if sums < _FEWEST_SUMS and calls < _FEWEST_CALLS:
        return compute.reference(program, inputs, device, dtypes, arithmetic)
    analysed = None
    if sums < _HOPELESS_SUMS:
        analysed = compute.reference(program, inputs, device, dtypes, arithmetic)
        if not any(_is_loose(expected, loose) for expected in analysed.tensors):
            return analysed
    choices = _choices(program)
    try:
        runs = NoisyRuns(program, inputs, device, arithmetic, [source for _, source in choices.values()])
        measures = _measures(runs, arithmetic)
    except (Unmeasurable, RuntimeError, IndexError):  # such as an index that an error has put out of range
        return analysed or compute.reference(program, inputs, device, dtypes, arithmetic)
    if analysed is None and (alone := _without_analysis(runs, measures, inputs, dtypes)) is not None:
        return alone
    analysed = analysed or compute.reference(program, inputs, device, dtypes, arithmetic)
    count = len(analysed.outputs)
    sources = dict(zip(choices, measures[count + len(inputs) :], strict=True))
    outputs = [
        _with_ties(each, choices[n][0], sources[n]) if n in choices else _tightened(each, measures[n], loose)
        for n, each in enumerate(analysed.outputs)
    ]
    for new, old in zip(outputs, analysed.outputs, strict=True) if EMPTY_ROW.id in analysed.exemptions else ():
        if isinstance(old, Answers) and old.escapes is not None and new is not old and new.bound is not None:
            # The runs know only one of the values that an empty row's logsumexp may have.
            new.bound = new.bound.masked_fill(old.escapes.bool() & (old.value == 0), OPEN)
    written = {n: _tightened(each, measures[count + n], loose) for n, each in analysed.written.items()}
    return replace(analysed, outputs=outputs, written=written)


def _depth(program: Program) -> tuple[int, int]:
    """The most sums on a path through the program, and the most calls that round."""
    depths: dict[str, tuple[int, int]] = {}
    for call in program.calls if len(program.calls) > 1 else ():
        op = resolve(call.op)
        sums, calls = map(max, zip((0, 0), (0, 0), *(depths.get(name, (0, 0)) for name in call.uses), strict=True))
        if not moves(op):
            sums, calls = sums + (not is_elementwise(op)), calls + 1
        depths |= dict.fromkeys((*call.names, *call.uses[: traits.is_in_place(op)]), (sums, calls))
    sums, calls = map(max, zip((0, 0), (0, 0), *depths.values(), strict=True))
    return sums, calls


def _choices(program: Program) -> dict[int, tuple[Call, str]]:
    """For each output that has a call's indices, that call and the name of what it chose from."""
    return {
        position: (call, call.args[0].name)
        for call in program.calls
        if call.op in CHOOSES and call.args and isinstance(call.args[0], Ref) and len(call.uses) == 1
        for position, name in enumerate(program.outputs)
        if name in call.names[-1:]
    }


def _bits(dtype: torch.dtype) -> int:
    return max(16, torch.finfo(dtype).bits)


def _is_loose(expected: Expected, limit: float | None) -> bool:
    value, bound, rule = expected.value, expected.bound, expected.rule
    if isinstance(rule, Positions):
        value, bound, limit = rule.source, rule.bound, limit or _LOOSE[32]
    if bound is None or not value.numel():
        return False
    value, bound = sample(value, bound)
    if not is_inexact(value.dtype):
        return bool((bound > 0).double().mean() > _LOOSE_SHARE)
    size = value.abs().double()
    limit = limit or _LOOSE[_bits(expected.dtype)]
    return bool((bound > limit * size.clamp(min=typical(size))).double().mean() > _LOOSE_SHARE)


def _deviations(run: list[Tensor], exact: list[Tensor]) -> list[Tensor]:
    if any(new.shape != old.shape for new, old in zip(run, exact, strict=True)):
        raise Unmeasurable("a shape depends on rounding")
    pairs = zip(run, exact, strict=True)
    return [new - old if is_inexact(old.dtype) else (new != old).double() for new, old in pairs]


def _measures(runs: NoisyRuns, arithmetic: Arithmetic) -> list[_Measure | None]:
    """For each tensor of a run. None for an input that nothing writes to."""
    first = len(runs.exact) - len(runs.watched) - len(runs.program.inputs)
    is_input = range(first, first + len(runs.program.inputs))
    wanted = [n for n, t in enumerate(runs.exact) if n not in is_input or address(t) in runs.written]
    exact, masks = [runs.exact[n] for n in wanted], spoilt(runs)
    if all(masks[n].all() for n in wanted):
        raise Unmeasurable("nothing depends on rounding alone")

    def deviations(seed: int, gain: float) -> list[Tensor]:
        run = runs.noisy(seed, gain)
        return _deviations([run[n] for n in wanted], exact)

    squares, jumps, reaches = ([torch.zeros_like(t, dtype=torch.float64) for t in exact] for _ in range(3))
    stepped = [n for n, tensor in enumerate(exact) if runs.may_jump(tensor) and tensor.numel()]
    count, has_flipped = _COARSE_RUNS if runs.coarsest > _COARSE else _RUNS, False
    faint = _FAINT if stepped and arithmetic is Arithmetic.SOUND and _FINE < runs.coarsest < _COARSE else 1.0
    for seed in range(count):
        plain = [deviation / faint for deviation in deviations(seed, faint)]
        for total, deviation in zip(squares, plain, strict=True):
            total += deviation.abs().square_()
        for gain in (_GAIN, -_GAIN) if stepped and seed < (_PROBES if has_flipped else _FIRST_PROBES) else ():
            probe = deviations(seed, gain)
            for n in stepped:
                # What is smooth grows with the gain. The plain run may have jumped too.
                jump = torch.minimum(probe[n].abs(), (probe[n] - gain * plain[n]).abs())
                jumps[n], reaches[n] = torch.maximum(jumps[n], jump), torch.maximum(reaches[n], probe[n].abs())
                has_flipped = has_flipped or bool(jump.nan_to_num(0.0).max() > plain[n].abs().nan_to_num(0.0).max())
    for n in stepped if faint != 1 else ():
        # A step that lies on its very edge flips however faint the errors are. That is a jump too.
        seen = squares[n].sqrt() * faint
        on_edge = 16 * seen > reaches[n]
        jumps[n] = torch.where(on_edge, torch.maximum(reaches[n], seen / math.sqrt(count)), jumps[n])
        squares[n].masked_fill_(on_edge, 0.0)
    found: list[_Measure | None] = [None] * len(runs.exact)
    for n, position in enumerate(wanted):
        found[position] = _measure(runs, exact[n], squares[n] / count, jumps[n], masks[position])
    return found


def _measure(runs: NoisyRuns, exact: Tensor, variance: Tensor, jump: Tensor, mask: Tensor) -> _Measure:
    dtype = runs.dtype(exact)
    mask = mask | ~(variance + jump).isfinite()
    variance = variance.masked_fill(mask, 0.0)
    if not is_inexact(dtype):
        return _Measure(exact, dtype, torch.where(mask | (variance + jump > 0), OPEN, 0.0).double(), 0.0)
    allowance = _SIGMAS * _pooled(variance, runs.may_jump(exact)).sqrt() + _JUMP_MARGIN * jump
    size = exact.abs().masked_fill(mask, 0.0)
    if allowance.any() or (exact.to(dtype).to(exact.dtype) != exact).any():
        allowance += FLOOR[_bits(dtype)] * size.clamp(min=typical(size))
    spread = math.sqrt(float(variance.sum()) / max(int((~mask).sum()), 1))
    return _Measure(exact, dtype, allowance.masked_fill(mask, OPEN), spread)


def _pooled(variance: Tensor, may_jump: bool) -> Tensor:
    """A few runs understate some elements' variance. Each gets at least that of its row and column, and the usual."""
    if not variance.any():
        return variance
    mean = variance.mean()
    fitted = mean
    for dim in range(variance.dim()) if variance.dim() > 1 else ():
        others = [other for other in range(variance.dim()) if other != dim]
        fitted = fitted * (variance.mean(others, keepdim=True) / mean)
    # One flipped row must not widen the others.
    usual = variance.flatten().kthvalue(math.ceil(0.75 * variance.numel())).values if may_jump else mean
    return (torch.maximum(variance, fitted) if variance.dim() > 1 else variance).clamp(min=usual)


def _without_analysis(
    runs: NoisyRuns, measures: list[_Measure | None], inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]
) -> Reference | None:
    """The reference from the runs alone, if they decide every element."""
    count = len(measures) - len(runs.watched) - len(inputs)
    found: dict[int, Expected] = {}
    for n, measure in enumerate(measures[: count + len(inputs)]):
        if measure is not None:
            dtype = dtypes[n] if n < count == len(dtypes) else measure.dtype
            if dtype != measure.dtype or address(measure.exact) in runs.side_results or measure.allowance.isinf().any():
                return None
            found[n] = Expected(kept(measure.exact, dtype), measure.allowance, dtype, spread=measure.spread)
    written = {n - count: expected for n, expected in found.items() if n >= count and expected.value.numel()}
    return Reference(runs.program, list(inputs), [found[n] for n in range(count)], written)


def _tightened(expected: Expected, measure: _Measure | None, loose: float | None) -> Expected:
    if measure is None or expected.bound is None or measure.exact.shape != expected.value.shape:
        return expected
    if isinstance(expected.rule, Positions) or not _is_loose(expected, loose) or measure.allowance.isinf().all():
        return expected
    # The two values differ where the analysis takes an operator's from its formula.
    apart = (measure.exact - expected.value).abs() if is_inexact(expected.dtype) else measure.exact != expected.value
    allowance = (measure.allowance + apart).nan_to_num(OPEN, OPEN)
    bound = torch.minimum(expected.bound.double(), allowance)
    return Expected(expected.value, bound, expected.dtype, expected.rule, measure.spread)


def _with_ties(expected: Expected, call: Call, source: _Measure | None) -> Expected:
    """Indices are judged by the values that they point at."""
    rule = expected.rule
    if source is None or not isinstance(rule, Positions) or rule.bound is None:
        return expected
    op = resolve(call.op)
    given = bind(op, *arguments(call, dict.fromkeys(call.uses, source.exact), source.exact.device))
    measured = positions(op, given, expected.value, source.allowance)
    if measured.bound is None or measured.source.shape != rule.source.shape or not rule.source.is_floating_point():
        return expected
    allowance = (measured.bound + (measured.source - rule.source).abs()).nan_to_num(OPEN, OPEN)
    return replace(expected, rule=replace(rule, bound=torch.minimum(rule.bound, allowance)), spread=0.0)
