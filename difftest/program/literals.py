"""A parser for the values in rows and programs. It builds data only: nothing is ever evaluated."""

import ast
import functools
import math
import re
import warnings
from typing import Any

from difftest.program.model import DTYPES, INT_RANGES, Ref, Stored, Symbol, TensorSpec
from difftest.program.nans import DIGITS, nan_of

MAX_LINE = 1_000_000  # characters; the dataset's longest row has about 5,000
MAX_NAME = 256
MAX_NESTING = 16
MAX_RANK = 32
MAX_TENSOR_BYTES = 2**40


class ParseError(ValueError):
    """Text that is no valid row or program. `line` counts from 1, and is None for a lone row."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.cause = cause
        self.line = line


_DTYPE_ALIASES = {
    "half": "f16",
    "float": "f32",
    "double": "f64",
    "chalf": "c32",
    "cfloat": "c64",
    "cdouble": "c128",
    "short": "i16",
    "int": "i32",
    "long": "i64",
}
_LAYOUTS = ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
CONSTANTS: dict[str, Any] = {
    "None": None,
    "True": True,
    "False": False,
    "inf": math.inf,
    "nan": math.nan,
    # Earlier formats may use a later dtype's name for a tensor, so such a name is read as a `Ref` first.
    **{name: Symbol(name) for name, dtype in DTYPES.items() if dtype.since == 1},
    **{f"torch.{dtype.torch_name}": Symbol(name) for name, dtype in DTYPES.items()},
    **{f"torch.{alias}": Symbol(name) for alias, name in _DTYPE_ALIASES.items()},
    **{f"torch.{name}": Symbol(f"torch.{name}") for name in _LAYOUTS + _MEMORY_FORMATS},
}
# It has no infinity, and releases of torch differ in what they make of a number that rounds to more than 448.
_LARGEST_E4M3 = 464

# The closing quote is optional: otherwise the search would scan to the end again from each later quote.
STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_CLOSED_STRING = re.compile(STRING.replace("'?", "'").replace('"?', '"'))
_NUMBER = r"(?:\d[\d_]*+\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?j?"
# How Python prints an object that has no literal.
_OBJECT = r"<[\w.]{1,200}+ object at 0x[\da-fA-F]{1,16}+>"
_PAYLOAD = re.compile(rf"([-+]?)nan\(0x(?!0*\))([\da-fA-F]{{1,{DIGITS}}})\)")
_PLAIN = rf"{_NUMBER}|nan\([^()]{{0,40}}+\)|[^\W\d][\w.]*+|{STRING}|{_OBJECT}|\S"
_PLAIN_TOKEN = re.compile(_PLAIN)
# Rows repeat the same tensors and lists of sizes, so each of these is one token, parsed once and then looked up.
_TOKEN = re.compile(
    rf"T\(\[[\d, ]{{0,200}}+\], \w++(?:, stride=\([\d, ]{{0,200}}+\))?\)|\[[-\d, ]{{0,200}}+\]|{_PLAIN}"
)
# The usual spellings of those tokens, which need no parser.
_INTEGERS = r"-?\d{1,18}+(?:, -?\d{1,18}+)*+"
_PLAIN_SIZES = re.compile(rf"\[{_INTEGERS}\]")
_PLAIN_TENSOR = re.compile(rf"T\((\[{_INTEGERS}\]), (\w++)(?:, stride=\((\d++, {_INTEGERS})\))?\)")
_END = ""
_NOT_AN_ATOM = object()


def quote(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")


def line_too_long(text: str) -> ParseError:
    return ParseError(f"the line has {len(text):,} characters; the limit is {MAX_LINE:,}")


def checked_name(what: str, name: str) -> str:
    if len(name) > MAX_NAME:
        raise ParseError(f"the {what}'s name {quote(name)} has {len(name):,} characters; the limit is {MAX_NAME}")
    return name


def unknown_dtype(name: str | None) -> ParseError:
    return ParseError(f"unknown dtype{f' {quote(name)}' if name else ''}; the dtypes are {' '.join(DTYPES)}")


class Reader:
    """A cursor over one statement's tokens. Lists and tuples both come back as tuples."""

    def __init__(self, text: str, token: re.Pattern[str] = _TOKEN) -> None:
        if len(text) > MAX_LINE:
            raise line_too_long(text)
        self._tokens = [*token.findall(text), _END, _END]
        self._at = 0
        self._in_values = False

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead]

    def take(self) -> str:
        token = self._tokens[self._at]
        if token == _END:
            raise ParseError("the text ends too early: is a bracket left open, or the line cut short?")
        self._at += 1
        return token

    def accept(self, token: str) -> bool:
        found = self._tokens[self._at] == token
        self._at += found
        return found

    def expect(self, token: str) -> None:
        found = self.take()
        if found != token:
            raise ParseError(f"expected {token!r} but found {quote(found)}")

    def finish(self) -> None:
        if self.peek() != _END:
            raise ParseError(f"unexpected {quote(self.peek())} after the end of the statement")

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ParseError(f"brackets nest deeper than the limit of {MAX_NESTING}")
        token = self.take()
        if token in CONSTANTS:
            return CONSTANTS[token]
        if token == "(":
            items = self._items(")", depth)
            return items[0] if len(items) == 1 and self._tokens[self._at - 2] != "," else items
        if token == "[":
            return self._items("]", depth)
        if token == "{":
            return self._mapping(depth)
        first = token[0]
        if first == "[" or token.startswith("T("):
            return _compound(token)
        if first.isdigit() or first in "+-." or token.startswith("nan("):
            return self._number(token)
        if first in "'\"":
            return _string(token)
        if token.startswith(("<torch._C.Generator ", "<torch.Generator ")):  # a replay has a generator of its own
            return None
        if self.accept("("):
            return _construct(token, *self.arguments(depth))
        if token.isidentifier():
            return Ref(token)
        if token.startswith("torch."):
            raise ParseError(f"{quote(token)} is not a supported dtype, layout or memory format")
        raise ParseError(f"unexpected {quote(token)}")

    def arguments(self, depth: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments, through the closing parenthesis."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        while not self.accept(")"):
            if self.peek(1) == "=" and self.peek().isidentifier():
                key = self.take()
                self.take()
                self._in_values = key == "values" and self.peek() in ("[", "(")
                _add(kwargs, key, self.value(depth + 1))
                self._in_values = False
            elif kwargs and self.peek() != _END:
                raise ParseError("a positional argument follows a keyword argument")
            else:
                args.append(self.value(depth + 1))
            self._separator(")")
        return tuple(args), kwargs

    def _separator(self, closer: str) -> None:
        if not self.accept(",") and self.peek() != closer:
            raise ParseError(f"expected ',' or {closer!r} but found {quote(self.take())}")

    def _items(self, closer: str, depth: int) -> tuple[Any, ...]:
        items = []
        tokens = self._tokens
        while (token := tokens[self._at]) != closer:
            # Most of a trace is one-token items before a comma, so those skip the general path.
            if tokens[self._at + 1] == "," and depth < MAX_NESTING and (item := _atom(token)) is not _NOT_AN_ATOM:
                items.append(item)
                self._at += 2
            else:
                items.append(self.value(depth + 1))
                self._separator(closer)
        self._at += 1
        return tuple(items)

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not self.accept("}"):
            key = self.value(depth + 1)
            if not isinstance(key, str) or not key.isidentifier():
                raise ParseError("a keyword argument's name must be a quoted identifier")
            self.expect(":")
            _add(mapping, key, self.value(depth + 1))
            self._separator("}")
        return mapping

    def _number(self, token: str) -> int | float | complex:
        text = token + self.take() if token in "+-" else token
        if "nan(" in text:
            return self._payload(text)
        number = _signed(text)
        if self.peek() in ("+", "-") and self.peek(1).endswith("j"):
            return complex(number.real, _signed(self.take() + self.take()).imag)
        return number

    def _payload(self, text: str) -> float:
        if not self._in_values:
            raise ParseError("only a tensor's values may give a NaN a payload")
        if not (found := _PAYLOAD.fullmatch(text)):
            raise ParseError(f"{quote(text)} is no NaN: write nan(0x...) with 1 to {DIGITS} hex digits, not all zero")
        return -nan_of(found[2]) if found[1] == "-" else nan_of(found[2])


def _add(mapping: dict[str, Any], key: str, value: Any) -> None:
    if key in mapping:
        raise ParseError(f"the argument {quote(key)} is given twice")
    mapping[key] = value


def _signed(text: str) -> int | float | complex:
    try:
        if text.endswith("j"):
            return complex(text)
        if not text.lstrip("+-").replace("_", "").isdigit():
            return float(text)
        number = int(text) if len(text) < 40 else 2**64
    except ValueError:
        raise ParseError(f"{quote(text)} is not a number") from None
    if not -(2**63) <= number < 2**64:
        raise ParseError(f"the integer {quote(text)} does not fit in 64 bits")
    return number


def _string(token: str) -> str:
    if not _CLOSED_STRING.fullmatch(token):
        raise ParseError("a string is not closed")
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(token))  # one string token, so this only decodes its escapes
    except (SyntaxError, ValueError):
        raise ParseError(f"bad escape in the string {quote(token)}") from None


@functools.lru_cache(maxsize=2**15)
def _compound(token: str) -> Any:
    if _PLAIN_SIZES.fullmatch(token):
        return tuple(map(int, token[1:-1].split(",")))
    if (tensor := _PLAIN_TENSOR.fullmatch(token)) and tensor[2] in DTYPES:
        stride = tensor[3] and _compound(f"[{tensor[3]}]")
        return _tensor((_compound(tensor[1]), Symbol(tensor[2]), stride), {})
    return Reader(token, _PLAIN_TOKEN).value()


@functools.lru_cache(maxsize=2**15)
def _atom(token: str) -> Any:
    """The value of a token that is a whole constant, number, list of integers or tensor."""
    if token in CONSTANTS:
        return CONSTANTS[token]
    if token[:1].isdigit():
        return _signed(token)
    if len(token) > 1 and token.startswith(("[", "T(")):
        return _compound(token)
    return _NOT_AN_ATOM


def _construct(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "T":
        return _tensor(args, kwargs)
    if name == "complex" and len(args) == 2 and not kwargs and all(type(part) in (int, float) for part in args):
        return complex(*args)
    if name == "torch.device" and len(args) == 1 and not kwargs and isinstance(args[0], str):
        return args[0]
    raise ParseError(f"{quote(name + '(...)')} is not a value: arguments are tensors, names and constants")


def _sizes(what: str, value: Any) -> tuple[int, ...]:
    if type(value) is not tuple or any(type(n) is not int or not 0 <= n < 2**63 for n in value):
        raise ParseError(f"a tensor's {what} must be a list of integers, none negative")
    return value


def _tensor(args: tuple[Any, ...], fields: dict[str, Any]) -> TensorSpec:
    names = ("shape", "dtype", "stride", "offset", "values", "data", "file", "grad", "constant", "shares")
    for key, value in zip(names[:3], args, strict=False):
        _add(fields, key, value)
    if len(args) > 3 or not {"shape", "dtype"} <= fields.keys() <= set(names):
        raise ParseError("a tensor is written T(shape, dtype, stride=..., offset=..., values=...)")
    shape = _sizes("shape", fields["shape"])
    if len(shape) > MAX_RANK:
        raise ParseError(f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
    dtype = fields["dtype"]
    if not isinstance(dtype, Ref | Symbol) or dtype.name not in DTYPES:
        raise unknown_dtype(dtype.name if isinstance(dtype, Ref | Symbol) else None)
    stride = None if fields.get("stride") is None else _sizes("stride", fields["stride"])
    if stride is not None and len(stride) != len(shape):
        raise ParseError(f"a tensor has {len(shape)} sizes but {len(stride)} strides")
    offset = fields.get("offset", 0)
    if type(offset) is not int or offset < 0:
        raise ParseError("a tensor's offset must be an integer, not negative")
    spec = TensorSpec(shape, dtype.name, stride, offset, fields.get("values"), _stored(fields), *_roles(fields))
    if spec.grad and DTYPES[spec.dtype].kind not in ("float", "complex"):
        raise ParseError(f"a tensor of {spec.dtype} has no gradient")
    if spec.nbytes > MAX_TENSOR_BYTES:
        raise ParseError(f"a tensor needs {spec.nbytes:,} bytes; the limit is {MAX_TENSOR_BYTES:,}")
    if spec.values is not None:
        _check_values(spec, spec.values)
    return spec


def _roles(fields: dict[str, Any]) -> tuple[bool, bool, str | None]:
    grad, constant, shares = fields.get("grad", False), fields.get("constant", False), fields.get("shares")
    if type(grad) is not bool or type(constant) is not bool:
        raise ParseError("grad and constant are True or False")
    if not isinstance(shares, Ref | None):
        raise ParseError("shares must be the name of an earlier input")
    if constant and (grad or shares):
        raise ParseError("a constant has no gradient, and shares no memory")
    return grad, constant, None if shares is None else shares.name


def _stored(fields: dict[str, Any]) -> Stored | None:
    digest, file = fields.get("data"), fields.get("file")
    if digest is None and file is None:
        return None
    if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{32}", digest) or not isinstance(file, str | None):
        raise ParseError("data must be the digest of a stored tensor: 32 hexadecimal digits in quotes")
    if fields.get("values") is not None:
        raise ParseError("a tensor has either values or data, not both")
    return Stored(digest, file)


def _check_values(spec: TensorSpec, values: Any) -> None:
    if type(values) is not tuple or any(type(value) not in (bool, int, float, complex) for value in values):
        raise ParseError("values must be a flat list of numbers")
    if spec.numel and not 0 < len(values) <= spec.numel:
        raise ParseError(f"{len(values)} values are given for a tensor of {spec.numel} elements")
    for value in values:
        if isinstance(value, complex):
            fits = DTYPES[spec.dtype].kind == "complex"
        elif spec.dtype in INT_RANGES:
            low, high = INT_RANGES[spec.dtype]
            fits = low <= value <= high and value == int(value)
        else:
            fits = not (spec.dtype == "f8e4m3fn" and abs(value) > _LARGEST_E4M3)
        if not fits:
            raise ParseError(f"the value {value!r} does not fit the dtype {spec.dtype}")
