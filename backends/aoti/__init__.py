"""AOTInductor: `torch.export`, then Inductor with its C++ wrapper, packaged and loaded again."""

import functools
import tempfile
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_unflatten

from difftest.backend import (
    Blame,
    CompiledModel,
    Declined,
    Executable,
    Lab,
    Model,
    ModelLab,
    Pass,
    Program,
    Script,
    Stage,
    Target,
    Unavailable,
    Unsupported,
    Watch,
    literal,
    summary,
    to_graph,
)

from ..common.blame import ModelTrials, ProgramTrials, Trials, blame_eager
from ..common.dynamo import WithConstants, constant_places, parse_options
from ..common.script import torch_script, torch_settings
from ..common.versions import torch_versions
from ..inductor import classify
from ..inductor.blame import Inquiry
from ..inductor.fired import Record

Loader = Callable[[ExportedProgram], tuple[Callable[..., Any], str]]
_EXPORT = Blame("exporter", "torch.export: its graph is wrong as eager's kernels run it", "pytorch-compile")
# Under torch.compile a model's state is an input. Here it is constant, and these parts treat it as such.
_SWITCHES: list[tuple[Stage, str, dict[str, bool]]] = [
    ("graph-pass", "the pass constant_fold_uniform_value", {"joint_graph_constant_folding": False}),
    ("graph-pass", "one of Inductor's patterns", {"pattern_matcher": False}),
    ("lowering", "the inlining of small constants", {"always_keep_tensor_constants": True}),
]
_PACKAGED = """\
def packaged(module, args, kwargs=None, shapes=None):
    exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(exported{options}))
"""
_COMPILE_MODEL = """\
def compile_model(model):
    calls = make_calls()
    flat = [torch.utils._pytree.tree_flatten(call) for call in calls]
    shapes = torch.export.ShapesCollection()
    for column in zip(*(leaves for leaves, _ in flat)):
        if isinstance(column[0], torch.Tensor):
            varying = [dim for dim in range(column[0].dim()) if len({x.shape[dim] for x in column}) > 1]
            shapes[column[0]] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    return packaged(model, *calls[0], shapes)
"""


def _export(module: torch.nn.Module, *arguments: Any, **options: Any) -> ExportedProgram:
    try:
        return torch.export.export(module, *arguments, **options)
    except Exception as error:
        raise Unsupported(f"torch.export: {summary(error)}") from None


def _packaged(options: Mapping[str, Any], exported: ExportedProgram) -> tuple[Callable[..., Any], str]:
    """And its code."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(exported, package_path=path, inductor_configs=dict(options))
        with zipfile.ZipFile(path) as package:
            code = "\n".join(package.read(name).decode() for name in package.namelist() if name.endswith(".cpp"))
        return torch._inductor.aoti_load_package(path), code


def _in_eager(exported: ExportedProgram) -> tuple[Callable[..., Any], str]:
    return exported.module(), ""


def _kind(arguments: Any) -> str:
    """What one package takes for granted of a call: all but its sizes."""
    leaves, tree = tree_flatten(arguments)
    return repr([tree, *((x.dtype, x.dim_order()) if isinstance(x, Tensor) else x for x in leaves)])


def _compiled_model(load: Loader, model: Model) -> CompiledModel:
    """A package holds its own copy of the buffers. Sizes that differ between the calls are dynamic."""
    if model.mode == "train":
        raise Unsupported("AOTInductor is for inference")
    kinds: dict[str, list[list[Any]]] = {}
    trees = {}
    for call in model.make_calls():
        leaves, trees[_kind(call)] = tree_flatten(call)
        kinds.setdefault(_kind(call), []).append(leaves)
        storages = [x.untyped_storage().data_ptr() for x in leaves if isinstance(x, Tensor) and x.numel()]
        if len(set(storages)) < len(storages):
            raise Declined("a call's inputs share memory, and torch.export takes each apart")
    if len(kinds) > 1 and list(model.module.buffers()):
        raise Declined("its calls differ in more than sizes, and two packages cannot share their buffers")
    packages = {}
    for kind, calls in kinds.items():
        shapes = torch.export.ShapesCollection()
        for column in (column for column in zip(*calls, strict=True) if isinstance(column[0], Tensor)):
            varying = [dim for dim in range(column[0].dim()) if len({x.shape[dim] for x in column}) > 1]
            shapes[column[0]] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
        packages[kind] = load(_export(model.module, *tree_unflatten(calls[0], trees[kind]), dynamic_shapes=shapes))

    def run(*args: Any, **kwargs: Any) -> Any:
        return packages[_kind((args, kwargs)) if len(packages) > 1 else kind][0](*args, **kwargs)

    return CompiledModel(run, None, keeps_aliasing=False, code="\n".join(code for _, code in packages.values()))


class Aoti:
    keeps_layout = False
    has_sparse = False
    variants: frozenset[str] = frozenset()

    def __init__(self, target: Target) -> None:
        if target.argument is not None:
            raise Unavailable("aoti takes no argument")
        config.compile_threads = 1
        self._target, self._options = target, parse_options(target.options)
        if unknown := [key for key in self._options if key not in config.get_config_copy()]:
            raise Unavailable(f"bad --option: Inductor has no setting {unknown[0]}")
        self._record = Record()

    def versions(self) -> Mapping[str, str]:
        return torch_versions()

    def passes(self) -> Collection[Pass]:
        return self._record.passes(self._target.device, self._options)

    def watching(self, watch: Watch) -> AbstractContextManager[None]:
        return self._record.noting(watch.fired)

    def _executable(self, load: Loader, program: Program, inputs: Sequence[Tensor]) -> Executable:
        forward = to_graph(program, self._target.device).forward
        module = WithConstants(forward, {n: inputs[n] for n in constant_places(program)})
        run, code = load(_export(module, tuple(inputs)))
        return Executable(lambda tensors: run(*tensors), code=code, executed_as=classify(code) if code else None)

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        return self._executable(functools.partial(_packaged, self._options), program, inputs)

    def compile_model(self, model: Model) -> CompiledModel:
        return _compiled_model(functools.partial(_packaged, self._options), model)

    def _blame(self, fails: Callable[[str, Loader], bool | None], trials: Trials) -> Blame:
        if fails("the exported graph, in eager", _in_eager):
            return _EXPORT
        if trials.fails("torch.compile", dynamic=None):
            blame = Inquiry(trials, None, {}).blame()
            return replace(blame, detail=f"{blame.detail}; torch.compile fails too")
        for stage, part, options in _SWITCHES:
            if fails(f"without {part}", functools.partial(_packaged, self._options | options)) is False:
                return Blame(stage, f"{part}: switching it off cures it", "pytorch-compile")
        return Blame(
            "codegen", "AOTInductor's own code: the exported graph and torch.compile are right", "pytorch-compile"
        )

    def blame(self, lab: Lab) -> Blame:
        def fails(name: str, load: Loader) -> bool | None:
            return lab.fails(name, lambda: self._executable(load, lab.program, lab.inputs()))

        return blame_eager(lab, self._target.device) or self._blame(fails, ProgramTrials(lab, self._target.device))

    def blame_model(self, lab: ModelLab) -> Blame:
        return self._blame(
            lambda name, load: lab.fails(name, functools.partial(_compiled_model, load)), ModelTrials(lab)
        )

    def _packaging(self) -> str:
        options = ", ".join(f"{key!r}: {literal(value)}" for key, value in self._options.items())
        return _PACKAGED.format(options=f", inductor_configs={{{options}}}" if options else "")

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        call, imports = "packaged(model, tuple(inputs))", ["import torch._inductor"]
        return torch_script(program, self._target, call, imports, functions=[self._packaging()], has_model=True)

    def model_script(self, blame: Blame) -> Script:
        body = "\n\n".join(["\n".join(torch_settings(self._target)) + "\n", self._packaging(), _COMPILE_MODEL])
        return Script(["import torch", "import torch._inductor"], body)
