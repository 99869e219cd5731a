"""Operands that the CPU rejects with an exception, and CUDA with an assert after which the process cannot use the GPU.

Value rules keep these out of the inputs. A chain can still compute them, as when a NaN passes through a softmax into
`multinomial`, and so can the reference when it perturbs a value. So off the CPU they are looked for before each call.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from difftest.aten import resolve
from difftest.aten.tables import Arguments, Table, named
from difftest.program import Program

# A rule gives conditions that must hold everywhere. Each is worked out only if those before it hold.
Conditions = Iterator[Tensor]
_valid: Table[Callable[[Arguments], Conditions]] = Table()


class InvalidOperand(RuntimeError):
    """In place of the exception that the CPU's kernel raises."""


def checked_operands(program: Program, device: torch.device | str) -> contextlib.AbstractContextManager[Any]:
    """Inside, a call that would trip an assert on the device raises `InvalidOperand` instead."""
    ops = (resolve(call.op) for call in program.calls)
    may_assert = torch.device(device).type != "cpu" and any(_valid.get(op) or op._can_decompose() for op in ops)
    return _Checks() if may_assert else contextlib.nullcontext()


class _Checks(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and (rule := _valid.get(op)):
            with _disable_current_modes(), torch.no_grad():
                # A meta tensor has no values.
                if not all(holds.is_meta or holds.all() for holds in rule(named(op, args, kwargs))):
                    raise InvalidOperand(f"{op} has an operand that is out of its range, or NaN")
        return op(*args, **kwargs)


def _between(values: Tensor, low: float, high: float) -> Tensor:
    values = values if values.is_floating_point() else values.long()
    return (values >= low) & (values <= high)


def _indexes(index: Tensor, size: int, wraps: bool = False) -> Tensor:
    return _between(index, -size * wraps, size - 1)


def _extent(a: Arguments) -> int:
    return int(torch.atleast_1d(a.self).size(a.dim))


@_valid("binary_cross_entropy")
def _probabilities(a: Arguments) -> Conditions:
    yield from (_between(values, 0, 1) for values in (a.self, a.target))


@_valid("bernoulli.default bernoulli.Tensor bernoulli_.Tensor")
def _chances(a: Arguments) -> Conditions:
    yield _between(getattr(a, "p", a.self), 0, 1)


@_valid("multinomial")
def _weights(a: Arguments) -> Conditions:
    yield a.self.isfinite() & (a.self >= 0)
    yield (a.self > 0).any(-1)


@_valid("poisson")
def _rates(a: Arguments) -> Conditions:
    yield a.self >= 0


@_valid("normal.Tensor_Tensor normal.float_Tensor")
def _deviations(a: Arguments) -> Conditions:
    yield a.std >= 0


@_valid("_assert_async")
def _asserted(a: Arguments) -> Conditions:
    yield a.self != 0


@_valid("gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce")
def _along(a: Arguments) -> Conditions:
    yield _indexes(a.index, _extent(a))


@_valid("index_fill")
def _along_or_from_the_end(a: Arguments) -> Conditions:
    yield _indexes(a.index, _extent(a), wraps=True)


@_valid("take put")
def _flat(a: Arguments) -> Conditions:
    yield _indexes(a.index, a.self.numel(), wraps=True)


@_valid("index _unsafe_index index_put _index_put_impl _unsafe_index_put")
def _advanced(a: Arguments) -> Conditions:
    dim = 0
    for index in a.indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _indexes(index, a.self.size(dim), wraps=True)
        dim += index.dim() if is_mask else 1


@_valid("embedding _embedding_bag _embedding_bag_forward_only")
def _rows(a: Arguments) -> Conditions:
    yield _indexes(a.indices, a.weight.size(0))
    if hasattr(a, "offsets"):
        yield a.offsets[:1] == 0
        yield a.offsets <= a.indices.numel()


@_valid("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward multi_margin_loss")
def _classes(a: Arguments) -> Conditions:
    is_class = _indexes(a.target, torch.atleast_2d(a.self).size(1))
    yield is_class | (a.target == a.ignore_index) if hasattr(a, "ignore_index") else is_class


@_valid("multilabel_margin_loss_forward")
def _labels(a: Arguments) -> Conditions:
    yield _between(a.target, -1, torch.atleast_1d(a.self).size(-1) - 1)


@_valid("max_unpool2d max_unpool3d")
def _places(a: Arguments) -> Conditions:
    yield _indexes(a.indices, torch.Size(a.output_size).numel())


@_valid("masked_scatter")
def _enough(a: Arguments) -> Conditions:
    yield torch.broadcast_tensors(a.mask, a.self)[0].sum() <= a.source.numel()


@_valid("repeat_interleave.Tensor")
def _counts(a: Arguments) -> Conditions:
    yield a.repeats >= 0
    if a.output_size is not None:
        yield a.repeats.sum() == a.output_size
