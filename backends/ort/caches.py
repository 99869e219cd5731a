"""Tables that torch's exporter rebuilds for every model, although they depend only on the installed libraries.

They sit behind private names. A name that this torch lacks is left alone, and export is merely slower.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_impls
from torch.export import exported_program

_EXPORTER = "torch.onnx._internal.exporter"
_REGISTRY = (f"{_EXPORTER}._registration", "ONNXRegistry", "from_torchlib")
_DECOMPOSITIONS = (f"{_EXPORTER}._decomp", "create_onnx_friendly_decomposition_table")
_COMPOSITES = ("torch._export.utils", "_materialize_cpp_cia_ops")
_PRESERVABLE = ("torch._export.utils", "_check_valid_to_preserve")
_OVERRIDE = "_override_composite_implicit_decomp"


def _owner(path: tuple[str, ...]) -> Any:
    return functools.reduce(getattr, path[1:-1], importlib.import_module(path[0]))


def _frozen(value: Any) -> Any:
    return frozenset(value) if isinstance(value, set) else value


@functools.cache
def _memoised(path: tuple[str, ...]) -> Callable[..., Any] | None:
    try:
        original = getattr(_owner(path), path[-1])
    except (ImportError, AttributeError):
        return None
    results: dict[Any, Any] = {}

    def lookup(*args: Any, **kwargs: Any) -> Any:
        key = tuple(map(_frozen, (*args, *kwargs.values())))
        try:
            known = key in results
        except TypeError:
            return original(*args, **kwargs)
        if not known:
            results[key] = original(*args, **kwargs)
        # The exporter deletes from the table that it is given.
        return dict(results[key]) if isinstance(results[key], dict) else results[key]

    return lookup


_Tables = list[tuple[dict[Any, Any], Callable[..., Any] | None]]


def _tables(ops: Iterable[OpOverload]) -> _Tables:
    """Each operator's Python kernels, and its rule for fake tensors."""
    return [(op.py_kernels.copy(), fake_impls.op_implementations_dict.get(op)) for op in ops]


def _put(ops: Iterable[OpOverload], tables: _Tables) -> None:
    for op, (kernels, fake) in zip(ops, tables, strict=True):
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()
        if fake is None:
            fake_impls.op_implementations_dict.pop(op, None)
        else:
            fake_impls.op_implementations_dict[op] = fake


@functools.cache
def _replayed(override: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For each export, torch swaps a dozen kernels of every composite operator, one by one, and swaps them back.

    The tables that it leaves are noted. When it would start from the same ones again, they are put in whole.
    """
    noted: list[tuple[object, _Tables, _Tables]] = []

    @contextlib.contextmanager
    def replay(decompositions: dict[OpOverload, Any]) -> Iterator[None]:
        ops = list(decompositions)
        start = (list(decompositions.items()), _tables(ops))
        if noted and noted[0][0] == start:
            _, inside, after = noted[0]
            _put(ops, inside)
            try:
                yield
            finally:
                _put(ops, after)
        else:
            with override(decompositions):
                inside = _tables(ops)
                yield
            noted[:] = [(start, inside, _tables(ops))]

    return replay


class _Unchecked:
    """Stands in for `Callable` in annotations that torch evaluates some 10,000 times in every export."""

    def __getitem__(self, parameters: object) -> None:
        return None

    def __instancecheck__(self, value: object) -> bool:
        return callable(value)


@contextlib.contextmanager
def reused_tables() -> Iterator[None]:
    """Inside, the exporter builds each table once per process. Outside, torch is as it was."""
    with contextlib.ExitStack() as stack:
        for path in (_REGISTRY, _DECOMPOSITIONS, _COMPOSITES, _PRESERVABLE):
            if (lookup := _memoised(path)) is not None:
                owner, name = _owner(path), path[-1]
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, staticmethod(lookup) if isinstance(owner, type) else lookup)
        if hasattr(exported_program, _OVERRIDE) and hasattr(fake_impls, "op_implementations_dict"):
            replay = _replayed(getattr(exported_program, _OVERRIDE))
            stack.enter_context(mock.patch.object(exported_program, _OVERRIDE, replay))
        if hasattr(torch._ops, "Callable"):
            stack.enter_context(mock.patch.object(torch._ops, "Callable", _Unchecked()))
        yield


def exporter_tables(opset: int) -> tuple[set[OpOverload], dict[OpOverload, Callable[..., Any]]]:
    """The operators that the exporter translates, and the decompositions that it applies to the others."""
    with reused_tables():
        registry = _owner(_REGISTRY).from_torchlib(opset_version=opset)
        tables = _owner(_DECOMPOSITIONS)
        translated = set(tables.get_onnx_implemented_overloads(registry))
        return translated, tables.create_onnx_friendly_decomposition_table(translated)


@functools.cache
def exporter_knows(op: OpOverload, opset: int) -> bool:
    """Whether the exporter has a translation or a decomposition of the operator. False if it cannot be asked."""
    try:
        return any(op in table for table in exporter_tables(opset))
    except (ImportError, AttributeError, TypeError):
        return False
