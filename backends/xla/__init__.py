"""XLA, through our own ATen-to-JAX rules: `decompose`, then `translate`, then `compile`. See docs/xla.md."""

from collections.abc import Collection, Mapping, Sequence

import jax
import jaxlib
from torch import Tensor

from difftest.backend import Blame, Executable, Feature, Lab, Pass, Program, Script, Target, resolve

from ..common.watching import Watched
from .compile import compile_lowered, compiler_options, executed_as, lower, start
from .decompose import decompose
from .execute import executable
from .passes import all_passes, compile_noting
from .translate import translate


class Xla(Watched):
    keeps_layout = False
    has_sparse = False
    variants = frozenset({"noopt"})
    features: frozenset[Feature] = frozenset({"train", "own derivatives"})

    def __init__(self, target: Target) -> None:
        self._target = target
        self._device = start(target)
        self._options = compiler_options(target, self._device)

    def versions(self) -> Mapping[str, str]:
        return {"jax": jax.__version__, "jaxlib": jaxlib.__version__}

    def passes(self) -> Collection[Pass]:
        return [Pass(name) for name in all_passes(self._options, self._device)]

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        functional = decompose(program, inputs, self._target.device)
        lowered, options = lower(translate(functional), functional, self._device), self._options
        compiled = (
            compile_noting(lowered, options, self.watch.fired) if self.watch else compile_lowered(lowered, options)
        )
        result = executable(compiled, functional, self._device)
        result.code = compiled.as_text() or ""
        result.executed_as = "view" if functional.only_views else executed_as(result.code)
        return result

    def blame(self, lab: Lab) -> Blame:
        # Imported only now, so that an ordinary run does not wait for SciPy.
        from .triage.blame import blame
        from .triage.variants import Variants

        return blame(lab, Variants(lab.program, lab.inputs(), self._target.device, self._device, self._options))

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        from .triage.blame import blamed_decomposition
        from .triage.jax_script import jax_script
        from .triage.torch_script import torch_script

        if name := blamed_decomposition(blame):
            op = resolve(name)
            functional = decompose(program, inputs, self._target.device, [op])
            if any(node.target is op for node in functional.graph.nodes):
                return torch_script(functional, inputs, op)
        return jax_script(decompose(program, inputs, self._target.device), inputs, self._target, self._options)
