"""Triage's work on a model inside a worker: the parts that may hold its fault, and what a reproducer must show."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from difftest.backend.models import TriagesModels
from difftest.backend.triage import Script
from difftest.inputs import copy_of
from difftest.models import slicing
from difftest.models.audit import Audit
from difftest.models.calling import Item
from difftest.models.closeness import scale_of
from difftest.models.concluding import eager_outcome
from difftest.program.models import ModelFile
from difftest.results.blame import Blame
from difftest.results.outcomes import Outcome
from difftest.worker.baseline import Baseline
from difftest.worker.models import Checked, start_of
from difftest.worker.requests import Request
from difftest.worker.service import Service
from difftest.worker.tensor_files import save

_MOST_PARTS = 5


@dataclass(frozen=True)
class ModelEvidence:
    """What differs between eager and the backend after a call."""

    item: Item
    aspect: Literal["values", "form", "aliasing"]
    tolerance: float = 0.0
    other: Item | None = None


def _evidence(checked: Checked, service: Service, path: Path) -> ModelEvidence | None:
    """None if the model's results show nothing, as where 16 bits hide one block's fault."""
    compared, seen = checked.compared, checked.seen
    if not (compared and seen and compared.item) or compared.outcome.verdict not in ("mismatch", "imprecise"):
        return None
    item, kind, eager = compared.item, compared.outcome.kind, service.models.expectation(path).seen
    if (
        kind == "aliasing"
        and (other := seen.owners.get(item) or eager.owners.get(item))
        and item not in seen.overwritten
    ):
        return ModelEvidence(item, "aliasing", other=other)
    if kind in ("aliasing", "mutation"):
        return ModelEvidence(item, "values")
    if kind in ("shape", "dtype", "absent gradient") or item not in seen.tensors:
        return ModelEvidence(item, "form")
    got, wanted = seen.tensors[item], eager.tensors[item].to(seen.tensors[item].device)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    worst = float(
        (got.to(torch.cdouble) - wanted.to(torch.cdouble))
        .abs()
        .nan_to_num(math.inf, math.inf)
        .masked_fill(same, 0)
        .max()
    )
    return ModelEvidence(item, "values", float(f"{worst / 2 if math.isfinite(worst) else scale_of(wanted) / 4:.2g}"))


@dataclass(frozen=True)
class Examine(Request[tuple[Outcome, ModelEvidence | None]]):
    """Check the model anew. With `parts`, save there the programs that may hold its fault, each with its inputs."""

    file: ModelFile
    path: Path
    parts: Path | None = None

    def answer(self, service: Service) -> tuple[Outcome, ModelEvidence | None]:
        models = service.models
        models.release()
        if isinstance(service, Baseline):
            checked = Checked(eager_outcome(models.expectation(self.path).recording, audit := Audit()), audit)
        else:
            checked = models.check(self.file, self.path)
        if self.parts is not None:
            expected, where = models.expectation(self.path), checked.outcome.where
            own = slicing.whole(checked.audit.suspect) if checked.audit and checked.audit.suspect else ()
            near = slicing.around(expected.recording, where and where["module"], self.file.mode, expected.constants)
            exported = [
                (export.program, [copy_of(tensor, "cpu") for tensor in tensors])
                for export, tensors in (models.exported_calls()[(checked.outcome.call or 1) - 1 :][:1])
            ]
            save([*itertools.islice(itertools.chain(own, near), _MOST_PARTS), *exported], self.parts)
        return checked.outcome, _evidence(checked, service, self.path)


@dataclass(frozen=True)
class WriteModelScript(Request[Script | str]):
    """The adapter's script, or why there is none. Inputs that difftest drew are saved at `inputs`."""

    path: Path
    blame: Blame
    inputs: Path

    def answer(self, service: Service) -> Script | str:
        if not isinstance(service.backend, TriagesModels):
            return "no part of the model fails alone, and the backend's adapter writes no scripts for models"
        start = start_of(self.path)
        drawn = {item: t for item, t in start.tensors.items() if item.role == "input" and t.is_floating_point()}
        save(drawn if start.which.profile == "special" else {}, self.inputs)
        return service.backend.model_script(self.blame)
