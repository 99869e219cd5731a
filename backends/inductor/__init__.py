"""torch.compile with Inductor: C++ kernels on the CPU, Triton kernels on CUDA."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch._inductor import config, list_mode_options
from torch._inductor.utils import run_and_get_code

from difftest.backend import (
    Blame,
    CompiledModel,
    Executable,
    Lab,
    Model,
    ModelLab,
    Program,
    Script,
    Target,
    Unavailable,
)

from ..common.blame import ModelTrials, ProgramTrials, blame_eager
from ..common.dynamo import compiling, dynamism, features, parse_options, require_dynamo
from ..common.models import compiled_model, model_dynamism, model_script
from ..common.script import compiled_script
from ..common.versions import torch_versions
from .audit import AuditorFor, Hooks
from .blame import Inquiry
from .build import Build

_FELL_BACK = "a kernel was built with Inductor's own command, because difftest's quick build failed"
_VARIANT_OPTIONS = {"freezing": {"freezing": True}, "cpp-wrapper": {"cpp_wrapper": True}}
_GENERATED = re.compile(r"\b(cpp_\w+\(|triton_\w+\.run\(|call_triton_\w+\(|launchKernel\()")
# The C++ wrapper calls a device's kernels through shims, and any other operator through the dispatcher or Python.
_LIBRARY = re.compile(
    r"extern_kernels\.|torch\.ops\.|\baten\.|\.copy_\(|PyObject_Call"
    r"|\baoti_torch_(cpu_|cuda_|call_dispatcher|proxy_executor|copy_|clone|\w+_out\(|repeat_interleave)"
)


def classify(code: str) -> Literal["generated", "library", "view"]:
    """What the wrapper's functions launch. Kernels' sources and comments mention other ops, so they are left out."""
    calls = re.findall(r"^ *def (?:call|partition_\d+)\(.*?(?=^\S|\Z)", code, re.MULTILINE | re.DOTALL)
    entries = re.findall(
        r"^void (?:inductor_entry_impl|AOTInductorModel::run_impl)\(.*?^\}", code, re.MULTILINE | re.DOTALL
    )
    body = re.sub(r"#.*", "", "\n".join(calls)) + re.sub(r'"[^"\n]*"|//.*', "", "\n".join(entries))
    return "generated" if _GENERATED.search(body) else "library" if _LIBRARY.search(body) else "view"


class Inductor:
    keeps_layout = True
    has_sparse = False
    variants = frozenset({"dynamic", "max-autotune", "stock", *_VARIANT_OPTIONS})

    def __init__(self, target: Target) -> None:
        if target.argument is not None:
            raise Unavailable("inductor takes no argument")
        if target.device == "cuda" and importlib.util.find_spec("triton") is None:
            raise Unavailable("Inductor needs Triton on CUDA: install the triton release that your torch asks for")
        self._target, self.features, self._hooks = target, features(target), Hooks()
        self._build = Build(quick=False)
        if target.is_guest:
            return
        require_dynamo()
        # One case has few kernels, and a pool of compile processes would only compete with the other workers.
        config.compile_threads = 1
        # CUDA graphs reuse their outputs' memory, which would defeat the checks of aliasing.
        tuned = list_mode_options("max-autotune-no-cudagraphs") if "max-autotune" in target.variants else {}
        self._options: dict[str, Any] = tuned | ({"freezing": True} if config.freezing else {})
        for variant in sorted(target.variants):
            self._options |= _VARIANT_OPTIONS.get(variant, {})
        self._options |= parse_options(target.options)
        try:
            torch.compile(abs, options=self._options)
        except (RuntimeError, AttributeError) as error:
            raise Unavailable(f"bad --option: {str(error).split(', known options')[0]}") from None
        with config.patch({key.replace("-", "_"): value for key, value in self._options.items()}):
            # The short cuts replace the kernels' precompiled header, which the C++ wrapper does not use.
            applies = config.cpp_cache_precompile_headers and not config.cpp_wrapper
        self._build = Build(quick=applies and "stock" not in target.variants)
        self._surveyed: tuple[Program, str] | None = None

    def versions(self) -> Mapping[str, str]:
        triton = {"triton": importlib.import_module("triton").__version__} if self._target.device == "cuda" else {}
        return torch_versions() | triton | {"C++ build": self._build.name}

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        dynamic, build = dynamism(self._target, program), self._build
        notes: list[str] = []

        def run(arguments: Sequence[Any]) -> Any:
            build.use()  # a later call may compile again
            result = compiled(arguments)
            if build.sources and build.fell_back():
                notes[:] = [_FELL_BACK]
            return result

        build.sources.clear()
        with compiling(program, self._target.device, dynamic=dynamic, options=self._options) as compiled:
            _, sources = run_and_get_code(run, inputs)
        code = "\n".join(sources)
        return Executable(run, code=code, executed_as=classify(code), notes=notes)

    def blame(self, lab: Lab) -> Blame:
        self._build.use()
        device = self._target.device
        inquiry = Inquiry(ProgramTrials(lab, device), dynamism(self._target, lab.program), self._options)
        blame = blame_eager(lab, device) or inquiry.blame()
        # Writing the code may kill the process, which only a lab survives.
        self._surveyed = lab.program, inquiry.survey().code
        return blame

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        code = self._surveyed[1] if self._surveyed and self._surveyed[0] == program else ""
        return compiled_script(program, self._target, self._options, files={"output_code.py": code} if code else {})

    def compile_model(self, model: Model) -> CompiledModel:
        self._hooks.forget()
        return compiled_model(model, self._building, dynamic=model_dynamism(self._target), options=self._options)

    def _building(self) -> AbstractContextManager[None]:
        self._build.use()
        return nullcontext()

    def auditing(self, auditor_for: AuditorFor) -> AbstractContextManager[None]:
        return self._hooks.auditing(auditor_for)

    def blame_model(self, lab: ModelLab) -> Blame:
        self._build.use()
        return Inquiry(ModelTrials(lab), model_dynamism(self._target), self._options).blame()

    def model_script(self, blame: Blame) -> Script:
        is_dynamo = blame.stage == "dynamo" and not self._options
        return model_script(self._target, self._options, '"eager"' if is_dynamo else None)
