"""A reproducer in plain JAX, set up as the adapter is, and the HLO that goes beside it."""

import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

import jax
from torch import Tensor

from difftest.backend import Script, Target

from ..compile import Options
from ..graph import Functional, Layout
from ..rules.registry import JAX_DTYPES
from .printer import Printer, literal
from .steps import translated

_COMPILE_SECONDS = 30
_VIEW = """def view(memory, shape, strides, offset):
    return np.lib.stride_tricks.as_strided(memory[offset:], shape, [n * memory.itemsize for n in strides])"""
_DESCRIBE = """
lowered = jitted.lower(*[jax.ShapeDtypeStruct(*each) for each in {types}])
print(lowered.as_text(), end="\\0", flush=True)
print(lowered.compile().as_text(), end="\\0", flush=True)
"""


def jax_script(
    functional: Functional, inputs: Sequence[Tensor], target: Target, options: Options, with_hlo: bool = True
) -> Script:
    block, structure = translated(functional)
    seed, *arrays = block.inputs
    is_random = block.uses(seed)
    parameters = ({seed: "seed"} if is_random else {}) | {array: f"x{n}" for n, array in enumerate(arrays)}
    printer = Printer()
    function = printer.function("f", block, parameters)
    kind, _, index = target.device.partition(":")
    text, threads = "\n".join([*printer.constants, *function]), f'os.environ["PJRT_NPROC"] = "{target.threads}"'
    imports = [
        "import os",
        *sorted(printer.imports - {line for line in printer.imports if "jax" in line}),
        threads,
        *['os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")'] * (kind != "cpu"),
        "import jax",
        *["import jax.numpy as jnp"] * ("jnp." in text),
        *["from jax import lax"] * ("lax." in text),
        *(line for line in printer.imports if "jax" in line),
        'jax.config.update("jax_enable_x64", True)',
        *['jax.config.update("jax_default_matmul_precision", "highest")'] * bool(re.search("dot|conv_", text)),
        f'jax.config.update("jax_default_device", jax.devices("{kind}")[{index or 0}])',
    ]
    jit = f"jitted = jax.jit(f{f', compiler_options={dict(options)}' if options else ''})"
    positions = jax.tree.unflatten(structure, range(len(block.outputs)))
    subject = "".join("\n".join(lines) + "\n\n" for lines in (printer.constants, function) if lines)
    parts = [[jit], *_run(functional, [Layout.of(tensor) for tensor in inputs], positions, is_random)]
    body = subject + "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"
    script = Script(imports, body, "numpy", subject=subject, threads=[threads])
    types = literal([(variable.shape, variable.dtype) for variable in parameters])
    return replace(script, files=_hlo(script, types)) if with_hlo else script


def _run(
    functional: Functional, layouts: Sequence[Layout], positions: Sequence[Sequence[int | None]], is_random: bool
) -> list[list[str]]:
    """`run`, after its helper if it has one. An input that the program addresses by strides is laid out again."""
    strided = sorted({index for index, at in (*functional.reads, *functional.writes) if at != layouts[index]})

    def place(index: int, at: Layout) -> str:
        return f"view(memory{index}, {at.shape}, {at.stride}, {at.offset})" if index in strided else f"inputs[{index}]"

    lines = []
    for index in strided:
        at = layouts[index]
        lines.append(f"memory{index} = np.zeros({at.span}, {literal(JAX_DTYPES[at.dtype])})")
        lines.append(f"{place(index, at)}[...] = inputs[{index}]")
    arguments = ["np.uint32(0)"] * is_random + [place(*region) for region in functional.reads]
    for n, meta in functional.cotangents.items():
        cotangent = f"inputs[{len(layouts) - len(functional.outputs) + n}]"
        padding = f"[(0, {sum(meta.shape[:1])} - len({cotangent})), *[(0, 0)] * {len(meta.shape) - 1}]"
        arguments.append(cotangent if positions[1][n] is None else f"np.pad({cotangent}, {padding})")
    results = f"list(map(np.array, jitted({', '.join(arguments)})))"
    lines.append(f"results = {results}")
    values, counts, contents = positions
    for (index, at), position in zip(functional.writes, contents, strict=True):
        lines.append(f"{place(index, at)}{'[...]' * (index in strided)} = results[{position}]")
        if index in strided:
            lines.append(f"inputs[{index}] = {place(index, layouts[index])}.copy()")
    outputs = [
        f"results[{value}]" + ("" if count is None else f"[: int(results[{count}])]")
        for value, count in zip(values, counts, strict=True)
    ]
    is_all = not contents and all(count is None for count in counts)
    lines = [*lines[:-1], f"return {results}"] if is_all else [*lines, f"return [{', '.join(outputs)}]"]
    return [[_VIEW] if strided else [], ["def run(inputs):", *(f"    {line}" for line in lines)]]


def _hlo(script: Script, types: str) -> dict[str, str | bytes]:
    """As much as the script's own function yields in a process of its own, since compiling may be what crashes."""
    head = ["import numpy as np", "from math import inf, nan", *script.imports]
    source = "\n".join([*head, script.body, _DESCRIBE.format(types=types)]).encode()
    try:
        printed = subprocess.run(
            [sys.executable, "-"], input=source, capture_output=True, timeout=_COMPILE_SECONDS
        ).stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    return dict(zip(("stablehlo.mlir", "optimised.hlo"), printed.decode().split("\0")[:-1], strict=False))
