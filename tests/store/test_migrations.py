import pytest

from difftest.results import Result
from difftest.results.symptoms import Symptom
from difftest.store.migrations import from_format_1


@pytest.mark.parametrize(
    ("verdict", "reason", "fields"),
    [
        (
            "mismatch",
            "with NaN in x, output 1: 1,024 of 2,048 elements differ (the last 3 of each row); worst at [0]: got 1",
            {"subject": {"role": "output", "position": 1}, "spread": {"wrong": 1024, "total": 2048, "tail": True}},
        ),
        (
            "error",
            "with huge values, while running: KeyError: 'buf3'",
            {"phase": "running", "exception": "KeyError", "message": "KeyError: 'buf3'"},
        ),
        ("crash", "the process was killed by SIGSEGV while compiling", {"signal": "SIGSEGV", "phase": "compiling"}),
        ("timeout", "no answer within 2.5 s while being timed", {"timeout_s": 2.5, "phase": "being timed"}),
    ],
)
def test_a_result_of_format_1_gets_the_fields_that_its_reason_had(verdict, reason, fields):
    result = Result("a", "inductor", "normal", verdict, reason)
    from_format_1(result)
    assert {name: getattr(result, name) for name in fields} == fields and result.reason == reason


def test_an_old_error_has_the_symptom_of_a_new_one():
    old = Result("a", "xla", "normal", "error", "while compiling: KeyError: 'buf3'")
    from_format_1(old)
    assert Symptom.of(old) == Symptom.of(Result("a", "xla", "normal", "error", message="KeyError: 'buf12'"))
