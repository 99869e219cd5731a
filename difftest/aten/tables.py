"""Rule tables and sets, keyed by operator. A key that names no operator of the installed torch is refused.

A key is one overload (`max.dim`), or a base name (`add`) that covers all overloads and their in-place forms. One that
the oldest supported torch lacks carries the release that brought it (`name@2.13`), and earlier releases skip it.
"""

import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch
from packaging.version import Version
from torch._ops import OpOverload

from difftest.aten.schema import bind

Rule = TypeVar("Rule")
# A call's arguments as attributes, by the names in its schema.
Arguments = SimpleNamespace


def named(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    return Arguments(**bind(op, args, kwargs))


def base_name(op: OpOverload | str) -> str:
    """`add` for `aten.add.Tensor` and for `aten.add_.Scalar`."""
    name = str(op).split(".")[1]
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def _operators() -> dict[str, list[str]]:
    """The full names of the overloads that each key covers."""
    found: dict[str, list[str]] = {}
    for entry in torch._C._dispatch_get_all_op_names():
        if entry.startswith("aten::"):
            name, _, overload = entry.removeprefix("aten::").partition(".")
            key = f"{name}.{overload or 'default'}"
            found[key] = [f"aten.{key}"]
            found.setdefault(base_name(f"aten.{key}"), []).append(f"aten.{key}")
    return found


def _released(keys: str) -> Iterator[str]:
    """The space-separated keys, less those of later releases."""
    for key, _, since in (entry.partition("@") for entry in keys.split()):
        if not since or Version(torch.__version__).release >= Version(since).release:
            yield key


def _covered(key: str) -> list[str]:
    if key not in _operators():
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key, _operators(), 1))
        raise ValueError(f"the key {key} names no operator of torch {torch.__version__}{hint}")
    return _operators()[key]


def _family(pattern: str) -> list[str]:
    names = fnmatch.filter((key for key in _operators() if ("." in key) == ("." in pattern)), pattern)
    return [op for name in names or [pattern] for op in _covered(name)]


class Table(Generic[Rule]):
    """A rule for each of some operators. That of an overload comes before that of its base name."""

    def __init__(self, rules: Mapping[str, Rule] | None = None) -> None:
        self.rules: dict[str, Rule] = {}
        for keys, rule in (rules or {}).items():
            self(keys)(rule)

    def __call__(self, keys: str) -> Callable[[Rule], Rule]:
        """Register a rule for each of the space-separated keys."""

        def register(rule: Rule) -> Rule:
            for key in _released(keys):
                _covered(key)
                if key in self.rules:
                    raise ValueError(f"a second rule for {key}")
                self.rules[key] = rule
            return rule

        return register

    def get(self, op: OpOverload | str) -> Rule | None:
        exact = self.rules.get(str(op).removeprefix("aten."))
        return self.rules.get(base_name(op)) if exact is None else exact

    def __getitem__(self, op: OpOverload | str) -> Rule:
        if (rule := self.get(op)) is None:
            raise KeyError(str(op))
        return rule


class Trait:
    """A set of operators. A key may also be a family, such as `special_*` or `set_.*`, which must have a member."""

    def __init__(self, keys: str, but: str = "") -> None:
        self._ops = frozenset(self._named(keys) - self._named(but))

    @staticmethod
    def _named(keys: str) -> set[str]:
        return {op for key in _released(keys) for op in (_family if "*" in key else _covered)(key)}

    def __contains__(self, op: OpOverload | str) -> bool:
        return str(op) in self._ops

    def __iter__(self) -> Iterator[str]:
        """The full name of each overload, as `resolve` takes it."""
        return iter(sorted(self._ops))

    @property
    def keys(self) -> str:
        """The same operators, for a table or another trait."""
        return " ".join(op.removeprefix("aten.") for op in self)
