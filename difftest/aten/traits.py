"""What more than one package knows about an operator. Each takes an `OpOverload`, or the `op` of a program's call.

What only one rule needs is a parameter of that rule, or a `Trait` beside it. The rule tables are listed under
"Add an operator" in docs/architecture.md.
"""

from torch._ops import OpOverload

from difftest.aten.schema import resolve
from difftest.aten.tables import Trait, base_name

READS_A_NUMBER = Trait("_local_scalar_dense item")
"""They return a tensor's one element as a Python number."""

ADDRESSES_BY_STRIDES = Trait("as_strided as_strided_copy as_strided_scatter")
"""Their arguments have strides and an offset into the operand's memory, which hold only for its recorded layout."""

PASSES_VALUES = Trait("clone _to_copy _unsafe_view repeat flip roll cat stack")
"""Besides views, these pass their first argument's values on, so a domain for their result holds for that argument."""

CASTS = Trait("_to_copy copy")
"""They convert values to another dtype, and do nothing else."""

UNINITIALISED = Trait("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
"""They return new memory with whatever it held."""

TAKES_ANY_INTEGER = Trait(
    "add sub rsub mul neg abs sign sgn eq ne lt le gt ge maximum minimum clamp clamp_min clamp_max "
    "bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_xor logical_not "
    "sum prod cumsum max min amax amin argmax argmin any all sort topk cat stack clone flip roll tril triu mm bmm where"
)
"""Any value is valid in their integer tensors. Elsewhere those may be indices, sizes, divisors or exponents."""

BACKWARD = Trait("*backward*")
"""They compute a gradient. No tag says so."""

_UNDECLARED_VIEWS = Trait("_unsafe_view.default")


def is_view(op: OpOverload | str) -> bool:
    """Whether the operator gives a view and computes nothing, even if its schema hides that from autograd."""
    return _overload(op).is_view or op in _UNDECLARED_VIEWS


def is_in_place(op: OpOverload | str) -> bool:
    """Whether it is a form such as `add_` or `__iand__`, which writes its result to its first argument."""
    schema = _overload(op)._schema
    return schema.name.endswith("_") and schema.is_mutable and not any(p.is_out for p in schema.arguments)


def forward_name(op: OpOverload | str) -> str | None:
    """`gelu` for `aten.gelu_backward.default`. None for an operator that is not named in this way."""
    forward, suffix, rest = base_name(op).rpartition("_backward")
    return forward if suffix and not rest else None


def _overload(op: OpOverload | str) -> OpOverload:
    return resolve(op) if isinstance(op, str) else op
