"""`kernels:FILE.py`: a user's own kernels. The file has a dict `KERNELS` by operator, or a `ModelNew`."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from difftest.backend import (
    Blame,
    CompiledModel,
    Declined,
    Executable,
    Failed,
    InvalidCall,
    Lab,
    Model,
    ModelLab,
    Program,
    Script,
    Target,
    Unavailable,
    Unsupported,
    content_digest,
    execute,
    function_source,
    resolve,
    summary,
)

from ..common.blame import blame_eager
from ..common.script import torch_script, torch_settings
from ..common.versions import torch_versions
from .model_new import IN_SCRIPT, stand_in


def _load(path: Path) -> tuple[dict[OpOverload, tuple[str, Callable[..., Any]]], Any]:
    """Each kernel, with the file's spelling of its operator. And its `ModelNew`, if it has one."""
    spec = importlib.util.spec_from_file_location(f"difftest_kernels_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Unavailable(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unavailable(f"{path}: {error}") from None
    table, model_new = getattr(module, "KERNELS", {}), getattr(module, "ModelNew", None)
    if not isinstance(table, Mapping) or not (table or model_new):
        raise Unavailable(f'{path} must define a dict such as KERNELS = {{"aten.add.Tensor": my_add}}, or ModelNew')
    try:
        return {resolve(str(op)): (str(op), kernel) for op, kernel in table.items()}, model_new
    except InvalidCall as error:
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
        self._target, self._path = target, Path(str(target.argument))
        self._kernels, self._model_new = _load(self._path)

    def versions(self) -> Mapping[str, str]:
        triton = {"triton": sys.modules["triton"].__version__} if "triton" in sys.modules else {}
        return torch_versions() | triton | {self._path.name: content_digest(self._path.read_bytes())}

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        return self._with({op: kernel for op, (_, kernel) in self._kernels.items()}, program)

    def _with(self, kernels: Mapping[OpOverload, Callable[..., Any]], program: Program) -> Executable:
        ops = dict.fromkeys(call.op for call in program.calls)
        missing = [op for op in ops if resolve(op) not in kernels]
        if len(missing) == len(ops):
            raise Declined(f"{self._path.name} has no kernel for {', '.join(missing)}")

        def call(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
            try:
                return kernels.get(op, op)(*args, **kwargs)
            except NotImplementedError as error:
                raise Unsupported(str(error) or f"the kernel for {op} raised NotImplementedError") from None
            except Exception as error:  # a built-in function, or one with other parameters, raises in this frame
                raise Failed(summary(error)) from error

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            names = execute(program, tensors, self._target.device, call)
            return [names[name] for name in program.outputs]

        notes = [f"in eager, for want of a kernel: {', '.join(missing)}"] if missing else []
        return Executable(run, code=self._path.read_text(errors="replace"), notes=notes)

    def blame(self, lab: Lab) -> Blame:
        if eager := blame_eager(lab, self._target.device):
            return eager
        ops = dict.fromkeys(resolve(call.op) for call in lab.program.calls)
        used = {op: self._kernels[op][1] for op in ops if op in self._kernels}
        guilty = [
            f"the kernel for {op} in {self._path.name}"
            for op, kernel in used.items()
            if lab.fails(f"only the kernel for {op}", functools.partial(self._with, {op: kernel}, lab.program))
        ]
        if not guilty:
            return Blame(detail=f"no kernel fails alone, of those for {', '.join(map(str, used))}")
        return Blame("kernel", " and ".join(guilty), culprit=guilty[0] if len(guilty) == 1 else None)

    def compile_model(self, model: Model) -> CompiledModel:
        if self._model_new is None:
            raise Declined(f"{self._path.name} has no ModelNew")
        return replace(stand_in(model, self._model_new), code=self._path.read_text(errors="replace"))

    def blame_model(self, lab: ModelLab) -> Blame:
        return Blame("kernel", f"the ModelNew of {self._path.name}")

    def model_script(self, blame: Blame) -> Script:
        imports, setup = self._loading()
        return Script([*imports, "import torch"], "\n".join([*torch_settings(self._target), *setup, "\n", IN_SCRIPT]))

    def _loading(self) -> tuple[list[str], list[str]]:
        """A script's imports, and its lines that load the file as `module`."""
        path = self._path.resolve()
        imports = ["import importlib.util"]
        if self._target.device == "cpu" and "triton" in path.read_text(errors="replace"):
            imports += ["import os", 'os.environ["TRITON_INTERPRET"] = "1"']
        setup = [
            f"sys.path.append({str(path.parent)!r})",
            f'spec = importlib.util.spec_from_file_location("user_kernels", {str(path)!r})',
            "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)",
            "spec.loader.exec_module(module)",
        ]
        return imports, setup

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        imports, setup = self._loading()
        setup.append("_kernels = {str(op): kernel for op, kernel in module.KERNELS.items()}")
        lines = function_source(program, self._target.device, "with_kernels").splitlines(keepends=True)
        for number, call in enumerate(program.calls, start=1):
            if (op := resolve(call.op)) in self._kernels:
                packet, _, overload = str(op).rpartition(".")
                spelt = f"{op}(" if f"{op}(" in lines[number] else f"getattr({packet}, {overload!r})("
                lines[number] = lines[number].replace(spelt, f"_kernels[{self._kernels[op][0]!r}](", 1)
        return torch_script(program, self._target, "with_kernels", imports, setup, ["".join(lines)])
