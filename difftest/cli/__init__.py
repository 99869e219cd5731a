"""The `difftest` command. Importing it does not import torch."""

import os
import sys
import traceback
from typing import Annotated

import typer

from difftest import __version__
from difftest.cli import check, fuzz
from difftest.cli.cache import cache
from difftest.cli.capture import capture
from difftest.cli.compare import compare
from difftest.cli.doctor import doctor
from difftest.cli.report import report
from difftest.cli.run import run
from difftest.cli.terminal import Status, complain
from difftest.cli.traces import traces
from difftest.cli.triage import triage
from difftest.cli.watch import watch
from difftest.errors import UsageError, full_disk

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich" if sys.stdout.isatty() else None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, traces, report, triage, compare, doctor, cache):
    app.command()(command)
# Whatever follows the script's name is the script's own.
for scripted in (capture, watch):
    app.command(context_settings={"allow_interspersed_args": False})(scripted)
app.command(
    "check", help=check.HELP, options_metavar="[OPTIONS] MODEL...", context_settings={"allow_extra_args": True}
)(run)
app.command("fuzz", help=fuzz.HELP)(run)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"difftest {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Replay ATen calls through eager, Inductor, XLA and ONNX Runtime, and report divergence and speed."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="difftest")
    except UsageError as error:
        complain(str(error))
        sys.exit(Status.USAGE)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Status.BROKEN_PIPE)
    except Exception as error:
        if (full := full_disk(error)) is not None:
            complain(str(full))
            sys.exit(Status.USAGE)
        traceback.print_exc()
        complain("this is a fault of difftest itself; please report it with the traceback above")
        sys.exit(Status.INTERNAL)
