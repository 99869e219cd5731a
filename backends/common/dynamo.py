"""Calling torch.compile so that it cannot quietly run eager instead."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.utils import counters

from difftest.backend import Program, Unavailable, Unsupported, to_graph
from difftest.backend.failures import summary


def require_dynamo() -> None:
    """Also pays for Dynamo's first trace."""
    torch._dynamo.config.suppress_errors = False
    captured: list[object] = []

    def capture(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        captured.append(graph)
        return graph.forward

    try:
        torch.compile(lambda x: x + x, backend=capture, fullgraph=True)(torch.ones(1))
    except RuntimeError:
        if captured:
            raise
    if not captured:
        raise Unavailable("torch.compile is switched off: unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")


def parse_options(options: Mapping[str, str]) -> dict[str, Any]:
    def parse(text: str) -> Any:
        try:
            return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            return text

    return {key: parse(text) for key, text in options.items()}


@contextmanager
def compiling(program: Program, device: str, **settings: Any) -> Iterator[Callable[[Sequence[Tensor]], Any]]:
    """The program under torch.compile. The block must call it once, which is when it compiles."""
    torch._dynamo.reset()
    compiled = torch.compile(to_graph(program, device).forward, fullgraph=True, **settings)
    before = counters["stats"]["calls_captured"]
    try:
        yield lambda tensors: compiled(*tensors)
    except torch._dynamo.exc.Unsupported as error:
        raise Unsupported(f"Dynamo: {summary(error)}") from None
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if "this is banned" in str(error):  # a write to a view whose elements may overlap
            raise Unsupported(summary(error)) from None
        raise
    if counters["stats"]["calls_captured"] == before:
        raise Unsupported("Dynamo captured no graph, so torch.compile would have run eager")
