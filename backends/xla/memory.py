"""Functionalisation: which graph node holds a tensor's value now, given every write to its storage so far.

A write is addressed by strides, as in eager, so it means the same through any view: overlapping, gapped or made by
`as_strided`. torch's own functionaliser is part of Inductor's pipeline, and its faults must not show up as XLA's too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from difftest.backend import Declined

from .graph import Layout, Meta, Region, constant, steered

aten = torch.ops.aten


@dataclass
class _Storage:
    """Its contents are `flat` overwritten by `latest`. Most programs never need them put together."""

    owner: Tensor
    dtype: torch.dtype
    size: int
    input: int | None = None
    flat: fx.Node | None = None
    latest: tuple[Layout, fx.Node] | None = None
    views: dict[Layout, fx.Node] = field(default_factory=dict)
    written: bool = False
    leaf: fx.Node | None = None
    """The input as declared, if its gradient is wanted."""
    is_split: bool = False
    """Whether another `_Storage` stands for the same memory."""


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Memory:
    """The storages of the fake tensors in one trace, and the graph that computes their contents."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._storages: dict[int, _Storage] = {}

    def emit(self, target: Callable[..., Any], args: Sequence[Any], meta: Any, kwargs: Any = None) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta["type"] = meta
        return node

    def converted(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        meta = node.meta["type"]
        if meta.dtype == dtype:
            return node
        return self.emit(aten._to_copy.default, [node], Meta(meta.shape, dtype), {"dtype": dtype})

    def add_input(self, index: int, tensor: Tensor, has_gradient: bool) -> None:
        layout = Layout.of(tensor)
        node = self._placeholder(Region(index, layout))
        node.meta["is_leaf"] = has_gradient
        latest = (layout, node) if layout.covers(layout.span) else None
        self._storages[_key(tensor)] = _Storage(
            tensor, tensor.dtype, layout.span, index, None, latest, {layout: node}, leaf=node if has_gradient else None
        )

    def detach(self, alias: Tensor, tensor: Tensor) -> None:
        """Give `alias`, which has a storage of its own, the contents of the tensor's storage without their history."""
        layout, storage = Layout.of(tensor), self._storages[_key(tensor)]
        flat = self.stopped(self._flat(storage, layout))
        storage.is_split = True
        self._storages[_key(alias)] = _Storage(alias, alias.dtype, storage.size, flat=flat, is_split=True)
        self.define(alias, self.stopped(self.read(tensor)))

    def stopped(self, node: fx.Node) -> fx.Node:
        return self.emit(aten.detach.default, [node], node.meta["type"])

    def escapes(self, view: Tensor, tensor: Tensor) -> bool:
        """Whether a view of the tensor has elements that the tensor lacks, and the storage's owner has."""
        wanted, held, owned = (Layout.of(each) for each in (view, tensor, self._storages[_key(tensor)].owner))
        if held == owned or held.covers(owned.span):
            return False
        return bool(np.isin(np.setdiff1d(wanted.addresses(), held.addresses()), owned.addresses()).any())

    def define(self, tensor: Tensor, node: fx.Node) -> None:
        """Record an operator's result: a new tensor, or a view of a known one."""
        layout = Layout.of(tensor)
        node = self._with_lazy_bits(tensor, node)
        if _key(tensor) not in self._storages:
            self._storages[_key(tensor)] = _Storage(tensor, tensor.dtype, layout.span, latest=(layout, node))
        self._storages[_key(tensor)].views[layout] = node

    def redefine(self, tensor: Tensor, node: fx.Node) -> None:
        """Replace a new tensor's node."""
        del self._storages[_key(tensor)]
        self.define(tensor, node)

    def read(self, tensor: Tensor) -> fx.Node:
        layout = Layout.of(tensor)
        storage = self._storages[_key(tensor)]
        if layout not in storage.views:
            flat = self._flat(storage, layout)
            storage.views[layout] = self.emit(aten.as_strided.default, [flat, *layout[:3]], _meta(layout))
        return self._with_lazy_bits(tensor, storage.views[layout])

    def write(self, tensor: Tensor, node: fx.Node) -> None:
        layout = Layout.of(tensor)
        if 0 in layout.shape:
            return
        storage = self._storages[_key(tensor)]
        if storage.is_split:
            raise Declined("the program writes to memory that a detached tensor shares, which JAX cannot differentiate")
        node = self._with_lazy_bits(tensor, self.converted(node, tensor.dtype))
        # The few ops that may write to a broadcast tensor, such as fill_, write one value to each address.
        for dim, step in enumerate(layout.stride):
            if step == 0 and layout.shape[dim] > 1:
                layout = layout._replace(shape=(*layout.shape[:dim], 1, *layout.shape[dim + 1 :]))
                node = self.emit(aten.slice.Tensor, [node, dim, 0, 1], _meta(layout))
        storage.written = True
        replaces = storage.latest is None or storage.latest[0] == layout or layout.covers(storage.size)
        if not replaces or layout.dtype != storage.dtype or layout.span > storage.size:
            self._flat(storage, layout)
        storage.latest, storage.views = (layout, node), {layout: node}

    def input_writes(self) -> list[tuple[Region, fx.Node]]:
        """What must be copied back into the inputs."""
        writes = []
        for storage in self._storages.values():
            if storage.input is None or not storage.written:
                continue
            if storage.flat is None and storage.latest is not None:
                layout, node = storage.latest
            else:
                layout = Layout.flat(storage.size, storage.dtype)
                node = self._flat(storage, layout)
            writes.append((Region(storage.input, layout), node))
        return writes

    def _placeholder(self, region: Region) -> fx.Node:
        node = self.graph.placeholder(f"x{region.input}")
        node.meta |= {"type": _meta(region.layout), "region": region}
        return node

    def _led_to(self, leaf: fx.Node, flat: fx.Node, device: torch.device) -> fx.Node:
        """An input's memory, whose gradient goes to the input. As in eager, elements at one address share it evenly."""
        layout, meta = leaf.meta["region"].layout, flat.meta["type"]
        addresses = layout.addresses()
        counts = np.bincount(addresses.ravel())
        if counts.max(initial=0) <= 1:
            return self.emit(aten.as_strided_scatter.default, [flat, leaf, *layout[:3]], meta)
        with _disable_current_modes():
            tables = [torch.as_tensor(table, device=device) for table in (addresses, counts[addresses])]
        places, sharers = (self.emit(constant, [table], Meta(layout.shape, torch.int64)) for table in tables)
        share = self.emit(aten.div.Tensor, [leaf, sharers], leaf.meta["type"])
        return self.emit(steered, [flat, self.emit(aten.index_put.default, [flat, [places], share, True], meta)], meta)

    def _with_lazy_bits(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        """Between a tensor's values and those in its memory, in either direction."""
        if tensor.is_conj():
            node = self.emit(aten._conj_physical.default, [node], node.meta["type"])
        if tensor.is_neg():
            node = self.emit(aten.neg.default, [node], node.meta["type"])
        return node

    def _flat(self, storage: _Storage, wanted: Layout) -> fx.Node:
        """The whole storage as one vector, long enough for `wanted`."""
        if wanted.dtype != storage.dtype:
            raise Declined("the program addresses one storage by strides under two dtypes")
        meta = Meta((storage.size,), storage.dtype)
        flat = storage.flat
        if storage.latest is not None and storage.latest[0].covers(storage.size):
            layout, node = storage.latest
            permuted = Meta(tuple(layout.shape[dim] for dim in layout.order), storage.dtype)
            node = self.emit(aten.permute.default, [node, layout.order], permuted)
            flat = self.emit(aten.view.default, [node, [storage.size]], meta)
        else:
            if flat is None and storage.input is not None:
                flat = self._placeholder(Region(storage.input, Layout.flat(storage.size, storage.dtype)))
                flat = flat if storage.leaf is None else self._led_to(storage.leaf, flat, storage.owner.device)
            elif flat is None:
                options = {"dtype": storage.dtype, "device": storage.owner.device}
                flat = self.emit(aten.full.default, [[storage.size], 0], meta, options)
            if storage.latest is not None:
                layout, node = storage.latest
                flat = self.emit(aten.as_strided_scatter.default, [flat, node, *layout[:3]], meta)
        if wanted.span > storage.size:  # after resize_
            if storage.input is not None and storage.written:
                raise Declined("the program writes to an input whose storage it also grows")
            growth, storage.size = wanted.span - storage.size, wanted.span
            flat = self.emit(aten.constant_pad_nd.default, [flat, [0, growth]], Meta((storage.size,), storage.dtype))
        storage.flat, storage.latest = flat, None
        return flat


def _meta(layout: Layout) -> Meta:
    return Meta(layout.shape, layout.dtype)
