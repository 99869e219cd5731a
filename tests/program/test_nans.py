"""The notation for a NaN's bits."""

import pytest

from difftest.program import ParseError, format_program, parse_program
from difftest.program.printing import case_id, format_line


def holding(value, argument="1"):
    return parse_program(f"x = T([1], f32, values=[{value}])\nr = aten.add.Tensor(x, {argument})\nreturn r")


@pytest.mark.parametrize(("value", "version"), [("nan", 1), ("-nan", 1), ("nan(0x800002)", 4), ("-nan(0x4)", 4)])
def test_it_is_printed_as_it_was_read_and_only_a_payload_needs_format_4(value, version):
    assert f"values=[{value}]" in format_program(holding(value))
    assert format_line([holding(value)]) == f"Format: {version}\n"


def test_another_nan_is_another_case_and_another_call():
    assert len({case_id(holding(value)) for value in ("nan", "nan(0x8)", "-nan", "nan(0x81)")}) == 3
    assert "Call: x = T([1], f32, values=[-nan])" in format_program(holding("nan").followed_by([holding("-nan")]))


@pytest.mark.parametrize("value", ["nan(0x0)", "nan(5)", "nan()", f"nan(0x{'1' * 14})"])
def test_a_bad_payload_is_refused(value):
    with pytest.raises(ParseError, match=r"line 1: .* is no NaN"):
        holding(value)


def test_an_operators_argument_has_no_payload():
    with pytest.raises(ParseError, match="line 2: only a tensor's values"):
        holding("1", "nan(0x4)")
