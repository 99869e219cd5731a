"""Whatever a file holds is read, refused or remarked on."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from difftest.errors import UsageError
from difftest.inputs import validate

ADD, ARGS = "aten.add.Tensor", "((T([4], f32), T([4], f32)), {})"
ALPHA = ARGS.replace("{}", "{'alpha': 2}")
ROW = f'{ADD},"{ARGS}"'
RECORD = {"op_name": ADD, "args": ARGS}
LOG = f"Operator: {ADD}\ncnt: 3, {ARGS}\n"
PROG = "x = T([4], f32)\ny = aten.sin.default(x)\nreturn y\n"
MARKDOWN = f"| op_name | args | count |\n|---|---|---|\n| `{ADD}` | `{ARGS}` | 3 |\n"


def parquet(*records):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data)
    return data.getvalue()


def named(**rows):
    return {"argvalues": list(rows.values()), "ids": list(rows)}


@pytest.mark.parametrize(
    "text",
    **named(
        csv=f"op_name,args,kwargs\n{ROW},\"{{'alpha': 2}}\"\n",
        unquoted=f"op_name,args,kwargs\n{ADD},{ARGS},{{'alpha': 2,}}\n",
        positional=f"op\targs\tKeyword arguments\n{ADD}\t(T([4], f32), T([4], f32))\t{{'alpha': 2}}\n",
        repeated=json.dumps([{**RECORD, "args": ALPHA, "kwargs": "{'alpha': 2}"}]),
        object=json.dumps([{**RECORD, "kwargs": {"alpha": 2}}]),
        parquet=parquet({**RECORD, "kwargs": "{'alpha': 2}"}),
        markdown=f"op | args | kwargs\n--|--|--\n{ADD} | {ARGS} | {{'alpha': 2}}\n",
        viewer=f"op_name\nargs\nkwargs\n{ADD}\n{ARGS}\n{{'alpha': 2}}\n",
    ),
)
def test_keywords_in_a_column_of_their_own_are_part_of_the_call(read, text):
    traces = read(text)
    assert (traces.problems, traces.remarks) == ([], [])
    assert [(case.id, case.args) for case in traces.cases] == [(read(LOG.replace(ARGS, ALPHA)).cases[0].id, ALPHA)]


@pytest.mark.parametrize(
    "text",
    **named(
        csv=f"model,op_name,args\n#1 model,{ROW}\nok,{ROW}\n",
        markdown=f"model | op | args\n--|--|--\n#1 model | {ADD} | {ARGS}\nok | {ADD} | {ARGS}\n",
        viewer=f"{ADD}\n#1 model\n{ARGS}\n{ADD}\nok\n{ARGS}\n",
    ),
)
def test_a_model_may_start_as_a_comment_does(read, text):
    traces = read(text)
    assert traces.problems == [] and [case.models for case in traces.cases] == [{"#1 model": 1, "ok": 1}]


@pytest.mark.parametrize(
    ("text", "line", "remark"),
    **named(
        column=(f"op,args,dim,note\n{ROW},1,\n{ROW},2,\n", 2, "not read: the column 'dim'"),
        unnamed=(f",op,args\n0,{ROW}\n", 2, "not read: the column number 1"),
        key=(json.dumps([{**RECORD, "dim": 1}]), 1, "not read: the column 'dim'"),
        by_column=(json.dumps({"op": [ADD], "args": [ARGS], "dim": [1]}), 1, "not read: 'dim', beside the rows"),
        second_list=(json.dumps({"rows": [RECORD], "data": [RECORD]}), 1, "not read: 'data', beside the rows"),
        parquet=(parquet({**RECORD, "dim": 1, "uuid": "a"}), 1, "not read: the columns 'dim', 'uuid'"),
        markdown=(MARKDOWN.replace("count", "dim"), 3, "not read: the column 'dim'"),
        viewer=(f"{ADD}\tm\t{ARGS}\t7\n", 1, "not read, among the rows: '7'"),
        csv_comment=(f'op,args\n# a 5" disk\n#{ROW}\n{ROW}\n# {ROW}\n', 3, "it is in a comment (and 1 more)"),
        log_comment=(f"{LOG}#Operator: aten.mul.Tensor\n#cnt: 1, {ARGS}\n", 4, "it is in a comment"),
        json_comment=(f"{json.dumps(RECORD)}\n// {json.dumps(RECORD)}\n", 2, "it is in a comment"),
        viewer_comment=(f"{ADD}\tm\t{ARGS}\n#{ADD}\tm\t{ARGS}\n", 2, "it is in a comment"),
        no_comment=(f"model,op,args\n#1,{ROW}\n", 2, "is read as a row: delete it to leave it out"),
    ),
)
def test_what_is_left_unread_is_said_once(read, caplog, text, line, remark):
    traces = read(text)
    (said,) = traces.remarks
    assert f"sample:{line}: " in said and said.endswith(remark) and said in caplog.text
    assert traces.problems == [] and [case.args for case in traces.cases] == [ARGS]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    **named(
        thousands=(
            f"op_name,args,count,model\n{ROW},1,200,bert\n",
            2,
            "5 cells, and the header 4: if the count is 1,200",
        ),
        thousands_no_model=(f"op_name,args,count,model\n{ROW},1,200,\n", 2, "if the count is 1,200"),
        surplus=(f"op,args,model\n{ROW},bert,large\n", 2, "the cell 'large' is beyond the header's 3 columns"),
        padded_header=(f"op,args,model,,\n{ROW},bert,large,\n", 2, "the cell 'large' is beyond"),
        markdown=(MARKDOWN.replace("3 |", "3 | 4 |"), 3, "the cell '4' is beyond"),
        split=(json.dumps({"columns": ["op", "args"], "data": [[ADD, ARGS, 5]]}), 1, "the cell '5' is beyond"),
        keyword_twice=(json.dumps([{**RECORD, "args": ALPHA, "kwargs": {"alpha": 3}}]), 1, "another in kwargs"),
        no_keywords=(f"op,args,kwargs\n{ROW},2\n", 2, "kwargs must have the form"),
        operator=(f"{LOG}#Operator: aten.mul.Tensor\ncnt: 5, {ARGS}\n", 4, "line 3, is a comment"),
        namespace=(json.dumps([{**RECORD, "op_name": "prims.add"}]), 1, "not an ATen operator"),
        dtype=(LOG.replace("f32", "u4"), 2, "unknown dtype 'u4'; the dtypes are f16"),
        dtype_argument=(LOG.replace("{}", "{'dtype': f8e8m0fnu}"), 2, "unknown dtype 'f8e8m0fnu'; the dtypes are f16"),
        object=(LOG.replace("{}", "{'x': <a.B object at 0x7f>}"), 2, "unexpected '<a.B object at 0x7f>'"),
        modes=(f"Mode: train\nMode: eval\n{PROG}", 2, "mode is already train"),
        long_model=(f"op,args,model\n{ROW},{'m' * 257}\n", 2, "the model's name 'mmm"),
        long_program=(f"Program: {'p' * 257}\n{PROG}", 1, "has 257 characters; the limit is 256"),
        long_variable=(PROG.replace("y", "y" * 257), 2, "the variable's name 'yyy"),
    ),
)
def test_what_is_in_doubt_is_refused(read, text, line, cause):
    traces = read(text)
    (problem,) = traces.problems
    assert problem.origin.endswith(f":{line}") and cause in problem.cause
    assert sum(case.rows for case in traces.cases) == text.startswith(f"{LOG}#")


def test_columns_of_different_lengths_are_refused(read):
    with pytest.raises(UsageError, match="'count' has 1"):
        read(json.dumps({"op": [ADD, ADD], "args": [ARGS, ARGS], "count": [5]}))


def test_a_markdown_table_amid_text_keeps_its_empty_cells(read):
    more = f"| **{ADD}** | {ALPHA} | |\n\nThat is all.\n\n| a | b |\n|---|---|\n| 1 | 2 |\n"
    traces = read(f"# Calls\n\nSome text.\n\n{MARKDOWN}{more}")
    assert (traces.problems, traces.remarks) == ([], [])
    assert [(case.op, case.args, case.count) for case in traces.cases] == [(ADD, ARGS, 3), (ADD, ALPHA, 1)]


@pytest.mark.parametrize(("op", "full"), [("add.Tensor", ADD), ("maximum", "aten.maximum.default")])
def test_an_operator_needs_no_namespace(read, op, full):
    (case,) = read(json.dumps([{**RECORD, "op_name": op}])).cases
    assert case.program.calls[0].op == full


@pytest.mark.parametrize(
    ("header", "name"), [("issue #123", "issue #123"), ("a#b  # why", "a#b"), ("a #", "a"), ("p" * 256, "p" * 256)]
)
def test_a_programs_name_is_whole(read, header, name):
    assert read(f"Format: 1 #old\nProgram: {header}\n{PROG}").cases[0].program.name == name


def test_memory_is_shared_with_the_latest_input_of_that_name(read):
    (case,) = read(f"x = T([9], f32)\nx = T([8], f32)\nz = T([4], f32, shares=x)\n{PROG[16:]}").cases
    inputs = dict(case.program.inputs)
    assert inputs[inputs["z"].shares].shape == (8,)


def test_a_logged_generator_is_none(read):
    call = "cnt: 1, ((T([16, 16], f32),), {'generator': <torch._C.Generator object at 0x7f00000000%s>})\n"
    (case,) = read("Operator: aten.bernoulli.default\n" + call % "00" + call % "a0").cases
    assert case.program.calls[0].kwargs == (("generator", None),) and case.count == 2
    validate(case.program)


def test_a_json_key_with_two_values_is_refused(read):
    good = json.dumps(RECORD)
    twice = good.replace("{", '{"op_name": "aten.mul.Tensor", ', 1)
    assert [problem.cause for problem in read(f"{good}\n{twice}\n").problems] == [
        "an object in the JSON has two values for 'op_name'"
    ]
    with pytest.raises(UsageError, match="two values for 'op_name'"):
        read(f"[{twice}]")


def test_a_log_of_todays_torch_loads_whole(read):
    traces = read(
        "Operator: aten._to_copy.default\n"
        "cnt: 2, ((T([8, 32], bf16),), {'dtype': f8e5m2})\n"
        "cnt: 2, ((T([8, 32], f8e4m3fn, stride=(1, 8)),), {'dtype': torch.float32})\n"
        "cnt: 1, ((T([64], u16),), {'dtype': u64})\n"
        "Operator: aten.bernoulli.default\n"
        "cnt: 1, ((T([8], f32),), {'generator': <torch._C.Generator object at 0x7f3a9c1d2b70>})\n"
    )
    assert traces.problems == [] and len(traces.cases) == 4
    for case in traces.cases:
        validate(case.program)
    dtypes = sorted(sorted(case.program.dtypes) for case in traces.cases)
    assert dtypes == [["bf16", "f8e5m2"], ["f32"], ["f32", "f8e4m3fn"], ["u16", "u64"]]
