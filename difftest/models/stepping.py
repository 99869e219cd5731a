"""The third check for a backend whose kernels are operators: each call of a program, on the operands that it had."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import bind, flatten, traits
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.backend.failures import poisons_device, summary
from difftest.backend.models import Place, WrongKernel
from difftest.models.audit import Audit
from difftest.models.exact import stream
from difftest.models.recording import Recorder
from difftest.oracle.reference.noisy_runs import moves
from difftest.program import Program
from difftest.results import COMPARED
from difftest.results.blame import Blame

# A recurrent layer makes the same call thousands of times, and only the first few are judged and counted.
_MOST_LAUNCHES = 8


def audit_calls(
    audit: Audit,
    program: Program,
    inputs: Sequence[Tensor],
    places: Sequence[Place],
    device: torch.device,
    blame: Blame,
    values: Mapping[str, Tensor] | None = None,
) -> None:
    """`values` are a backend's, by name. Without them it is eager that is judged, wherever it computes something."""
    used = {*program.outputs, *(name for call in program.calls for name in call.uses)}
    launches: Counter[object] = Counter()

    def step(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        call = program.calls[index]
        if traits.is_view(op) or op in traits.UNINITIALISED or (values is None and moves(op)):
            return op(*args, **kwargs)
        kernel = op, places[index], tuple(tensor.shape for tensor in tensors_in(args))
        launches[kernel] += 1
        if values is None and launches[kernel] > _MOST_LAUNCHES:
            return op(*args, **kwargs)
        recorder = Recorder()
        with recorder:
            result = op(*args, **kwargs)
        made = dict(zip(call.names, flatten(result), strict=False))
        own = {name: y for name, y in made.items() if name in used and isinstance(y, Tensor)}
        written = [t for t in written_tensors(op, bind(op, args, kwargs)) if not any(t is y for y in own.values())]
        recording = recorder.finish([*own.values(), *written])
        got = recording.outputs if values is None else [values.get(name, y) for name, y in own.items()]
        if not got:
            return result
        if recording.random or [(y.shape, y.dtype) for y in got] != [(y.shape, y.dtype) for y in recording.outputs]:
            audit.kernels_ran(0, 1)
        else:
            found = audit.judge_recording(recording, got, [f"the result of {op}"] * len(got), places[index], op)
            audit.kernels_ran(found.verdict in COMPARED, found.verdict not in COMPARED)
            if found.verdict == "mismatch":
                audit.kernel_is_wrong(lambda: WrongKernel(str(op), "", found, places[index], blame))
        if values is None:
            return result
        theirs = [values.get(name, y) if isinstance(y, Tensor) else y for name, y in made.items()]
        return theirs[0] if isinstance(call.target, str) else theirs

    # oneDNN's recurrent layers save what their backward pass needs only if gradients are on.
    with audit.working(), torch.enable_grad():
        try:
            stream(program, inputs, device, step)
        except RuntimeError as error:
            if poisons_device(error):
                raise
            audit.not_compared.append(f"its calls cannot be made again: {summary(error)}")
