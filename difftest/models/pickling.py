"""A live module and its calls, as a file that a worker can load."""

import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from difftest.backend.failures import summary
from difftest.errors import UsageError
from difftest.program.models import PICKLE

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def pickled(module: torch.nn.Module, calls: Sequence[Any], folder: Path) -> Path:
    """The user's own classes go by value, since a test's module often cannot be imported by its name."""
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"check_module takes a torch.nn.Module, not a {type(module).__name__}")
    homes = {sys.modules.get(type(each).__module__) for each in module.modules()}
    parts = []
    with ExitStack() as stack:
        for home in homes:
            file = getattr(home, "__file__", None)
            if home and file and not file.startswith(_INSTALLED) and home.__name__.partition(".")[0] != "torch":
                cloudpickle.register_pickle_by_value(home)
                stack.callback(cloudpickle.unregister_pickle_by_value, home)
        for part in (module, list(calls)):
            try:
                torch.save(part, buffer := io.BytesIO(), pickle_module=cloudpickle)
            except Exception as error:
                raise UsageError(f"{type(module).__name__} cannot be sent to a worker: {summary(error)}") from None
            parts.append(buffer.getvalue())
    path = folder / f"module{PICKLE}"
    path.write_bytes(pickle.dumps(([os.path.abspath(each) for each in sys.path], *parts)))
    return path
