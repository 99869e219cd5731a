"""Apache TVM: its Relax importer, and its default pipeline to LLVM. See docs/other-compilers.md."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from difftest.backend import ExportBackend, Result


class Tvm(ExportBackend):
    steps = f"{__name__}.steps"
    install = "pip install '.[tvm]' in difftest's checkout"
    refusals = r"(?i)NotImplementedError|\bunsupported\b|not (yet )?(support|implemented)|only supports?\b"
    project = "tvm"

    def versions(self) -> Mapping[str, str]:
        return {"tvm": self.module.tvm.__version__, **super().versions()}

    def code(self, converted: Any, compiled: Any) -> str:
        """Relax, then the LLVM of its kernels, without its metadata, which has addresses."""
        kernels = (module.inspect_source("ll") for module in compiled.executable.mod.imports if module.kind == "llvm")
        return "\n".join([converted.script(), *(re.sub(r"(?m)^!.*\n", "", text) for text in kernels)])

    def references(self, failure: Result) -> Mapping[str, Callable[[Any], Any]]:
        return {"TVM's C code generator": lambda converted: self.module.Compiled(converted, 1, {"kind": "c"})}
