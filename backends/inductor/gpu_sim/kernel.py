"""One of Inductor's Triton kernels: compiled to a cubin, which nothing runs, and launched in the interpreter."""

import math
from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import PTXASError

from difftest.backend import SimulatedRun

from .card import H100
from .launch import launch

_TARGET = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
# The same choice, for a reproducer. A card would take whichever is quickest.
CHOOSING = """\
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


def with_one_candidate(self, *args, make=CachingAutotuner.__init__, **kwargs):
    make(self, *args, **kwargs)
    blocks = list({{str(config.kwargs): config for config in self.configs}}.values())
    self.configs = [blocks[{} % len(blocks)]]


CachingAutotuner.__init__ = with_one_candidate"""


def _compile(tuner: CachingAutotuner) -> None:
    """As on a card, one configuration that the assembler takes is enough."""
    for config in tuner.configs:
        meta = tuner._create_compile_meta(config)
        source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        try:
            triton.compile(source, target=_TARGET, options=tuner._create_compile_options(config, meta))
            return
        except PTXASError:
            if config is tuner.configs[-1]:
                raise


def _constants(tuner: CachingAutotuner, config: triton.Config) -> dict[str, Any]:
    constants = tuner._create_compile_meta(config)["constants"]
    return {name: value for name, value in constants.items() if name in tuner.fn.arg_names}


class Kernel:
    def __init__(self, name: str, source: str, current: Callable[[], SimulatedRun]) -> None:
        self._name, self._current = name, current
        self._tuner: CachingAutotuner = getattr(PyCodeCache.load(source), name)
        _compile(self._tuner)
        # The interpreter has no warps, so only the blocks' sizes tell candidates apart.
        configs = {str(config.kwargs): config for config in self._tuner.configs}.values()
        self._candidates = [(config, _constants(self._tuner, config)) for config in configs]

    def run(self, *arguments: Any, stream: int, **named: Any) -> None:
        tuner, run = self._tuner, self._current()
        run.candidates = max(run.candidates, len(self._candidates))
        config, constants = self._candidates[run.candidate % len(self._candidates)]
        arguments, grid = tuner._interpret_args_grid(arguments, config)
        signature = tuner.triton_meta["signature"]
        given = [name for name in tuner.fn.arg_names if name not in config.kwargs]
        values = {name: (signature[name], value) for name, value in zip(given, arguments, strict=False)}
        values |= {name: ("constexpr", value) for name, value in constants.items()}
        block = math.prod(size for name, size in constants.items() if name.endswith("BLOCK"))
        with _disable_current_modes():
            launch(self._name, tuner.fn, values, grid, block, run)
