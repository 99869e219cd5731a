"""Telling an adapter's own slip from a refusal by the library that it called."""

import traceback

_PACKAGE = __name__.partition(".")[0]


def is_slip(error: BaseException) -> bool:
    """Whether it is one of Python's own errors, raised in an adapter's frame. Such an error must not be wrapped."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return type(error).__module__ == "builtins" and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE
