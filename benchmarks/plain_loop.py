"""The obvious way to test two compilers, with default settings. benchmarks/sweep.py runs and times this.

python benchmarks/plain_loop.py PROGRAMS.pickle OUTCOMES.txt
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from difftest.aten import flatten, to_graph
from difftest.inputs import copy_of, draw
from difftest.program import Program


def compiled(module: torch.nn.Module, inputs: Sequence[Tensor]) -> Any:
    return torch.compile(module)(*inputs)


def exported(module: torch.nn.Module, inputs: Sequence[Tensor]) -> Any:
    program = torch.onnx.export(module, tuple(inputs), dynamo=True, verbose=False)
    assert program is not None
    return program(*inputs)


def outcomes(program: Program) -> list[str]:
    inputs = draw(program)

    def run(backend: Callable[[torch.nn.Module, Sequence[Tensor]], Any]) -> list[Tensor] | None:
        try:
            outputs = flatten(backend(to_graph(program, "cpu").eval(), [copy_of(tensor) for tensor in inputs]))
            return [torch.as_tensor(output) for output in outputs if output is not None]
        except Exception:
            return None

    def outcome(got: list[Tensor] | None) -> str:
        if got is None or wanted is None:
            return "raised"
        is_alike = [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in wanted]
        is_close = is_alike and all(torch.allclose(a, b, 1e-2, 1e-2, True) for a, b in zip(got, wanted, strict=True))
        return "close" if is_close else "different"

    wanted = run(lambda module, tensors: module(*tensors))
    return [outcome(run(backend)) for backend in (compiled, exported)]


def main(programs: Path, log: Path) -> None:
    """A line for each case. It goes on after the lines that are there."""
    for program in pickle.loads(programs.read_bytes())[len(log.read_text().splitlines()) :]:
        line = " ".join(outcomes(program))
        with log.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
