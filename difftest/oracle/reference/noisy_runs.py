"""A program run in f64 again and again, each time with other random rounding errors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import bind, execute, flatten, traits
from difftest.aten.any_dtype import in_any_dtype
from difftest.aten.dtypes import promoted
from difftest.aten.interpret import Step, tensors_in, written_tensors
from difftest.aten.shapes import shapes_of
from difftest.aten.tables import Trait, named
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copies, storage_of
from difftest.oracle.arithmetic import Arithmetic, Precision, narrowest_of, precision, widened
from difftest.oracle.bounds import elementwise, fp8, gpu_sums
from difftest.oracle.reference.f64_arguments import Call, as_recorded, first_cast, widen
from difftest.oracle.reference.f64_run import f64_by_default
from difftest.program import Program

CHOOSES = Trait(
    "topk sort argsort kthvalue median.dim nanmedian.dim mode cummax cummin argmax argmin max.dim min.dim "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
"""Their last result has indices into their first argument."""

_WHOLE = Trait("floor ceil round trunc sign sgn heaviside")
# Their floating result jumps. So does any result that is not floating, if an operand is.
_STEPS = Trait(
    f"{_WHOLE.keys} frac fmod remainder floor_divide div.Tensor_mode div.Scalar_mode copysign atan2 angle threshold "
    "hardshrink threshold_backward hardtanh_backward leaky_relu_backward elu_backward hardswish_backward "
    "hardsigmoid_backward hardshrink_backward softshrink_backward _prelu_kernel_backward grid_sampler_* histc "
    "_embedding_bag* _cdist_backward _pdist_backward"
)
_FIRST_OF_TIES = Trait("argmax argmin max.dim min.dim")
_EQUALITIES = Trait("eq ne")
_ROUNDS_ONCE = Trait("add sub mul")
# Their weights are rounded to the stored dtype, as a 16-bit matmul needs them.
_ATTENTION = Trait("*attention*")
# Even a narrow backend keeps the sums inside these wide.
_STATISTICS = Trait("*_norm* *softmax* *attention* var var_mean std std_mean")
# The runs' own rounding must stay well below the errors that they model.
_FINEST_UNIT = 2.0**-49
_POOL_SLACK = 4099


class Unmeasurable(Exception):
    """The program does something that noisy runs cannot follow."""


def moves(op: OpOverload) -> bool:
    """Whether each element of its results is one of its operands', or a constant."""
    return traits.is_view(op) or torch.Tag.inplace_view in op.tags or elementwise.RULES.get(op) is not None


def address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def operands_of(args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in([args, list(kwargs.values())])


def with_operands(change: Callable[[Tensor], Tensor], args: list[Any], kwargs: dict[str, Any]) -> Call:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, Tensor) and is_inexact(value.dtype) else value

    return changed(args), {name: changed(value) for name, value in kwargs.items()}


@dataclass
class _Error:
    """The rounding error of one result."""

    size: Tensor
    keys: Tensor
    """A hash of each value. Equal values round alike, so their errors add up in a sum, and they stay equal."""
    drift: Tensor | None
    """What rounding the call's numbers does to all the elements at once."""


@dataclass
class _Plan:
    """What the exact run learnt about one call."""

    dtypes: list[torch.dtype]
    """Of its operands, as recorded."""
    declared: torch.dtype | None
    writes: bool
    is_adapted: bool = False
    """Whether it takes more than widening its tensors to call it in f64."""
    inner: float = 0.0
    """The errors inside it, as a relative change of its operands."""
    unit: float = 0.0
    flush_below: float = 0.0
    errors: dict[int, _Error] = field(default_factory=dict)
    """By position among the tensors that it makes or writes."""


class NoisyRuns:
    """Each run gives the outputs, then the final contents of the inputs, then the `watched` names' values."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        device: torch.device,
        arithmetic: Arithmetic,
        watched: Sequence[str] = (),
    ) -> None:
        self.program, self._inputs, self._device, self._arithmetic = program, inputs, device, arithmetic
        self.watched, self._shapes = watched, shapes_of(program)
        self._plans: list[_Plan | None] = []
        self._stored_as: dict[int, torch.dtype] = {}
        self._stepped: set[int] = set()
        self._reads_numbers = False
        self._longest = 0
        self.written: set[int] = set()
        self.side_results: set[int] = set()
        """The storages of indices, saved statistics and the like."""
        self.coarsest = _FINEST_UNIT
        """The largest relative error of one rounding."""
        wide = copies(inputs, device, widened)
        self._stored_as |= {address(tensor): given.dtype for tensor, given in zip(wide, inputs, strict=True)}
        self.exact = self.run(self._planned, wide)

    def dtype(self, tensor: Tensor) -> torch.dtype:
        """For a tensor of the exact run, the dtype that it has when the program runs as recorded."""
        stored = self._stored_as.get(address(tensor), tensor.dtype)
        if stored.is_complex != tensor.is_complex():
            return stored.to_complex() if tensor.is_complex() else stored.to_real()
        return stored

    def may_jump(self, tensor: Tensor) -> bool:
        """Whether a tensor of the exact run depends on a step."""
        return self._reads_numbers or address(tensor) in self._stepped

    def operand_dtypes(self, index: int) -> list[torch.dtype] | None:
        """None for a view."""
        return None if (plan := self._plans[index]) is None else plan.dtypes

    def declared(self, index: int) -> torch.dtype | None:
        """The dtype of a call's first result, as recorded."""
        return None if (plan := self._plans[index]) is None else plan.declared

    def run(self, step: Step, wide: list[Tensor] | None = None) -> list[Tensor]:
        wide = copies(self._inputs, self._device, widened) if wide is None else wide
        # A call such as unsqueeze_ changes its operand's shape; these views keep the declared ones.
        views = [tensor.detach() for tensor in wide]
        with f64_by_default(self._device):
            names = execute(self.program, wide, self._device, step)
            leaves = flatten([names[name] for name in self.program.outputs])
            outputs = [torch.as_tensor(leaf, device=self._device) for leaf in leaves if leaf is not None]
        return [*outputs, *views, *(names[name] for name in self.watched)]

    def called(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The call's exact result."""
        plan = self._plans[index]
        return _adapted(plan, op, args, kwargs)[0] if plan is not None and plan.is_adapted else op(*args, **kwargs)

    def noisy(self, seed: int, gain: float = 1.0) -> list[Tensor]:
        """A run whose errors are `gain` times their size. One that enlarges them also breaks ties and makes them."""
        random = torch.Generator().manual_seed(seed)
        pool = torch.rand(self._longest + _POOL_SLACK, generator=random, dtype=torch.float64).mul_(2).sub_(1)
        pool = pool.to(self._device)
        chance = Random(seed)

        def drawn() -> int:
            """An odd 64-bit integer. Its product with a key is uniform in that range."""
            return chance.getrandbits(64) - 2**63 | 1

        def uniform(like: Tensor) -> Tensor:
            start = drawn() % _POOL_SLACK
            return pool[start : start + like.numel()].view(like.shape)

        def step(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if (plan := self._plans[index]) is None:
                return op(*args, **kwargs)
            targets = _targets(op, args, kwargs) if plan.writes else []
            # Half of the runs flush subnormals, where the arithmetic may.
            below = plan.flush_below if seed % 2 else 0.0

            def read(tensor: Tensor) -> Tensor:
                if any(tensor is target for target in targets):
                    return tensor
                tensor = tensor * (tensor.abs() >= below) if below else tensor
                return tensor * uniform(tensor).mul(gain * plan.inner).add_(1) if plan.inner else tensor

            if plan.inner or (below and not moves(op)):
                args, kwargs = with_operands(read, args, kwargs)
            if op in CHOOSES:
                result = self._choice(
                    index, op, args, kwargs, uniform(args[0]) * (abs(gain) > 1) * math.copysign(1, gain)
                )
            else:
                result = self.called(index, op, args, kwargs)
            if gain < 0 and op in _EQUALITIES and plan.unit:
                # No random error lands on the other operand, but a rounding can.
                apart = (args[0] - args[1]).abs()
                result = result ^ ((apart > 0) & (apart <= -gain * plan.unit * args[0].abs()))
            made = made_by(result, targets, args, kwargs) if plan.errors else []
            for position, error in plan.errors.items():
                tensor = made[position]
                if tensor.shape != error.size.shape:
                    raise Unmeasurable("a shape depends on rounding")
                tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                size = error.size if tensor.shape == error.size.shape else error.size[..., None]
                tensor.addcmul_(size, error.keys * drawn(), value=gain / 2**63)
                if error.drift is not None:
                    made[position].add_(error.drift, alpha=gain * drawn() / 2**63)
                if below:
                    tensor.masked_fill_(tensor.abs() < below, 0)
            return result

        return self.run(step)

    def _choice(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any], nudge: Tensor) -> Any:
        """With ties broken by the nudge, and in another order where any will do."""
        source = args[0]
        if source.is_floating_point():
            source = source * (1 + nudge * 2.0**-44) + nudge * 2.0**-900
        elif op not in _FIRST_OF_TIES and not kwargs.get("stable"):
            order = op(source.double() + nudge / 4, *args[1:], **kwargs)
            return order if isinstance(order, Tensor) else (op(*args, **kwargs)[0], order[-1])
        result = self.called(index, op, [source, *args[1:]], kwargs)
        given = bind(op, args, kwargs)
        if not given.get("sorted", True) and source.dim() and (turn := float(nudge.flatten()[:1].sum())):
            return tuple(each.roll(int(turn * 2**20), given["dim"]) for each in result)
        return result

    def _planned(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise Unmeasurable("it reads the bits of a value")
        if (op.is_view or torch.Tag.inplace_view in op.tags) and not op._can_decompose():
            self._plans.append(None)
            return op(*args, **kwargs)
        operands, targets = operands_of(args, kwargs), _targets(op, args, kwargs)
        declared = [getattr(meta, "dtype", None) for meta in flatten(self._shapes.steps[index].result)] or [None]
        plan = _Plan([self.dtype(tensor) for tensor in operands], declared[0], bool(targets))
        self._plans.append(plan)
        read = [tensor.clone() if any(tensor is each for each in targets) else tensor for tensor in operands]
        result, alternatives, plan.is_adapted = _adapted(plan, op, args, kwargs)
        made = made_by(result, targets, args, kwargs)
        narrowest = narrowest_of([*declared, *plan.dtypes]) or torch.float32
        for position, tensor in enumerate(flatten(result)):
            if any(tensor is each for each in made[len(targets) :]):
                known = declared[position] if len(declared) == len(flatten(result)) else None
                if known is None or is_inexact(known) != is_inexact(tensor.dtype):
                    known = narrowest if is_inexact(tensor.dtype) else tensor.dtype
                self._stored_as[address(tensor)] = known
        self._follow(op, operands, made, len(targets), result)
        self._size_errors(plan, op, (args, kwargs), read, made, alternatives, narrowest)
        return result

    def _follow(self, op: OpOverload, operands: list[Tensor], made: list[Tensor], written: int, result: Any) -> None:
        self._longest = max([self._longest, *(tensor.numel() for tensor in operands)])
        self._reads_numbers |= isinstance(result, int | float)
        self.written |= {address(tensor) for tensor in made[:written]}
        is_step = op in _STEPS or any(fp8.is_rounding_cast(op, self.dtype(tensor)) for tensor in made)
        after_step = is_step or any(address(tensor) in self._stepped for tensor in operands)
        reads_floats = any(is_inexact(tensor.dtype) for tensor in operands)
        for position, tensor in enumerate(made):
            if position >= written:  # a dead tensor may have had the address
                for known in (self._stepped, self.written, self.side_results):
                    known.discard(address(tensor))
            if after_step or (not is_inexact(tensor.dtype) and (reads_floats or op in CHOOSES)):
                self._stepped.add(address(tensor))
            if op in CHOOSES or (position > written and op not in traits.BACKWARD):
                self.side_results.add(address(tensor))

    def _size_errors(
        self,
        plan: _Plan,
        op: OpOverload,
        call: Call,
        operands: list[Tensor],
        made: list[Tensor],
        alternatives: list[Tensor],
        narrowest: torch.dtype,
    ) -> None:
        limits = precision(self._arithmetic, narrowest)
        plan.flush_below = limits.flush_below
        if any(is_inexact(dtype) for dtype in plan.dtypes):
            plan.unit = max(limits.stored_unit, limits.unit, _FINEST_UNIT)
            self.coarsest = max(self.coarsest, plan.unit)
        floats = {position: tensor for position, tensor in enumerate(made) if is_inexact(tensor.dtype)}
        working = 0.0 if moves(op) or op in _WHOLE else _working_unit(op, limits)
        if floats and working and not elementwise.is_elementwise(op):
            plan.inner = max(working, _accumulated(op, operands, made[0], limits))
            if op in _ATTENTION or first_cast(op, call) not in (None, *plan.dtypes[:1]):
                plan.inner = max(plan.inner, limits.stored_unit)
            if not made[0].is_cpu:
                plan.inner = max(plan.inner, gpu_sums.operand_error(op, named(op, *call), limits))
        for position, tensor in floats.items():
            size = self._error_size(op, call, operands, tensor, working)
            drift = (alternatives[0] - tensor).nan_to_num_(0.0, 0.0, 0.0) if alternatives else None
            if size is not None or drift is not None:
                size = torch.zeros_like(tensor, dtype=torch.float64) if size is None else size
                bits = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(torch.int64)
                plan.errors[position] = _Error(size, bits ^ (bits >> 29), drift)

    def _error_size(
        self, op: OpOverload, call: Call, operands: list[Tensor], result: Tensor, working: float
    ) -> Tensor | None:
        dtype = self.dtype(result)
        numbers = [leaf for leaf in flatten([call[0], list(call[1].values())]) if type(leaf) is float]
        converts = op in traits.CASTS or any(is_inexact(t.dtype) and self.dtype(t) != dtype for t in operands)
        if op in traits.UNINITIALISED or not (working or numbers or converts):
            return None
        if fp8.is_rounding_cast(op, dtype):
            return None
        stored, size = torch.finfo(dtype), result.abs().nan_to_num_(0.0, 0.0)
        if (
            op in traits.CASTS
            and torch.can_cast(dtype, source := self.dtype(operands[-1]))
            and (promoted(source, dtype) == dtype)
        ):
            return None
        rounded = result.to(dtype).to(result.dtype) != result
        if not working and not converts:
            rounded &= torch.isin(size, size.new_tensor(numbers).abs())
        error = torch.where(rounded, (size * (stored.eps / 2)).clamp_(min=stored.tiny * stored.eps / 2), 0.0)
        error = torch.maximum(error, size * working)
        if elementwise.is_elementwise(op):
            # As in relu, or a product with a mask, an element that is passed on is not rounded again.
            for operand in operands:
                if is_inexact(operand.dtype) and self._stored_as.get(address(operand), dtype) == dtype:
                    error.masked_fill_(operand.abs() == size, 0.0)
        return error if error.any() else None


def _working_unit(op: OpOverload, limits: Precision) -> float:
    """The largest error of one call that is likely. The analysis allows twice as much."""
    is_narrow = limits.unit > limits.fine_unit
    return max(_FINEST_UNIT, limits.unit * (1 if is_narrow or op in _ROUNDS_ONCE else limits.roundings[2] / 2))


def _accumulated(op: OpOverload, operands: list[Tensor], result: Tensor, limits: Precision) -> float:
    """The random walk of a sum, whose terms are the last dimension of an operand, or all that one element takes."""
    lengths = [max(*tensor.shape[-1:], 1, tensor.numel() / max(result.numel(), 1)) for tensor in operands]
    unit = limits.fine_unit if op in _STATISTICS else limits.sum_unit
    return unit * math.sqrt(min(max(lengths, default=1), limits.longest_run)) / 2


def _adapted(plan: _Plan, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor], bool]:
    """The result in f64, others that are as right, and whether the plain call would have given something else."""
    dtypes = {id(tensor): dtype for tensor, dtype in zip(operands_of(args, kwargs), plan.dtypes, strict=True)}

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return dtypes.get(id(tensor), tensor.dtype)

    wide, alternatives = widen(op, (args, kwargs), dtype_of, plan.declared)
    before, after = (flatten([call[0], list(call[1].values())]) for call in ((args, kwargs), wide))
    chosen = as_recorded(op, wide, dtype_of)
    result = in_any_dtype(op)(*wide[0], **wide[1])
    if chosen is not None:
        result.copy_(chosen)
    if rounds := fp8.is_rounding_cast(op, plan.declared):
        assert plan.declared is not None
        result.copy_(fp8.nearest(result, plan.declared))
    if op in traits.UNINITIALISED:
        storage_of(result).zero_()
    is_same = len(before) == len(after) and all(old is new for old, new in zip(before, after, strict=True))
    is_plain = is_same and chosen is None and not rounds and op not in traits.UNINITIALISED and in_any_dtype(op) is op
    return result, alternatives, not is_plain


def _targets(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return written_tensors(op, bind(op, args, kwargs))


def made_by(result: Any, targets: list[Tensor], args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call wrote to, then its results that have new memory."""
    old = {address(tensor) for tensor in operands_of(args, kwargs)}
    return [*targets, *(tensor for tensor in tensors_in(result) if address(tensor) not in old)]
