"""One primitive call, as the rules of the error analysis see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import bind, flatten
from difftest.aten.interpret import tensors_in
from difftest.aten.schema import parameters
from difftest.aten.tables import Arguments
from difftest.oracle.arithmetic import Precision
from difftest.oracle.exemptions import Exemption
from difftest.oracle.ledger import ANY_ESCAPE, Ledger, either, merged
from difftest.oracle.scans import any_of

# An argument's name, and a position if the argument is a list of tensors.
Key = tuple[str, int]


class Context(Protocol):
    ledger: Ledger
    precision: Precision
    exact_storages: Sequence[int]
    depth: int
    """0 for a call of the program, more inside one."""

    def operand(self, tensor: Tensor) -> tuple[Tensor | None, Tensor | None]: ...

    def operand_bound(self, tensor: Tensor) -> Tensor | None: ...

    def admit(
        self, exemption: Exemption, tensor: Tensor, others: Sequence[Tensor], slack: Tensor | None = None
    ) -> None: ...


@dataclass(frozen=True)
class Alternatives:
    """Other values that are right for one of an operation's results."""

    exemption: Exemption
    position: int
    others: Sequence[Tensor]
    slack: Tensor | None = None
    is_complete: bool = True
    """Otherwise these are the extremes of the right values."""


class Operation:
    def __init__(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], context: Context, targets: Sequence[Tensor]
    ) -> None:
        self.op = op
        self.context = context
        self.precision = context.precision
        self.ledger = context.ledger
        self.arguments = Arguments(**bind(op, args, kwargs))
        self._positional = dict(zip(parameters(op), args, strict=False))
        self._keywords = kwargs
        self.operands: dict[Key, Tensor] = {
            (name, position): leaf
            for name, value in (self._positional | kwargs).items()
            for position, leaf in enumerate(flatten(value))
            if isinstance(leaf, Tensor)
        }
        self._written = [key for target in targets for key, tensor in self.operands.items() if tensor is target]
        found = {key: context.operand(tensor) for key, tensor in self.operands.items()}
        self.bounds: dict[Key, Tensor] = {key: bound for key, (bound, _) in found.items() if bound is not None}
        """Of the operands that are not exact, as long as they take none of their escapes."""
        self.escapes: dict[Key, Tensor] = {key: escapes for key, (_, escapes) in found.items() if escapes is not None}
        self.result_escapes: dict[int, Tensor] = {}
        self.alternatives: list[Alternatives] = []
        """A rule may add to these two."""
        self.returned, self.results = self._call({})
        """`results` has the tensors that were returned, then what was written."""

    def open_escapes(self) -> None:
        """For a rule that cannot follow them."""
        for key, escapes in self.escapes.items():
            bound = merged(self.bounds.get(key), escapes)
            assert bound is not None
            self.bounds[key] = bound
        self.escapes = {}

    def escape(self, position: int, escapes: Tensor) -> None:
        if any_of(escapes):
            self.result_escapes[position] = either(self.result_escapes.get(position), escapes)

    def let_escape(self, exemption: Exemption, position: int, where: Tensor) -> None:
        """Those elements of that result may also be NaN or infinite."""
        if self.ledger.grants(exemption, where):
            self.escape(position, where * ANY_ESCAPE)

    def rerun(self, changes: Mapping[Key, Any]) -> list[Tensor]:
        """The results with some arguments replaced."""
        return self._call(changes)[1]

    def _call(self, changes: Mapping[Key, Any]) -> tuple[Any, list[Tensor]]:
        changes = {**changes, **{key: changes.get(key, self.operands[key]).clone() for key in self._written}}

        def value(name: str, given: Any) -> Any:
            if isinstance(given, tuple | list):
                return [changes.get((name, position), item) for position, item in enumerate(given)]
            return changes.get((name, 0), given)

        args = [value(name, given) for name, given in self._positional.items()]
        returned = self.op(*args, **{name: value(name, given) for name, given in self._keywords.items()})
        results = tensors_in(returned)
        return returned, results + [changes[key] for key in self._written]


Rule = Callable[[Operation], Sequence[Tensor | None]]
