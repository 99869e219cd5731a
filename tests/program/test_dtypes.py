"""The dtypes of format 3."""

import pytest

from difftest.program import ParseError, Ref, case_id, format_program, parse_program, parse_row
from difftest.program.printing import format_line

NAMES = {"f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "u16": "uint16", "u32": "uint32", "u64": "uint64"}


@pytest.mark.parametrize(("short", "long"), NAMES.items())
def test_both_spellings_give_one_case(short, long):
    rows = [parse_row("aten._to_copy", f"((T([2], {d}),), {{'dtype': {d}}})") for d in (short, f"torch.{long}")]
    program = parse_program(f"Format: 3\nx = T((2,), {short})\nr = aten._to_copy(x, dtype={short})\nreturn r")
    assert len({case_id(each) for each in (*rows, program, parse_program(format_program(program)))}) == 1


@pytest.mark.parametrize(("source", "result", "version"), [("u8", "f32", 1), ("u16", "f32", 3), ("f32", "f8e5m2", 3)])
def test_a_file_gets_the_earliest_format_that_has_its_dtypes(source, result, version):
    program = parse_program(f"x = T([2], {source})\nr = aten._to_copy(x, dtype={result})\nreturn r")
    assert format_line([program]) == f"Format: {version}\n"


def test_a_program_of_format_1_may_name_a_tensor_as_a_later_dtype_is():
    text = "u32 = T([2], f32)\nu64 = aten.neg.default(u32)\nreturn u64\n"
    program = parse_program(f"Format: 1\n{text}")
    assert program.calls[0].args == (Ref("u32"),) and format_program(program) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = T([1], u16, values=[65536])", "65536 does not fit the dtype u16"),
        ("x = T([1], u64, values=[-1])", "-1 does not fit the dtype u64"),
        ("x = T([1], f8e4m3fn, values=[inf])", "inf does not fit the dtype f8e4m3fn"),
        ("x = T([1], f8e4m3fn, values=[-465])", "-465 does not fit the dtype f8e4m3fn"),
        ("x = T([1], f8e4m3fnuz)", "unknown dtype 'f8e4m3fnuz'"),
        ("u32 = T([1], f32)\nx = aten._to_copy(u32, dtype=torch.uint32)", "names both a dtype and a value"),
        ("x = T([1], f32)\nu32 = aten._to_copy(x, dtype=u32)", "'u32' is reserved"),
        ("x = T([1], f32)\naten.neg_(x)\nreturn u32", "unknown name 'u32'"),
    ],
)
def test_what_is_refused(text, message):
    with pytest.raises(ParseError, match=message):
        parse_program(text)
