"""A triaged run's causes, for the terminal."""

from collections.abc import Sequence

from rich.text import Text

from difftest.cli.terminal import STYLES, console, say
from difftest.report.problems import Entry
from difftest.report.wording import counted
from difftest.text import printable
from difftest.triage.findings import Finding


def _state(finding: Finding) -> str:
    if not finding.reproduced:
        return "not reproduced"
    if finding.like is not None:
        return f"like {finding.like}"
    if finding.reproducer.get("needs_card"):
        return "not yet confirmed on a card"
    if "problem" in finding.reproducer:
        return "no reproducer"
    return "reproducer confirmed" if finding.reproducer.get("confirmed") else "reproducer unconfirmed"


def print_causes(entries: Sequence[Entry]) -> None:
    causes = [entry for entry in entries if entry.cause]
    say(f"\n{counted(len(causes), 'cause')}, the worst first:")
    for entry in causes:
        first, findings = entry.first, [(p, p.finding) for p in entry.problems if p.finding]
        reach = counted(len(entry.cases), "case") + (f" of {counted(len(entry.models), 'model')}" * bool(entry.models))
        rest = f" {entry.cause}: {first.title}; {reach}" + (f"; known: {entry.known}" if entry.known else "")
        console().print(Text.assemble("\n", (first.verdict, STYLES[first.verdict]), printable(rest)), soft_wrap=True)
        lead = findings[0][1]
        say(f"  {lead.blame.stage}: {lead.blame.detail}\n  {lead.reason.partition(chr(10))[0]}")
        for name in sorted({finding.listed for _, finding in findings if finding.listed}):
            say(f"  looks like the listed bug {name}")
        for problem, finding in findings:
            say(f"    {finding.id}  {finding.backend}, {counted(len(problem.results), 'case')}, {_state(finding)}")
    say("")
