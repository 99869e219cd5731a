"""`repro.py` for a failure that needs its model: the model's own file, the calls that it takes, and a check."""

import ast
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from difftest.backend.triage import Script
from difftest.models.calling import Item
from difftest.program import TensorSpec
from difftest.program.models import ARCHIVE, ModelFile
from difftest.results import Result
from difftest.triage import reproducer
from difftest.triage.checks import failure_check
from difftest.triage.literals import Writer
from difftest.worker.model_triage import ModelEvidence

_LOAD = """\
def seed(number):
    random.seed(number), numpy.random.seed(number % 2**32), torch.manual_seed(number % 2**63)


def load():
    global source  # anew for each run, so that neither sees the other's Python state
    seed({seed})
    source = sys.modules[name] = types.ModuleType(name := f"model_{{len(sys.modules)}}")
    source.__file__ = {path!r}
    linecache.cache[source.__file__] = (len(MODEL), None, MODEL.splitlines(keepends=True), source.__file__)
    exec(compile(MODEL, source.__file__, "exec"), vars(source))


def as_arguments(given):
    return ((), given) if isinstance(given, dict) else (tuple(given), {{}})


def construct(model_class=None):
    seed({seed})
    args, kwargs = as_arguments(source.get_init_inputs())
    return (model_class or source.Model)(*args, **kwargs){moved}{mode}


def make_calls():
    seed({seed} + 1)
    calls = source.get_calls() if hasattr(source, "get_calls") else [source.get_inputs()]
    return [as_arguments(calls[number]) for number in {numbers}]"""
# Other kinds of file, as a model's.
_AS_ARCHIVE = """\
import torch

Model = lambda: torch.export.load({path!r}).module()
get_init_inputs = list
get_inputs = lambda: (lambda args, kwargs: kwargs or args)(*torch.export.load({path!r}).example_inputs)
"""
_AS_REPRODUCER = """

def get_inputs():
    load_args(reader := torch._dynamo.debug_utils.InputReader({saved!r}))
    return reader.args


Model, get_init_inputs = Repro, list
"""
_BACKWARD = """\
def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        return [y for item in (value.values() if isinstance(value, dict) else value) for y in tensors_in(item)]
    return [value] if torch.is_tensor(value) else tensors_in(getattr(value, "__dict__", ()))


def backward(outputs):
    pairs = []
    for n, y in enumerate(tensors_in(outputs)):
        if y.requires_grad:
            parts = (2 * torch.randint(-8, 8, (*y.shape, 2), generator=torch.Generator().manual_seed(n)) + 1) / 8
            pairs.append((y, (torch.view_as_complex(parts) if y.is_complex() else parts[..., 0]).to(y).contiguous()))
    if pairs:
        torch.autograd.backward(*zip(*pairs))"""
_CLOSE = """\
def is_close(actual, expected):
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if actual.shape != expected.shape:
        return False
    return torch.allclose(actual.cdouble(), expected.cdouble(), rtol=0, atol={tolerance!r}, equal_nan=True)"""


def _quoted(text: str) -> str:
    """Readable, where the text allows."""
    plain = f"r'''\n{text}'''"
    try:
        return plain if ast.literal_eval(plain) == f"\n{text}" and text.replace("\n", "").isprintable() else repr(text)
    except (SyntaxError, ValueError):
        return repr(text)


def _model_text(file: ModelFile, text: str) -> str:
    if file.path.endswith(ARCHIVE):
        return _AS_ARCHIVE.format(path=file.path)
    saved = Path(file.path).with_name("checkpoints")
    is_reproducer = "class Repro" in text and "def load_args" in text
    return text + _AS_REPRODUCER.format(saved=str(saved) if saved.is_dir() else None) * is_reproducer


def _expression(item: Item) -> str:
    if item.role == "state":
        state = f"(dict(model.named_parameters()) | dict(model.named_buffers()))[{item.path!r}]"
        return state + ".grad" * item.is_gradient
    return f"{item.role}s{item.path}" + ".grad" * item.is_gradient


def _observed(evidence: ModelEvidence | None) -> str:
    if evidence is None:
        return "outputs"
    it = _expression(evidence.item)
    if evidence.other is not None:
        return f"{it}.untyped_storage().data_ptr() == {_expression(evidence.other)}.untyped_storage().data_ptr()"
    return (
        f"(lambda y: (list(y.shape), y.dtype) if torch.is_tensor(y) else y)({it})" if evidence.aspect == "form" else it
    )


def _run(file: ModelFile, seed: int, device: str, drawn: list[str], evidence: ModelEvidence | None) -> str:
    trains, moved = file.mode == "train", f"x.detach().to({device!r}).requires_grad_(x.requires_grad)"
    lines = ["load()", "model, calls = construct(), make_calls()"]
    lines += [f"calls = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {moved}, calls)"] * (device != "cpu")
    lines += ["given = [dict(enumerate(args)) | kwargs for args, kwargs in calls]", *drawn]
    lines += [
        "function, results = compiler(model), []",
        f"seed({seed} + 2)",
        "for (args, kwargs), inputs in zip(calls, given):",
    ]
    lines += ["    for x in (*model.parameters(), *tensors_in(inputs)):", "        x.grad = None"] * trains
    lines += [f"    with torch.set_grad_enabled({trains}):", "        results.append(function(*args, **kwargs))"]
    lines += ["    backward(results[-1])"] * trains
    number = evidence.item.call if evidence else -1
    lines += [
        "model = function if isinstance(function, torch.nn.Module) and not hasattr(function, '_orig_mod') else model"
    ] * bool(evidence and evidence.item.role == "state")
    lines += [f"outputs, inputs = results[{number}], given[{number}]", f"return {_observed(evidence)}"]
    return "def run(compiler):\n" + textwrap.indent("\n".join(lines), "    ")


def model_source(
    title: str,
    file: ModelFile,
    text: str,
    inputs: Mapping[Item, Tensor],
    script: Script,
    result: Result,
    evidence: ModelEvidence | None,
    timeout: float,
) -> str:
    """`inputs` are those that difftest drew in place of the file's own."""
    writer, drawn = Writer("torch", "cpu"), []
    for item, tensor in inputs.items():
        drawn += writer.tensor("values", TensorSpec(tuple(tensor.shape), "f32"), tensor.contiguous())
        drawn.append(f"given[{item.call}]{item.path}.detach().copy_(values)")
    mode = "" if file.path.endswith(ARCHIVE) else f".train({file.mode == 'train'})"
    numbers = "range(len(calls))" if file.calls is None else list(file.calls)
    moved = f".to({result.device!r})" * (result.device != "cpu")
    parts = [
        f"MODEL = {_quoted(_model_text(file, text))}\nsys.path.append({os.path.dirname(file.path)!r})",
        script.body.strip(),
        _LOAD.format(seed=result.seed, path=file.path, moved=moved, mode=mode, numbers=numbers),
        *[_BACKWARD] * (file.mode == "train"),
        _run(file, result.seed, result.device, drawn, evidence),
    ]
    if evidence is None:
        parts.append(failure_check(result, timeout, ["run(compile_model)"]))
    else:
        is_values = evidence.aspect == "values"
        parts += [_CLOSE.format(tolerance=evidence.tolerance)] * is_values
        lines = ["expected = run(lambda model: model)", 'print("eager: ", expected)']
        lines += ["actual = run(compile_model)", 'print("actual:", actual)']
        lines.append(f"sys.exit(0 if {'is_close(actual, expected)' if is_values else 'actual == expected'} else 1)")
        parts.append("\n".join(lines))
    own = ["import linecache", "import random", "import types", "import numpy", "import torch", *writer.imports]
    return reproducer.assembled(title, [*script.imports, *own], parts)
