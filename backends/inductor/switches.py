"""Switching parts of Inductor off by name, and seeing which parts a program uses.

The switches are those of torch's compiler bisector, plus one for each pattern. They are answered from memory, because
the bisector's own search keeps its state in files, and takes a different failure for the same one.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn
from unittest.mock import patch

from torch._functorch import config as aot_config
from torch._inductor import config, ir
from torch._inductor.compiler_bisector import CompilerBisector
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from .passes import Step, intercepting

Kind = Literal["decomposition", "pass", "pattern", "lowering"]


class Part(NamedTuple):
    kind: Kind
    name: str
    subsystem: str = ""

    def __str__(self) -> str:
        if self.kind in ("decomposition", "lowering"):
            return f"the {self.kind} of {self.name}"
        return f"the {self.kind} {self.name}" + (f" in {self.subsystem}" if self.subsystem else "")


@dataclass
class Survey:
    """What compiling a program involves."""

    parts: list[Part] = field(default_factory=list)
    """In order of first use, without the passes that leave the graph as it is."""
    is_lowered: bool = False
    has_loops: bool = False
    code: str = ""


class _Switchboard:
    def __init__(self, is_off: Callable[[Part], bool], used: list[Part]) -> None:
        self._is_off, self._used = is_off, used
        self._subsystem = ""

    def skips(self, part: Part) -> bool:
        if part not in self._used:
            self._used.append(part)
        return self._is_off(part)

    def disable_subsystem(self, backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        if subsystem == "lowerings":
            return self.skips(Part("lowering", str(V.graph.current_node.target)))
        if debug_info is None:
            return False
        if subsystem == "decomposition":
            # The text is the operator's repr: <OpOverload(op='aten.addmm', overload='default')>.
            return self.skips(Part("decomposition", ".".join(debug_info().split("'")[1::2]) or debug_info()))
        return self.skips(Part("pass", debug_info(), subsystem))

    def intercept(self, step: Step, take: Callable[[], Any]) -> Any:
        if step.kind == "pattern" and step.applied:
            return None if self.skips(Part("pattern", step.applied.name.split(".")[-1], self._subsystem)) else take()
        if step.observer is None:
            return take()
        part = Part("pass", step.observer.passname, step.observer.subsystem or "")
        is_new, differs = part not in self._used, step.snapshot()
        outer, self._subsystem = self._subsystem, part.subsystem
        result = take()
        self._subsystem = outer
        if is_new and part in self._used and not differs(result):
            self._used.remove(part)
        return result


@contextmanager
def switched(is_off: Callable[[Part], bool] = lambda _: False, used: list[Part] | None = None) -> Iterator[None]:
    """Compile without the parts that are off, and without the caches of whole graphs."""
    board = _Switchboard(is_off, [] if used is None else used)
    with ExitStack() as stack:
        stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        stack.enter_context(aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
        # The environment can force the caches on, but not during a bisection.
        stack.enter_context(patch.object(CompilerBisector, "bisection_enabled", True))
        stack.enter_context(patch.object(CompilerBisector, "disable_subsystem", board.disable_subsystem))
        stack.enter_context(intercepting(board.intercept))
        yield


class _Surveyed(Exception):
    """Stops Inductor before it builds or runs a kernel."""


def _only_write_code(graph: GraphLowering, codes: list[str]) -> NoReturn:
    sources = graph.codegen_with_cpp_wrapper() if graph.cpp_wrapper else graph.codegen()
    codes.extend(source.value for source in sources if source)
    raise _Surveyed


def building_nothing() -> AbstractContextManager[Any]:
    """Compiling raises as soon as the first graph's code is written."""
    return patch.object(GraphLowering, "compile_to_module", lambda graph: _only_write_code(graph, []))


def survey(compile_it: Callable[[], object], is_one_graph: bool) -> Survey:
    """As much as is known when Inductor has written its code, or has raised.

    A backward graph, or that of a later call, is compiled only once the one before it has run.
    """
    found, build = Survey(), GraphLowering.compile_to_module

    def write_code(graph: GraphLowering) -> Any:
        found.is_lowered = True
        found.has_loops |= any(isinstance(step, ir.ComputedBuffer | ir.TemplateBuffer) for step in graph.operations)
        if not is_one_graph:
            with patch.object(GraphLowering, "save_output_code", codes.append):
                return build(graph)
        _only_write_code(graph, codes)

    codes: list[str] = []
    with switched(used=found.parts), patch.object(GraphLowering, "compile_to_module", write_code), suppress(Exception):
        compile_it()
    found.code = "\n".join(codes)
    return found
