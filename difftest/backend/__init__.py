"""All that an adapter may import. These names are public: see docs/backends.md."""

from difftest.aten import InvalidCall, bind, execute, flatten, functional, to_graph, written
from difftest.aten.autograd import with_backward
from difftest.aten.foreach import single_calls
from difftest.aten.interpret import with_autocast
from difftest.aten.shapes import written_inputs
from difftest.aten.source import function_source, literal
from difftest.aten.traits import is_view
from difftest.backend.eager import in_eager
from difftest.backend.exported import ExportBackend
from difftest.backend.failures import is_slip, poisons_device, summary
from difftest.backend.models import (
    Auditor,
    Audits,
    CompiledModel,
    CompilesModels,
    Graph,
    Model,
    ModelLab,
    Place,
    Step,
    TriagesModels,
    WrongKernel,
    place_of,
    state_of,
)
from difftest.backend.operators import empty_result, foreach_forms, resolve
from difftest.backend.passes import HasPasses, HasPatternExamples, Watch
from difftest.backend.protocol import (
    Absent,
    Backend,
    Declined,
    Executable,
    Failed,
    HasFeatures,
    OutOfBounds,
    Target,
    Unavailable,
    Unsupported,
)
from difftest.backend.search import turning_point
from difftest.backend.simulation import SimulatedRun, Simulates
from difftest.backend.triage import Blames, Lab, Reproduces, Script
from difftest.digests import content_digest
from difftest.program import Mode, Program, parse_programs
from difftest.results import Result
from difftest.results.blame import Blame, Stage, torchs_decomposition
from difftest.results.hello import Feature, Pass
from difftest.sources.notation import Inexpressible, spec_of
from difftest.sources.tracing import program_of

__all__ = [
    "Absent",
    "Auditor",
    "Audits",
    "Backend",
    "Blame",
    "Blames",
    "CompiledModel",
    "CompilesModels",
    "Declined",
    "Executable",
    "ExportBackend",
    "Failed",
    "Feature",
    "Graph",
    "HasFeatures",
    "HasPasses",
    "HasPatternExamples",
    "Inexpressible",
    "InvalidCall",
    "Lab",
    "Mode",
    "Model",
    "ModelLab",
    "OutOfBounds",
    "Pass",
    "Place",
    "Program",
    "Reproduces",
    "Result",
    "Script",
    "SimulatedRun",
    "Simulates",
    "Stage",
    "Step",
    "Target",
    "TriagesModels",
    "Unavailable",
    "Unsupported",
    "Watch",
    "WrongKernel",
    "bind",
    "content_digest",
    "empty_result",
    "execute",
    "flatten",
    "foreach_forms",
    "function_source",
    "functional",
    "in_eager",
    "is_slip",
    "is_view",
    "literal",
    "parse_programs",
    "place_of",
    "poisons_device",
    "program_of",
    "resolve",
    "single_calls",
    "spec_of",
    "state_of",
    "summary",
    "to_graph",
    "torchs_decomposition",
    "turning_point",
    "with_autocast",
    "with_backward",
    "written",
    "written_inputs",
]
