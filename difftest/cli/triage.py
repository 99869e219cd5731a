"""`difftest triage`."""

import shlex
import signal
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difftest.cli import options
from difftest.cli.causes import print_causes
from difftest.cli.report import publish
from difftest.cli.terminal import Status, complain, say
from difftest.registry import choose_backends
from difftest.report.problems import entries, problems
from difftest.report.wording import counted
from difftest.results import FINDINGS, CaseRecord, Result
from difftest.runner.identity import setup_digests
from difftest.runner.pool import Pool, cores
from difftest.settings import EAGER, Settings
from difftest.store import StoredRun, read_run
from difftest.store.database import differences
from difftest.store.locks import locked
from difftest.triage.findings import FOLDER, Finding, read_findings

if TYPE_CHECKING:
    from difftest.triage.dispatch import Triage
    from difftest.triage.grouping import Failure

TIMEOUT = 120.0
BUDGET = 90
_MOST_JOBS = 8


def triage(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")],
    budget: Annotated[str, typer.Option(metavar="TIME", help="For reducing one finding, as in 5m.")] = f"{BUDGET}s",
    backends: Annotated[str | None, typer.Option(metavar="A,B,...", help="Only these backends' failures.")] = None,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Findings to work on at once.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help="For one compilation or one call.")] = None,
    total: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop after this long, and say what is left.")
    ] = None,
) -> None:
    """Find the causes of a run's failures, reduce and blame each, and write its reproducer."""
    seconds = options.seconds("--budget", budget)
    deadline = None if total is None else time.monotonic() + options.seconds("--total", total)
    run = read_run(folder)
    limit = _timeout(run) if timeout is None else options.seconds("--timeout", timeout)
    labels = run.backends
    if backends is not None:
        with_eager = EAGER in (name.strip() for name in backends.split(","))
        labels = [spec.label for spec in choose_backends(backends) if spec.label != EAGER or with_eager]
    chosen = [result for result in run.results if result.backend in labels]
    failing = replace(run, results=wanted(chosen, "fuzz" in run.identity))
    if not failing.results:
        but = ", but for known issues" * bool(wanted(chosen, False))
        say(f"{folder} has no mismatch, crash, timeout or error to triage{but}.")
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with locked(folder):
        try:
            left = _work(folder, failing, seconds, jobs, limit, deadline)
        except KeyboardInterrupt:
            say("Interrupted. The same command goes on from here.")
            raise typer.Exit(Status.INTERRUPTED) from None
        findings = read_findings(folder)
        print_causes(entries(problems(run, findings)))
        say(f"Findings: {folder / FOLDER}\nReport: {publish(run, folder)}")
    if left:
        cases, worst = {failure.case.id for failure in left}, min(failure.symptom.severity for failure in left)
        say(f"Time ran out with {counted(len(cases), 'case')} not triaged (the worst: {worst.words}). To go on:")
        say(f"  {shlex.join(['difftest', 'triage', str(folder)])}")
    if faulty := [finding for finding in findings if finding.reduction.get("fault")]:
        complain(f"a fault of difftest itself cut short the reduction of {', '.join(f.id for f in faulty)}:")
        complain(str(faulty[0].reduction["fault"]))
        raise typer.Exit(Status.INTERNAL)


def _timeout(run: StoredRun) -> float:
    """A hang is tried with the limit that it broke."""
    return min((result.timeout_s for result in run.results if result.timeout_s), default=TIMEOUT)


def wanted(results: Iterable[Result], is_campaign: bool) -> list[Result]:
    """A campaign looks for new bugs, so what a known issue labels is not reduced."""
    return [result for result in results if result.verdict in FINDINGS and not (is_campaign and result.known)]


def begun(folder: Path, cases: Mapping[str, CaseRecord], results: Sequence[Result]) -> "Triage":
    # These import torch, which other commands do without.
    import torch

    from difftest.triage.dispatch import Triage
    from difftest.triage.grouping import failures

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # meta kernels warn of proposals that are then thrown away
    return Triage(folder, read_findings(folder), failures(cases, results))


def pool_for(identity: Mapping[str, Any], labels: Iterable[str], timeout: float) -> Pool:
    """These backends of a run, set up as they were."""
    setup = identity.get("setup", {})
    specs = choose_backends(",".join(dict.fromkeys(labels)), (), list(setup))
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
    return Pool(specs, settings)


def announce(finding: Finding) -> None:
    say(f"{finding.id}: {finding.title} ({finding.seconds:.0f} s)")


def _work(
    folder: Path, run: StoredRun, budget: float, jobs: int | None, timeout: float, deadline: float | None
) -> list["Failure"]:
    """Returns what the deadline left."""
    work = begun(folder, run.cases, run.results)
    if not work.pending:
        return []
    with pool_for(run.identity, (failure.result.backend for failure in work.pending), timeout) as pool:
        pool.start()
        now = {label: hello.versions for label, hello in pool.hellos.items()}
        if changed := differences({label: run.versions[label] for label in now}, now):
            complain(f"the libraries differ from the run's, in {'; '.join(changed)}")
        kinds = len({(*failure.key[1:], *failure.ops) for failure in work.pending})
        jobs = jobs or (1 if pool.settings.device == "cuda" else min(cores(), _MOST_JOBS))
        say(f"{counted(len(work.pending), 'failure')} to explain")
        work.run(pool, min(jobs, kinds), budget, announce, deadline)
    return work.left()
