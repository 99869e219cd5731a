"""Shapes and dtypes of a program's values, found without allocating them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental import _config as fx_config

from difftest.aten.interpret import arguments, assign, tensors_in, written_tensors
from difftest.aten.schema import TORCH_DTYPES, resolve
from difftest.aten.tables import Arguments, Table, named
from difftest.program import Call, Program, TensorSpec, format_program

META = torch.device("meta")
META_KERNELS: Table[Callable[[dict[str, Any]], Any]] = Table()
"""Empty results, from the arguments by name, for operators whose own meta kernel will not do."""


def meta_tensor(spec: TensorSpec) -> torch.Tensor:
    storage = torch.empty(spec.span, dtype=TORCH_DTYPES[spec.dtype], device=META)
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


@META_KERNELS("_grouped_mm.default")
def _grouped_product(given: dict[str, Any]) -> Any:
    """Its own meta kernel takes only bf16."""
    a, b = given["self"], given["mat2"]
    groups = [len(a if given["offs"] is None else given["offs"])] if a.ndim == b.ndim else []
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]], dtype=given["out_dtype"] or a.dtype)


@META_KERNELS("_scaled_mm.default")
def _scaled_product(given: dict[str, Any]) -> Any:
    """Its own meta kernel takes only the sizes and layouts that CUDA does."""
    a, b = given["self"], given["mat2"]
    return torch.mm(a.float(), b.float()).to(given["out_dtype"] or a.dtype)


@dataclass(frozen=True)
class Step:
    """A call with meta tensors for its arguments, as they were before it ran, and for its result."""

    call: Call
    op: OpOverload
    arguments: Arguments
    result: Any
    """None if it cannot be known without the values, or if the call is invalid."""


class Shapes:
    """Follows a program call by call on meta tensors."""

    def __init__(self, program: Program | None = None) -> None:
        self.names: dict[str, Any] = {}
        self.steps: list[Step] = []
        self.complete = True
        """Whether every result is known."""
        if program is not None:
            self.names = {name: meta_tensor(spec) for name, spec in program.inputs} | dict(program.numbers)
            for call in program.calls:
                self.add(call)

    def arguments(self, call: Call) -> Arguments:
        frozen = {name: _detached(self.names[name]) for name in call.uses}
        return named(resolve(call.op), *arguments(call, frozen, META))

    def add(self, call: Call) -> Step:
        op, before = resolve(call.op), self.arguments(call)
        args, kwargs = arguments(call, self.names, META)
        try:
            # Where a shape depends on values, this gives the largest that it can be.
            with fx_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
                result = stand_in(vars(before)) if (stand_in := META_KERNELS.get(op)) else op(*args, **kwargs)
        except Exception:  # meta kernels raise many types; eager has the last word on validity
            result, self.complete = None, False
            self.names |= dict.fromkeys(call.names)
        else:
            assign(call, result, self.names)
        self.steps.append(Step(call, op, before, result))
        return self.steps[-1]

    def results(self) -> list[torch.Tensor]:
        return tensors_in([step.result for step in self.steps])


def written_inputs(program: Program) -> set[str]:
    """The inputs whose memory the program's first call writes to, through whatever view."""
    shapes = shapes_of(program)
    targets = (tensor for step in shapes.steps for tensor in written_tensors(step.op, vars(step.arguments)))
    storages = {tensor.untyped_storage()._cdata for tensor in targets}
    owners = {s.shares or name for name, s in program.inputs if shapes.names[name].untyped_storage()._cdata in storages}
    return {name for name, spec in program.inputs if (spec.shares or name) in owners}


def shapes_of(program: Program) -> Shapes:
    """Shared between callers, who must not change it."""
    # The text completes the key, since programs that differ only in 0 and 0.0 are equal.
    return _remembered(program, format_program(program))


@functools.lru_cache(maxsize=4)
def _remembered(program: Program, text: str) -> Shapes:
    return Shapes(program)


def _detached(value: Any) -> Any:
    # An op such as unsqueeze_ changes its argument's shape.
    return value.detach() if isinstance(value, torch.Tensor) else value
