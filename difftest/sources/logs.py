"""PyTorch's operator logs: an `Operator:` line, then a `cnt:` line for each distinct call."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from difftest.program import ParseError
from difftest.program.literals import quote
from difftest.sources.columns import parse_count
from difftest.sources.entries import COMMENTED_OUT, Entry, Row, holds_args

_SUITES = {"hf_train": "HuggingFace", "timm_train": "TIMM", "torchbench_train": "TorchBench"}
_OPERATOR = re.compile(r"operator\s*+:(.*)", re.IGNORECASE)
_CALL = re.compile(r"cnt\s*+:([^(]*+)(.*)", re.IGNORECASE)
_NO_OPERATOR = ParseError("no 'Operator:' line says which operator this calls")
_FILE_ENDING = re.compile(r"(?:_training)?(?:\.txt|\.log)?(?:\.gz)?$", re.IGNORECASE)


def model_name(path: PurePath, below: PurePath) -> str:
    """The model that a log records. `below` is the file's folder, relative to the one that the user named."""
    name = _FILE_ENDING.sub("", path.name, count=1) or path.name
    suite = _SUITES.get(path.parent.name)
    return f"{suite}/{name}" if suite else (below / name).as_posix()


def is_log_line(line: str) -> bool:
    if operator := _OPERATOR.fullmatch(line):
        return re.fullmatch(r"\w++(?:(?:\.|::)\w++)++", operator[1].strip()) is not None
    return _CALL.fullmatch(line) is not None


def read_log(lines: list[str], model: str | None) -> Iterator[Entry]:
    models = () if model is None else (model,)
    op: str | ParseError = _NO_OPERATOR
    started = False
    for number, raw in enumerate(lines, 1):
        line = raw.strip()
        if call := _CALL.fullmatch(line):
            started = True
            yield number, _row(op, call[1].strip().removesuffix(","), call[2], models)
        elif operator := _OPERATOR.fullmatch(line):
            op, started = operator[1].strip(), True
        elif line.startswith("#"):
            comment = line.lstrip("# \t")
            if _OPERATOR.match(comment) and is_log_line(comment.partition("#")[0].strip()):
                op = ParseError(
                    f"the 'Operator:' line above it, line {number}, is a comment, so its operator is in doubt: "
                    "restore that line, or comment this one out too"
                )
            elif holds_args(comment):
                yield number, COMMENTED_OUT
        elif line and (started or "((" in line):
            if "((" not in line:
                op = _NO_OPERATOR  # this may be a damaged 'Operator:' line, so what follows cannot go to the one before
            yield number, ParseError(f"expected an 'Operator:' or 'cnt:' line but found {quote(line)}")


def _row(op: str | ParseError, count: str, args: str, models: tuple[str, ...]) -> Row | ParseError:
    if isinstance(op, ParseError):
        return op
    if not count or not args:
        return ParseError("a call is written 'cnt: COUNT, ((argument, ...), {...})'")
    try:
        return Row(op, args, models, parse_count(count))
    except ParseError as error:
        return ParseError(error.cause)
