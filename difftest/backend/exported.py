"""A whole adapter for a CPU compiler that imports `torch.export`'s programs, but for the calls into that compiler."""

import ast
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.export import ExportedProgram

from difftest.aten import to_graph, traits
from difftest.aten.shapes import written_inputs
from difftest.aten.source import function_source
from difftest.backend import pure
from difftest.backend.eager import in_eager
from difftest.backend.failures import is_slip, summary
from difftest.backend.protocol import Absent, Declined, Executable, Failed, Target, Unavailable, Unsupported
from difftest.backend.triage import Lab, Script
from difftest.program import Program, parse_program
from difftest.results import Result
from difftest.results.blame import Blame, Project

_SMALLEST = "x = T([2], f32)\nr = aten.neg.default(x)\nreturn r"
_RUN = """\
def run(inputs):
    module = Pure(f, inputs, constant={constant}, written={written}, numbers={numbers})
    exported = torch.export.export(module, module.given(inputs)).run_decompositions(decompositions())
    compiled = Compiled(convert(exported), threads={threads}, options={options!r})
    arrays = compiled.fetch(compiled.run(compiled.load([to_numpy(x) for x in module.given(inputs)])))
    return module.outputs([to_torch(y) for y in arrays], inputs)
"""


def _places(program: Program) -> dict[str, list[int]]:
    written = written_inputs(program)
    numbers = {name for call in program.calls if call.op in traits.READS_A_NUMBER for name in call.names}
    return {
        "constant": [n for n, (_, spec) in enumerate(program.inputs) if spec.constant],
        "written": [n for n, (name, _) in enumerate(program.inputs) if name in written],
        "numbers": [n for n, name in enumerate(program.outputs) if name in numbers],
    }


def _export(program: Program, inputs: Sequence[Tensor], table: Any) -> tuple[pure.Pure, ExportedProgram]:
    module = pure.Pure(to_graph(program, "cpu").forward, inputs, **_places(program))
    try:
        exported = torch.export.export(module, module.given(inputs)).run_decompositions(table)
    except Exception as error:
        raise Unsupported(f"torch.export: {summary(error)}") from None
    is_dense = all(x.is_contiguous() and not x.storage_offset() for x in inputs)
    if not is_dense and any("as_strided" in str(node.target) for node in exported.graph.nodes):
        raise Declined("as_strided depends on the layout of a strided input, and the compiler takes dense copies")
    return module, exported


def _exported_in_eager(lab: Lab, table: Any) -> Executable:
    module, exported = _export(lab.program, lab.inputs(), table)
    graph = exported.module()
    return Executable(lambda tensors: graph(*module.given(tensors)), fetch=module.outputs)


def _quoted(module: ModuleType) -> tuple[list[str], str]:
    """The statements before its first definition, but for its docstring; and all the rest."""
    source = inspect.getsource(module)
    tree = ast.parse(source)
    first = next(node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    start = min(node.lineno for node in (first, *first.decorator_list))
    lines = source.splitlines()
    head = [node for node in tree.body[ast.get_docstring(tree) is not None :] if node.lineno < start]
    return ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in head], "\n".join(lines[start - 1 :]) + "\n"


class ExportBackend:
    """A subclass sets the attributes below. See docs/other-compilers.md."""

    steps: ClassVar[str]
    """The name of a module that imports nothing of difftest, because reproducers quote it. It defines:

    - `decompositions()`: the table for `run_decompositions`.
    - `convert(exported)`: the importer, from an `ExportedProgram` that writes to nothing to the compiler's own form.
    - `Compiled(converted, threads, options)`: the compiler. `fetch(run(load(arrays)))` goes from a list of dense
      NumPy arrays to another, and only `run` is timed.
    """
    install: ClassVar[str]
    """How to get the compiler."""
    refusals: ClassVar[str]
    """A regular expression for the words in which the compiler says that it lacks an operator or a dtype."""
    project: ClassVar[Project] = "other"
    executed_as: ClassVar[Literal["generated", "library"]] = "generated"

    keeps_layout = False
    has_sparse = False
    variants: frozenset[str] = frozenset()

    def __init__(self, target: Target) -> None:
        if target.argument is not None:
            raise Unavailable("it takes no argument")
        try:
            self.module = importlib.import_module(self.steps)
        except ModuleNotFoundError as error:
            raise Absent(f"{error.name} is not installed; {self.install}") from error
        if target.device != "cpu":
            raise Absent("its adapter compiles for the CPU only: give --device cpu")
        self.target = target
        if target.options:
            try:
                self.compile(parse_program(_SMALLEST), [torch.ones(2)])
            except (Failed, Unsupported) as error:
                raise Unavailable(f"bad --option: {error}") from None

    def versions(self) -> Mapping[str, str]:
        """A subclass adds its compiler's."""
        return {"torch": str(torch.__version__)}

    def code(self, converted: Any, compiled: Any) -> str:
        """The generated code."""
        return str(converted)

    def complaint(self, error: Exception) -> str:
        """The compiler's own words, on one line. `refusals` is searched for in these."""
        return summary(error)

    def references(self, failure: Result) -> Mapping[str, Callable[[Any], Any]]:
        """For blame: by name, ways to make a `Compiled` of what `convert` gave, without the usual code generator."""
        return {}

    @contextmanager
    def _step(self, who: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, Unsupported, Declined):
            raise
        except Exception as error:
            # A native library's RuntimeError has no frame of its own, and so seems to be ours.
            if is_slip(error) and not isinstance(error, RuntimeError):
                raise
            words = self.complaint(error)
            raise (Unsupported if re.search(self.refusals, words) else Failed)(f"{who}: {words}") from error

    def _converted(self, program: Program, inputs: Sequence[Tensor]) -> tuple[pure.Pure, Any]:
        module, exported = _export(program, inputs, self.module.decompositions())
        with self._step("the importer"):
            return module, self.module.convert(exported)

    def _executable(self, module: pure.Pure, compiled: Any) -> Executable:
        def load(tensors: Sequence[Tensor]) -> Any:
            with self._step("the runtime"):
                return compiled.load([pure.to_numpy(x) for x in module.given(tensors)])

        def run(loaded: Any) -> Any:
            try:
                return compiled.run(loaded)
            except Exception:
                with self._step("the runtime"):  # entered only now, to keep it off the clock
                    raise

        def fetch(result: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            with self._step("the runtime"):
                arrays = compiled.fetch(result)
            return module.outputs([pure.to_torch(y) for y in arrays], tensors)

        return Executable(run, load, fetch, executed_as=self.executed_as)

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        module, converted = self._converted(program, inputs)
        with self._step("the compiler"):
            compiled = self.module.Compiled(converted, self.target.threads, dict(self.target.options))
        executable = self._executable(module, compiled)
        executable.code = self.code(converted, compiled)
        return executable

    def blame(self, lab: Lab) -> Blame:
        ops = ", ".join(dict.fromkeys(call.op for call in lab.program.calls))
        if lab.fails("eager", lambda: in_eager(lab.program, "cpu")):
            return Blame("eager", f"eager fails in the same way, in {ops}", "pytorch")
        if lab.fails("the exported graph, in eager", lambda: _exported_in_eager(lab, {})):
            return Blame("exporter", "torch.export: its graph is wrong as eager's kernels run it", "pytorch-compile")
        if lab.fails("the decomposed graph, in eager", lambda: _exported_in_eager(lab, self.module.decompositions())):
            return Blame("decomposition", f"torch's decomposition of {ops} is wrong in eager", "pytorch-compile")

        def converts() -> bool:
            try:
                self._converted(lab.program, lab.inputs())
            except Failed:
                return False
            return True

        if not lab.recall("whether it is imported", converts):
            return Blame("importer", f"the importer fails on {ops}", self.project)
        for name, build in self.references(lab.result).items():

            def reference(build: Callable[[Any], Any] = build) -> Executable:
                module, converted = self._converted(lab.program, lab.inputs())
                with self._step("the compiler"):
                    return self._executable(module, build(converted))

            if (fails := lab.fails(name, reference)) is False:
                return Blame("compiler", f"what is imported for {ops} is right with {name}", self.project)
            if fails and lab.verdict == "mismatch":
                return Blame("importer", f"what is imported for {ops} is just as wrong with {name}", self.project)
        if lab.verdict != "mismatch":
            return Blame("compiler", f"{ops} is imported, and fails after that", self.project)
        return Blame(detail=f"the importer or the compiler: the graph of {ops} is right in eager", project=self.project)

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        (own_head, own), (head, shared) = _quoted(self.module), _quoted(pure)
        run = _RUN.format(**_places(program), threads=self.target.threads, options=dict(self.target.options))
        subject = f"aten = torch.ops.aten\n\n{function_source(program, 'cpu')}\n"
        body = subject + "\n\n".join([own, shared, run])
        return Script([*own_head, *head], body, eager="lambda inputs: f(*inputs)", subject=subject)
