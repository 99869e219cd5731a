"""`difftest capture`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from difftest.capture.context import DEFAULT_CHAINS, Capture
from difftest.errors import UsageError


def capture(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that uses PyTorch.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the traces.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS...]", help="The script's own arguments.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in the traces. Default: the script's.")
    ] = None,
    chains: Annotated[int, typer.Option(metavar="N", min=0, help="The most chains to keep.")] = DEFAULT_CHAINS,
    values_mb: Annotated[float, typer.Option(metavar="N", min=0, help="Keep up to N MiB of real tensor values.")] = 0,
) -> None:
    """Run a script, and record its ATen calls as traces. The exit status is the script's."""
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise UsageError(f"cannot run {script}: it is not a readable file")
    name = Path(script).stem if model is None else model
    Capture(out, name, chains, values_mb).files.check()
    settings = json.dumps({"out": str(out), "model": name, "chains": chains, "values_mb": values_mb})
    # A fresh interpreter under the same process id: signals reach the script, and the command's set-up does not.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "difftest.capture", settings, script, *(args or ())])
