"""The calls into IREE. Reproducers quote this file."""

import tempfile
from pathlib import Path
from typing import Any

import iree.compiler
import iree.runtime
import iree.turbine.aot
import numpy as np
import torch

EXACT = "--iree-input-demote-f64-to-f32=false"
HOST = {
    "iree-hal-target-device": "local",
    "iree-hal-local-target-device-backends": "llvm-cpu",
    "iree-llvmcpu-target-cpu": "host",
    "iree-llvmcpu-debug-symbols": "false",
}


def decompositions() -> dict[Any, Any]:
    """Turbine's own, and those of the backward operators, most of which it does not know."""
    backward = {op: rule for op, rule in torch.export.default_decompositions().items() if "backward" in op.name()}
    return backward | dict(iree.turbine.aot.current_aot_decompositions())


def convert(exported: torch.export.ExportedProgram) -> tuple[str, list[bool]]:
    """Turbine's importer, then torch-mlir's lowering. IREE's integers have no sign, so note the unsigned outputs."""
    module = str(iree.turbine.aot.export(exported).mlir_module)
    lowered = iree.compiler.compile_str(module, input_type="torch", extra_args=["--compile-to=input", EXACT])
    values = [y.meta["val"] for y in exported.graph.output_node().args[0]]
    return lowered.decode(), ["uint" in str(getattr(y, "dtype", "")) for y in values]


class Compiled:
    def __init__(self, converted: tuple[str, list[bool]], threads: int, options: dict[str, str]) -> None:
        module, self.unsigned = converted
        with tempfile.TemporaryDirectory() as folder:
            settings = HOST | {"iree-hal-dump-executable-intermediates-to": folder} | options
            flags = ["--compile-from=input", EXACT, *(f"--{key}={value}" for key, value in settings.items())]
            binary = iree.compiler.compile_str(module, extra_args=flags)
            self.assembly = "".join(path.read_text() for path in sorted(Path(folder).glob("*.s")))
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
        self.config = iree.runtime.Config("local-task" if threads > 1 else "local-sync")
        loaded = iree.runtime.VmModule.copy_buffer(self.config.vm_instance, binary)
        self.run_main = iree.runtime.load_vm_module(loaded, self.config).main

    def load(self, arrays: list[np.ndarray]) -> list[Any]:
        return [iree.runtime.asdevicearray(self.config.device, x) for x in arrays]

    def run(self, arrays: list[Any]) -> Any:
        return self.run_main(*arrays)

    def fetch(self, result: Any) -> list[np.ndarray]:
        results = result if isinstance(result, tuple) else [result]
        arrays = [y.to_host() if isinstance(y, iree.runtime.DeviceArray) else np.asarray(y) for y in results]
        return [y.view(f"u{y.itemsize}") if unsigned else y for y, unsigned in zip(arrays, self.unsigned, strict=True)]
