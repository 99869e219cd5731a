"""The names of modules, from the paths that Dynamo notes.

One graph can serve every block of a model, so a path such as `L['self'].mlp` is followed anew for each call.
"""

import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

_ROOT = re.compile(r"([LG])\['(\w+)'\]")
_STEP = re.compile(r"\.(\w+)|\['?([^\]']+)'?\]|, '([^']+)'\)")


def _child(parent: Any, key: str) -> Any:
    if isinstance(parent, list | tuple):
        return parent[int(key)] if key.lstrip("-").isdigit() and int(key) < len(parent) else None
    if isinstance(parent, dict):
        return parent.get(key)
    children = vars(parent).get("_modules", {}) if hasattr(parent, "__dict__") else {}
    return (
        children[key]
        if key in children
        else getattr(parent, "__dict__", {}).get(key, getattr(parent, "__self__", None))
    )


def _unwrapped(module: Any) -> Any:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def module_names(paths: Iterable[str]) -> dict[str | None, str | None]:
    """For the graph that is being called: each path's name, and under None that of the module whose code it is."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    running = [_unwrapped(f.f_locals["self"]) for f in frames if f.f_code is Module._call_impl.__code__]
    caller = next(
        f for f in frames if not f.f_globals.get("__name__", "").startswith((__package__, "torch._dynamo.eval"))
    )
    found: dict[str | None, Any] = {None: running[0] if running else None}
    roots = running[-1:]
    for path in paths:
        if root := _ROOT.search(path):
            value = (caller.f_locals if root[1] == "L" else caller.f_globals).get(root[2], found[None])
            for step in _STEP.findall(path[root.end() :]):
                roots += [_unwrapped(value)] * isinstance(value, Module)
                value = _child(value, "".join(step))
            found[path] = value
            roots += [_unwrapped(value)] * isinstance(value, Module)
    names: dict[int, str] = {}
    for each in roots:
        if id(each) not in names:
            names = {id(module): name for name, module in each.named_modules()} | names
    return {path: names.get(id(_unwrapped(module))) for path, module in found.items()}
