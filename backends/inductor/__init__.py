"""torch.compile with Inductor: C++ kernels on the CPU, Triton kernels on CUDA."""

import functools
import importlib.util
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config, list_mode_options
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code

from difftest.backend import (
    Blame,
    CompiledModel,
    Executable,
    Lab,
    Model,
    ModelLab,
    OutOfBounds,
    Pass,
    Program,
    Script,
    SimulatedRun,
    Target,
    Unavailable,
    Watch,
)

from ..common.blame import ModelTrials, ProgramTrials, blame_eager
from ..common.dynamo import compiling, dynamism, features, is_one_graph, parse_options, require_dynamo
from ..common.models import compiled_model, model_dynamism, model_script
from ..common.script import compiled_script
from ..common.versions import torch_versions
from ..common.watching import Watched
from .audit import AuditorFor, Hooks
from .blame import Inquiry
from .build import Build
from .fired import Record
from .switches import building_nothing

if TYPE_CHECKING:
    from .gpu_sim import Simulation

_FELL_BACK = "a kernel was built with Inductor's own command, because difftest's quick build failed"
_VARIANT_OPTIONS = {"freezing": {"freezing": True}, "cpp-wrapper": {"cpp_wrapper": True}}
_NEED_A_CARD = ("cpp_wrapper", "freezing", "max_autotune", "max_autotune_gemm", "triton.cudagraphs")
_GENERATED = re.compile(r"\b(cpp_\w+\(|triton_\w+\.run\(|call_triton_\w+\(|launchKernel\()")
# The C++ wrapper calls a device's kernels through shims, and any other operator through the dispatcher or Python.
_LIBRARY = re.compile(
    r"extern_kernels\.|torch\.ops\.|\baten\.|\.copy_\(|PyObject_Call"
    r"|\baoti_torch_(cpu_|cuda_|call_dispatcher|proxy_executor|copy_|clone|\w+_out\(|repeat_interleave)"
)


def classify(code: str) -> Literal["generated", "library", "view"]:
    """What the wrapper's functions launch. Kernels' sources and comments mention other ops, so they are left out."""
    calls = re.findall(r"^ *def (?:call|partition_\d+)\(.*?(?=^\S|\Z)", code, re.MULTILINE | re.DOTALL)
    entries = re.findall(
        r"^void (?:inductor_entry_impl|AOTInductorModel::run_impl)\(.*?^\}", code, re.MULTILINE | re.DOTALL
    )
    body = re.sub(r"#.*", "", "\n".join(calls)) + re.sub(r'"[^"\n]*"|//.*', "", "\n".join(entries))
    return "generated" if _GENERATED.search(body) else "library" if _LIBRARY.search(body) else "view"


def _simulation(target: Target) -> "Simulation":
    if target.device != "cpu":
        raise Unavailable("it runs on the CPU: give --device cpu, or use inductor for the card itself")
    if others := target.variants - {"gpu-sim", "dynamic"}:
        raise Unavailable(f"{min(others)} needs a real card, so it cannot be simulated")
    from .gpu_sim import SIMULATION, can_compile

    if not can_compile():
        raise Unavailable("Triton was imported with TRITON_INTERPRET set, and so cannot compile: unset it")
    return SIMULATION


class Inductor(Watched):
    keeps_layout = True
    has_sparse = False
    variants = frozenset({"dynamic", "gpu-sim", "max-autotune", "stock", *_VARIANT_OPTIONS})

    def __init__(self, target: Target) -> None:
        if target.argument is not None:
            raise Unavailable("inductor takes no argument")
        if (target.device == "cuda" or "gpu-sim" in target.variants) and importlib.util.find_spec("triton") is None:
            raise Unavailable("Inductor's GPU code needs Triton: install the triton release that your torch asks for")
        self._simulation = _simulation(target) if "gpu-sim" in target.variants else None
        self._target, self._hooks = target, Hooks(self._simulation.active if self._simulation else None)
        self.features = features(target) - {"autocast"} | {"simulated"} if self._simulation else features(target)
        self._candidate: int | None = None
        """That of the failure which was last blamed."""
        self._build = Build(quick=False)
        if target.is_guest:
            return
        require_dynamo()
        self._record = Record()
        # One case has few kernels, and a pool of compile processes would only compete with the other workers.
        config.compile_threads = 1
        # CUDA graphs reuse their outputs' memory, which would defeat the checks of aliasing.
        tuned = list_mode_options("max-autotune-no-cudagraphs") if "max-autotune" in target.variants else {}
        self._options: dict[str, Any] = tuned | ({"freezing": True} if config.freezing else {})
        for variant in sorted(target.variants):
            self._options |= _VARIANT_OPTIONS.get(variant, {})
        self._options |= self._simulation.options if self._simulation else {}
        self._options |= parse_options(target.options)
        try:
            torch.compile(abs, options=self._options)
        except (RuntimeError, AttributeError) as error:
            raise Unavailable(f"bad --option: {str(error).split(', known options')[0]}") from None
        with config.patch({key.replace("-", "_"): value for key, value in self._options.items()}):
            # The short cuts replace the kernels' precompiled header, which the C++ wrapper does not use.
            applies = config.cpp_cache_precompile_headers and not config.cpp_wrapper
            needs_card = [name for name in _NEED_A_CARD if self._simulation and operator.attrgetter(name)(config)]
        if needs_card:
            raise Unavailable(f"the option {needs_card[0]} needs a real card, so it cannot be simulated")
        self._build = Build(quick=applies and "stock" not in target.variants)
        self._surveyed: tuple[Program, str] | None = None

    def versions(self) -> Mapping[str, str]:
        uses_triton = self._target.device == "cuda" or self._simulation
        triton = {"triton": importlib.import_module("triton").__version__} if uses_triton else {}
        return torch_versions() | triton | {"C++ build": self._build.name}

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        with super().watching(watch), self._record.noting(watch.fired):
            yield

    def passes(self) -> Collection[Pass]:
        return self._record.passes(self._target.device, self._options, self._building)

    def pattern_examples(self) -> Iterable[tuple[str, Program]]:
        from .examples import examples

        patterns = self._record.patterns(self._target.device, self._options, self._building)
        with self._building(), config.patch({key.replace("-", "_"): value for key, value in self._options.items()}):
            return examples(patterns, "cuda" if self._simulation else self._target.device)

    def simulate(self, run: SimulatedRun) -> None:
        assert self._simulation is not None
        self._simulation.run = run

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        dynamic, build, simulation = dynamism(self._target, program), self._build, self._simulation
        notes = [simulation.note] if simulation else []

        def run(arguments: Sequence[Any]) -> Any:
            with self._building():  # a later call may compile again
                result = compiled(arguments)
            if build.sources and build.fell_back() and _FELL_BACK not in notes:
                notes.append(_FELL_BACK)
            return result

        def first_run() -> None:
            with suppress(OutOfBounds):  # each call will say so again
                run(inputs)

        build.sources.clear()
        with (
            building_nothing() if self.watch and self.watch.is_all and is_one_graph(program) else nullcontext(),
            compiling(program, self._target.device, dynamic=dynamic, options=self._options) as compiled,
        ):
            code = "\n".join(run_and_get_code(first_run)[1])
        executable = Executable(run, code=code, executed_as=classify(code), notes=notes)
        return replace(executable, fetch=simulation.fetcher(program)) if simulation else executable

    def blame(self, lab: Lab) -> Blame:
        device, simulation, self._candidate = self._target.device, self._simulation, lab.result.candidate
        trials = ProgramTrials(lab, device, simulation.fetcher(lab.program) if simulation else None)
        inquiry = Inquiry(trials, dynamism(self._target, lab.program), self._options)
        # The CPU's eager says nothing of a card's.
        blame = None if simulation else blame_eager(lab, device)
        with self._building():
            blame = blame or inquiry.blame()
            # Writing the code may kill the process, which only a lab survives.
            self._surveyed = lab.program, inquiry.survey().code
        return blame

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        code = self._surveyed[1] if self._surveyed and self._surveyed[0] == program else ""
        files = {"output_code.py": code} if code else {}
        return self._script(functools.partial(compiled_script, program, options=self._options, files=files))

    def _script(self, write: Callable[..., Script]) -> Script:
        """That of a simulated finding is for a real card."""
        if self._simulation is None:
            return write(self._target)
        script = write(replace(self._target, device="cuda"), setup=self._simulation.setup(self._candidate))
        return replace(script, device="cuda")

    def compile_model(self, model: Model) -> CompiledModel:
        def keep(code: str) -> None:
            compiled.code += code

        @contextmanager
        def building() -> Iterator[None]:
            with self._building(), patch.object(GraphLowering, "save_output_code", keep):
                yield

        self._hooks.forget()
        compiled = compiled_model(model, building, dynamic=model_dynamism(self._target), options=self._options)
        compiled.notes += [self._simulation.note] if self._simulation else []
        return compiled

    def _building(self) -> AbstractContextManager[None]:
        self._build.use()
        return self._simulation.active() if self._simulation else nullcontext()

    def auditing(self, auditor_for: AuditorFor) -> AbstractContextManager[None]:
        return self._hooks.auditing(auditor_for)

    def blame_model(self, lab: ModelLab) -> Blame:
        self._candidate = lab.result.candidate
        if self._simulation:
            self.simulate(SimulatedRun(self._candidate or 0))
        with self._building():
            return Inquiry(ModelTrials(lab), model_dynamism(self._target), self._options).blame()

    def model_script(self, blame: Blame) -> Script:
        backend = '"eager"' if blame.stage == "dynamo" and not self._options else None
        return self._script(functools.partial(model_script, options=self._options, backend=backend))
