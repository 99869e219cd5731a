"""`compile:NAME` and `compile:MODULE:FUNCTION`: any torch.compile backend, registered or importable."""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch._dynamo
from torch import Tensor

from difftest.backend import Blame, Executable, Lab, Program, Script, Target, Unavailable, content_digest

from ..common.blame import DYNAMO, blame_eager, fails_compiled, fails_in_dynamo, only_with
from ..common.dynamo import compiling, dynamism, features, parse_options, require_dynamo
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
        settings = {
            "dynamic": dynamism(self._target, program),
            "options": parse_options(self._target.options) or None,
        }
        with compiling(program, self._target.device, backend=self._backend, **settings) as run:
            run(inputs)
        return Executable(run)

    def blame(self, lab: Lab) -> Blame:
        device, dynamic = self._target.device, dynamism(self._target, lab.program)
        if eager := blame_eager(lab, device):
            return eager
        dynamo = fails_in_dynamo(lab, device, dynamic)
        if dynamo is None:
            blame = Blame(detail='Dynamo or the backend: backend="eager" fails in another way')
        elif dynamo:
            blame = DYNAMO
        else:
            module = getattr(torch._dynamo.lookup_backend(self._backend), "__module__", "")
            detail = f'{self._target.argument}: backend="eager" is right'
            blame = Blame("backend", detail, "pytorch-compile" if module.startswith("torch.") else "other")
        settings: dict[str, Any] = {"backend": self._backend, "options": parse_options(self._target.options) or None}
        if dynamic is not False and fails_compiled(lab, "static shapes", device, dynamic=False, **settings) is False:
            return only_with(blame, "dynamic shapes")
        return blame

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        name, _, function = str(self._target.argument).partition(":")
        # A module's own name could clash with those of the script.
        setup = ["sys.path.append(os.getcwd())", f"from {name} import {function} as backend"] if function else []
        options = parse_options(self._target.options)
        return compiled_script(program, self._target, options, "backend" if function else repr(name), setup)
