"""Trace rows and `.prog` text, to programs."""

import keyword
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from difftest.program.literals import (
    CONSTANTS,
    MAX_LINE,
    STRING,
    ParseError,
    Reader,
    checked_name,
    quote,
    unknown_dtype,
)
from difftest.program.model import (
    AUTOCAST_DTYPES,
    DTYPES,
    MODES,
    Call,
    Changes,
    Mode,
    Program,
    Ref,
    Scalar,
    Symbol,
    TensorSpec,
    map_leaves,
)
from difftest.program.operators import operator_name

FORMAT_VERSIONS = ("1", "2", "3", "4")

_HEADER = re.compile(r"(program|format)\s*:(.*)", re.IGNORECASE)
_STRING_OR_COMMENT = re.compile(rf"({STRING})|#.*")
_STRING = re.compile(STRING)
_NUMBER = re.compile(r"[-+.\d]|(True|False|inf|nan|complex)$")
_LIKE_A_DTYPE = re.compile(r"(?:b?f|[iuc])(?:4|8|16|32|64|128)\w*")
# A name may hold a '#', as 'issue #123' does. A comment's stands alone.
_COMMENT_AFTER_NAME = re.compile(r"\s#++(?:\s|$)")
_NUMBERS = (bool, int, float, complex)
MAX_CALLS = 64


def parse_row(op: str, args: str, kwargs: str = "") -> Program:
    """A row of the dataset: an operator and `((arguments), {keywords})`. `kwargs` holds further keywords."""
    name = operator_name(op.strip())
    pair = _with_keywords(_value(args), _value(kwargs)) if kwargs else _value(args)
    if not _is_pair(pair):
        raise ParseError("args must have the form ((argument, ...), {'keyword': value, ...})")
    inputs: list[tuple[str, TensorSpec]] = []

    def hoist(leaf: Any) -> Any:
        kind = type(leaf)
        if kind is TensorSpec:
            if leaf.shares:
                raise ParseError("a row's tensors have no names to share memory by: write it as a program")
            inputs.append((f"x{len(inputs)}", leaf))
            return Ref(inputs[-1][0])
        if kind is Ref:
            if leaf.name in DTYPES:
                return Symbol(leaf.name)
            is_dtype = _LIKE_A_DTYPE.fullmatch(leaf.name)
            raise unknown_dtype(leaf.name) if is_dtype else ParseError(f"unknown name {quote(leaf.name)}")
        if kind is dict:
            raise ParseError("an argument cannot be a dict")
        return leaf

    call = Call(name, pair[0], tuple(pair[1].items()), "r").map_leaves(hoist)
    return Program(tuple(inputs), (call,), ("r",))


def _value(text: str) -> Any:
    reader = Reader(text)
    value = reader.value()
    reader.finish()
    return value


def _is_pair(value: Any) -> bool:
    return type(value) is tuple and [type(part) for part in value] == [tuple, dict]


def _with_keywords(args: Any, more: Any) -> tuple[Any, dict[str, Any]]:
    """Beside keywords of their own, the args may be the positional ones alone."""
    if type(more) is not dict:
        raise ParseError("kwargs must have the form {'keyword': value, ...}")
    positional, keywords = args if _is_pair(args) else (args, {})
    for key in keywords:
        if key in more and repr(more[key]) != repr(keywords[key]):
            raise ParseError(f"the argument {quote(key)} has one value in args and another in kwargs")
    return positional, keywords | more


def parse_program(text: str) -> Program:
    """The one program in `text`; its `Program:` line is optional."""
    found = [program for _, program in parse_programs(text)]
    for program in found:
        if isinstance(program, ParseError):
            raise program
    if len(found) != 1 or isinstance(found[0], ParseError):
        raise ParseError(f"expected one program but found {len(found)}")
    return found[0]


def parse_programs(text: str) -> Iterator[tuple[int, Program | ParseError]]:
    """Each program with its first line, or its first error with that error's line. A bad one hides no other."""
    name: str | None = None
    start = 0
    body: list[tuple[int, str]] = []
    for position, (line, statement) in enumerate(_statements(text)):
        header = _HEADER.fullmatch(statement)
        if header is None:
            start = start or line
            body.append((line, statement))
        elif header[1].lower() == "program":
            if start:
                yield _build(name, start, body)
            name, start, body = header[2].strip() or None, line, []
        elif position:
            yield line, ParseError("'Format:' must be the first line", line)
        elif header[2].strip() not in FORMAT_VERSIONS:
            cause = f"unknown format {quote(header[2].strip())}: this difftest reads 1 to {FORMAT_VERSIONS[-1]}"
            yield line, ParseError(cause, line)
            return
    if start:
        yield _build(name, start, body)


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Statements without their comments. One goes on over several lines while a bracket is open."""
    parts: list[str] = []
    start = depth = 0
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        line = raw.strip()
        if header := _HEADER.match(line):
            if parts:
                yield start, " ".join(parts)
            parts, depth = [], 0
            yield (
                number,
                re.split(_COMMENT_AFTER_NAME if header[1].lower() == "program" else r"\s#", line, maxsplit=1)[0],
            )
            continue
        if len(line) <= MAX_LINE:  # a longer one is refused when it is read
            line = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", line).strip()
            bare = _STRING.sub("", line)
            depth += sum(map(bare.count, "([{")) - sum(map(bare.count, ")]}"))
        if line:
            start = start if parts else number
            parts.append(line)
        if parts and depth <= 0:
            yield start, " ".join(parts)
            parts, depth = [], 0
    if parts:
        yield start, " ".join(parts)


def _build(name: str | None, start: int, body: list[tuple[int, str]]) -> tuple[int, Program | ParseError]:
    builder, line = _Builder(), start
    try:
        checked_name("program", name or "")
        for line, statement in body:  # noqa: B007
            builder.add(Reader(statement))
    except ParseError as error:
        return line, ParseError(error.cause, line)
    if not builder.calls:
        return start, ParseError("the program calls no operator", start)
    if builder.outputs is None:
        return start, ParseError("the program has no 'return' line", start)
    numbers, later = tuple(builder.numbers.items()), tuple(builder.later)
    inputs, calls, mode = tuple(builder.inputs), tuple(builder.calls), builder.mode or "eval"
    return start, Program(inputs, calls, builder.outputs, name, numbers, later, mode, builder.autocast)


class _Builder:
    """Collects one program. A name that is bound again gets a new one, so that each is bound once."""

    def __init__(self) -> None:
        self.inputs: list[tuple[str, TensorSpec]] = []
        self.calls: list[Call] = []
        self.outputs: tuple[str, ...] | None = None
        self.numbers: dict[str, Scalar] = {}
        self.later: list[Changes] = []
        self.mode: Mode | None = None
        self.autocast: str | None = None
        self._current: dict[str, str] = {}
        self._taken: set[str] = set()
        self._symbols: set[str] = set()

    def add(self, reader: Reader) -> None:
        label = reader.peek().lower() if reader.peek(1) == ":" else None
        labelled = {"mode": self._mode, "autocast": self._autocast, "call": self._later_call}
        if label in labelled:
            reader.take()
            reader.expect(":")
            labelled[label](reader)
        elif self.outputs is not None:
            raise ParseError("a statement follows 'return': start the next program with a 'Program: NAME' line")
        elif reader.accept("return"):
            self.outputs = tuple(self._bound(name) for name in _names(reader)[0])
            if number := next((name for name in self.outputs if name in self.numbers), None):
                raise ParseError(f"{quote(number)} is a number that the program is given, and cannot be returned")
        else:
            self._statement(reader)
        reader.finish()

    def _mode(self, reader: Reader) -> None:
        word = reader.peek()
        mode = next((mode for mode in MODES if mode == word.lower()), None)
        if mode is None:
            raise ParseError(f"the mode is {' or '.join(MODES)}, not {quote(word)}")
        if self.mode not in (None, mode):
            raise ParseError(f"the program's mode is already {self.mode}")
        reader.take()
        self.mode = mode

    def _autocast(self, reader: Reader) -> None:
        dtype = reader.peek().lower()
        if dtype not in AUTOCAST_DTYPES:
            raise ParseError(f"autocast is to {' or '.join(AUTOCAST_DTYPES)}, not {quote(reader.peek())}")
        if self.autocast not in (None, dtype):
            raise ParseError(f"the program already runs under autocast to {self.autocast}")
        reader.take()
        self.autocast = dtype

    def _later_call(self, reader: Reader) -> None:
        if self.outputs is None:
            raise ParseError("a 'Call:' line follows 'return'")
        if len(self.later) + 1 >= MAX_CALLS:
            raise ParseError(f"the program is called more often than the limit of {MAX_CALLS}")
        changes: dict[str, Any] = {}
        while reader.peek():
            name = reader.take()
            reader.expect("=")
            if name in changes:
                raise ParseError(f"the argument {quote(name)} is given twice")
            changes[name] = self._changed(name, reader.value())
            if not reader.accept(","):
                break
        specs = {name: changes.get(name, spec) for name, spec in self.inputs}
        _check_sharing(specs)
        self.later.append(tuple((name, changes[name]) for name in (*specs, *self.numbers) if name in changes))

    def _changed(self, name: str, value: Any) -> TensorSpec | Scalar:
        if name in self.numbers:
            if type(value) not in _NUMBERS:
                raise ParseError(f"{quote(name)} is a number in every call")
            number: Scalar = value
            return number
        first = dict(self.inputs).get(name)
        if first is None:
            raise ParseError(f"{quote(name)} is not one of the program's inputs or numbers")
        if not isinstance(value, TensorSpec) or value.dtype != first.dtype:
            raise ParseError(f"{quote(name)} is a tensor of {first.dtype} in every call")
        if first.constant or value.constant:
            raise ParseError(f"a constant is the same in every call, so {quote(name)} cannot be one")
        if value.data is not None:
            raise ParseError("only a program's first call takes stored data")
        if value.grad and not first.grad:
            raise ParseError(f"give grad=True where {quote(name)} is declared: it holds for every call")
        return replace(value, grad=False)

    def _declare(self, name: str, spec: TensorSpec) -> str:
        if spec.shares and self._current.get(spec.shares) in dict(self.inputs):  # it may have been declared again
            spec = replace(spec, shares=self._current[spec.shares])
        self.inputs.append((self._bind(name), spec))
        if spec.shares:
            _check_sharing(dict(self.inputs))
        return self.inputs[-1][0]

    def _statement(self, reader: Reader) -> None:
        names: tuple[str, ...] = ()
        unpack = False
        if reader.peek() == "(" or reader.peek(1) in ("=", ","):
            names, unpack = _names(reader)
            reader.expect("=")
        if reader.peek() == "T" or reader.peek().startswith("T("):
            spec = reader.value()
            if len(names) != 1 or unpack or not isinstance(spec, TensorSpec):
                raise ParseError("an input is declared as NAME = T(shape, dtype)")
            self._declare(names[0], spec)
            return
        if len(names) == 1 and not unpack and _NUMBER.match(reader.peek()):
            self.numbers[self._bind(names[0])] = reader.value()
            return
        op = operator_name(reader.take())
        reader.expect("(")
        args, kwargs = reader.arguments()
        args = map_leaves(args, self._resolve)
        keywords = tuple((key, map_leaves(value, self._resolve)) for key, value in kwargs.items())
        bound = tuple(self._bind(name) for name in names)
        self.calls.append(Call(op, args, keywords, bound if unpack else next(iter(bound), None)))

    def _bind(self, name: str) -> str:
        if name in CONSTANTS or name in ("T", "aten", "torch", *self._symbols) or keyword.iskeyword(name):
            raise ParseError(f"{quote(name)} is reserved and cannot name a tensor")
        unique = name
        while unique in self._taken:
            unique = f"{unique}_{len(self._taken)}"
        self._taken.add(checked_name("variable", unique))
        self._current[name] = unique
        return unique

    def _resolve(self, leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return Ref(self._declare(f"_input{len(self.inputs)}", leaf))
        if isinstance(leaf, dict):
            raise ParseError("an argument cannot be a dict")
        if isinstance(leaf, Ref):
            is_dtype = leaf.name in DTYPES and leaf.name not in self._current
            leaf = Symbol(leaf.name) if is_dtype else Ref(self._bound(leaf.name))
        if isinstance(leaf, Symbol):
            if leaf.name in self._current:
                raise ParseError(f"{quote(leaf.name)} names both a dtype and a value: rename the value")
            self._symbols.add(leaf.name)
        return leaf

    def _bound(self, name: str) -> str:
        if name not in self._current:
            raise ParseError(f"unknown name {quote(name)}")
        return self._current[name]


def _check_sharing(specs: Mapping[str, TensorSpec]) -> None:
    earlier: dict[str, TensorSpec] = {}
    for name, spec in specs.items():
        if spec.shares is not None:
            owner = earlier.get(spec.shares)
            if owner is None or owner.shares or owner.constant or owner.dtype != spec.dtype:
                raise ParseError(
                    f"{quote(name)} cannot share the memory of {quote(spec.shares)}: that must be an earlier input "
                    f"of {spec.dtype}, which has its own memory and is no constant"
                )
        earlier[name] = spec


def _names(reader: Reader) -> tuple[tuple[str, ...], bool]:
    """Names separated by commas, and whether they form a tuple."""
    wrapped = reader.accept("(")
    names = []
    comma = False
    while reader.peek().isidentifier():
        names.append(reader.take())
        if not reader.accept(","):
            break
        comma = True
    if wrapped:
        reader.expect(")")
    return tuple(names), comma
