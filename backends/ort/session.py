"""Sessions that run where, and how, they were asked to."""

import contextlib
import importlib.metadata
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

from difftest.backend import Failed, Target, Unavailable

from .errors import SessionError, blamed_on, root_cause
from .export import IR_VERSION, OPSET

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL = 4
_LEVELS = {name.removeprefix("ORT_").lower(): v for name, v in onnxruntime.GraphOptimizationLevel.__members__.items()}
_SWITCHES = ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "use_deterministic_compute")
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
_ENTRY_PREFIXES = ("session.", "optimization.", "mlas.", "ep.")
_DEFAULT_ENTRIES = {
    # Spinning threads would slow down whichever backend is timed next.
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
    "session.record_ep_graph_assignment_info": "1",
}
_REINSTALL = "run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install {}`"
_GPU_WHEEL = "'onnxruntime-gpu[cuda,cudnn]'"


@dataclass(frozen=True)
class Settings:
    device: torch.device
    optimize: bool
    """Whether the exporter's own optimiser runs."""
    attributes: Mapping[str, object]
    """Of `SessionOptions`."""
    entries: Mapping[str, str]
    provider_options: Mapping[str, str]
    disabled_optimizers: tuple[str, ...]

    @property
    def provider(self) -> str:
        return _PROVIDERS[self.device.type]

    @property
    def chosen_entries(self) -> dict[str, str]:
        """The user's own. The adapter's serve only its timing and its notes."""
        return {key: value for key, value in self.entries.items() if _DEFAULT_ENTRIES.get(key) != value}

    def having(self, **attributes: object) -> "Settings":
        return replace(self, attributes={**self.attributes, **attributes})

    def without(self, optimizers: Sequence[str]) -> "Settings":
        return replace(self, disabled_optimizers=(*self.disabled_optimizers, *optimizers))

    def unoptimized(self) -> "Settings":
        """With the runtime's graph optimisers off."""
        return self.having(graph_optimization_level=_LEVELS["disable_all"])


def configure(target: Target) -> Settings:
    """The target's settings, tried out on a trivial model. Raise `Unavailable` unless it runs on the device."""
    onnxruntime.set_default_logger_severity(_FATAL)
    settings = _settings(target)
    _check_wheels(settings)
    if settings.device.type == "cuda":
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()
    try:
        _create(trivial_model(), settings)
    except Exception as error:
        message = f"ONNX Runtime cannot start on {target.device}: {root_cause(error)}"
        if target.options:
            message += f". Check the options {', '.join(target.options)}"
        if settings.device.type == "cuda":
            message += (
                f". Check that `nvidia-smi` shows a GPU, and that `pip install {_GPU_WHEEL}` has installed"
                " CUDA libraries that its driver supports; or use --device cpu"
            )
        raise Unavailable(message) from error
    if settings.device.type == "cuda" and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU to hold ONNX Runtime's inputs: install a CUDA build, or use --device cpu")
    return settings


def open_session(model: onnx.ModelProto, settings: Settings) -> onnxruntime.InferenceSession:
    with blamed_on("ONNX Runtime", SessionError):
        return _create(model, settings)


def placed_elsewhere(session: onnxruntime.InferenceSession, settings: Settings) -> list[str]:
    """The operators that the provider which was asked for has left to the CPU's."""
    parts = session.get_provider_graph_assignment_info()
    return sorted({node.op_type for part in parts if part.ep_name != settings.provider for node in part.get_nodes()})


def _create(model: onnx.ModelProto, settings: Settings) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    for name, value in settings.attributes.items():
        setattr(options, name, value)
    for name, entry in settings.entries.items():
        options.add_session_config_entry(name, entry)
    with warnings.catch_warnings(action="ignore"):
        session = onnxruntime.InferenceSession(
            model.SerializeToString(),
            options,
            providers=[(settings.provider, dict(settings.provider_options))],
            disabled_optimizers=list(settings.disabled_optimizers),
            enable_fallback=0,
        )
    # A provider that fails to load is replaced by the CPU's without an exception, even with fallback off.
    if session.get_providers()[0] != settings.provider:
        raise Failed(f"{settings.provider} did not load, so models would run on the CPU")
    return session


def _settings(target: Target) -> Settings:
    device = torch.device(target.device)
    if device.type not in _PROVIDERS:
        raise Unavailable(f"the ONNX Runtime adapter runs on cpu or cuda, not on {target.device}")
    optimize = "noopt" not in target.variants
    attributes: dict[str, object] = {
        "graph_optimization_level": _LEVELS["enable_all" if optimize else "disable_all"],
        "intra_op_num_threads": target.threads,
        "inter_op_num_threads": 1,
        "log_severity_level": _FATAL,
    }
    entries = dict(_DEFAULT_ENTRIES)
    provider_options = {"device_id": str(device.index or 0), "use_tf32": "0"} if device.type == "cuda" else {}
    disabled: tuple[str, ...] = ()
    for key, value in target.options.items():
        if key == "graph_optimization_level":
            attributes[key] = _choose(key, value.lower().removeprefix("ort_"), _LEVELS)
        elif key in _SWITCHES:
            attributes[key] = _choose(key, value.lower(), _BOOLEANS)
        elif key == "disabled_optimizers":
            disabled = tuple(name.strip() for name in value.split(","))
        elif key == "session.record_ep_graph_assignment_info":
            raise Unavailable(f"{key} stays on: it shows which nodes ONNX Runtime placed on the CPU")
        elif key.startswith(_ENTRY_PREFIXES):
            entries[key] = value
        elif device.type == "cuda":
            provider_options[key] = value
        else:
            # The CPU provider would ignore it in silence.
            known = ["graph_optimization_level", "disabled_optimizers", *_SWITCHES, *(f"{p}*" for p in _ENTRY_PREFIXES)]
            raise Unavailable(f"unknown ONNX Runtime option {key!r}; on cpu the options are {', '.join(known)}")
    return Settings(device, optimize, attributes, entries, provider_options, disabled)


def _choose(key: str, value: str, choices: Mapping[str, object]) -> object:
    if value not in choices:
        raise Unavailable(f"the ONNX Runtime option {key} is one of {', '.join(choices)}, not {value!r}")
    return choices[value]


def _check_wheels(settings: Settings) -> None:
    fix = _REINSTALL.format(_GPU_WHEEL if settings.device.type == "cuda" else "onnxruntime")
    # Wheels in different folders do not clash: one merely shadows the other.
    cpu, gpu = (
        {str(wheel.locate_file("")) for wheel in importlib.metadata.distributions(name=name)}
        for name in ("onnxruntime", "onnxruntime-gpu")
    )
    if cpu & gpu:
        raise Unavailable(f"onnxruntime and onnxruntime-gpu are both installed and overwrite each other's files: {fix}")
    if settings.provider not in onnxruntime.get_available_providers():
        raise Unavailable(f"this build of ONNX Runtime has no CUDA provider and would run on the CPU: {fix}")


def trivial_model() -> onnx.ModelProto:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
