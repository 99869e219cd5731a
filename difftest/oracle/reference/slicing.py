"""Cutting a big call into independent slices, so that its f64 analysis needs little memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from difftest.aten import traits
from difftest.aten.interpret import tensors_in
from difftest.aten.shapes import Step
from difftest.aten.tables import Arguments, Table
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.exemptions import STATISTICS
from difftest.oracle.rules.latitude import latitude


@dataclass(frozen=True)
class Cut:
    arguments: dict[str, int]
    """The dimension to cut, by argument. The others go to every slice whole."""
    results: Sequence[int | None]
    """The dimension along which each result's slices join, or None if they add up."""
    terms: int = 1
    """How many terms an element has, over all slices, in a result that adds up."""


_cuts: Table[Callable[[Arguments, list[Tensor]], Cut | None]] = Table()


def _tensors(a: Arguments) -> dict[str, Tensor]:
    return {name: value for name, value in vars(a).items() if isinstance(value, Tensor)}


def _longest(shape: Sequence[int], among: Sequence[int]) -> int | None:
    """The outermost dimension that gives many slices, or else the longest."""
    return max(among, key=lambda dim: min(shape[dim], 64), default=None)


@_cuts(traits.CASTS.keys)
def _broadcast(a: Arguments, results: list[Tensor]) -> Cut | None:
    shape = results[0].shape
    dim = _longest(shape, range(-len(shape), 0))
    if dim is None:
        return None
    return Cut({n: dim for n, t in _tensors(a).items() if t.dim() >= -dim and t.shape[dim] > 1}, [dim] * len(results))


@_cuts(
    "sum mean amax amin var std var_mean std_mean norm linalg_vector_norm logsumexp cumsum "
    "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"
)
def _reduction(a: Arguments, results: list[Tensor]) -> Cut | None:
    shape = next(iter(_tensors(a).values())).shape
    if not shape:
        return None
    given = getattr(a, "dim", None)
    reduced = {dim % len(shape) for dim in ([given] if isinstance(given, int) else given or range(len(shape)))}
    dim = _longest(shape, [dim for dim in range(len(shape)) if dim not in reduced])
    if dim is None:
        return None
    kept = dim if results[0].dim() == len(shape) else dim - sum(other < dim for other in reduced)
    return Cut(dict.fromkeys(_tensors(a), dim), [kept] * len(results))


@_cuts("sum.default")
def _total(a: Arguments, results: list[Tensor]) -> Cut | None:
    return Cut({"self": _longest(a.self.shape, range(a.self.dim())) or 0}, [None], a.self.numel())


@_cuts("native_batch_norm native_batch_norm_backward")
def _channels(a: Arguments, results: list[Tensor]) -> Cut:
    return Cut({name: int(t.dim() > 1) for name, t in _tensors(a).items() if t.numel()}, [1, 0, 0])


@_cuts("native_layer_norm native_layer_norm_backward")
def _rows(a: Arguments, results: list[Tensor]) -> Cut | None:
    dim = _longest(a.input.shape, range(a.input.dim() - len(a.normalized_shape)))
    if dim is None:
        return None
    rows = dict.fromkeys(("input", "grad_out", "mean", "rstd"), dim)
    if not hasattr(a, "grad_out"):
        return Cut(rows, [dim] * 3)
    return Cut(rows, [dim, None, None], a.mean.numel())


@_cuts(
    "convolution bmm mm avg_pool2d avg_pool2d_backward max_pool2d_with_indices_backward "
    "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward upsample_bilinear2d upsample_bicubic2d col2im"
)
def _batch(a: Arguments, results: list[Tensor]) -> Cut:
    shared = ("weight", "bias") if results[0].dim() > 2 else ("mat2",)
    return Cut({name: 0 for name in _tensors(a) if name not in shared}, [0])


@_cuts("convolution_backward")
def _batch_of_gradients(a: Arguments, results: list[Tensor]) -> Cut:
    return Cut({"grad_output": 0, "input": 0}, [0, None, None], a.grad_output.numel() // max(a.grad_output.shape[1], 1))


@_cuts("addmm")
def _addmm(a: Arguments, results: list[Tensor]) -> Cut:
    return Cut({"mat1": 0} | ({"self": 0} if a.self.dim() == 2 and len(a.self) > 1 else {}), [0])


def cut_of(step: Step) -> Cut | None:
    rule = _broadcast if is_elementwise(step.op) else _cuts.get(step.op)
    results = tensors_in(step.result)
    shares_operand = len(set(step.call.uses)) < len(step.call.uses)
    if (
        rule is None
        or not results
        or shares_operand
        or latitude(step.op, vars(step.arguments)) not in (None, STATISTICS)
    ):
        return None
    return rule(step.arguments, results)
