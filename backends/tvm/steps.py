"""The calls into Apache TVM. Reproducers quote this file."""

import os
from typing import Any

os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # or the import may build an extension that is not needed

import numpy as np
import torch
import tvm
from tvm.relax.frontend.torch import from_exported_program


def decompositions() -> Any:
    """The importer's own default."""
    return torch.export.default_decompositions()


def convert(exported: torch.export.ExportedProgram) -> tvm.IRModule:
    return from_exported_program(exported, run_ep_decomposition=False)


class Compiled:
    def __init__(self, module: tvm.IRModule, threads: int, options: dict[str, str]) -> None:
        os.environ["TVM_NUM_THREADS"] = str(threads)
        target = {"kind": "llvm"} | {key: int(text) if text.isdigit() else text for key, text in options.items()}
        self.executable = tvm.compile(module, tvm.target.Target(target))
        self.main = tvm.relax.VirtualMachine(self.executable, tvm.cpu())["main"]

    def load(self, arrays: list[np.ndarray]) -> list[Any]:
        return [tvm.runtime.tensor(x) for x in arrays]

    def run(self, tensors: list[Any]) -> Any:
        return self.main(*tensors)

    def fetch(self, tensors: Any) -> list[np.ndarray]:
        return [y.numpy() if isinstance(y, tvm.runtime.Tensor) else np.asarray(y) for y in tensors]
