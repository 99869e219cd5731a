"""From a model's file to a module and its calls. This runs the user's Python."""

import functools
import io
import itertools
import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.backend.failures import summary
from difftest.backend.models import Arguments, Model
from difftest.inputs import copies
from difftest.program.models import ARCHIVE, PICKLE, ModelFile

_serial = itertools.count()
_Loaded = tuple[Callable[[Callable[..., Module] | None], Module], Callable[[], Any]]


class BadModel(Exception):
    """The file does not hold what a model's file must."""


def complaint(file: ModelFile, error: BaseException) -> str:
    """The file, the last of its lines that the error passed through, and the cause."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file.path]
    line = lines[-1] if lines else error.lineno if isinstance(error, SyntaxError) else None
    return f"{file.path}{f':{line}' if line else ''}: {error if isinstance(error, BadModel) else summary(error)}"


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


def _imported(path: str) -> ModuleType:
    """Anew each time, so that no run sees the Python state of another."""
    module = ModuleType(f"difftest_model_{next(_serial)}")
    module.__file__, sys.modules[module.__name__] = path, module
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module


def _from_source(path: str) -> _Loaded:
    source = _imported(path)
    if hasattr(source, "Repro") and hasattr(source, "load_args"):
        return lambda other: (other or source.Repro)(), functools.partial(_reproducer_calls, source)
    needed = ["Model", "get_init_inputs", *["get_inputs"] * (not hasattr(source, "get_calls"))]
    if missing := [name for name in needed if not hasattr(source, name)]:
        raise BadModel(
            f"it lacks {' and '.join(missing)}: a model's file defines Model, get_init_inputs and get_inputs"
        )

    def construct(other: Callable[..., Module] | None) -> Module:
        args, kwargs = _arguments(source.get_init_inputs(), "get_init_inputs()")
        return (other or source.Model)(*args, **kwargs)

    def make_calls() -> list[Arguments]:
        if not hasattr(source, "get_calls"):
            return [_arguments(source.get_inputs(), "get_inputs()")]
        return [_arguments(call, "each item of get_calls()") for call in source.get_calls()]

    return construct, make_calls


def _arguments(given: Any, what: str) -> Arguments:
    if not isinstance(given, list | tuple | dict):
        raise BadModel(f"{what} must be a list of arguments, or a dict of keyword ones, and not {type(given).__name__}")
    return ((), dict(given)) if isinstance(given, dict) else (tuple(given), {})


def _reproducer_calls(source: ModuleType) -> list[Arguments]:
    """Those of a file that torch's minifier or `fx_graph_runnable` wrote."""
    from torch._dynamo.debug_utils import InputReader

    saved = Path(str(source.__file__)).parent / "checkpoints"
    reader = InputReader(str(saved) if saved.is_dir() else None)
    source.load_args(reader)
    return [(tuple(reader.args), {})]


def _from_archive(path: str) -> _Loaded:
    def make_calls() -> list[Arguments]:
        if (examples := torch.export.load(path).example_inputs) is None:
            raise BadModel("the archive has no example inputs")
        return [examples]

    return lambda other: other() if other else torch.export.load(path).module(), make_calls


def _from_pickle(path: str) -> _Loaded:
    """The file is one that `Checker.check_module` has just written."""
    folders, module, calls = pickle.loads(Path(path).read_bytes())
    sys.path += [folder for folder in folders if folder not in sys.path]

    def part(data: bytes) -> Any:
        return torch.load(io.BytesIO(data), weights_only=False)

    return lambda other: other() if other else part(module), lambda: [
        _arguments(call, "each call") for call in part(calls)
    ]


def _on_device(calls: list[Arguments], device: str) -> list[Arguments]:
    """With their strides and shared memory."""
    away = {id(t): t for t in tree_leaves(calls) if isinstance(t, Tensor) and t.device.type != device}
    moved = dict(zip(away, copies([t.detach() for t in away.values()], device), strict=True))
    for key, tensor in moved.items():
        tensor.requires_grad_(away[key].requires_grad)
    return tree_map_only(Tensor, lambda t: moved.get(id(t), t), calls) if away else calls


def load_model(file: ModelFile, seed: int, device: str) -> Model:
    """Raises `BadModel`, or whatever the file's code raises."""
    suffix = Path(file.path).suffix
    seed_all(seed)
    build, calls = {ARCHIVE: _from_archive, PICKLE: _from_pickle}.get(suffix, _from_source)(file.path)

    def construct(other: Callable[..., Module] | None) -> Module:
        seed_all(seed)
        module = build(other)
        if not isinstance(module, Module):
            raise BadModel(f"its model is a {type(module).__name__}, and not a torch.nn.Module")
        # An archive's graph was fixed in one mode.
        return module.to(device) if suffix == ARCHIVE and not other else module.to(device).train(file.mode == "train")

    def make_calls() -> list[Arguments]:
        seed_all(seed + 1)
        if not (found := calls()):
            raise BadModel("get_calls() gives no call")
        return _on_device(found if file.calls is None else [found[number] for number in file.calls], device)

    return Model(construct(None), file.mode, make_calls, construct)
