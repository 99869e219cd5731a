"""The torch adapters' part of a reproducer."""

from collections.abc import Mapping, Sequence
from typing import Any

from difftest.backend import Program, Script, Target, function_source, literal, written_inputs

from .dynamo import constant_places, dynamism, freezes

_AUTOCAST = {"bf16": "bfloat16", "f16": "float16"}
REQUIRE_DYNAMO = """\
if "1" in (os.getenv("TORCHDYNAMO_DISABLE"), os.getenv("TORCH_COMPILE_DISABLE")):
    print("torch.compile is switched off in this environment")
    sys.exit(2)"""


_WITH_CONSTANTS = """\
class Model(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
{buffers}

    def forward(self, *inputs):
        return f({arguments})


models = []


def model(inputs):
    if not models:
        models.append(Model(inputs))
    return models[0]
"""


def _run(program: Program, call: str) -> list[str]:
    if program.mode == "eval":
        return [f"def run(inputs):\n    return {call}(*inputs)\n"]
    count, written = len(program.inputs) + len(program.numbers), written_inputs(program)
    lines = [f"arguments, cotangents = inputs[:{count}], inputs[{count}:]"]
    for n in program.gradients:
        if program.inputs[n][0] in written:
            lines.append(f"leaf{n} = arguments[{n}].clone().requires_grad_()")
            lines.append(f"arguments[{n}] = arguments[{n}].detach().copy_(leaf{n})  # nothing may write to a leaf")
        else:
            lines.append(f"leaf{n} = arguments[{n}] = arguments[{n}].detach().requires_grad_()")
    leaves = ", ".join(f"leaf{n}" for n in program.gradients)
    lines += [
        "outputs = function(*arguments)",
        "pairs = [(y, g) for y, g in zip(outputs, cotangents) if y.requires_grad]",
        "if not pairs:",
        f"    return [*outputs, *[None] * {len(program.gradients)}]",
        "roots, cotangents = zip(*pairs)",
        f"return [*outputs, *torch.autograd.grad(roots, [{leaves}], cotangents, allow_unused=True)]",
    ]
    train = "def train(function, inputs):\n" + "".join(f"    {line}\n" for line in lines)
    return [train, f"def run(inputs):\n    return train({call}, inputs)\n"]


def with_constants(program: Program) -> str:
    """A module that holds the constants as buffers, as the adapter's does."""
    places = constant_places(program)
    count = len(program.inputs) + len(program.numbers)
    return _WITH_CONSTANTS.format(
        buffers="\n".join(f'        self.register_buffer("constant{n}", inputs[{n}])' for n in places).rstrip()
        or "        pass",
        arguments=", ".join(f"self.constant{n}" if n in places else f"inputs[{n}]" for n in range(count)),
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
) -> Script:
    """The program as `f`, and a `run` that gives the inputs to `call`."""
    lines = ["aten = torch.ops.aten", *torch_settings(target)]
    plain = "f"
    if program.autocast:
        lines.append(f"autocast = torch.autocast({target.device!r}, torch.{_AUTOCAST[program.autocast]})")
        call, plain = f"autocast({call})", "autocast(f)"
    parts = [
        "\n".join([*lines, *setup]) + "\n",
        function_source(program, target.device),
        *functions,
        *_run(program, call),
    ]
    eager = f"lambda inputs: train({plain}, inputs)" if program.mode == "train" else f"lambda inputs: {plain}(*inputs)"
    imports = [*imports, "import sys", "from math import inf, nan", "import torch"]
    return Script(imports, "\n\n".join(parts), files=files or {}, eager=eager)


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
    settings += ["fullgraph=True", f"dynamic={dynamism(target, program)}"]
    if options:
        settings.append(f"options={{{', '.join(f'{key!r}: {literal(value)}' for key, value in options.items())}}}")
    setup = ["torch.compiler.config.force_disable_caches = True", REQUIRE_DYNAMO, *setup]
    setup += [f"torch._dynamo.config.recompile_limit = {2 * program.times_called}"] * (program.times_called > 4)
    module = [with_constants(program)] if constant_places(program) else []
    call = f"torch.compile({'model(inputs)' if module else 'f'}, {', '.join(settings)})"
    imports = ["import os"]
    if freezes(options):
        imports.append("import torch._inductor.config")
        setup.append("torch._inductor.config.freezing = True  # Dynamo reads this, and not the option")
        call = f"torch.no_grad()({call})"
    return torch_script(program, target, call, imports, setup, module, files)
