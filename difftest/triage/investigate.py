"""One failure, from its stored result to a finding's folder."""

import itertools
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from difftest.aten import InvalidCall
from difftest.aten.tables import base_name
from difftest.ci.bugs import listed_as
from difftest.inputs import NotRunnable, draws, prepare
from difftest.processes.nursery import Nursery, Stopped
from difftest.program import format_program
from difftest.program.literals import MAX_LINE
from difftest.program.parse import MAX_CALLS
from difftest.program.printing import format_line
from difftest.results.blame import Blame
from difftest.results.hello import Hello
from difftest.results.outcomes import Outcome
from difftest.results.symptoms import VALUES, Symptom
from difftest.results.verdicts import FAULTLESS, OUT_OF_BOUNDS
from difftest.settings import EAGER, PROFILES
from difftest.store.export import replace_file
from difftest.triage import reproducer
from difftest.triage.causes import Signature, cause_id
from difftest.triage.draft import draft
from difftest.triage.findings import DRAFT, NEEDS_CARD, PROGRAM, SCRIPT, Finding, Reduction, folder_of
from difftest.triage.grouping import Failure, signature_of, unreduced
from difftest.triage.model_probe import ModelProbe
from difftest.triage.passes import reduce
from difftest.triage.probe import Probe
from difftest.triage.reducer import FORMS, Reducer
from difftest.triage.specimen import Specimen
from difftest.worker.experiments import Notebook

_TRIES = 5
# For a script's imports, and a compiler's first use.
_START_UP = 120
_SORTS = {
    VALUES: "gives wrong values",
    "mutation": "changes an input",
    "aliasing": "gets aliasing wrong",
    OUT_OF_BOUNDS: "leaves its buffers",
    "strides": "gives wrong strides",
    "absent gradient": "gets wrong which gradients there are",
}
_VERDICTS = {"error": "raises", "crash": "crashes", "timeout": "hangs"}
Files = dict[str, str | bytes]


@dataclass
class Study:
    """What reducing and blaming a failure showed."""

    failure: Failure
    signature: Signature
    outcome: Outcome
    specimen: Specimen | None = None
    """None if the failure did not happen again."""
    blame: Blame = field(default_factory=Blame)
    notebook: Notebook = field(default_factory=Notebook)
    needs: list[str] = field(default_factory=list)
    reduction: Reduction = field(default_factory=Reduction)
    started: float = 0.0
    model: ModelProbe | None = None
    """In place of a specimen, for a failure that needs its model."""

    @property
    def is_reproduced(self) -> bool:
        return self.specimen is not None or self.model is not None


def _calls(failure: Failure, probe: Probe, back: int = 0) -> list[Specimen]:
    """Each call of the draw that failed, or of one so far back. There are none before the first draw."""
    result = failure.result
    prepared = prepare(failure.program, result.device, result.dtype, result.budget)
    made = [which for profile in PROFILES for which in draws(prepared.program, profile)]
    own = [n for n, which in enumerate(made) if which.profile == result.values]
    if (number := next((n for n in own if str(made[n]) == result.draw), own[0]) - back) < 0:
        return []
    prepared = prepared.resized if "dynamic" in probe.features else prepared
    whole, drawn = prepared.dense().program, probe.draw(prepared.program, result.seed, made[number])
    return [Specimen.of(whole.at(call), inputs) for call, inputs in enumerate(drawn)]


def as_it_ran(failure: Failure, probe: Probe) -> list[Specimen]:
    """The case up to each of its calls, with the one that is known to have failed first."""
    calls = _calls(failure, probe)
    order = sorted(range(len(calls)), key=lambda number: number + 1 != failure.result.call)
    return [Specimen.of(calls[number].program, calls[number].inputs, calls[:number]) for number in order]


def _after_earlier_draws(failure: Failure, probe: Probe, specimen: Specimen) -> Iterator[Specimen]:
    """A run gives all its draws to one compilation. All are tried last, since one of them may fail for its own part."""
    before = list(itertools.takewhile(bool, (_calls(failure, probe, back) for back in itertools.count(1))))[::-1]
    for drawn in [before[:1], before[-1:], before][: 3 if len(before) > 1 else len(before)]:
        calls = [*itertools.chain(*drawn), *specimen.each_call[:-1]][1 - MAX_CALLS :]
        yield Specimen.of(specimen.program, specimen.inputs, calls)


def study(failure: Failure, probe: Probe, budget: float, rest: Specimen | None = None) -> Study:
    """`rest` is a part of the case that is known to fail."""
    started = time.monotonic()
    if failure.case.file is not None:
        return _study_model(failure, probe, budget, started)
    try:
        specimens = [rest] if rest else as_it_ran(failure, probe)
    except (InvalidCall, NotRunnable) as error:
        return _not_again(failure, Outcome("skipped", str(error)), started)
    for attempt in range(max(_TRIES, len(specimens))):
        specimen = specimens[attempt % len(specimens)]
        outcome = probe.run(specimen)
        if failure.symptom.resembles(Symptom.of(outcome)) and specimen.fails_last(outcome):
            outcome.flaky |= attempt >= len(specimens)
            break
    else:
        for later in () if rest else _after_earlier_draws(failure, probe, specimens[0]):
            if failure.symptom.resembles(Symptom.of(found := probe.run(later))) and later.fails_last(found):
                return _reduced(failure, probe, later, found, budget, started)
        # Code that leaves its buffers gives wrong values in one process and kills another.
        if {outcome.verdict, failure.symptom.verdict} != {"crash", "mismatch"}:
            return _not_again(failure, outcome, started)
    return _reduced(failure, probe, specimen, outcome, budget, started)


def _study_model(failure: Failure, probe: Probe, budget: float, started: float) -> Study:
    model = ModelProbe(probe, failure)
    if not model.recurs():
        return _not_again(failure, model.outcome, started)
    for specimen in model.specimens():
        if (outcome := probe.run(specimen)).verdict == failure.symptom.verdict:
            return _reduced(failure, probe, specimen, outcome, budget, started)
    found = Study(failure, unreduced(failure), model.outcome, started=started, model=model)
    found.reduction = {"finished": True, "calls": list(model.drop_calls())}
    found.blame, found.notebook = model.blame()
    found.outcome = model.outcome
    return found


def _reduced(
    failure: Failure, probe: Probe, specimen: Specimen, outcome: Outcome, budget: float, started: float
) -> Study:
    reducer = Reducer(probe, specimen, outcome, failure.theme, time.monotonic() + budget)
    fault = None
    try:
        finished = reduce(reducer)
    except Stopped:
        raise
    except Exception:  # what has been reached so far is still worth a finding
        finished, fault = False, traceback.format_exc()
    best = reducer.best
    found = Study(failure, signature_of(failure, reducer, finished), reducer.outcome, best, started=started)
    found.outcome.flaky = outcome.flaky
    found.needs = list(dict.fromkeys(reducer.needs.values()))
    found.reduction = {
        "finished": finished,
        "calls": [len(each.program.calls) for each in (specimen, best)],
        "elements": [each.elements for each in (specimen, best)],
        "compilations": reducer.compilations,
        "fault": fault,
    }
    if probe.focus(best):
        found.blame, found.notebook = probe.blame(reducer.outcome)
    return found


def _not_again(failure: Failure, outcome: Outcome, started: float) -> Study:
    now = outcome.verdict + (f" ({outcome.reason})" if outcome.reason else "")
    blame = Blame(detail=f"it did not happen again in {_TRIES} tries: the verdict is now {now}")
    stored = Outcome(**vars(failure.result))
    return Study(failure, unreduced(failure), stored, blame=blame, started=started)


def finding_of(found: Study, versions: Mapping[str, str]) -> Finding:
    result, symptom = found.failure.result, found.failure.symptom
    program = found.specimen.program if found.specimen else found.failure.program
    names = [base_name(call.op) for call in program.calls] or [found.failure.case.name or "a model"]
    does = _VERDICTS.get(symptom.verdict) or _SORTS.get(symptom.sort, f"gives the wrong {symptom.sort}")
    subject = found.outcome.subject
    does = "gives wrong gradients" if symptom.sort == VALUES and subject and subject["role"] == "gradient" else does
    what = names[0] if len(names) == 1 else f"{', '.join(names[:-1][-3:])} then {names[-1]}"
    device = "a simulated GPU" if result.simulated else result.device.upper()
    bug = found.specimen and listed_as(result.backend, found.specimen.spelled_out(), found.outcome, found.blame)
    return Finding(
        id=found.failure.name_for([call.op for call in program.calls]),
        backend=result.backend,
        verdict=symptom.verdict,
        title=f"{result.backend} {does} for {what} on {device}",
        reason=found.outcome.reason or "",
        blame=found.blame,
        ops=[call.op for call in program.calls],
        where=result.where,
        needs=found.needs,
        experiments=list(found.notebook.experiments.values()),
        reproduced=found.is_reproduced,
        flaky=found.outcome.flaky,
        known=result.known,
        listed=bug.name if bug else None,
        reduction=found.reduction,
        versions=dict(versions),
        cause=cause_id(result.backend, symptom.verdict, found.blame, found.signature, result.simulated),
        signatures=[found.signature],
        simulated=result.simulated,
    )


def _program_text(found: Study, name: str) -> str:
    if found.specimen is None:
        return found.failure.case.program
    text = found.specimen.text(name)
    if max(map(len, text.splitlines())) < MAX_LINE:
        return text
    return f"# Its values are too many to write out here. {SCRIPT} has them.\n{format_program(found.specimen.whole)}"


def write_up(run: Path, found: Study, finding: Finding, probe: Probe, nursery: Nursery, hello: Hello) -> None:
    """Write all of a finding's files but its record. The study must be the probe's last."""
    folder, program = folder_of(run, finding), _program_text(found, finding.id)
    folder.mkdir(parents=True, exist_ok=True)
    if found.specimen or found.failure.case.file is None:
        whole = found.specimen.whole if found.specimen else found.failure.program
        replace_file(folder / PROGRAM, [format_line([whole]), program])
    script, files = _confirmed_script(folder, found, finding, probe, nursery)
    eager = Probe(probe.lane, EAGER).run(found.specimen) if found.specimen and found.outcome.worst else None
    machine = {"Device": hello.device, "Hardware": hello.hardware, **hello.settings}
    replace_file(folder / DRAFT, [draft(finding, program, script, list(files), found.outcome, eager, machine)])
    finding.seconds = round(time.monotonic() - found.started, 1)


def _confirmed_script(
    folder: Path, found: Study, finding: Finding, probe: Probe, nursery: Nursery
) -> tuple[str | None, Files]:
    """Write and run the reproducer. It sets the number of threads, unless the failure is known to do without."""
    threads, is_needed = probe.lane.settings.threads, _needs_threads(found, probe)
    finding.needs += [f"only with {threads} threads (1 is right)"] * bool(is_needed)
    scripts, files = _scripts(found, finding, probe)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
    script = None
    limit, tries = probe.lane.settings.timeout + _START_UP, _TRIES if finding.flaky else 1
    for number, script in enumerate(dict.fromkeys(scripts if is_needed is False else scripts[-1:])):
        replace_file(folder / SCRIPT, [script])
        finding.reproducer = reproducer.confirm(folder / SCRIPT, found.outcome.verdict, nursery, limit, tries)
        if number and finding.reproducer["confirmed"]:
            finding.needs.append(f"only with {threads} threads (this machine's default is right)")
        if finding.reproducer["status"] != 0:
            break
    if script and found.failure.result.simulated and finding.reproducer["status"] == reproducer.CANNOT_RUN:
        finding.reproducer["needs_card"], script = True, f"# {NEEDS_CARD}\n{script}"
        replace_file(folder / SCRIPT, [script])
    return script, files


def _needs_threads(found: Study, probe: Probe) -> bool | None:
    """None if it is not known."""
    symptom = Symptom.of(found.outcome)
    if found.specimen is None or symptom.verdict == "timeout":
        return None
    if symptom.sort in FORMS or probe.device != "cpu" or found.failure.result.simulated:
        return False
    for _ in range(_TRIES if found.outcome.flaky else 1):
        alone = probe.on_one_thread()
        if alone is None or alone.verdict not in FAULTLESS:
            return False if alone and symptom.resembles(Symptom.of(alone)) else None
    return True


def _scripts(found: Study, finding: Finding, probe: Probe) -> tuple[list[str], Files]:
    """The reproducer's text without the number of threads and with it, and the files that go beside it."""
    generated: Files = {"generated.txt": found.outcome.code} if found.outcome.code else {}
    if found.model is not None:
        text, problem = found.model.script(finding.title, found.blame)
        finding.reproducer = {"confirmed": False, "problem": problem} if text is None else {}
        return [] if text is None else [text], generated
    part = probe.script(found.blame) if found.specimen else "the failure did not happen again"
    evidence = None
    if not isinstance(part, str) and found.outcome.verdict == "mismatch" and found.outcome.kind != OUT_OF_BOUNDS:
        evidence = probe.evidence(_TRIES)
        part = part if evidence else "the failure did not happen again"
    if isinstance(part, str):
        finding.reproducer = {"confirmed": False, "problem": part}
        return [], generated
    timeout, part = probe.lane.settings.timeout, reproducer.with_setup(part, probe.lane.workers[probe.label].spec.setup)
    calls, device = probe.calls(), part.device or probe.device
    texts = [
        reproducer.source(finding.title, calls, device, each, found.outcome, evidence, timeout)
        for each in (reproducer.on_any_threads(part), part)
    ]
    return texts, {Path(name).name: content for name, content in part.files.items()} or generated
