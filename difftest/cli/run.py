"""`difftest run`, and the options that `difftest fuzz` and `difftest check` share with it."""

import functools
import itertools
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from difftest.cache.reuse import Reuse
from difftest.cli import check, ending, fuzz, options
from difftest.cli import selection as select
from difftest.cli.beside import Beside
from difftest.cli.sweep import Sweep, replay, require_passes
from difftest.cli.terminal import Status, complain
from difftest.cli.triage import triage
from difftest.errors import UsageError
from difftest.program import MODES
from difftest.registry import choose_backends
from difftest.runner.cluster.connection import Connection
from difftest.runner.cluster.pool import ClusterPool, usable
from difftest.runner.pool import Pool, cores
from difftest.settings import EAGER, PROFILES, BackendSpec, Settings
from difftest.sources.model_files import model_cases
from difftest.store import RunStore
from difftest.store.shards import Shard

HOME = Path("reports")
# After a run with a budget, triage gets this share of it, and at least these seconds.
_TRIAGE_SHARE, _LEAST_TRIAGE = 1 / 5, 600


def run(
    context: typer.Context,
    traces: select.TracesOption = None,
    op: select.OpOption = None,
    model: select.ModelOption = None,
    case: select.CaseOption = None,
    fired: select.FiredOption = None,
    limit: select.LimitOption = None,
    skip_invalid: select.SkipInvalidOption = False,
    shard: select.ShardOption = None,
    backends: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="inductor, xla, onnxruntime, aoti, NAME+VARIANT, compile:NAME, compile:MODULE:FUNCTION or "
            "kernels:FILE.py. Eager always runs. Default: all that are installed, but aoti.",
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
        str | None, typer.Option(metavar="TIME", help="Stop after this long, as in 10m. Running cases get 5 s more.")
    ] = None,
    full_size: Annotated[bool, typer.Option("--full-size", help="Do not scale big cases down on the CPU.")] = False,
    dtype: Annotated[
        Literal["f16", "bf16", "f32", "f64"] | None, typer.Option(help="Replay the f16 cases in this dtype.")
    ] = None,
    values: Annotated[str, typer.Option(metavar="A,B", help="The value profiles.")] = ",".join(PROFILES),
    mode: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="eval, train or both. train has a backward pass. Default: both, but eval for run.",
        ),
    ] = None,
    no_timing: Annotated[bool, typer.Option("--no-timing", help="Do not measure speed.")] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Reuse no result, and keep none.")] = False,
    fail_on: ending.FailOnOption = None,
    baseline: ending.BaselineOption = None,
    pair: ending.PairOption = None,
    known: ending.KnownOption = None,
    no_bundled_known: ending.NoBundledKnownOption = False,
    option: Annotated[
        list[str] | None, typer.Option(metavar="BACKEND.KEY=VALUE", help="A compiler's own setting. Repeatable.")
    ] = None,
    setup: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="Run this Python file first in every backend but eager. Repeatable."),
    ] = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use no workers, for a debugger.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: its head's HOST:PORT, or auto.")
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For fuzz: go on from what an earlier campaign has learnt.")
    ] = None,
    then_triage: Annotated[bool, typer.Option("--triage", help="Also triage the failures.")] = False,
) -> None:
    """Run cases on backends, and write an HTML report."""
    fuzzing, checking = context.command.name == "fuzz", context.command.name == "check"
    if checking:
        given = {"--traces": traces, "--op": op, "--dtype": dtype, "--ray": ray}
        if flag := next((flag for flag, value in given.items() if value), None):
            raise UsageError(f"{flag} is for traces, and difftest check does not take it")
        if not context.args:
            raise UsageError("give a model: a .py file, a .pt2 archive, or a folder of them")
    if corpus and not fuzzing:
        raise UsageError("--corpus is for difftest fuzz")
    inherited = fuzz.inherit(corpus, out)
    if fuzzing and budget is None and (limit is None or fired):
        budget = fuzz.BUDGET
    deadline = None if budget is None else time.monotonic() + options.seconds("--budget", budget)
    end = ending.Ending.from_options(fail_on, baseline, known, no_bundled_known, out, skip_invalid)
    part = None if shard is None else Shard.parse(shard)
    if ray is not None and in_process:
        raise UsageError("--in-process uses no workers, so it cannot go with --ray")
    specs = choose_backends(backends, option or (), setup or ())
    end = end.pairing(pair or (), [spec.label for spec in specs])
    modes = options.choices("--mode", mode or ("eval,train" if checking or fuzzing else "eval"), MODES)
    # With --fired, the limit is met while the cases run.
    most, wanted = (None, limit) if fired or fuzzing else (limit, None)
    models = (
        check.ChosenModels(model_cases(context.args, modes, model or (), case or (), most, seed)) if checking else None
    )
    settings = Settings(
        device=device,
        seed=seed,
        dtype=dtype,
        values=options.choices("--values", values, PROFILES),
        full_size=full_size,
        timing=not (no_timing or fuzzing),
        threads=threads or _default_threads(cores()),
        timeout=options.seconds("--timeout", timeout),
        in_process=in_process,
        warms_up=not checking,
        fired=tuple(fired or ()),
    )
    RunStore.check_writable(out or HOME)
    _stop_on_signals()
    # A fuzzer's programs are new, a debugger wants the code to run, and a cluster's files cannot be seen from here.
    # Against a baseline, speed is judged too, and only a fresh timing will do.
    is_plain = not (fuzzing or checking or in_process or ray or no_cache)
    reuse = Reuse(specs, settings, recalls=not (baseline or pair) or no_timing) if is_plain else None
    with (
        nullcontext() if reuse is None else closing(reuse),
        Pool(specs, settings) if ray is None else _on_cluster(ray, specs, settings, threads, jobs) as pool,
    ):
        validator: select.Validator = pool.problems
        if reuse is not None:
            pool.remembered, validator = reuse.hellos(), functools.partial(reuse.problems, pool.problems)
        pool.start_early()
        ops = None if fuzzing else op
        chosen = models or select.choose(
            traces, ops, model, case, most, seed, skip_invalid, validator, ("eval",) if fuzzing else modes
        )
        chosen.shard = part
        for problem in chosen.problems:
            complain(f"left out {problem}")
        pool.start()
        for name, reason in pool.left_out.items():
            complain(f"left out the backend {name}: {reason}")
        for note in pool.spread():
            complain(note)
        if fired:
            require_passes(pool)
        folder = out or new_folder(part)
        command = shlex.join(["difftest", *sys.argv[1:], *([] if out else ["--out", str(folder)])])
        with closing(RunStore(folder)) as store, Beside(folder, fuzzing) as beside:
            sweep, interrupted = Sweep(pool, store, specs, end.issues, command, jobs, deadline, reuse), False
            # Beside the run, triage would disturb timings, and take a GPU's memory.
            is_free = not (settings.timing or checking or ray or in_process) and pool.hellos[EAGER].device == "cpu"
            if then_triage and is_free:
                sweep.listener = beside.hear
            try:
                if isinstance(chosen, check.ChosenModels):
                    check.check(sweep, chosen, wanted)
                elif fuzzing:
                    fuzz.fuzz(sweep, chosen, op or (), limit, bool(traces or model or case), modes, inherited)
                else:
                    replay(sweep, chosen, wanted)
                ended = time.monotonic()
                beside.finish()
            except KeyboardInterrupt:
                pool.close()
                interrupted = True
    del chosen, sweep  # the report needs their memory
    status = end.finish(folder, command, interrupted, then_triage and not interrupted)
    if then_triage and status is not Status.INTERRUPTED:
        total = budget and max(_LEAST_TRIAGE, _TRIAGE_SHARE * options.seconds("--budget", budget))
        try:
            triage(folder, total=f"{max(1, total - (time.monotonic() - ended)):.0f}s" if total else None)
        except UsageError as error:  # the run's own status is what a script waits for
            complain(f"triage did not run: {error}")
    raise typer.Exit(status)


def _default_threads(available: int) -> int:
    return min(max(2, available // 4), 8)


def _stop_on_signals() -> None:
    # A script that starts the run in the background leaves SIGINT ignored, yet may well use it to stop the run.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextmanager
def _on_cluster(
    address: str, specs: Sequence[BackendSpec], settings: Settings, threads: int | None, jobs: int | None
) -> Iterator[Pool]:
    with Connection(address) as connection:
        _stop_on_signals()  # Ray has put in a handler of its own
        device, machines = usable(connection.machines(), settings.device)
        threads = threads or _default_threads(min(machine.cores for machine in machines))
        settings = replace(settings, device=device, threads=threads)
        with ClusterPool(specs, settings, connection, machines, jobs, complain) as pool:
            yield pool


def new_folder(shard: Shard | None) -> Path:
    # Shards start in the same second, often on one filesystem.
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S") + (f"-shard-{shard.number}" if shard else "")
    for attempt in itertools.count(1):
        folder = HOME / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        if not folder.exists():
            return folder
    raise AssertionError("count does not end")
