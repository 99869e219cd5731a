"""This backend's part of a reproducer: the ONNX model alone if the runtime is at fault, else the export too."""

import contextlib
import copy
import inspect
import textwrap
from collections.abc import Sequence

import onnxruntime
import torch
from onnx import ModelProto
from torch import Tensor, fx

from difftest.backend import Blame, Program, Script, Unsupported, flatten, function_source, to_graph

from . import arrays
from .binding import CHANGES_AN_INPUT
from .blame_exporter import KILLS
from .constants import buffer_names, hold_constants
from .errors import ExportError
from .export import IR_VERSION, OPSET, Exported, export, input_name
from .listing import graph_source, model_source
from .mutation import expose_writes
from .rewrite import Examples, rewrite
from .session import Settings

_TELEMETRY = ("import os", 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"')
_RUNTIME = "import onnxruntime as ort"
_ARRAY_IMPORTS = ("import ctypes", "import ml_dtypes", "import numpy as np", "import onnx")


def script(program: Program, inputs: Sequence[Tensor], blame: Blame, settings: Settings) -> Script:
    module = to_graph(program, settings.device)
    targets = [node.target for node in module.graph.nodes]
    written = expose_writes(module, inputs)
    dtypes = _output_dtypes(module, inputs)
    rewrite(module, inputs)
    exported, files = None, dict[str, str | bytes]()
    if blame.detail != KILLS:
        with contextlib.suppress(ExportError, Unsupported):
            held = copy.deepcopy(module)
            hold_constants(held, program, inputs)
            exported = export(held, inputs, optimize=settings.optimize)
            files = {"model.onnx": _without_metadata(exported), "model.onnxtxt": exported.text()}
    if exported:
        complex_outputs = list(exported.complex_outputs)
        beyond_numpy = any(
            output.type.tensor_type.elem_type in arrays.BEYOND_NUMPY.values() for output in exported.model.graph.output
        )
    else:
        complex_outputs, beyond_numpy = [dtype is not None and dtype.is_complex for dtype in dtypes], False
    beyond_numpy = beyond_numpy or any(dtype in arrays.BEYOND_NUMPY for dtype in (*dtypes, *(t.dtype for t in inputs)))

    text = model_source(exported.model) if exported and blame.project == "onnxruntime" else None
    if text:
        parts = [f'MODEL = r"""\n{text.strip()}\n"""\n']
        lines = _numpy_lines(inputs, complex_outputs, beyond_numpy, settings)
    else:
        is_changed = targets != [node.target for node in module.graph.nodes]
        parts = _torch_parts(program, module if is_changed else None, written, settings)
        parts += [inspect.getsource(arrays.to_numpy), inspect.getsource(arrays.to_torch)] * beyond_numpy
        lines = _torch_lines(inputs, complex_outputs, beyond_numpy, settings, bool(buffer_names(program)))
    # The model's last outputs are the final contents of the inputs that the program writes to.
    for n in reversed(written):
        lines += [
            f"if (outputs[-1].shape, outputs[-1].dtype) != (inputs[{n}].shape, inputs[{n}].dtype):",
            f'    raise RuntimeError("{CHANGES_AN_INPUT} into another shape or dtype")',
            f"inputs[{n}] = outputs.pop()",
        ]
    parts += [inspect.getsource(arrays.run_in_any_dtype)] * beyond_numpy
    last = lines.pop().replace("outputs = ", "return ", 1) if lines[-1].startswith("outputs = ") else "return outputs"
    parts.append(_function("run(inputs)", [*lines, last]))
    # On CUDA, torch goes first so that both use its libraries.
    libraries = ["import onnx" if text else "import torch", *_ARRAY_IMPORTS * beyond_numpy, _RUNTIME]
    return Script(
        [*_TELEMETRY, *dict.fromkeys(libraries)],
        "\n".join(parts),
        "numpy" if text else "torch",
        files,
        subject=parts[0] + "\n",
        threads=[line for line in lines if line.startswith("options.intra_op_num_threads")],
    )


def _output_dtypes(module: fx.GraphModule, inputs: Sequence[Tensor]) -> list[torch.dtype | None]:
    """Empty if they cannot be found without running the program."""
    try:
        examples = Examples(module, inputs)
        return [getattr(examples.of(node), "dtype", None) for node in flatten(module.graph.output_node().args)]
    except Exception:
        return []


def _without_metadata(exported: Exported) -> bytes:
    """The exporter's notes on each node hold stack traces, with the paths of the user's files."""
    model = ModelProto()
    model.CopyFrom(exported.model)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    return bytes(model.SerializeToString())


def _function(signature: str, lines: Sequence[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _session_lines(settings: Settings) -> list[str]:
    lines, defaults = ["options = ort.SessionOptions()"], onnxruntime.SessionOptions()
    for name, value in settings.attributes.items():
        # Nodes run one after another, so no threads work between them.
        if name not in ("log_severity_level", "inter_op_num_threads") and value != getattr(defaults, name):
            is_level = isinstance(value, onnxruntime.GraphOptimizationLevel)
            lines.append(f"options.{name} = {'ort.' * is_level}{value}")
    lines += [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in settings.chosen_entries.items()]
    provider = (settings.provider, dict(settings.provider_options)) if settings.provider_options else settings.provider
    arguments = f"providers=[{provider!r}]"
    if settings.disabled_optimizers:
        arguments += f", disabled_optimizers={list(settings.disabled_optimizers)}"
    if settings.device.type == "cpu":
        return [*lines, f"session = ort.InferenceSession(model.SerializeToString(), options, {arguments})"]
    return [
        "ort.preload_dlls()",
        *lines,
        f"session = ort.InferenceSession(model.SerializeToString(), options, {arguments}, enable_fallback=0)",
        f"if session.get_providers()[0] != {settings.provider!r}:",
        f'    print("cannot run: {settings.provider} did not load", file=sys.stderr)',
        "    sys.exit(2)",
    ]


def _run_lines(values: Sequence[str], beyond_numpy: bool) -> list[str]:
    feed = ", ".join(f'"{input_name(position)}": {value}' for position, value in enumerate(values))
    run = "run_in_any_dtype(session" if beyond_numpy else "session.run(None"
    return [f"outputs = {run}, {{{feed}}})"]


def _numpy_lines(
    inputs: Sequence[Tensor], complex_outputs: Sequence[bool], beyond_numpy: bool, settings: Settings
) -> list[str]:
    values = [
        f"np.stack([inputs[{n}].real, inputs[{n}].imag], -1)" if tensor.is_complex() else f"inputs[{n}]"
        for n, tensor in enumerate(inputs)
    ]
    return [
        "model = onnx.parser.parse_model(MODEL)",
        *_session_lines(settings),
        *_run_lines(values, beyond_numpy),
        *(
            f"outputs[{n}] = outputs[{n}].view(np.result_type(outputs[{n}], np.complex64))[..., 0]"
            for n, is_complex in enumerate(complex_outputs)
            if is_complex
        ),
    ]


def _torch_parts(
    program: Program, rewritten: fx.GraphModule | None, written: Sequence[int], settings: Settings
) -> list[str]:
    parts = [f"aten = torch.ops.aten\n\n{function_source(program, str(settings.device))}"]
    if rewritten is not None:
        parts.append("# The same as f, in operators that the exporter takes.\n" + graph_source(rewritten, "exportable"))
        result = "tuple(exportable(*inputs))"
    elif written:
        finals = ", ".join(f"inputs[{position}]" for position in written)
        result = f"*f(*inputs), {finals}  # the exporter drops a write to an input unless that is returned"
    else:
        result = "f(*inputs)"
    methods, lines = [], [f"return {result}"]
    if names := buffer_names(program):
        buffers = [f'self.register_buffer("{name}", inputs[{n}].clone())' for n, name in names.items()]
        methods.append(_function("__init__(self, inputs)", ["super().__init__()", *buffers]))
        given = (f"self.{names[n]}" if n in names else f"inputs[{n}]" for n in range(len(program.inputs)))
        lines.insert(0, f"inputs = [{', '.join(given)}]")
    methods.append(_function("forward(self, *inputs)", lines))
    return [*parts, "class Model(torch.nn.Module):\n" + textwrap.indent("\n".join(methods), "    ")]


def _torch_lines(
    inputs: Sequence[Tensor],
    complex_outputs: Sequence[bool],
    beyond_numpy: bool,
    settings: Settings,
    has_constants: bool,
) -> list[str]:
    def array(n: int) -> str:
        if beyond_numpy:
            return f"to_numpy(inputs[{n}])"
        real = f"torch.view_as_real(inputs[{n}].resolve_conj())" if inputs[n].is_complex() else f"inputs[{n}]"
        return f"{real}.numpy(force=True).copy()"

    names = [input_name(position) for position in range(len(inputs))]
    moved = "" if settings.device.type == "cpu" else f".to({str(settings.device)!r})"
    return [
        "model = torch.onnx.export(",
        f"    Model({'inputs' * has_constants}).eval(), tuple(inputs), input_names={names},",
        f"    opset_version={OPSET}, dynamo=True, optimize={settings.optimize}, verbose=False,",
        ").model_proto",
        f"model.ir_version = {IR_VERSION}",
        *_session_lines(settings),
        *_run_lines([array(n) for n in range(len(inputs))], beyond_numpy),
        f"outputs = [{'to_torch' if beyond_numpy else 'torch.from_numpy'}(output){moved} for output in outputs]",
        *(
            f"if outputs[{n}].is_floating_point() and outputs[{n}].shape[-1:] == (2,):\n"
            f"    outputs[{n}] = torch.view_as_complex(outputs[{n}])"
            for n, is_complex in enumerate(complex_outputs)
            if is_complex
        ),
    ]
