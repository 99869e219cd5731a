import pytest

from difftest.results.combining import combined, note_agreement
from difftest.results.outcomes import Outcome


def test_a_profiles_result_is_its_worst_draw_with_the_largest_figures():
    found = combined(
        [
            Outcome("match", max_ulp=9.0),
            Outcome("mismatch", "lost", max_ulp=1.0, draw="NaN in x"),
            Outcome("imprecise", "narrow", draw="huge values"),
        ]
    )
    assert (found.verdict, found.reason, found.max_ulp) == ("mismatch", "with NaN in x, lost", 9)


@pytest.mark.parametrize(
    ("agreeing", "matching", "suspected"),
    [
        (["inductor", "xla"], [], True),
        (["inductor", "inductor+dynamic"], [], False),
        (["inductor", "xla"], ["ort"], False),
    ],
)
def test_eager_is_suspected_only_if_independent_compilers_agree_against_it(agreeing, matching, suspected):
    outcomes = {name: Outcome("mismatch", "", worst={"value": "3"}) for name in agreeing}
    outcomes |= {name: Outcome("match") for name in ["eager", *matching]}
    note_agreement(outcomes, {name: name.split("+")[0] for name in outcomes})
    assert ("eager is suspected" in outcomes["inductor"].reason) == suspected


def test_eager_is_called_wrong_when_the_compilers_side_with_the_reference():
    outcomes = {"eager": Outcome("mismatch", "off"), "xla": Outcome("match")}
    note_agreement(outcomes, {name: name for name in outcomes})
    assert outcomes["eager"].reason == "off; eager is the wrong one: the reference agrees with xla"


def test_a_conclusive_draw_makes_up_for_a_loose_one():
    loose, tight = (
        Outcome("inconclusive", "loose", draw="huge values", constrained=0.0),
        Outcome("match", constrained=1),
    )
    assert (combined([loose, tight]).verdict, combined([loose, tight]).constrained) == ("match", 1)
    assert combined([loose, Outcome("unsupported", "no")]).verdict == "inconclusive"
    assert combined([loose, tight, Outcome("mismatch", "lost")]).verdict == "mismatch"
    loose.imprecision = Outcome("imprecise", "narrow")
    assert (combined([loose, tight]).verdict, combined([loose, tight]).reason) == (
        "imprecise",
        "with huge values, narrow",
    )
