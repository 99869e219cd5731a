"""`difftest triage`."""

import signal
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from difftest.cli import options
from difftest.cli.report import publish
from difftest.cli.terminal import Status, complain, print_table, say
from difftest.registry import choose_backends
from difftest.results import FINDINGS
from difftest.runner.identity import setup_digests
from difftest.runner.pool import Pool, cores
from difftest.settings import EAGER, Settings
from difftest.store import StoredRun, read_run
from difftest.store.database import differences
from difftest.store.locks import locked
from difftest.triage.findings import FOLDER, Finding, read_findings

_TIMEOUT = 120.0
_MOST_JOBS = 8


def triage(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")],
    budget: Annotated[str, typer.Option(metavar="TIME", help="For reducing one finding, as in 5m.")] = "90s",
    backends: Annotated[str | None, typer.Option(metavar="A,B,...", help="Only these backends' failures.")] = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Findings to work on at once.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help="For one compilation or one call.")] = None,
) -> None:
    """Group a run's failures into findings, reduce and blame each, and write its reproducer."""
    seconds = options.seconds("--budget", budget)
    run = read_run(folder)
    limit = _timeout(run) if timeout is None else options.seconds("--timeout", timeout)
    wanted = run.backends
    if backends is not None:
        with_eager = EAGER in (name.strip() for name in backends.split(","))
        wanted = [spec.label for spec in choose_backends(backends) if spec.label != EAGER or with_eager]
    failing = replace(run, results=[r for r in run.results if r.verdict in FINDINGS and r.backend in wanted])
    if not failing.results:
        say(f"{folder} has no mismatch, crash, timeout or error to triage.")
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with locked(folder):
        try:
            _work(folder, failing, seconds, jobs, limit)
        except KeyboardInterrupt:
            say("Interrupted. The same command goes on from here.")
            raise typer.Exit(Status.INTERRUPTED) from None
        findings = read_findings(folder)
        _print(findings)
        say(f"Findings: {folder / FOLDER}\nReport: {publish(run, folder)}")
    if faulty := [finding for finding in findings if finding.reduction.get("fault")]:
        complain(f"a fault of difftest itself cut short the reduction of {', '.join(f.id for f in faulty)}:")
        complain(str(faulty[0].reduction["fault"]))
        raise typer.Exit(Status.INTERNAL)


def _timeout(run: StoredRun) -> float:
    """A hang is tried with the limit that it broke."""
    return min((result.timeout_s for result in run.results if result.timeout_s), default=_TIMEOUT)


def _work(folder: Path, run: StoredRun, budget: float, jobs: int | None, timeout: float) -> None:
    # These import torch, which other commands do without.
    import torch

    from difftest.triage.dispatch import Triage
    from difftest.triage.grouping import failures

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # meta kernels warn of proposals that are then thrown away
    work = Triage(folder, read_findings(folder), failures(run.cases, run.results))
    if not work.pending:
        return
    identity = run.identity
    setup = identity.get("setup", {})
    specs = choose_backends(
        ",".join(dict.fromkeys(failure.result.backend for failure in work.pending)), (), list(setup)
    )
    if edited := [path for path, digest in setup_digests(specs).items() if setup.get(path) != digest]:
        complain(f"{', '.join(edited)} has changed since the run")
    specs = [replace(spec, options=identity["options"].get(spec.label, {})) for spec in specs]
    # A specimen is run as it is, at its own size.
    settings = Settings(
        device=identity["device"],
        full_size=True,
        timing=False,
        seed=identity["seed"],
        threads=identity["threads"],
        timeout=timeout,
        resize=False,
    )
    with Pool(specs, settings) as pool:
        pool.start()
        now = {label: hello.versions for label, hello in pool.hellos.items()}
        if changed := differences({label: identity["versions"][label] for label in now}, now):
            complain(f"the libraries differ from the run's, in {'; '.join(changed)}")
        kinds = len({(*failure.key[1:], *failure.ops) for failure in work.pending})
        jobs = jobs or (1 if settings.device == "cuda" else min(cores(), _MOST_JOBS))
        say(f"{len(work.pending):,} failure{'s' * (len(work.pending) != 1)} to explain")
        work.run(pool, min(jobs, kinds), budget, lambda f: say(f"{f.id}: {f.title} ({f.seconds:.0f} s)"))


def _state(finding: Finding) -> str:
    if not finding.reproduced:
        return "not reproduced"
    if finding.reproducer.get("needs_card"):
        return "not yet confirmed on a card"
    return (
        "confirmed" if finding.reproducer["confirmed"] else "none" if "problem" in finding.reproducer else "unconfirmed"
    )


def _print(findings: Sequence[Finding]) -> None:
    rows = [
        [
            f.id,
            f.verdict + (f", known: {f.known}" if f.known else ""),
            f"{len(f.cases):,}",
            f"{len(f.models):,}",
            _state(f),
            f"{f.blame.stage}: {f.blame.detail}",
        ]
        for f in findings
    ]
    say(f"\n{len(findings):,} finding{'s' * (len(findings) != 1)}:")
    print_table(["finding", "verdict", "cases", "models", "reproducer", "blame"], rows)
