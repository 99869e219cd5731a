"""How a run ends: known issues, the baseline, the summary, the files and the exit status."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

import typer

from difftest.ci.compare import compare_runs
from difftest.ci.known import KnownIssue, label, review
from difftest.ci.known_files import load_known
from difftest.ci.pairing import parse_pairs, require
from difftest.ci.status import SKIP_INVALID, bad_models, compared_nothing, failures, unchecked_files
from difftest.cli import options
from difftest.cli.fired import none_fired
from difftest.cli.progress import print_summary
from difftest.cli.report import publish
from difftest.cli.terminal import Status, complain, say
from difftest.errors import UsageError
from difftest.report.wording import counted
from difftest.results import FINDINGS, INTERNAL, VERDICTS
from difftest.store import RunStore, StoredRun, read_run
from difftest.store.export import COMPARISON_FILE

_PANEL = "What fails the run"
FailOnOption = Annotated[
    str | None,
    typer.Option(
        "--fail-on",
        metavar="A,B|none",
        help="Verdicts that give status 1. Default: mismatch,crash, or with --baseline every regression.",
        rich_help_panel=_PANEL,
    ),
]
BaselineOption = Annotated[
    Path | None,
    typer.Option("--baseline", metavar="DIR", help="An earlier run. Only regressions fail.", rich_help_panel=_PANEL),
]
PairOption = Annotated[
    list[str] | None,
    typer.Option(
        "--pair",
        metavar="OLD=NEW",
        help="Compare two different backends. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
KnownOption = Annotated[
    list[Path] | None,
    typer.Option("--known", metavar="FILE", help="A TOML file of known issues. Repeatable.", rich_help_panel=_PANEL),
]
NoBundledKnownOption = Annotated[
    bool, typer.Option("--no-bundled-known", help="Let the bundled known issues fail too.", rich_help_panel=_PANEL)
]


@dataclass(frozen=True)
class Ending:
    fail_on: tuple[str, ...] | None
    issues: Sequence[KnownIssue]
    baseline: tuple[Path, StoredRun] | None
    skip_invalid: bool = False
    pairs: Mapping[str, str] = field(default_factory=dict)
    """Without a baseline, both backends of each are the run's own."""

    @classmethod
    def from_options(
        cls,
        fail_on: str | None,
        baseline: Path | None,
        known: Sequence[Path] | None,
        no_bundled_known: bool,
        out: Path | None,
        skip_invalid: bool = False,
    ) -> "Ending":
        """Call it before the run, so that a bad file costs no work."""
        verdicts = None
        if fail_on is not None:
            verdicts = () if fail_on == "none" else options.choices("--fail-on", fail_on, VERDICTS[1:])
        if baseline is not None and out is not None and baseline.resolve() == out.resolve():
            raise UsageError("--baseline and --out name the same folder, so the run would be compared with itself")
        issues = load_known(known or (), bundled=not no_bundled_known)
        return cls(verdicts, issues, None if baseline is None else (baseline, read_run(baseline)), skip_invalid)

    def pairing(self, texts: Sequence[str], backends: Sequence[str]) -> "Ending":
        pairs = parse_pairs(texts)
        path, old = (self.baseline[0], self.baseline[1].backends) if self.baseline else ("this run", backends)
        require(old, list(pairs.values()), str(path))
        require(backends, list(pairs), "this run")
        return replace(self, pairs=pairs)

    def finish(self, folder: Path, command: str, interrupted: bool, triage_follows: bool = False) -> Status:
        """End the run in the folder, whose store must be closed. `command` is the one that would resume it."""
        run = read_run(folder)
        problem = self._judge(run, folder)
        print_summary(run)
        say(f"Report: {publish(run, folder)}")
        if not triage_follows and any(result.verdict in FINDINGS and not result.known for result in run.results):
            say(f"To group, reduce and blame the failures: {shlex.join(['difftest', 'triage', str(folder)])}")
        if run.missing:
            cause = "Interrupted" if interrupted else "The budget ran out"
            say(f"{cause} with {run.missing:,} results to go. To resume:\n  {command}")
        for reason in bad_models(run):
            complain(reason)
        if interrupted:
            return Status.INTERRUPTED
        if faults := [result for result in run.results if result.kind == INTERNAL]:
            complain(
                f"{len(faults):,} results are missing through a {faults[0].reason}. The report has the tracebacks."
            )
            return Status.INTERNAL
        if problem is not None:
            raise problem
        if failures(run):
            return Status.FOUND
        if why := none_fired(run) or compared_nothing(run):
            complain(why)  # and not raised, since its errors can still be triaged
            return Status.USAGE
        if files := unchecked_files(run):
            complain(f"{counted(len(files), 'model')} could not be checked. Give --skip-invalid to pass without them.")
            return Status.USAGE
        return Status.OK

    def _judge(self, run: StoredRun, folder: Path) -> UsageError | None:
        """Label the run and compare it, and store that. Returns what prevented the comparison, if anything did."""
        label(self.issues, run.cases, run.results, run.versions)
        known = [asdict(record) for record in review(self.issues, run.cases, run.results, run.versions)]
        comparison = problem = None
        if self.baseline is not None or self.pairs:
            path, baseline = self.baseline or (folder, run)
            try:
                comparison = compare_runs(baseline, run, str(path), str(folder), self.pairs).to_json()
            except UsageError as error:
                problem = error
        if comparison is None and run.comparison is not None:  # resumed without its baseline
            (folder / COMPARISON_FILE).unlink(missing_ok=True)
        meta = {"fail on": self.fail_on, "known": known, "comparison": comparison, SKIP_INVALID: self.skip_invalid}
        run.meta |= meta
        with closing(RunStore(folder)) as store:
            store.annotate(run.results, meta)
        return problem
