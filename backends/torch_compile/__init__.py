"""`compile:NAME` and `compile:MODULE:FUNCTION`: any torch.compile backend, registered or importable."""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch._dynamo
from torch import Tensor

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
    content_digest,
)

from ..common.blame import DYNAMO, ModelTrials, ProgramTrials, Trials, blame_eager, fails_in_dynamo, only_with
from ..common.dynamo import compiling, dynamism, features, parse_options, require_dynamo
from ..common.models import compiled_model, model_dynamism, model_script
from ..common.script import compiled_script
from ..common.versions import torch_versions


class TorchCompile:
    keeps_layout = True
    has_sparse = False
    variants = frozenset({"dynamic"})

    def __init__(self, target: Target) -> None:
        require_dynamo()
        self._target, self.features = target, features(target)
        self._versions = torch_versions()
        name, _, function = str(target.argument).partition(":")
        self._backend: Any = name
        if function:
            sys.path.append(os.getcwd())
            try:
                module = importlib.import_module(name)
            except ImportError as error:
                raise Unavailable(f"cannot import {name}: {error}. Put it in this folder, or on PYTHONPATH.") from None
            self._backend = getattr(module, function, None)
            if not callable(self._backend):
                raise Unavailable(f"the module {name} has no function {function}")
            self._versions |= {name: content_digest(Path(module.__file__).read_bytes())} if module.__file__ else {}
        elif name not in torch._dynamo.list_backends(exclude_tags=()):
            known = ", ".join([*torch._dynamo.list_backends(), "aot_eager", "eager"])
            raise Unavailable(f"torch.compile has no backend {name!r}; it has {known} and others")

    def versions(self) -> Mapping[str, str]:
        return self._versions

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        with compiling(
            program, self._target.device, dynamic=dynamism(self._target, program), **self._settings()
        ) as run:
            run(inputs)
        return Executable(run)

    def blame(self, lab: Lab) -> Blame:
        device = self._target.device
        return blame_eager(lab, device) or self._blame(ProgramTrials(lab, device), dynamism(self._target, lab.program))

    def _blame(self, trials: Trials, dynamic: bool | None) -> Blame:
        dynamo = fails_in_dynamo(trials, dynamic)
        if dynamo is None:
            blame = Blame(detail='Dynamo or the backend: backend="eager" fails in another way')
        elif dynamo:
            blame = DYNAMO
        else:
            module = getattr(torch._dynamo.lookup_backend(self._backend), "__module__", "")
            detail = f'{self._target.argument}: backend="eager" is right'
            blame = Blame("backend", detail, "pytorch-compile" if module.startswith("torch.") else "other")
        if dynamic is not False and trials.fails("static shapes", dynamic=False, **self._settings()) is False:
            return only_with(blame, "dynamic shapes")
        return blame

    def _settings(self) -> dict[str, Any]:
        return {"backend": self._backend, "options": parse_options(self._target.options) or None}

    def _in_script(self) -> tuple[str, list[str]]:
        """An expression for the backend, and the lines that it needs."""
        name, _, function = str(self._target.argument).partition(":")
        # A module's own name could clash with those of the script.
        setup = ["sys.path.append(os.getcwd())", f"from {name} import {function} as backend"] if function else []
        setup += ['sys.modules["openvino_telemetry"] = None  # or OpenVINO reports home'] * (name == "openvino")
        return "backend" if function else repr(name), setup

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        return compiled_script(program, self._target, parse_options(self._target.options), *self._in_script())

    def compile_model(self, model: Model) -> CompiledModel:
        return compiled_model(model, dynamic=model_dynamism(self._target), **self._settings())

    def blame_model(self, lab: ModelLab) -> Blame:
        return self._blame(ModelTrials(lab), model_dynamism(self._target))

    def model_script(self, blame: Blame) -> Script:
        return model_script(self._target, parse_options(self._target.options), *self._in_script())
