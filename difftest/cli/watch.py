"""`difftest watch`."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.ending import Ending
from difftest.cli.run import HOME, new_folder
from difftest.cli.terminal import complain
from difftest.errors import UsageError
from difftest.registry import choose_backends
from difftest.results import Result
from difftest.runner.identity import about, identity
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.store import RunStore
from difftest.store.database import DATABASE_FILE
from difftest.watch.findings import BACKEND, Watched


def watch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that uses torch.compile.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS...]", help="The script's own arguments.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: in reports/.")] = None,
    setup: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.py", help="Run this before the first compilation. Repeatable.")
    ] = None,
    calls: Annotated[int, typer.Option(metavar="N", min=1, help="How many calls of each graph are checked.")] = 2,
) -> None:
    """Run a script, and check the graphs and kernels that Inductor makes for it. The exit status is the script's."""
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise UsageError(f"cannot run {script}: it is not a readable file")
    specs, folder = choose_backends(BACKEND, (), setup or ()), out or new_folder(None)
    RunStore.check_writable(out or HOME)
    if (folder / DATABASE_FILE).exists():
        raise UsageError(f"{folder} holds a run already, and a watch cannot be resumed: give another --out")
    with tempfile.TemporaryDirectory() as scratch:
        found = Path(scratch, "watched")
        settings = {"found": str(found), "graphs": str(folder.absolute() / "graphs"), "calls": calls}
        settings["setup"] = specs[-1].setup
        status = _run([sys.executable, "-P", "-m", "difftest.watch", json.dumps(settings), script, *(args or ())])
        watched = Watched.read(found)
    if watched.graphs:
        # Standard output is the script's.
        with contextlib.redirect_stdout(sys.stderr):
            _store(watched, specs, folder)
    else:
        complain("nothing was checked: the script's process called no graph that torch.compile made with Inductor")
    if status < 0:  # so that the shell knows
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(status)


def _run(command: list[str]) -> int:
    """Signals are the script's to handle. A terminal sends it Ctrl-C itself."""
    with subprocess.Popen(command, close_fds=False) as process:
        before = signal.signal(
            signal.SIGINT, lambda number, _: None if sys.stdin and sys.stdin.isatty() else process.send_signal(number)
        )
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: process.send_signal(number))
        status = process.wait()
    signal.signal(signal.SIGINT, before)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return status


def _store(watched: Watched, specs: list[BackendSpec], folder: Path) -> None:
    assert watched.hello is not None
    cases, command = [record for record, _ in watched.graphs.values()], shlex.join(["difftest", *sys.argv[1:]])
    settings = Settings(values=("normal",), full_size=True, timing=False, threads=watched.threads)
    who = identity(settings, specs, dict.fromkeys((EAGER, BACKEND), watched.hello), [case.id for case in cases])
    who["backends"] = [BACKEND]
    results: list[Result] = []
    code: dict[tuple[str, str], str] = {}
    for record, outcome in watched.graphs.values():
        results.append(result := outcome.result())
        result.case, result.backend, result.values, result.mode = record.id, BACKEND, "normal", record.mode
        result.threads = watched.threads
        code |= {(record.id, BACKEND): outcome.code} if outcome.code else {}
    with contextlib.closing(RunStore(folder)) as store:
        store.begin(who, about(command), cases)
        store.add(results, code)
    Ending.from_options(None, None, None, False, folder).finish(folder, command, interrupted=False)
