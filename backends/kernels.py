"""`kernels:FILE.py`: a user's own kernels. The file has a dict `KERNELS` from operators to functions."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import InvalidCall, execute, resolve
from difftest.backend import Declined, Executable, Program, Target, Unavailable, Unsupported
from difftest.program import ParseError
from difftest.program.operators import operator_name

from .versions import file_version, torch_versions


def _load(path: Path) -> dict[OpOverload, Callable[..., Any]]:
    spec = importlib.util.spec_from_file_location(f"difftest_kernels_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Unavailable(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unavailable(f"{path}: {error}") from None
    table = getattr(module, "KERNELS", None)
    if not isinstance(table, Mapping) or not table:
        raise Unavailable(f'{path} must define a dict such as KERNELS = {{"aten.add.Tensor": my_add}}')
    try:
        return {resolve(operator_name(str(op))): kernel for op, kernel in table.items()}
    except (InvalidCall, ParseError) as error:
        raise Unavailable(f"{path}: {error}") from None


class Kernels:
    # A kernel gets the recorded strides, but may lay its result out as it likes.
    keeps_layout = False
    has_sparse = False
    variants: frozenset[str] = frozenset()

    def __init__(self, target: Target) -> None:
        if target.options:
            raise Unavailable("kernels take no options")
        if target.device == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # Triton has no other way to run on a CPU
        self._device, self._path = target.device, Path(str(target.argument))
        self._kernels = _load(self._path)

    def versions(self) -> Mapping[str, str]:
        triton = {"triton": sys.modules["triton"].__version__} if "triton" in sys.modules else {}
        return torch_versions() | triton | {self._path.name: file_version(self._path)}

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        ops = dict.fromkeys(call.op for call in program.calls)
        missing = [op for op in ops if resolve(op) not in self._kernels]
        if len(missing) == len(ops):
            raise Declined(f"{self._path.name} has no kernel for {', '.join(missing)}")

        def call(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
            try:
                return self._kernels.get(op, op)(*args, **kwargs)
            except NotImplementedError as error:
                raise Unsupported(str(error) or f"the kernel for {op} raised NotImplementedError") from None

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            names = execute(program, tensors, self._device, call)
            return [names[name] for name in program.outputs]

        notes = [f"in eager, for want of a kernel: {', '.join(missing)}"] if missing else []
        return Executable(run, code=self._path.read_text(errors="replace"), notes=notes)
