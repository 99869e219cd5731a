"""IREE, through Turbine and torch-mlir, with its LLVM code generator for the CPU. See docs/other-compilers.md."""

import importlib.metadata
import re
from collections.abc import Callable, Mapping
from typing import Any

from difftest.backend import ExportBackend, Result, summary


class Iree(ExportBackend):
    steps = f"{__name__}.steps"
    install = "pip install '.[iree]' in difftest's checkout"
    refusals = (
        r"(?i)failed to legalize operation 'torch\.|NotImplementedError|\bun(supported|implemented)\b|not supported"
    )
    project = "iree"

    def versions(self) -> Mapping[str, str]:
        from iree.compiler.version import VERSION

        others = {name: importlib.metadata.version(name) for name in ("iree-base-runtime", "iree-turbine")}
        return {"iree": VERSION, **others, **super().versions()}

    def complaint(self, error: Exception) -> str:
        """The first diagnostic, without the operation that it prints."""
        diagnostic = re.search(r"error: (.*?)(: %\d.*)?$", str(error), re.MULTILINE)
        if diagnostic is None:
            return summary(error)
        unknown = re.search(r'name = "(torch\.[\w.]+)"', diagnostic[0])
        return diagnostic[1] + (f": {unknown[1]}" if unknown else "")

    def code(self, converted: Any, compiled: Any) -> str:
        return f"{converted[0]}\n{compiled.assembly}"

    def references(self, failure: Result) -> Mapping[str, Callable[[Any], Any]]:
        options = {"iree-hal-local-target-device-backends": "vmvx"}
        return {"IREE's VMVX interpreter": lambda converted: self.module.Compiled(converted, 1, options)}
