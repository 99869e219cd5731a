"""A model for a backend that takes programs: through `torch.export`, with its weights as constants."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from difftest.aten import traits
from difftest.aten.tables import Trait
from difftest.backend.failures import summary
from difftest.backend.models import CompiledModel, Model, Place, place_of, state_of
from difftest.backend.protocol import Declined, Executable, Unsupported
from difftest.inputs import copies, copy_of
from difftest.inputs.tensors import share_memory
from difftest.models.calling import Flat, leaves
from difftest.program import Program, TensorSpec
from difftest.sources.notation import Inexpressible, spec_of
from difftest.sources.tracing import program_of

Compiler = Callable[[Program, Sequence[Tensor]], Executable]
_ASSERTS = Trait("_assert_tensor_metadata")


def _dense(tensor: Tensor) -> Tensor:
    """With a storage of its own, as a program's input has."""
    is_whole = not tensor.storage_offset() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor.detach() if is_whole else tensor.detach().clone()


class _Flattening(torch.nn.Module):
    """torch.export knows few kinds of output, and not the caches of keys that language models return."""

    def __init__(self, model: torch.nn.Module, note: Callable[[list[str]], None]) -> None:
        super().__init__()
        self.model, self.note = model, note

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        outputs = dict(leaves(self.model(*args, **kwargs)))
        self.note(list(outputs))
        return tuple(outputs.values())


@dataclass
class Export:
    """The model as one program, for calls with one set of shapes and numbers."""

    exported: ExportedProgram
    program: Program
    places: list[Place]
    executable: Executable
    paths: list[str]
    """Of the model's outputs."""

    def results(self, tensors: Sequence[Tensor]) -> list[Any]:
        run = self.executable
        return list(run.fetch(run.run(run.load(tensors)), tensors))


def _arguments(exported: ExportedProgram, model: Model, flat: Sequence[Any]) -> list[Any]:
    """For each placeholder."""
    named = (
        model.module.named_parameters("model", remove_duplicate=False),
        model.module.named_buffers("model", remove_duplicate=False),
    )
    given, state = iter(flat), dict(exported.constants) | dict(itertools.chain(*named))
    specs = exported.graph_signature.input_specs
    return [next(given) if spec.kind is InputKind.USER_INPUT else state[str(spec.target)] for spec in specs]


def _as_program(exported: ExportedProgram, arguments: Sequence[Any]) -> tuple[Program, list[Place]]:
    graph, signature = fx.Graph(), exported.graph_signature
    changed = {spec.target for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
    nodes: dict[fx.Node, Any] = {}
    specs: dict[str, TensorSpec] = {}
    for node, spec, value in zip(exported.graph.nodes, signature.input_specs, arguments, strict=False):
        nodes[node] = graph.placeholder(node.name) if isinstance(value, Tensor) else value
        if isinstance(value, Tensor):
            is_constant = spec.kind is not InputKind.USER_INPUT and spec.target not in changed
            specs[f"x{len(specs)}"] = replace(spec_of(_dense(value)), constant=is_constant)
    places = []
    for node in list(exported.graph.nodes)[len(arguments) : -1]:
        if node.op != "call_function":
            raise Inexpressible(f"it has the subgraph {node.target}")
        if node.target not in _ASSERTS:
            nodes[node] = graph.node_copy(node, nodes.__getitem__)
            places += [place_of(node, lambda path: (path or "").partition(".")[2])] * isinstance(
                node.target, OpOverload
            )
    graph.output([nodes[node] for node in _computed(exported)])
    return program_of(fx.GraphModule(torch.nn.Module(), graph), specs), places


def _outputs(exported: ExportedProgram) -> Sequence[Any]:
    outputs: Any = exported.graph.output_node().args[0]
    return list(outputs)


def _computed(exported: ExportedProgram) -> list[fx.Node]:
    return list(dict.fromkeys(y for y in _outputs(exported) if isinstance(y, fx.Node) and y.op != "placeholder"))


class ExportedModel:
    """It exports and compiles again for each call that has other shapes or numbers."""

    def __init__(self, model: Model, compiler: Compiler) -> None:
        if model.mode == "train":
            raise Unsupported("the backend takes a model through torch.export, with its weights as constants")
        self._model, self._compiler = model, compiler
        self._exports: dict[str, Export] = {}
        self.calls: list[tuple[Export, list[Tensor]]] = []
        """Since the list was last emptied, each with its inputs as they were."""
        self.compiled = CompiledModel(self._call, lambda: state_of(model.module), keeps_aliasing=False)

    def _export(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Export:
        paths: list[list[str]] = []
        try:
            exported = torch.export.export(
                _Flattening(self._model.module, lambda found: paths.append(found)), args, kwargs
            ).run_decompositions({})
        except Exception as error:
            raise Unsupported(f"torch.export: {summary(error)}") from None
        arguments = _arguments(exported, self._model, tree_leaves((args, kwargs)))
        try:
            program, places = _as_program(exported, arguments)
        except Inexpressible as error:
            raise Declined(f"the exported model is no program: {error}") from None
        if not program.calls:
            raise Declined("the exported model calls no operator")
        export = Export(exported, program, places, self._compiler(program, _examples(program, arguments)), paths[-1])
        self.compiled.code, self.compiled.notes = export.executable.code, list(export.executable.notes)
        return export

    def cpu_nodes(self) -> list[str] | None:
        return sorted({op for export in self._exports.values() for op in export.executable.cpu_nodes}) or None

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        flat = tree_leaves((args, kwargs))
        key = repr([list(kwargs), [(t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in flat]])
        export = self._exports[key] = self._exports.get(key) or self._export(args, kwargs)
        exported = export.exported
        arguments = _arguments(exported, self._model, flat)
        tensors = _examples(export.program, arguments)
        self.calls.append((export, _examples(export.program, arguments)))
        values = dict(zip(exported.graph.nodes, arguments, strict=False))
        values |= zip(_computed(exported), export.results(tensors), strict=True)
        specs, outputs = exported.graph_signature, []
        targets = {spec.target or spec.arg.name: t for spec, t in zip(specs.input_specs, arguments, strict=True)}
        for spec, node in zip(specs.output_specs, _outputs(exported), strict=True):
            value = values[node] if isinstance(node, fx.Node) else node
            if spec.kind is OutputKind.USER_OUTPUT:
                outputs.append(value)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION and share_memory([t for t in flat if torch.is_tensor(t)]):
                raise Declined("the model writes to inputs that share memory, and the backend takes each input apart")
            else:
                targets[str(spec.target)].detach().copy_(value)
        return Flat(zip(export.paths, outputs, strict=True))

    def intermediates(self, export: Export, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """The backend's value of every result. Asking for them can change what it fuses."""
        program = export.program
        used = {*program.outputs, *(name for call in program.calls for name in call.uses)}
        names = tuple(
            name for call in program.calls if not traits.is_view(call.op) for name in call.names if name in used
        )
        whole = replace(program, outputs=names)
        found = replace(export, program=whole, executable=self._compiler(whole, copies(tensors))).results(
            copies(tensors)
        )
        return {name: value for name, value in zip(names, found, strict=True) if isinstance(value, Tensor)}


def _examples(program: Program, arguments: Sequence[Any]) -> list[Tensor]:
    """A copy of each input that is not constant."""
    tensors = [_dense(value) for value in arguments if isinstance(value, Tensor)]
    return [t if spec.constant else copy_of(t) for (_, spec), t in zip(program.inputs, tensors, strict=True)]
