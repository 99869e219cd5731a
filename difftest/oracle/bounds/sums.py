"""Bounds for sums of terms, or of products: reductions, matmuls, convolutions, pooling and scatters.

Running the operator on squared operands gives the size of each result's terms, and on ones, their number. The error of
n additions is a random walk of n steps, each a rounding of a partial sum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from difftest.aten.tables import Arguments, Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import Precision, all_finite
from difftest.oracle.bounds import elementwise, gpu_sums, opaque
from difftest.oracle.bounds.operation import Alternatives, Key, Operation, Rule
from difftest.oracle.exemptions import BAG_WITH_NAN, OVERFLOW, UNDEFINED, ZERO_TIMES_INFINITY
from difftest.oracle.ledger import OPEN

RULES: Table[Rule] = Table()
# A walk of n roundings strays about sqrt(n) / 2 units, so this is six standard deviations.
_SPREAD = 3.0
# Terms are repetitive if each value occurs this often.
_REPEATS = 16


def walk(precision: Precision, terms: Tensor) -> Tensor:
    """What adding up so many terms may lose, as a share of the partial sums."""
    return _SPREAD * precision.sum_unit * terms.clamp(max=precision.longest_run).sqrt() + 2 * precision.unit


@dataclass(frozen=True)
class Sum:
    terms: Callable[[Arguments, Tensor], float | Tensor] | None = None
    """How many terms an element of this result has. Without it, they are counted."""
    averages: bool = False
    """Whether the sum is divided by their number."""
    repeats: bool = False
    """Whether the operator itself adds the same terms again and again."""
    finish: Callable[[Operation, list[Tensor]], None] | None = None
    """Widens the bounds in place, for what is particular to the operator."""
    peak: Callable[[Arguments, Tensor], Tensor] | None = None
    """How far from zero a running sum gets on the way to each element of this result."""

    def __call__(self, operation: Operation) -> Sequence[Tensor | None]:
        data = {key: tensor for key, tensor in operation.operands.items() if is_inexact(tensor.dtype)}
        if len(operation.bounds.keys() - data.keys()) or not data:
            return opaque.perturbed(operation)
        sizes = {key: tensor.abs().nan_to_num_(0.0, 0.0) for key, tensor in data.items()}

        def total(operands: dict[Key, Tensor]) -> list[Tensor]:
            return [result.abs() for result in operation.rerun({k: v.to(data[k].dtype) for k, v in operands.items()})]

        precision = operation.precision
        ones = {key: torch.ones_like(size) for key, size in sizes.items()} if self.terms is None else {}
        counts = total(ones) if self.terms is None else [self.terms(operation.arguments, r) for r in operation.results]
        squares = total({key: size.square() for key, size in sizes.items()})
        gross = total(sizes) if operation.bounds or precision.careless else [None] * len(squares)
        repetitive = precision.careless and (self.repeats or all(map(_is_repetitive, data.values())))
        bounds = []
        for position, (result, count, square, whole) in enumerate(
            zip(operation.results, counts, squares, gross, strict=True)
        ):
            if not is_inexact(result.dtype):
                bounds.append(torch.zeros_like(result, dtype=torch.float64))
                continue
            n = torch.as_tensor(count, dtype=torch.float64, device=result.device).clamp(min=1)
            size = result.abs().nan_to_num_(0.0, 0.0)
            scatter = (square / n if self.averages else square).sqrt()
            partial = torch.maximum(size, scatter)
            if precision.careless and self.peak is not None:
                partial = torch.maximum(partial, self.peak(operation.arguments, result))
            # Operands that are rounded more coarsely than the sum add a walk of their own, whose steps are the terms.
            bound = walk(precision, n) * partial + 6 * (precision.unit - precision.sum_unit) * scatter
            # Underflows round either way, but every term that is flushed is lost.
            bound += precision.smallest * n.sqrt() + min(precision.flush_below, torch.finfo(torch.float32).tiny) * n
            if precision.careless:
                # Terms of one sign, or repeated values, round the same way each time, so their errors add up.
                assert whole is not None
                aligned = whole if repetitive else (size * (size / whole)).nan_to_num_(0.0)
                bound += aligned * (precision.sum_unit * n / 2).clamp(max=1)
            if not all_finite(result):
                bound = torch.where(result.isfinite(), bound, 0.0)
            peak = (size + scatter) * (n if self.averages else 1)
            operation.let_escape(OVERFLOW, position, ~(peak <= precision.largest))
            bounds.append(bound.nan_to_num_(OPEN, OPEN))
        if operation.bounds:
            _propagate(operation, sizes, total, gross, bounds)
            for position, (result, bound) in enumerate(zip(operation.results, bounds, strict=True)):
                if not all_finite(result):
                    bound.masked_fill_(result.isnan() & (bound != OPEN), 0.0)
                    unsure = result.isinf() if _keeps_nan(operation, data) else ~result.isfinite()
                    bounds[position] = operation.ledger.either_not_finite(bound, unsure)
        if self.finish:
            self.finish(operation, bounds)
        if precision.on_gpu and (widen := gpu_sums.RULES.get(operation.op)):
            widen(operation, bounds, squares)
        return bounds


def _keeps_nan(operation: Operation, data: dict[Key, Tensor]) -> bool:
    """Rounding the finite terms cannot undo a NaN. In a product it can, by moving a factor off zero or across it."""
    (key, terms), *factors = data.items()
    return not factors and not terms.is_complex() and not (operation.bounds[key] * ~terms.isfinite() > 0).any()


def _is_repetitive(tensor: Tensor) -> bool:
    sample = tensor.real.flatten()[:4096]
    return len(sample.unique()) * _REPEATS <= len(sample)


def _propagate(
    operation: Operation,
    sizes: dict[Key, Tensor],
    total: Callable[[dict[Key, Tensor]], list[Tensor]],
    gross: Sequence[Tensor | None],
    bounds: list[Tensor],
) -> None:
    """Add the operands' own errors, all pulling the same way."""
    # Errors near f64's own resolution would vanish in the difference below.
    gain = max(1.0, 2.0**-30 / operation.precision.unit)
    finite = {
        key: bound.nan_to_num(posinf=0.0) * operation.operands[key].isfinite()
        for key, bound in operation.bounds.items()
    }
    grown = total(sizes | {key: sizes[key] + gain * bound for key, bound in finite.items()})
    for bound, larger, whole in zip(bounds, grown, gross, strict=True):
        assert whole is not None
        bound += ((larger - whole).abs() / gain).nan_to_num_(OPEN, OPEN)
    if not all(map(all_finite, operation.bounds.values())):
        ones = {key: torch.ones_like(size) for key, size in sizes.items()}
        marked = total(ones | {key: 1.0 + (bound == OPEN).double() for key, bound in operation.bounds.items()})
        for bound, more, plain in zip(bounds, marked, total(ones), strict=True):
            bound.masked_fill_(more != plain, OPEN)


def _structural_zeros(operation: Operation, bounds: list[Tensor]) -> None:
    """Padding and strides put zeros into a convolution. One kernel multiplies them by inf, and another skips them."""
    a = operation.arguments
    if not (any(a.padding) or max(a.stride) > 1 or max(a.dilation) > 1 or a.transposed or hasattr(a, "grad_output")):
        return
    if hasattr(a, "grad_output"):
        # Each gradient is a convolution of the other two tensors.
        partners = {a.input.shape: [a.weight], a.weight.shape: [a.input, a.grad_output]}
    else:
        partners = {operation.results[0].shape: [a.weight]}
    spoilt = [
        n for n, result in enumerate(operation.results) if not all(map(all_finite, partners.get(result.shape, ())))
    ]
    if not spoilt:
        return
    data = {key: tensor for key, tensor in operation.operands.items() if is_inexact(tensor.dtype)}
    ones = operation.rerun({key: torch.ones_like(tensor) for key, tensor in data.items()})
    marked = operation.rerun({key: 1 + (~tensor.isfinite()).to(tensor.dtype) for key, tensor in data.items()})
    finite = {key: tensor.nan_to_num(0.0, 0.0, 0.0) for key, tensor in data.items()}
    skipping = operation.rerun(finite)
    sizes = {key: tensor.abs() for key, tensor in finite.items()}
    gross = operation.rerun({key: size.to(data[key].dtype) for key, size in sizes.items()})
    grown = operation.rerun(
        {key: (size + operation.bounds.get(key, 0.0)).to(data[key].dtype) for key, size in sizes.items()}
    )
    precision = operation.precision
    for n in spoilt:
        result, lanes = operation.results[n], _channels_reached(a, operation.results[n])
        lanes = lanes[(..., *[None] * (result.dim() - 2))].expand(result.shape)
        # A sum that has such a factor in a real product cannot be finite.
        is_real = marked[n] != ones[n]
        bounds[n] = operation.ledger.either_not_finite(bounds[n], lanes & is_real, ZERO_TIMES_INFINITY)
        operation.let_escape(ZERO_TIMES_INFINITY, n, lanes & ~is_real)
        terms = ones[n].abs()
        slack = gross[n].abs() * (terms * precision.sum_unit + 2 * precision.unit) + terms * precision.smallest
        slack = (slack + (grown[n] - gross[n]).abs()).nan_to_num_(OPEN, OPEN)
        other = torch.where(lanes & ~is_real & ~result.isfinite(), skipping[n], result)
        operation.alternatives.append(Alternatives(ZERO_TIMES_INFINITY, n, [other], slack, is_complete=False))


def _channels_reached(a: Arguments, result: Tensor) -> Tensor:
    """Over the result's first two dimensions: where a factor that is not finite may meet one of those zeros."""
    is_backward = hasattr(a, "grad_output")
    if is_backward and result.shape == a.weight.shape:
        pair = (a.input, a.grad_output) if a.transposed else (a.grad_output, a.input)
        rows, columns = (~tensor.isfinite().transpose(0, 1).flatten(1).all(1) for tensor in pair)
        return (rows.view(a.groups, -1, 1) | columns.view(a.groups, 1, -1)).flatten(0, 1)
    spoilt = ~a.weight.isfinite().flatten(2).all(2)
    channels = spoilt.any(1) if is_backward == a.transposed else spoilt.unflatten(0, (a.groups, -1)).any(1).flatten()
    return channels[None]


def _share(tensor: Tensor, result: Tensor) -> float:
    return tensor.numel() / max(result.numel(), 1)


def _convolution_backward_terms(a: Arguments, result: Tensor) -> float:
    positions = a.grad_output.numel() / max(a.grad_output.shape[1], 1)
    return a.weight.numel() / max(a.input.shape[1], 1) if result.shape == a.input.shape != a.weight.shape else positions


def _window(a: Arguments, result: Tensor) -> float:
    return math.prod(a.kernel_size) if len(a.kernel_size) > 1 else a.kernel_size[0] ** (result.dim() - 2)


def _adaptive_window(a: Arguments, result: Tensor) -> float:
    return math.prod(
        -(-old // max(new, 1)) + (old % max(new, 1) > 0) for old, new in zip(a.self.shape, result.shape, strict=True)
    )


def _running_peak(a: Arguments, result: Tensor) -> Tensor:
    """Terms that come in long runs of one sign take it far beyond both their total and their scatter."""
    terms = torch.atleast_1d(a.self)
    if not terms.numel():
        return torch.zeros_like(result, dtype=torch.float64)
    dims = sorted(dim % terms.dim() for dim in getattr(a, "dim", None) or range(terms.dim()))
    rows = terms.movedim(dims, list(range(-len(dims), 0))).reshape(result.numel(), -1)
    peaks: Tensor = rows.cumsum(-1).abs().nan_to_num_(0.0, 0.0).amax(-1).view(result.shape)
    return peaks


RULES("sum")(Sum(lambda a, result: _share(a.self, result), peak=_running_peak))
RULES("mm bmm mv dot")(Sum(lambda a, _: a.self.shape[-1]))
RULES("convolution")(Sum(lambda a, result: a.weight.numel() / max(result.shape[1], 1) + 1, finish=_structural_zeros))
RULES("convolution_backward")(Sum(_convolution_backward_terms, finish=_structural_zeros))
RULES("avg_pool2d avg_pool3d")(Sum(_window, averages=True))
RULES("avg_pool2d_backward avg_pool3d_backward")(Sum(_window))
RULES("_adaptive_avg_pool2d _adaptive_avg_pool3d")(Sum(_adaptive_window, averages=True))
RULES("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")(
    Sum(lambda a, r: 8 * (1 + _share(a.grad_output, r)))
)
counted = RULES(
    "cumsum index_add scatter_add col2im unfold_backward "
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward "
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward "
    "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward"
)(Sum())


def accumulated(operation: Operation) -> Sequence[Tensor | None]:
    """For an `index_put` that adds. Its values are broadcast over the indices, so a few may make a long sum."""
    a = operation.arguments
    terms = torch.ops.aten.index(torch.zeros_like(a.self, dtype=torch.bool), a.indices).numel()
    return Sum(repeats=a.values.numel() * _REPEATS <= terms)(operation)


@RULES("embedding_dense_backward")
def _embedding_backward(operation: Operation) -> Sequence[Tensor | None]:
    if not operation.arguments.scale_grad_by_freq:
        return counted(operation)
    return Sum(lambda a, _: a.indices.flatten().bincount(minlength=a.num_weights)[:, None], averages=True)(operation)


@RULES("_embedding_bag _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward")
def _embedding_bag(operation: Operation) -> Sequence[Tensor | None]:
    a = operation.arguments
    if a.mode == 1:
        longest = torch.diff(a.offsets, append=a.offsets.new_tensor([len(a.indices)])).max() if len(a.offsets) else 1
        return Sum(lambda *_: int(longest), averages=True)(operation)
    if a.mode != 2:
        return counted(operation)
    if a.weight.isnan().any():
        has_nan = operation.rerun({("weight", 0): a.weight.isnan().double()})[0] > 0
        largest = operation.rerun({("weight", 0): a.weight.masked_fill(a.weight.isnan(), -math.inf)})[0]
        has_others = operation.rerun({("weight", 0): (~a.weight.isnan()).double()})[0] > 0
        others = [largest.masked_fill(has_nan, math.nan), largest.masked_fill(has_nan & ~has_others, math.nan)]
        known = operation.bounds.get(("weight", 0))
        slack = None if known is None else operation.rerun({("weight", 0): known.contiguous()})[0]
        operation.alternatives.append(Alternatives(BAG_WITH_NAN, 0, others, slack))
    return elementwise.moved(operation)


_REPEATED = Trait("sum cumsum mm bmm mv dot prod cumprod pow square")


def integer_overflow(operation: Operation) -> Sequence[Tensor | None]:
    """Integers are exact, but a signed sum or power that overflows wraps in one backend and saturates in another."""
    results = operation.results
    if operation.op not in _REPEATED or results[0].dtype not in (torch.int32, torch.int64):
        return [None] * len(results)
    sizes = {key: tensor.double().abs() for key, tensor in operation.operands.items()}
    (gross,) = operation.rerun({**sizes, ("dtype", 0): None})
    return [operation.ledger.opened(UNDEFINED, None, ~(gross <= torch.iinfo(results[0].dtype).max))]
