"""Calling torch.compile so that it cannot quietly run eager instead."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from difftest.backend import (
    Declined,
    Feature,
    Program,
    Target,
    Unavailable,
    Unsupported,
    summary,
    to_graph,
    with_autocast,
    with_backward,
)

from .shortcuts import skip_unread_work


def require_dynamo() -> None:
    """Also pays for Dynamo's first trace."""
    torch._dynamo.config.suppress_errors = False
    skip_unread_work()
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


def features(target: Target) -> frozenset[Feature]:
    always: frozenset[Feature] = frozenset({"train", "calls", "autocast"})
    return always | {"dynamic"} if "dynamic" in target.variants else always


def dynamism(target: Target, program: Program) -> bool | None:
    """For torch.compile's `dynamic`. Users' default makes dynamic whatever a later call changes."""
    return True if "dynamic" in target.variants else None if program.later else False


def is_one_graph(program: Program) -> bool:
    """A backward graph, or that of a later call, is compiled only once the one before it has run."""
    return program.mode == "eval" and not program.later


class WithConstants(torch.nn.Module):
    """Holds some of a function's arguments as buffers, which is how torch's compilers know constants."""

    def __init__(self, function: Callable[..., Any], constants: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.function, self.places = function, list(constants)
        for place, tensor in constants.items():
            self.register_buffer(f"constant{place}", tensor)

    def forward(self, *arguments: Any) -> Any:
        given = [getattr(self, f"constant{n}") if n in self.places else x for n, x in enumerate(arguments)]
        return self.function(*given)


def constant_places(program: Program) -> list[int]:
    return [n for n, (_, spec) in enumerate(program.inputs) if spec.constant]


def freezes(options: Mapping[str, Any] | None) -> bool:
    return bool(options and options.get("freezing"))


def _frozen(program: Program, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The option alone does nothing: Inductor freezes only under no_grad, and Dynamo reads the global setting."""
    if program.mode == "train":
        raise Declined("freezing is for inference, and the case trains")
    used = {name for call in program.calls for name in call.uses}
    if not any(spec.constant and name in used for name, spec in program.inputs):
        raise Declined("there is nothing to freeze: no call takes an input with constant=True")
    frozen: Callable[..., Any] = inductor_config.patch(freezing=True)(torch.no_grad()(compiled))
    return frozen


def _compiled(program: Program, device: str, settings: Mapping[str, Any]) -> Callable[..., Any]:
    forward, places = to_graph(program, device).forward, constant_places(program)
    if not places:
        return torch.compile(forward, fullgraph=True, **settings)
    modules: list[Callable[..., Any]] = []

    def call(*arguments: Any) -> Any:
        if not modules:
            module = WithConstants(forward, {n: arguments[n] for n in places})
            modules.append(torch.compile(module, fullgraph=True, **settings))
        return modules[0](*arguments)

    return call


@contextmanager
def compiling(program: Program, device: str, **settings: Any) -> Iterator[Callable[[Sequence[Any]], Any]]:
    """The program under torch.compile. The block must call it once, which is when it compiles."""
    torch._dynamo.reset()
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * program.times_called)
    before = counters["stats"]["calls_captured"]
    compiled = with_autocast(program, device, _compiled(program, device, settings))
    try:
        yield with_backward(program, _frozen(program, compiled) if freezes(settings.get("options")) else compiled)
    except torch._dynamo.exc.Unsupported as error:
        raise Unsupported(f"Dynamo: {summary(error)}") from None
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if "this is banned" in str(error):  # a write to a view whose elements may overlap
            raise Unsupported(summary(error)) from None
        raise
    if counters["stats"]["calls_captured"] == before:
        raise Unsupported("Dynamo captured no graph, so torch.compile would have run eager")
