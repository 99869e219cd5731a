"""From a model's checks to its one verdict."""

from collections.abc import Callable
from dataclasses import replace

from difftest.backend.models import Place
from difftest.models.audit import Audit, placed
from difftest.models.comparing import Compared
from difftest.models.exact import device_of
from difftest.models.exporting import ExportedModel
from difftest.models.recording import Recording
from difftest.models.stepping import audit_calls
from difftest.results import PASSED
from difftest.results.blame import Blame
from difftest.results.outcomes import InternalFault, Outcome

_TRACER = Blame("dynamo", "Dynamo: its graphs are wrong as eager's kernels run them", "pytorch-compile")


def _with_item(outcome: Outcome, compared: Compared) -> Outcome:
    """It says which call and tensor the first check is about."""
    if compared.item is None or outcome.verdict not in ("mismatch", "imprecise"):
        return outcome
    outcome = placed(outcome, Place(), outcome.blame, None) if outcome.where is None else outcome
    assert outcome.where is not None
    outcome.where["tensor"] = compared.item.label
    outcome.where["call"] = outcome.where["call"] or compared.item.call + 1
    return outcome


def _joined(compared: Compared, audit: Audit) -> Outcome:
    """What was found inside says more than what came out."""
    inside, outside = audit.finding(), compared.outcome
    if inside is None or (inside.verdict == "imprecise" and outside.verdict not in PASSED):
        outcome = _with_item(replace(outside), compared)
    else:
        outcome = replace(inside, max_abs=outside.max_abs, max_rel=outside.max_rel, max_ulp=outside.max_ulp)
        outcome.constrained, outcome.worst = outside.constrained, None
        if outside.verdict in ("mismatch", "imprecise"):
            outcome = _with_item(replace(outcome, subject=outside.subject), compared)
            outcome.reason = f"{outcome.reason}; in the end, {outside.reason}"
    if (where := outcome.where) is not None:
        outcome.call = where["call"] if where["call"] != 1 else None
        outcome.reason = f"in call {outcome.call}, {outcome.reason}" if outcome.call else outcome.reason
    return outcome


def concluded(
    compare: Callable[[bool], Compared], audit: Audit, as_traced: Callable[[], Compared]
) -> tuple[Outcome, Compared]:
    """Where the end-to-end check is too loose to tell, three links may still join the result to eager's.

    The kernels do what the final graphs say, those compute what the traced ones do, and those give what eager gives.
    """
    is_wrong = audit.kernel is not None or audit.graph is not None
    compared = compare(not is_wrong and audit.doubt is not None)
    if not is_wrong and compared.outcome.verdict == "inconclusive":
        own = compared.outcome
        if audit.doubt is not None:
            own.reason = f"{own.reason}; and {audit.doubt}"
        elif not compared.only_loose:
            compared = compare(True)
        elif (traced := as_traced()).outcome.verdict == "mismatch":
            compared = replace(traced, outcome=placed(traced.outcome, Place(), _TRACER, None))
        elif traced.outcome.verdict in PASSED:
            figures = {"max_abs": own.max_abs, "max_rel": own.max_rel, "max_ulp": own.max_ulp}
            compared = Compared(Outcome("match", constrained=traced.outcome.constrained, **figures))  # type: ignore[arg-type]
    outcome = _joined(compared, audit)
    audit.fill(outcome)
    return outcome, compared


def searched(compared: Compared, exported: ExportedModel | None, audit: Audit) -> Outcome:
    """For a backend that hides its buffers: if it is not right, ask it for every value, and judge each call alone."""
    if exported is None or compared.outcome.verdict in PASSED:
        return _joined(compared, audit)
    audit.call = compared.item.call if compared.item else 0
    export, tensors = exported.calls[audit.call]
    try:
        values = exported.intermediates(export, tensors)
    except Exception:  # then the first check's verdict stands alone
        return _joined(compared, audit)
    blame = Blame("backend", "the backend, or its exporter: one operator's result is wrong")
    audit_calls(audit, export.program, tensors, export.places, tensors[0].device, blame, values)
    if audit.fault:
        raise InternalFault(audit.fault)
    outcome = _joined(compared, audit)
    if audit.kernel is None and outcome.verdict == "mismatch":
        outcome.reason = f"{outcome.reason}; no operator is wrong once all of their results are outputs"
    audit.fill(outcome)
    return outcome


def eager_outcome(recording: Recording, audit: Audit) -> Outcome:
    """Eager is its own recording, so its verdict is that of its kernels."""
    if not recording.flaw:
        blame = Blame("eager", "eager's own kernel", "pytorch")
        audit_calls(audit, recording.program, recording.inputs, recording.places, device_of(recording), blame)
    if audit.fault:
        raise InternalFault(audit.fault)
    total = audit.judged + audit.unjudged
    outcome = audit.finding() or Outcome("match", constrained=audit.judged / total if total else 1.0)
    if outcome.verdict in PASSED and (recording.flaw or audit.doubt):
        outcome = Outcome(
            "inconclusive", f"it has no reference, since {recording.flaw}" if recording.flaw else audit.doubt
        )
    outcome.max_abs = outcome.max_rel = outcome.max_ulp = 0.0
    outcome.worst = None
    audit.fill(outcome)
    return outcome
