"""Whether a known cause explains a longer program's failure, by two experiments and no reduction.

The cause's calls are cut out of the program, with the values that reached them. They must fail alone, and the rest of
the program must not once it is given their right results.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from difftest.aten import InvalidCall
from difftest.aten.tables import base_name
from difftest.inputs import NotRunnable, draw, validate
from difftest.results import FINDINGS
from difftest.results.symptoms import Symptom
from difftest.results.verdicts import FAULTLESS
from difftest.triage.causes import Signature
from difftest.triage.earlier import follow
from difftest.triage.findings import Finding
from difftest.triage.grouping import Failure, fits_values, specimen_traits
from difftest.triage.investigate import as_it_ran
from difftest.triage.passes.calls import without
from difftest.triage.patterns import pattern
from difftest.triage.probe import Probe
from difftest.triage.specimen import Specimen
from difftest.triage.validity import if_valid

_MOST_EXCERPTS = 4


def by_excerpts(
    failure: Failure, probe: Probe, suspects: Sequence[tuple[Finding, Signature]]
) -> tuple[Finding | None, Specimen | None]:
    """The finding that explains the failure. Or else what still fails without the known causes, if any was there."""
    if not suspects or failure.case.file is not None:
        return None, None
    try:
        specimen = whole = as_it_ran(failure, probe)[0]
    except (InvalidCall, NotRunnable):
        return None, None
    values, tries = probe.intermediates(specimen), 0
    for finding, signature in suspects if values else ():
        calls = specimen.program.calls
        own = {n for n, call in enumerate(calls) if base_name(call.op) in signature.ops}
        if tries == _MOST_EXCERPTS or {base_name(calls[n].op) for n in own} != set(signature.ops):
            continue
        excerpt = if_valid(_cut, _plain(specimen, signature), set(range(len(calls))) - own, values)
        if excerpt is None or not _has_needs(excerpt, signature, failure):
            continue
        tries += 1
        outcome = probe.run(excerpt)
        if not failure.symptom.resembles(Symptom.of(outcome)) or not signature.shows(pattern(outcome)):
            continue
        if len(own) == len(calls):
            return finding, None
        if (rest := if_valid(_cut, specimen, own, values)) is None:
            continue
        outcome = probe.run(rest)
        if failure.symptom.resembles(Symptom.of(outcome)):
            specimen = rest
        elif outcome.verdict in (*FAULTLESS, *FINDINGS):
            return finding, None
    return None, None if specimen is whole else specimen


def _plain(specimen: Specimen, signature: Signature) -> Specimen:
    """Without the earlier calls and the backward pass, unless the cause needs them. Each costs a compilation."""
    program = specimen.program
    if "training" not in signature.traits:
        inputs = tuple((name, replace(spec, grad=False)) for name, spec in program.inputs)
        program = replace(program, inputs=inputs, mode="eval")
    return (
        replace(specimen, program=program) if "later calls" in signature.traits else Specimen(program, specimen.inputs)
    )


def _has_needs(excerpt: Specimen, signature: Signature, failure: Failure) -> bool:
    return (
        set(signature.traits) <= specimen_traits(excerpt)
        and excerpt.elements >= signature.least
        and fits_values(signature, failure, are_seen=True)
    )


def _cut(specimen: Specimen, removed: Collection[int], values: Mapping[str, Any]) -> Specimen | None:
    """With eager's results of the removed calls as inputs. None if that is no valid case."""
    if not removed:
        return specimen
    program = without(specimen.program, specimen.shapes, removed, values, bypass=False)
    if program is None:
        return None
    validate(program)
    known = {**values, **specimen.values}
    given = {name: known[name] for name, _ in program.inputs if isinstance(known.get(name), Tensor)}
    earlier = [follow(call, specimen.program, program) for call in specimen.earlier]
    if None in earlier:
        return None
    inputs = draw(program, given=given)
    return replace(specimen, program=program, inputs=inputs, earlier=tuple(filter(None, earlier)))
