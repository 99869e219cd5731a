"""`difftest run`."""

import itertools
import shlex
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from difftest.cli import ending, options
from difftest.cli import selection as select
from difftest.cli.progress import Display
from difftest.cli.terminal import complain, say
from difftest.runner.identity import identity, record
from difftest.runner.pool import Pool, cores
from difftest.runner.registry import choose_backends
from difftest.runner.settings import EAGER, PROFILES, BackendSpec, Settings
from difftest.store import Result, RunStore
from difftest.triage.known import KnownIssue, label

_HOME = Path("reports")


def run(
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
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="For one compilation or one call.")] = "300",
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
) -> None:
    """Run cases on backends, and write an HTML report."""
    deadline = None if budget is None else time.monotonic() + options.seconds("--budget", budget)
    end = ending.Ending.from_options(fail_on, baseline, known, no_bundled_known, out)
    specs = choose_backends(backends, option or ())
    settings = Settings(
        device=device,
        seed=seed,
        dtype=dtype,
        values=options.choices("--values", values, PROFILES),
        full_size=full_size,
        timing=not no_timing,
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
        chosen = select.choose(traces, op, model, case, limit, seed, skip_invalid, pool.problems)
        for problem in chosen.problems:
            complain(f"left out {problem}")
        pool.start()
        for name, reason in pool.left_out.items():
            complain(f"left out the backend {name}: {reason}")
        folder = out or _new_folder()
        command = shlex.join(["difftest", *sys.argv[1:], *([] if out else ["--out", str(folder)])])
        with closing(RunStore(folder)) as store:
            interrupted = _work(pool, store, specs, chosen, end.issues, command, jobs, deadline)
    raise typer.Exit(end.finish(folder, command, interrupted))


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = _HOME / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        if not folder.exists():
            return folder
    raise AssertionError("count does not end")


def _work(
    pool: Pool,
    store: RunStore,
    specs: Sequence[BackendSpec],
    chosen: select.Chosen,
    issues: Sequence[KnownIssue],
    command: str,
    jobs: int | None,
    deadline: float | None,
) -> bool:
    """Run what the store lacks. Returns whether the run was interrupted."""
    settings, labels = pool.settings, list(pool.hellos)
    records = {case.id: record(case) for case in chosen.cases}
    about = {
        "command": command,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "invalid": [str(problem) for problem in chosen.problems],
    }
    stored = store.begin(identity(settings, specs, pool.hellos, chosen.cases), about, records.values())
    done = {result.key for result in stored}
    slots = list(itertools.product(labels, settings.values))
    pending = [(case.id, case.program) for case in chosen.cases if any((case.id, *slot) not in done for slot in slots)]
    hello = pool.hellos[EAGER]
    versions = {name: greeting.versions for name, greeting in pool.hellos.items()}
    say(f"{len(records):,} cases on {', '.join(labels)}; {hello.device} ({hello.hardware}); into {store.folder}")
    if done:
        say(f"Resuming: {len(done):,} results are there already.")
    try:
        with Display(records, len(records) * len(slots), len(done)) as display:

            def sink(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                label(issues, records, results, versions)
                store.add(results, code)
                display.add(results)

            pool.run(pending, sink, min(jobs or pool.default_jobs(len(pending)), len(pending)), done, deadline)
    except KeyboardInterrupt:
        pool.close()
        return True
    return False
