"""Telling a candidate that is invalid from a fault of triage itself, by whose code raised."""

import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

# The operators' rules for shapes and inputs, and the calls of meta kernels. They are written for valid calls, and may
# raise anything on others.
_RULES = ("difftest.inputs.", "difftest.aten.")

Given = ParamSpec("Given")
Made = TypeVar("Made")


def if_valid(make: Callable[Given, Made], *args: Given.args, **kwargs: Given.kwargs) -> Made | None:
    """What it makes of a proposed program, or None if a rule or a meta kernel raises."""
    try:
        return make(*args, **kwargs)
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.startswith(_RULES) for module in modules):
            return None
        raise
