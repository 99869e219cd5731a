"""The torch adapters' part of a reproducer."""

from collections.abc import Mapping, Sequence
from typing import Any

from difftest.backend import Program, Script, Target, function_source, literal, written_inputs

from .dynamo import constant_places, dynamism, freezes

_AUTOCAST = {"bf16": "bfloat16", "f16": "float16"}
REQUIRE_DYNAMO = (
    'assert "1" not in map(os.getenv, ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"]), "torch.compile is off"'
)
_MODEL = """\
class Model(torch.nn.Module):
    def forward(self, *inputs):
        return f({arguments})

model = Model()
"""


def _train(program: Program) -> str:
    count, written = len(program.inputs) + len(program.numbers), written_inputs(program)
    lines = []
    for n in program.gradients:
        if program.inputs[n][0] in written:
            lines.append(f"leaf{n} = arguments[{n}].clone().requires_grad_()")
            lines.append(f"arguments[{n}] = arguments[{n}].detach().copy_(leaf{n})  # nothing may write to a leaf")
        else:
            lines.append(f"leaf{n} = arguments[{n}] = arguments[{n}].detach().requires_grad_()")
    leaves = ", ".join(f"leaf{n}" for n in program.gradients)
    lines = [
        f"arguments = inputs[:{count}]",
        *lines,
        "outputs = function(*arguments)",
        f"roots = [(y, grad) for y, grad in zip(outputs, inputs[{count}:]) if y.requires_grad]",
        f"grads = torch.autograd.grad([y for y, _ in roots], [{leaves}], [g for _, g in roots], allow_unused=True)",
        "return [*outputs, *grads]",
    ]
    return "def train(function, inputs):\n" + "".join(f"    {line}\n" for line in lines)


def _with_constants(program: Program) -> str:
    """`model`, which takes the constants from its buffers, as the adapter's does."""
    places, count = constant_places(program), len(program.inputs) + len(program.numbers)
    return _MODEL.format(
        arguments=", ".join(f"self.constant{n}" if n in places else f"inputs[{n}]" for n in range(count))
    )


def torch_settings(target: Target) -> list[str]:
    """Torch as a worker sets it up."""
    exact = ["torch.backends.cuda.matmul.allow_tf32 = False", "torch.backends.cudnn.allow_tf32 = False"]
    return [f"torch.set_num_threads({target.threads})", *exact * (target.device == "cuda")]


def torch_script(
    program: Program,
    target: Target,
    call: str,
    imports: Sequence[str] = (),
    setup: Sequence[str] = (),
    functions: Sequence[str] = (),
    files: Mapping[str, str | bytes] | None = None,
    has_model: bool = False,
) -> Script:
    """The program as `f`, and a `run` that gives the inputs to `call`. That may use `model`, if it `has_model`."""
    subject = f"aten = torch.ops.aten\n\n{function_source(program, target.device)}\n"
    lines, plain = [*torch_settings(target), *setup], "f"
    if program.autocast:
        lines.append(f"autocast = torch.autocast({target.device!r}, torch.{_AUTOCAST[program.autocast]})")
        call, plain = f"autocast({call})", "autocast(f)"
    trains = program.mode == "train"
    calling = "train({}, inputs)" if trains else "{}(*inputs)"
    buffers = [f'model.register_buffer("constant{n}", inputs[{n}])' for n in constant_places(program) if has_model]
    run = "def run(inputs):\n" + "".join(f"    {line}\n" for line in [*buffers, f"return {calling.format(call)}"])
    parts = ["\n".join(lines) + "\n", *[_with_constants(program)] * has_model, *functions]
    return Script(
        [*imports, "import sys", "from math import inf, nan", "import torch"],
        subject + "\n".join([*parts, *([_train(program)] if trains else []), run]),
        files=files or {},
        eager=f"lambda inputs: {calling.format(plain)}",
        subject=subject,
        threads=lines[:1],
    )


def compiled_script(
    program: Program,
    target: Target,
    options: Mapping[str, Any],
    backend: str | None = None,
    setup: Sequence[str] = (),
    files: Mapping[str, str | bytes] | None = None,
) -> Script:
    """The program under torch.compile. `backend` is an expression."""
    settings = [f"backend={backend}"] if backend else []
    # A first call is static unless it is told otherwise.
    settings += ["fullgraph=True", *["dynamic=True"] * bool(dynamism(target, program))]
    if options:
        settings.append(f"options={{{', '.join(f'{key!r}: {literal(value)}' for key, value in options.items())}}}")
    setup = ["torch.compiler.config.force_disable_caches = True", REQUIRE_DYNAMO, *setup]
    setup += [f"torch._dynamo.config.recompile_limit = {2 * program.times_called}"] * (program.times_called > 4)
    has_model = bool(constant_places(program))
    call = f"torch.compile({'model' if has_model else 'f'}, {', '.join(settings)})"
    imports = ["import os"]
    if freezes(options):
        imports.append("import torch._inductor.config")
        setup.append("torch._inductor.config.freezing = True  # Dynamo reads this, and not the option")
        call = f"torch.no_grad()({call})"
    return torch_script(program, target, call, imports, setup, files=files, has_model=has_model)
