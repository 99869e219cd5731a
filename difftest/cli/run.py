"""`difftest run`, and the options that `difftest fuzz` shares with it."""

import itertools
import shlex
import signal
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from difftest.cli import ending, fuzz, options
from difftest.cli import selection as select
from difftest.cli.sweep import Sweep, replay
from difftest.cli.terminal import Status, complain
from difftest.cli.triage import triage
from difftest.runner.pool import Pool, cores
from difftest.runner.registry import choose_backends
from difftest.runner.settings import PROFILES, Settings
from difftest.store import RunStore

_HOME = Path("reports")


def run(
    context: typer.Context,
    traces: select.TracesOption = None,
    op: select.OpOption = None,
    model: select.ModelOption = None,
    case: select.CaseOption = None,
    limit: select.LimitOption = None,
    skip_invalid: select.SkipInvalidOption = False,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="inductor, xla, onnxruntime, NAME+VARIANT, compile:NAME, compile:MODULE:FUNCTION or kernels:FILE.py. "
            "Eager always runs. Default: all that are installed.",
        ),
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto is CUDA if torch sees a GPU.")] = "auto",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder; give it again to resume. Default: in reports/."),
    ] = None,
    seed: select.SeedOption = 0,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Cases to run at once.")] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", min=2, help="CPU threads for each backend.")] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="For one compilation or one call. Default: 300; fuzzing, 60.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start no case after this long, as in 10m.")
    ] = None,
    full_size: Annotated[bool, typer.Option("--full-size", help="Do not scale big cases down on the CPU.")] = False,
    dtype: Annotated[
        Literal["f16", "bf16", "f32", "f64"] | None, typer.Option(help="Replay the f16 cases in this dtype.")
    ] = None,
    values: Annotated[str, typer.Option(metavar="A,B", help="The value profiles.")] = ",".join(PROFILES),
    no_timing: Annotated[bool, typer.Option("--no-timing", help="Do not measure speed.")] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Bypass torch's caches of compiled graphs.")] = False,
    fail_on: ending.FailOnOption = None,
    baseline: ending.BaselineOption = None,
    known: ending.KnownOption = None,
    no_bundled_known: ending.NoBundledKnownOption = False,
    option: Annotated[
        list[str] | None, typer.Option(metavar="BACKEND.KEY=VALUE", help="A compiler's own setting. Repeatable.")
    ] = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use no workers, for a debugger.")] = False,
    then_triage: Annotated[bool, typer.Option("--triage", help="Afterwards, triage the failures.")] = False,
) -> None:
    """Run cases on backends, and write an HTML report."""
    fuzzing = context.command.name == "fuzz"
    if fuzzing and budget is None and limit is None:
        budget = fuzz.BUDGET
    if timeout is None:
        timeout = fuzz.TIMEOUT if fuzzing else "300"
    deadline = None if budget is None else time.monotonic() + options.seconds("--budget", budget)
    end = ending.Ending.from_options(fail_on, baseline, known, no_bundled_known, out)
    specs = choose_backends(backends, option or ())
    settings = Settings(
        device=device,
        seed=seed,
        dtype=dtype,
        values=options.choices("--values", values, PROFILES),
        full_size=full_size,
        timing=not (no_timing or fuzzing),
        threads=threads or min(max(2, cores() // 4), 8),
        timeout=options.seconds("--timeout", timeout),
        cache=not no_cache,
        in_process=in_process,
    )
    RunStore.check_writable(out or _HOME)
    # A script that starts the run in the background leaves SIGINT ignored, yet may well use it to stop the run.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with Pool(specs, settings) as pool:
        ops, most = (None, None) if fuzzing else (op, limit)
        chosen = select.choose(traces, ops, model, case, most, seed, skip_invalid, pool.problems)
        for problem in chosen.problems:
            complain(f"left out {problem}")
        pool.start()
        for name, reason in pool.left_out.items():
            complain(f"left out the backend {name}: {reason}")
        folder = out or _new_folder()
        command = shlex.join(["difftest", *sys.argv[1:], *([] if out else ["--out", str(folder)])])
        with closing(RunStore(folder)) as store:
            sweep, interrupted = Sweep(pool, store, specs, end.issues, command, jobs, deadline), False
            try:
                if fuzzing:
                    fuzz.fuzz(sweep, chosen, op or (), limit, own_seeds=bool(traces or model or case))
                else:
                    replay(sweep, chosen)
            except KeyboardInterrupt:
                pool.close()
                interrupted = True
    status = end.finish(folder, command, interrupted)
    if then_triage and status is not Status.INTERRUPTED:
        triage(folder)
    raise typer.Exit(status)


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = _HOME / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        if not folder.exists():
            return folder
    raise AssertionError("count does not end")
