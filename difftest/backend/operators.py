"""What adapters may ask about operators."""

from collections.abc import Mapping
from typing import Any

from torch._ops import OpOverload

from difftest.aten import InvalidCall, schema
from difftest.aten.foreach import foreach_operators
from difftest.aten.shapes import META_KERNELS
from difftest.program import ParseError
from difftest.program.operators import operator_name


def resolve(name: str) -> OpOverload:
    """The overload for any spelling that a trace may use, such as `aten.relu`. Raises `InvalidCall`."""
    try:
        return schema.resolve(operator_name(name))
    except ParseError as error:
        raise InvalidCall(error.cause) from None


def foreach_forms() -> dict[OpOverload, OpOverload]:
    """Each `_foreach_` operator that `single_calls` takes, with the operator for one position of its lists."""
    return {op: single for op, (single, _) in foreach_operators().items()}


def empty_result(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """A call's result on fake or meta tensors, from its arguments as `bind` gives them."""
    stand_in = META_KERNELS.get(op)
    return stand_in(dict(arguments)) if stand_in else op(**arguments)
