"""The torch adapters' part of a reproducer."""

from collections.abc import Mapping, Sequence
from typing import Any

from difftest.aten.source import function_source, literal
from difftest.backend import Program, Target
from difftest.backend.investigation import Script

_REQUIRE_DYNAMO = """\
if "1" in (os.getenv("TORCHDYNAMO_DISABLE"), os.getenv("TORCH_COMPILE_DISABLE")):
    print("torch.compile is switched off in this environment")
    sys.exit(2)"""


def torch_script(
    program: Program,
    target: Target,
    call: str,
    imports: Sequence[str] = (),
    setup: Sequence[str] = (),
    functions: Sequence[str] = (),
    files: Mapping[str, str | bytes] | None = None,
) -> Script:
    """Torch as a worker sets it up, the program as `f`, and a `run` that gives the inputs to `call`."""
    lines = ["aten = torch.ops.aten", f"torch.set_num_threads({target.threads})"]
    if target.device == "cuda":
        lines += ["torch.backends.cuda.matmul.allow_tf32 = False", "torch.backends.cudnn.allow_tf32 = False"]
    parts = [
        "\n".join([*lines, *setup]) + "\n",
        function_source(program, target.device),
        *functions,
        f"def run(inputs):\n    return {call}(*inputs)\n",
    ]
    imports = [*imports, "import sys", "from math import inf, nan", "import torch"]
    return Script(imports, "\n\n".join(parts), files=files or {})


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
    settings += ["fullgraph=True", f"dynamic={'dynamic' in target.variants}"]
    if options:
        settings.append(f"options={{{', '.join(f'{key!r}: {literal(value)}' for key, value in options.items())}}}")
    setup = ["torch.compiler.config.force_disable_caches = True", _REQUIRE_DYNAMO, *setup]
    call = f"torch.compile(f, {', '.join(settings)})"
    return torch_script(program, target, call, ["import os"], setup, files=files)
