"""Programs of one call, recorded from the samples in the installed torch's OpInfo database."""

import contextlib
import fnmatch
import functools
import itertools
import random
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from difftest.aten import bind, flatten, traits
from difftest.aten.tables import Trait
from difftest.program import ParseError, Program, Ref, TensorSpec, case_id, format_row
from difftest.program.operators import operator_name
from difftest.sources.cases import Case
from difftest.sources.notation import Inexpressible, obstacle, row_of

MAX_ELEMENTS = 2**16
MAX_VALUES = 2**12

# Operators whose float arguments are not free: structured matrices, sorted boundaries, probabilities, variances,
# values that are cast to integers, and what a forward pass saved.
_STRUCTURED = Trait(
    "*linalg_* *cholesky* lu_* triangular_solve geqrf ormqr searchsorted bucketize *hist* bincount *cross_entropy* "
    "*ctc_loss* bernoulli multinomial poisson* binomial normal* *gamma* *dirichlet* fractional* *segment_reduce* "
    "_fft_c2r special_* *backward*",
    but="linalg_vector_norm linalg_cross binary_cross_entropy_with_logits",
)
_FREE_ANYWAY = Trait(
    "*convolution_backward* *pool?d_backward *pad?d_backward *upsample*_backward *select_backward slice_backward "
    "diagonal_backward unfold_backward"
)
# Autograd's and Python's bookkeeping.
_NOT_RECORDED = Trait("detach.default lift_fresh set_.*")


@dataclass(frozen=True)
class Recorded:
    """One ATen call that a sample made. The program's inputs have no `values`: `tensors` holds the sample's own."""

    program: Program
    tensors: list[Tensor]
    op: OpOverload
    info: Any
    """The OpInfo whose sample it was."""


def opinfo_cases(seed: int = 0, ops: Sequence[str] = ()) -> list[Case]:
    """The distinct calls of every OpInfo, in f32 and in one other dtype. `ops` are globs such as `aten.add.*`."""
    wanted = functools.cache(lambda op: not ops or any(_matches(str(op), pattern) for pattern in ops))
    cases: dict[str, Case] = {}
    seen: set[str] = set()
    for info in database():
        for dtype in _dtypes(info, seed):
            for call in record(info, dtype, seed, wanted):
                # Calls that differ only in their values are one case.
                if (bare := case_id(call.program)) in seen or (program := _with_values(call)) is None:
                    continue
                seen.add(bare)
                op, args = format_row(program) or (None, None)
                model = f"OpInfo/{info.full_name}"
                key = case_id(program)
                cases[key] = Case(key, program, model, op, args, {model: 1}, synthetic=True)
    return list(cases.values())


def _matches(op: str, pattern: str) -> bool:
    pattern = re.sub(r"^(torch\.ops\.)?aten(\.|::)", "", pattern.strip().lower())
    name = op.lower().removeprefix("aten.")
    return (
        fnmatch.fnmatchcase(name, pattern)
        or fnmatch.fnmatchcase(name.partition(".")[0], pattern)
        or (fnmatch.fnmatchcase(op.lower(), pattern))
    )


@functools.cache
def database() -> list[Any]:
    # The import would otherwise freeze torch.backends' flags for the rest of the process.
    with _isolated(0), getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return list(op_db)


def _dtypes(info: Any, seed: int) -> list[torch.dtype]:
    supported = info.supported_dtypes("cpu")
    others = [dtype for dtype in (torch.int64, torch.uint8, torch.bool, torch.complex64) if dtype in supported]
    chosen = [random.Random(f"{seed} {info.full_name}").choice(others)] if others else []
    return [torch.float32, *chosen] if torch.float32 in supported else chosen


@contextlib.contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Seed all three generators that samples draw from, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def record(
    info: Any, dtype: torch.dtype, seed: int, wanted: Callable[[OpOverload], bool], most: int | None = None
) -> list[Recorded]:
    """The wanted calls that an OpInfo's samples make on the CPU, and those of their backward passes for real floats."""
    backward = dtype.is_floating_point and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    recorder = _Recorder(info, wanted)
    with _isolated(zlib.crc32(f"{seed} {info.full_name} {dtype}".encode())), torch.enable_grad():
        # `info.sample_inputs` gives the same samples, but inspects the whole call stack first, which is slow.
        for sample in itertools.islice(info.sample_inputs_func(info, "cpu", dtype, backward), most):
            # Some samples fail in eager, as their OpInfo's own skips say. A call that raises is not recorded.
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError):
                with recorder:
                    result = info(sample.input, *sample.args, **sample.kwargs)
                outputs = [out for out in flatten(result) if _expressible(out) and out.requires_grad]
                grads = [torch.randn(out.shape, dtype=out.dtype) for out in outputs]
                leaves = flatten([sample.input, sample.args, list(sample.kwargs.values())])
                leaves = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
                if outputs and leaves:
                    recorder.backward = True
                    with recorder:
                        torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
            recorder.backward = False
    return recorder.calls


class _Recorder(TorchDispatchMode):
    def __init__(self, info: Any, wanted: Callable[[OpOverload], bool]) -> None:
        super().__init__()
        self.calls: list[Recorded] = []
        self.backward = False
        self._info = info
        self._wanted = wanted

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = None
        # The other calls of a backward pass are ordinary forward operators, which have OpInfos of their own.
        if _callable(op) and self._wanted(op) and (not self.backward or op in traits.BACKWARD):
            with contextlib.suppress(Inexpressible):
                call = Recorded(*_program(op, args, kwargs), op, self._info)
        result = op(*args, **kwargs)
        if op in traits.UNINITIALISED:  # later calls must not record whatever the memory held
            with contextlib.suppress(RuntimeError):
                result.zero_()
        results = [part for part in flatten(result) if part is not None]
        if call is not None and results and all(map(_expressible, results)):
            self.calls.append(call)
        return result


@functools.cache
def _callable(op: OpOverload) -> bool:
    try:
        operator_name(str(op))
    except ParseError:
        return False
    return op not in _NOT_RECORDED


def _expressible(value: Any) -> bool:
    return isinstance(value, Tensor) and obstacle(value) is None and value.device.type == "cpu"


def _program(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Program, list[Tensor]]:
    program, tensors = row_of(op, args, kwargs)
    specs = [spec for _, spec in program.inputs]
    if not all(map(_expressible, tensors)) or any(max(spec.span, spec.numel) > MAX_ELEMENTS for spec in specs):
        raise Inexpressible("a tensor is too large, or not on the CPU")
    return program, list(map(_copy, tensors, specs))


def _copy(tensor: Tensor, spec: TensorSpec) -> Tensor:
    memory = tensor.detach().as_strided([spec.span], [1], 0).clone()
    return memory.as_strided(spec.shape, spec.strides, spec.offset)


def _with_values(call: Recorded) -> Program | None:
    """The program with the sample's values wherever drawn ones might be invalid, or None if those are too many."""
    program = call.program
    given = bind(call.op, program.calls[0].args, dict(program.calls[0].kwargs))
    roles = {ref.name: role for role, value in given.items() for ref in flatten(value) if isinstance(ref, Ref)}
    inputs = []
    for (name, spec), tensor in zip(program.inputs, call.tensors, strict=True):
        if spec.numel and not _is_free(call, roles[name], tensor):
            if spec.numel > MAX_VALUES:
                return None
            spec = replace(spec, values=tuple(tensor.flatten().tolist()))
        inputs.append((name, spec))
    return replace(program, inputs=tuple(inputs))


def _is_free(call: Recorded, role: str, tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return call.op.is_view or call.op in traits.TAKES_ANY_INTEGER
    if call.op in traits.CASTS:
        return False
    if role.startswith("grad") or call.op in _FREE_ANYWAY:
        return True
    restricted = getattr(call.info, "domain", (None, None)) != (None, None)
    return not (restricted or role == "running_var" or call.op in _STRUCTURED)
