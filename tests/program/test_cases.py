"""Modes, numbers, constants, shared memory and later calls in the notation."""

import pytest

from difftest.inputs import validate
from difftest.program import ParseError, case_id, format_program, parse_program
from difftest.program.printing import format_line

WHOLE = """Mode: train
x = T([6], f32, grad=True)
y = T([6], f32)
w = T([1], f32, constant=True)
scale = 0.5
a = aten.add.Tensor(x, y, alpha=scale)
r = aten.mul.Tensor(a, w)
return r
Call: x = T([9], f32), y = T([9], f32, stride=(2,)), scale = -inf
Call:
Call: y = T([6], f32, offset=2, shares=x)
"""
PLAIN = "x = T([6], f32)\nw = T([6], f32, constant=True)\nn = 2\nr = aten.add.Tensor(x, w, alpha=n)\nreturn r\n"


def test_a_case_is_printed_as_it_was_written():
    program = parse_program(f"Format: 2\n{WHOLE}")
    assert format_program(program) == WHOLE and format_line([program]) == "Format: 2\n"
    assert [dict(program.at(n).numbers)["scale"] for n in range(4)] == [0.5, float("-inf"), 0.5, 0.5]
    assert program.at(1).inputs[0][1].grad and program.gradients == (0,)


def test_the_id_has_all_that_the_case_does_and_none_of_its_names():
    edits = ["Mode: train", ", grad=True", ", constant=True", "Call:\n", ", shares=x", ", scale = -inf"]
    ids = {case_id(parse_program(text)) for text in [WHOLE, *(WHOLE.replace(edit, "") for edit in edits)]}
    assert len(ids) == len(edits) + 1
    assert case_id(parse_program(WHOLE.replace("scale", "s").replace("x", "first"))) == case_id(parse_program(WHOLE))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Call: z = 1", "not one of the program's inputs"),
        ("Call: x = T([6], f16)", "a tensor of f32 in every call"),
        ("Call: x = 3", "a tensor of f32 in every call"),
        ("Call: n = T([6], f32)", "a number in every call"),
        ("Call: n = 1, n = 2", "given twice"),
        ("Call: w = T([6], f32)", "a constant is the same in every call"),
        ("Call: x = T([6], f32, shares=w)", "cannot share the memory"),
        ("Call: x = T([6], f32, grad=True)", "where 'x' is declared"),
        ("Mode: fast", "eval or train"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(ParseError, match=f"line 6: .*{cause}"):
        parse_program(PLAIN + line)


def test_a_write_to_a_constant_is_refused():
    with pytest.raises(ValueError, match="writes to the constant w"):
        validate(parse_program(PLAIN.replace("r = ", "v = aten.view.default(w, [6])\naten.neg_.default(v)\nr = ")))
