"""A user's own module under torch.compile, as users compile it: graph breaks are allowed, and the caches stay on."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch._functorch import config as aot_config
from torch._inductor import config as inductor_config

from difftest.backend import CompiledModel, Declined, Model, Script, Target, Unsupported, literal, state_of

from .dynamo import freezes
from .script import REQUIRE_DYNAMO, torch_settings

Conditions = Callable[[], AbstractContextManager[Any]]
# Past its limit, Dynamo would quietly run eager.
_RECOMPILES = 64


def _counts() -> tuple[int, int]:
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@contextmanager
def graph_caches(of_autograd: bool = True) -> Iterator[None]:
    """A worker's environment forces them off, which only their entries in torch's settings can undo."""
    entries = inductor_config._config["fx_graph_cache"], aot_config._config["enable_autograd_cache"]  # type: ignore[attr-defined]
    with patch.object(entries[0], "env_value_force", True), patch.object(entries[1], "env_value_force", of_autograd):
        yield


def compiled_model(model: Model, under: Conditions = nullcontext, **settings: Any) -> CompiledModel:
    """Some bugs live in the caches of graphs. A tag keeps each compilation from finding another's entries."""
    is_frozen, tag, counts = freezes(settings.get("options")), uuid.uuid4().hex, [0, 0]
    if is_frozen and model.mode == "train":
        raise Declined("freezing is for inference, and the case trains")
    torch._dynamo.reset()

    @contextmanager
    def conditions() -> Iterator[None]:
        before = _counts()
        with (
            graph_caches(),
            under(),
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(recompile_limit=max(_RECOMPILES, torch._dynamo.config.recompile_limit)),
            # Dynamo reads this, and not the option.
            inductor_config.patch({"freezing": True} if is_frozen else {}),
        ):
            yield
        counts[:] = [total + new - old for total, new, old in zip(counts, _counts(), before, strict=True)]

    def count_graphs() -> tuple[int, int]:
        if not counts[0]:
            raise Unsupported("Dynamo captured no graph, so torch.compile ran eager")
        return counts[0], counts[1]

    compiled = torch.compile(model.module, **settings)
    return CompiledModel(compiled, lambda: state_of(model.module), conditions=conditions, count_graphs=count_graphs)


def model_dynamism(target: Target) -> bool | None:
    return True if "dynamic" in target.variants else None


def model_script(
    target: Target, options: Mapping[str, Any], backend: str | None = None, setup: Sequence[str] = ()
) -> Script:
    """`backend` is an expression."""
    settings = ["model", *[f"backend={backend}"] * bool(backend), *["dynamic=True"] * bool(model_dynamism(target))]
    if options:
        settings.append(f"options={{{', '.join(f'{key!r}: {literal(value)}' for key, value in options.items())}}}")
    lines = [
        *torch_settings(target),
        "torch.compiler.config.cache_key_tag = uuid.uuid4().hex  # the caches are on, but start empty",
        f"torch._dynamo.config.recompile_limit = {_RECOMPILES}",
        *["torch._inductor.config.freezing = True"] * freezes(options),
        REQUIRE_DYNAMO,
        *setup,
    ]
    body = "\n".join(lines) + f"\n\n\ndef compile_model(model):\n    return torch.compile({', '.join(settings)})\n"
    return Script(
        ["import os", "import uuid", "import torch", "import torch._dynamo", "import torch._inductor.config"], body
    )
