import math

import pytest

from difftest.program import (
    ParseError,
    Ref,
    Symbol,
    TensorSpec,
    case_id,
    format_row,
    parse_program,
    parse_programs,
    parse_row,
)
from difftest.program.literals import MAX_LINE, MAX_NESTING, MAX_RANK

CHAIN = """\
Program: scatter-then-zero-input
x = T([6], f32)
src = T([2], f32, values=[1.5, nan])
r = aten.slice_scatter.default(x, src, 0, 2, 4)
aten.zero_.default(x)
return r
"""


def row(arguments, op="aten.relu.default"):
    return parse_row(op, f"(({arguments},), {{}})")


def test_a_row_becomes_a_program_of_one_call():
    program = parse_row(
        "aten.cat.default",
        "(([T([2, 3], f16, stride=(1, 2)), None], -inf, 1e-05), {'dtype': torch.half, 'layout': torch.strided})",
    )
    (call,) = program.calls
    assert program.inputs == (("x0", TensorSpec((2, 3), "f16", (1, 2))),)
    assert call.args == ((Ref("x0"), None), -math.inf, 1e-05)
    assert call.kwargs == (("dtype", Symbol("f16")), ("layout", Symbol("torch.strided")))


@pytest.mark.parametrize("stride", ["(1, 2)", "[1, 2]", "stride=[1, 2]", "stride = (1,2,)"])
def test_strides_may_be_positional_or_a_list(stride):
    assert row(f"T([2, 3], f16, {stride})") == row("T([2, 3], f16, stride=(1, 2))")


@pytest.mark.parametrize("op", ["aten.relu", "aten::relu", "torch.ops.aten.relu.default", " aten.relu.default "])
def test_spellings_of_an_operator(op):
    assert row("T([2], f16)", op).calls[0].op == "aten.relu.default"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("T([2], f17)", "unknown dtype 'f17'"),
        ("T([-2], f16)", "none negative"),
        ("T([2.0], f16)", "list of integers"),
        ("T([2, 3], f16, stride=(1,))", "2 sizes but 1 strides"),
        ("T([2], f16, (1,), stride=(1,))", "given twice"),
        ("T([2], f16, colour=1)", "a tensor is written"),
        ("T([2], u8, values=[256])", "does not fit the dtype u8"),
        ("T([2], f32, values=[1, 2, 3])", "3 values are given"),
        ("x", "unknown name 'x'"),
        ("{'a': 1}", "cannot be a dict"),
        ("'open", "not closed"),
        ("'open\\'", "not closed"),
        ("1 2", "expected ','"),
        ("1, , 2", "unexpected ','"),
        ("18446744073709551616", "64 bits"),
        ("torch.qint8", "not a supported dtype"),
    ],
)
def test_a_bad_row_names_its_cause(arguments, cause):
    with pytest.raises(ParseError, match=cause):
        row(arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        pytest.param("1, " * (MAX_LINE // 3), "characters; the limit is", id="line"),
        pytest.param("[" * 400_000 + "]" * 400_000, "nest deeper", id="nesting"),
        pytest.param(f"T({[1] * (MAX_RANK + 1)}, f16)", "dimensions; the limit is", id="rank"),
        pytest.param("T([1099511627776], f16)", "bytes; the limit is", id="bytes"),
        pytest.param("T([2], f16, stride=(1099511627776,))", "bytes; the limit is", id="gaps"),
        pytest.param("T([1099511627776], f16, stride=(0,))", "bytes; the limit is", id="dense-copy"),
        pytest.param("9" * 500_000, "64 bits", id="digits"),
        # A search that starts again at each quote would take hours on this.
        pytest.param("'\\" * 450_000, "not closed", id="escaped-quotes"),
    ],
)
def test_limits(arguments, cause):
    with pytest.raises(ParseError, match=cause) as caught:
        row(arguments)
    assert len(str(caught.value)) < 200


def test_values_at_the_limits_are_read():
    assert len(row(f"T({[1] * MAX_RANK}, f16)").inputs[0][1].shape) == MAX_RANK
    assert row("[" * (MAX_NESTING - 2) + "None" + "]" * (MAX_NESTING - 2)).calls


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ("aten.from_file.default", "touches files"),
        ("torch.ops.aten.from_file.out", "touches files"),
        ("aten.save", "touches files"),
        ("aten._print", "process's output"),
        ("aten.manual_seed", "global state"),
        ("prims.add.default", "not an ATen operator"),
        ("os.system", "not an ATen operator"),
        ("relu", "not an operator name"),
    ],
)
def test_only_tensor_operators_can_be_called(op, cause):
    with pytest.raises(ParseError, match=cause):
        row("'name'", op)
    with pytest.raises(ParseError, match=cause):
        parse_program(f"r = {op}('name')\nreturn r")


@pytest.mark.parametrize(
    "code",
    [
        "open({!r}, 'w')",
        "__import__('pathlib').Path({!r}).touch()",
        "[open({!r}, 'w') for _ in [0]]",
        "T([2], f16, values=open({!r}, 'w'))",
        '''f"{{open({!r}, 'w')}}"''',
    ],
)
def test_text_is_never_evaluated(code, tmp_path):
    code = code.format(str(tmp_path / "made"))
    with pytest.raises(ParseError):
        row(code)
    with pytest.raises(ParseError):
        parse_program(f"r = aten.relu.default({code})\nreturn r")
    assert not list(tmp_path.iterdir())


def test_statements_span_lines_and_names_can_be_bound_again():
    program = parse_program("""
        x = T([4, 6], f32)  # it's a comment (
        x = aten.gelu.default(
            x,
            approximate='#(',
        )
        top, where = aten.topk.default(x, 2)
        return top, where
    """)
    gelu, topk = program.calls
    assert gelu.kwargs == (("approximate", "#("),)
    assert gelu.uses == ("x",) != gelu.names == topk.uses
    assert topk.target == program.outputs == ("top", "where")


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("r = aten.relu.default(y)\nreturn r", 2, "unknown name 'y'"),
        ("x = T([2], f32)\nr = aten.relu.default(x)", 1, "no 'return'"),
        ("x = T([2], f32)\nreturn x", 1, "calls no operator"),
        ("x = T([2], f32)\nr = aten.relu.default(x\nreturn r", 3, "expected ','"),
        ("f16 = T([2], f32)", 2, "reserved"),
        ("r = aten.ones.default([2])\nreturn r\nreturn r", 4, "follows 'return'"),
    ],
)
def test_a_bad_program_gives_its_line_and_hides_no_other(body, line, cause):
    (found, error), (_, good) = parse_programs(f"Program: bad\n{body}\n{CHAIN}")
    assert (found, error.line) == (line, line)
    assert cause in error.cause
    assert good == parse_program(CHAIN)


def test_format_line():
    assert parse_program(f"# A comment.\nFormat: 1\n{CHAIN}") == parse_program(CHAIN)
    with pytest.raises(ParseError, match="unknown format '5'"):
        parse_program(f"Format: 5\n{CHAIN}")


def test_case_ids_never_change():
    assert case_id(parse_program(CHAIN)) == "8f865381985e1f8b"
    assert case_id(row("T([2, 3], f16)")) == "ed210f6e461a99c8"
    args = "((T([4, 3], f32, stride=(1, 4)), [-1]), {'dtype': f16, 'device': 'cuda', 'pin_memory': None, 'eps': 1e-05})"
    assert case_id(parse_row("aten.new_zeros.default", args)) == "24bdc9de13135745"


def test_case_ids_ignore_names_and_spacing_but_not_types():
    same = parse_program("Program: mine\nmy=T( [2,3], torch.float16 )\nout=aten.relu( my )\nreturn out")
    assert case_id(same) == case_id(row("T([2, 3], f16)"))
    assert len({case_id(row(scalar)) for scalar in ("0", "0.0", "-0.0", "False", "'0'", "[0]")}) == 6


@pytest.mark.parametrize(
    "text",
    [CHAIN, "x = T([2], f32)\nr = aten.add.Tensor(x, x)\nreturn r", "x = T([2], f32)\naten.zero_.default(x)\nreturn"],
)
def test_some_programs_equal_no_row(text):
    assert format_row(parse_program(text)) is None
