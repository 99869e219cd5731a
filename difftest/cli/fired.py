"""`--fired`'s errors, and what the summary says of passes."""

import difflib

from rich.text import Text

from difftest.cli.terminal import STYLES, console, say
from difftest.report.fired import firings, own_passes
from difftest.report.wording import counted
from difftest.results.fired import matching
from difftest.store import StoredRun
from difftest.text import printable

_MOST_NAMES = 5
_MOST_OWN = 20


def _flags(run: StoredRun) -> str:
    return " ".join(f"--fired {glob!r}" for glob in run.identity.get("fired", ()))


def none_fired(run: StoredRun) -> str | None:
    """The complaint, if the run was for passes that fired in none of its cases."""
    globs = run.identity.get("fired")
    if not globs or any(matching(globs, result.fired) for result in run.results):
        return None
    tried = len(run.passed_over) + len({result.case for result in run.results})
    others = sorted({name for case in run.passed_over for name in case.passed_over or ()})
    known = matching(globs, dict.fromkeys(name for passes in run.passes.values() for name in passes))
    who = f"{', '.join(known[:_MOST_NAMES])}{' and the others' * (len(known) > _MOST_NAMES)}" if known else "it"
    near = difflib.get_close_matches(globs[0].strip("*"), others, _MOST_NAMES, 0)
    hint = f"; the nearest that did are {', '.join(near)}" if near else ""
    return f"{_flags(run)}: {who} fired in no case, of {tried:,} tried{hint}"


def print_fired(run: StoredRun) -> None:
    if found := firings(run):
        say("\nPasses and patterns, with the number of cases that each changed. The report lists them all:")
    for backend, passes in found.items():
        fired = sorted((each for each in passes if each.cases), key=lambda each: -each.cases)
        names = ", ".join(f"{each.name} ({each.cases:,})" for each in fired[:_MOST_NAMES]) or "none fired"
        more = f" and {len(fired) - _MOST_NAMES:,} more" if len(fired) > _MOST_NAMES else ""
        say(f"  {backend}: {names}{more}; {len(passes) - len(fired):,} never fired")
    own = own_passes(found)
    for each in own[:_MOST_OWN]:
        console().print(Text(printable(each.sentence), "" if each.cases else STYLES["mismatch"]), soft_wrap=True)
    if len(own) > _MOST_OWN:
        say(f"The report has {len(own) - _MOST_OWN:,} more of your passes.")
    if run.passed_over:
        say(f"{_flags(run)} kept {counted(len(run.cases), 'case')}, and left out {len(run.passed_over):,}.")
