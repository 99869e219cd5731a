"""The bits of a NaN, which a Python float holds but does not print."""

import math
import struct

FRACTION_BITS = 52
_QUIET = 1 << (FRACTION_BITS - 1)
DIGITS = FRACTION_BITS // 4


def _fraction(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value)) % (1 << FRACTION_BITS)


def nan_of(digits: str) -> float:
    """The positive NaN whose fraction starts with these hexadecimal digits, not all zero."""
    value: float = struct.unpack(">d", bytes.fromhex("7ff" + digits.ljust(DIGITS, "0")))[0]
    return value


def has_payload(value: complex) -> bool:
    return value != value and any(math.isnan(part) and _fraction(part) != _QUIET for part in (value.real, value.imag))


def float_text(value: float, payload: bool = True) -> str:
    """As `repr`, but with a NaN's sign, and any payload."""
    if value == value:
        return repr(value)
    digits = f"{_fraction(value):0{DIGITS}x}".rstrip("0")
    return "-" * (math.copysign(1, value) < 0) + (f"nan(0x{digits})" if payload and has_payload(value) else "nan")
