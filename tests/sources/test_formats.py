import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from difftest.errors import UsageError
from difftest.program.literals import MAX_LINE
from difftest.sources import content
from difftest.sources.content import decode

ADD = "((T([3, 5], f16), T([3, 5], f16, stride=(1, 3))), {'alpha': -0.5})"
RELU = "((T([7], f16),), {})"
NAMES = ["operator name", "used in model", "args"]
ROWS = [
    ["aten.add.Tensor", "TIMM/a", ADD],
    ["aten.relu.default", "TIMM/a", RELU],
    ["aten.relu.default", "Other/é", RELU],
]
EXPECTED = [("aten.add.Tensor", ADD, {"TIMM/a": 1}), ("aten.relu.default", RELU, {"TIMM/a": 1, "Other/é": 1})]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in NAMES}


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def parquet(columns):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), data)
    return data.getvalue()


def summary(traces):
    assert traces.problems == []
    return [(case.op, case.args, case.models) for case in traces.cases]


def problems(traces):
    return [(int(problem.origin.rpartition(":")[2]), problem.cause) for problem in traces.problems]


CSV = table([NAMES, *ROWS])
HEADING = (
    "operator name\nstringclasses 9\nvalues | used in model\nstringclasses 2\nvalues | args\nstringlengths 19\n1.2k\n"
)
VIEWER = HEADING + "|\n|---|---|---|\n" + "".join(f"{cell}\n|\n" for row in ROWS for cell in row) + "Next page\n"
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
LOG = f"Operator: aten.add.Tensor\ncnt: 12, {ADD}\nOperator: aten.relu.default\ncnt: 3, {RELU}\ncnt: 4, {RELU}\n"
PROG = "Program: one\nx = T([3], f32)\nr = aten.gelu.default(x, approximate='tanh')\nreturn r\n"
TABLES = {
    "csv": CSV,
    "tsv": table([NAMES, *ROWS], delimiter="\t"),
    "semicolons": "sep=;\n" + table([NAMES, *ROWS], delimiter=";"),
    "title-like-a-call": "ops.csv (copy)\n" + CSV,
    "all-quoted": table([NAMES, *ROWS], quoting=csv.QUOTE_ALL),
    "unquoted": CSV.replace('"', ""),
    "title-and-blank-rows": table([["Format: one call a row", "", ""], [], NAMES, ["", "", ""], *ROWS, ["", "", ""]]),
    "other-order": table([["", row[2], row[0], row[1], "note"] for row in [["Op_Name", " Model ", "ARGS"], *ROWS]]),
    "joined": table([NAMES, ROWS[0]]) + "\ufeff" + table([NAMES[::-1], ROWS[1][::-1], ROWS[2][::-1]]),
    "line-break-in-a-cell": CSV.replace("f16), T", "f16),\nT"),
    "json": json.dumps(RECORDS, indent=2),
    "json-lines": JSON_LINES,
    "json-columns": json.dumps(COLUMNS),
    "json-pandas": json.dumps({name: dict(enumerate(column)) for name, column in COLUMNS.items()}),
    "json-split": json.dumps({"columns": NAMES, "data": ROWS}),
    "json-hub": json.dumps({"features": [], "rows": [{"row_idx": 0, "row": record} for record in RECORDS]}),
    "viewer": VIEWER,
    "viewer-without-bars": VIEWER.replace("\n|\n", "\n"),
    "viewer-with-stray-heading": VIEWER.replace("values | used", "Sort\nvalues | used"),
    "viewer-without-heading": "".join("\t".join(row) + "\n" for row in ROWS),
    "markdown": "".join(f"| {' | '.join(row)} |\n" for row in [NAMES, ["---"] * 3, *ROWS]),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-without-bom": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r"),
    "padded": lambda text: "\n\n" + text.replace("\n", "  \n\n").rstrip(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "word-processor": lambda text: text.replace("'", "\u2019").replace('"', "\u201d").replace(", ", ",\xa0"),
    "fenced": lambda text: f"```text\n{text}\n```\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_the_same_cases(read, name):
    assert summary(read(TABLES[name])) == EXPECTED


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(read, pack):
    assert summary(read(pack(parquet(COLUMNS)))) == EXPECTED


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them(read, saved):
    for text in (CSV, TABLES["tsv"], TABLES["json"], JSON_LINES, VIEWER, LOG, PROG):
        clean, found = read(text), read(SAVED[saved](text))
        assert found.problems == []
        assert [(case.id, case.models) for case in found.cases] == [(case.id, case.models) for case in clean.cases]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("model", ["m", "modèle", "Größe", "señor\u2019s \u201cnet\u201d", "naïve \u2013 ½ €"])
@pytest.mark.parametrize("rows_before", [0, 400])
def test_text_keeps_its_characters(encoding, model, rows_before):
    row = f'aten.add.Tensor,"{ADD}",'
    for end in ("", "\n"):
        text = "op,args,model\n" + f"{row}m\n" * rows_before + row + model + end
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("model", ["\u2192", "ab\u578bee", "N\u044c"])
def test_valid_utf8_is_never_taken_for_another_encoding(model):
    text = "op,args,model\n" + f'aten.add.Tensor,"{ADD}",{model}\n' * 3
    assert decode(text.encode()) == text


@pytest.mark.parametrize(("before", "after"), [(b"", b"# \x81\n"), (b"\xef\xbb\xbf", b"# caf\xe9\n")])
def test_a_stray_byte_in_a_comment_does_no_harm(read, before, after):
    assert summary(read(before + CSV.encode("cp1252") + after)) == EXPECTED


def test_logs_keep_counts(read):
    traces = read(LOG, "net_training.txt")
    assert summary(traces) == [("aten.add.Tensor", ADD, {"net": 12}), ("aten.relu.default", RELU, {"net": 7})]
    assert [case.rows for case in traces.cases] == [1, 2]


@pytest.mark.parametrize("form", ["csv", "parquet", "json", "viewer"])
def test_a_count_of_zero_marks_a_synthetic_row(read, form):
    columns = {"uuid": ["a1", "b2"], "op_name": ["aten.add.Tensor", "aten.relu"], "args": [ADD, RELU], "count": [0, 5]}
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    viewer = "".join(f"{cell}\n|\n" for row in rows for cell in row)
    traces = read(
        {"csv": table(rows), "parquet": parquet(columns), "json": json.dumps(columns), "viewer": viewer}[form]
    )
    assert [(case.synthetic, case.count, case.models) for case in traces.cases] == [(True, 0, {}), (False, 5, {})]


@pytest.mark.parametrize(("cell", "count"), [("", 1), ("12.0", 12), ("1,200", 1200), ("1 200", 1200), ("1.2E+01", 12)])
def test_counts_as_spreadsheets_write_them(read, cell, count):
    assert read(table([["op_name", "args", "count"], ["aten.relu", RELU, cell]])).cases[0].count == count


@pytest.mark.parametrize("cell", ["1.000", "2.5", "-1", "many"])
def test_doubtful_counts_are_refused(read, cell):
    traces = read(table([["op_name", "args", "count"], ["aten.relu", RELU, cell]]))
    assert problems(traces) == [(2, f"the count {cell!r} is not a plain whole number, 0 or more")]


@pytest.mark.parametrize(
    ("text", "expected", "rows"),
    [
        (CSV.replace("[7], f16", "[7], f17"), {3: "unknown dtype", 4: "unknown dtype"}, 1),
        (CSV.replace('-0.5})"', ""), {2: "not closed"}, 2),
        (CSV.replace("aten.add.Tensor", ""), {2: "no operator name"}, 2),
        (CSV.replace("aten.add.Tensor", "aten.from_file"), {2: "touches files"}, 2),
        (table([ROWS[0], NAMES, *ROWS]), {1: "before the header"}, 3),
        (CSV + "x" * MAX_LINE + "x\n", {5: "the limit is"}, 3),
        (TABLES["json"].replace("-0.5", "-"), {3: "not a number"}, 2),
        (json.dumps([{**RECORDS[0], "args": [1]}, 3, RECORDS[1]]), {1: "must be text", 2: "must be an object"}, 1),
        (JSON_LINES[:-20], {3: "invalid JSON"}, 2),
        (JSON_LINES[20:], {1: "invalid JSON"}, 2),
        (JSON_LINES + "[" * 100_000, {4: "nests too deeply"}, 3),
        (VIEWER.replace(ADD, ""), {10: "has no args"}, 2),
        (VIEWER.replace(ADD, ADD[:30] + "..."), {14: "unexpected 'f1...'"}, 2),
        (VIEWER.replace("aten.add.Tensor", "prims.add"), {14: "not an ATen operator"}, 2),
        (VIEWER.replace("aten.relu.default", "", 1), {20: "no operator name"}, 2),
        (LOG.replace("Operator: aten.relu", "Opera"), {3: "expected an", 4: "no 'Operator:'", 5: "no 'Operator:'"}, 1),
        (LOG.replace("cnt: 3,", "3,"), {4: "expected an"}, 2),
        (LOG.replace("cnt: 3,", "cnt:"), {4: "a call is written"}, 2),
        (PROG + PROG.replace("(x,", "(y,"), {7: "unknown name"}, 1),
        (parquet({**COLUMNS, "args": [ADD, None, RELU]}), {2: "no args"}, 2),
    ],
    ids=lambda value: "" if isinstance(value, str | bytes) else None,
)
def test_every_bad_row_is_listed_and_the_others_are_kept(read, text, expected, rows):
    traces = read(text)
    assert [line for line, _ in problems(traces)] == list(expected)
    assert all(expected[line] in cause for line, cause in problems(traces)), traces.problems
    assert sum(case.rows for case in traces.cases) == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("\n# only a comment\n", "empty"),
        (table([NAMES]), "no rows"),
        ("[]", "no rows"),
        ("Dear reader,\nhello.\n", "not recognised"),
        ("op_name,count\naten.relu,1\n", "lacks the columns"),
        ("op_name,operator name,args\n", "columns 1 and 2"),
        (TABLES["json"][:-40], r"line \d+: invalid JSON"),
        ('{"version": 3}', "no list of rows"),
        (parquet({"name": ["a"]}), "lacks the columns.*'name'"),
        (parquet(COLUMNS)[:-30], "Parquet data is damaged"),
        (gzip.compress(CSV.encode())[:-12], "gzip data is damaged"),
        (CSV.encode("utf-16")[:-1], "UTF-16 text is damaged"),
        (b"PK\x03\x04....", "save it as CSV"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"\x7fELF\x02\x01\x00\x00\x00", "NUL byte"),
        ("(" * (MAX_LINE + 1), "the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_an_unreadable_file_is_named_with_its_cause(read, text, cause):
    with pytest.raises(UsageError, match=f"cannot read .*sample: .*{cause}"):
        read(text)


@pytest.mark.parametrize("unit", [" ", "a", "a.", "(", '"', "'\\", "a,", "| ", "x = ", "{ ", "cnt:", "- "])
def test_long_lines_of_nonsense_are_refused(read, unit):
    """At this length, quadratic work in any reader would stall the suite."""
    line = "((" + unit * (100_000 // len(unit)) + "?\n"
    for text in (CSV, JSON_LINES, VIEWER, LOG, PROG):
        assert read(text + line).problems
    with pytest.raises(UsageError):
        read(line[2:] + line[2:] if unit == "a" else "a" + line[2:].replace("cnt", "c"))


@pytest.mark.parametrize(
    "data",
    [
        b"#" * 60_000,
        gzip.compress(b"#" * 5_000_000),
        parquet({"op_name": ["aten.relu"] * 999, "args": ["#" * 999] * 999}),
    ],
    ids=["plain", "gzip", "parquet-dictionary"],
)
def test_content_is_bounded_however_well_it_compresses(read, monkeypatch, data):
    monkeypatch.setattr(content, "MAX_FILE_BYTES", 50_000)
    with pytest.raises(UsageError, match="larger than the limit of 50,000 bytes"):
        read(data)
