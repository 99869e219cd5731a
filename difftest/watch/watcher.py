"""Giving the first calls of each graph an audit, and keeping what those find."""

import hashlib
import os
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from difftest.aten.source import function_source
from difftest.backend.models import Audits, Graph, Place
from difftest.backend.protocol import Target, Unavailable
from difftest.capture.script import say
from difftest.models.audit import Audit
from difftest.models.graphs import GraphCall, NotCompared
from difftest.registry import registered
from difftest.results import CaseRecord
from difftest.results.hello import Hello
from difftest.results.outcomes import InternalFault, Outcome
from difftest.watch.findings import BACKEND, Watched
from difftest.worker.startup import hardware, numeric_settings, run_setup

_MODEL_FILE = '''\
"""One call of a graph that `difftest watch` found wrong, with its real inputs."""

from math import inf, nan
from pathlib import Path

import torch

aten = torch.ops.aten


{function}

class Model(torch.nn.Module):
    def forward(self, *inputs):
        return f(*inputs)


def get_init_inputs():
    return []


def get_inputs():
    return torch.load(Path(__file__).with_suffix(".pt"))
'''


class _GraphAudit(Audit):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.calls = place, 0
        self.record: CaseRecord | None = None
        self.device = "cpu"

    def graph_will_run(self, graph: Graph) -> None:
        tensors = [given for given in graph.inputs if isinstance(given, Tensor)]
        self.device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
        if self.record is None:
            trains = graph.trains and any(tensor.requires_grad for tensor in tensors)
            self.record = CaseRecord(
                "", graph.text(), [], self.place.module, mode="train" if trains else "eval", file=""
            )
        super().graph_will_run(graph)


class Watcher:
    def __init__(self, found: str, graphs: str, calls: int, setup: Sequence[str]) -> None:
        """`found` is the file for what it finds, and `graphs` the folder for the wrong ones."""
        self._found, self._folder, self._calls, self._process = Path(found), Path(graphs), calls, os.getpid()
        self._audits: dict[int, _GraphAudit] = {}
        self._open: set[int] = set()
        try:
            for path in setup:
                run_setup(path)
        except Unavailable as error:
            say(str(error))
            sys.stdout.flush()
            os._exit(2)
        self._backend = registered()[BACKEND].load()(Target(threads=torch.get_num_threads(), is_guest=True))
        assert isinstance(self._backend, Audits)
        # A graph from the caches of an earlier run could not be looked into.
        torch.compiler.config.cache_key_tag += uuid.uuid4().hex
        self._watched, self._hooks = Watched(threads=torch.get_num_threads()), ExitStack()
        self._hooks.enter_context(self._backend.auditing(self._auditor_for))

    def _auditor_for(self, number: int, place: Place) -> Audit | None:
        if os.getpid() != self._process:
            return None
        if self._open and torch._C._current_autograd_node() is None:
            self._conclude(only_complete=True)
        audit = self._audits[number] = self._audits.get(number) or _GraphAudit(place)
        if audit.calls >= self._calls:
            return None
        audit.call, audit.calls = audit.calls, audit.calls + 1
        self._open.add(number)
        return audit

    def end(self) -> None:
        if os.getpid() == self._process:
            self._conclude(only_complete=False)

    def _conclude(self, only_complete: bool) -> None:
        for number in sorted(self._open):
            audit = self._audits[number]
            compared = audit.compare_graphs(only_complete)
            if not audit.is_waiting:
                self._open.remove(number)
            if audit.record is not None and (compared or not audit.is_waiting):
                self._note(number, audit, audit.record, compared)

    def _note(self, number: int, audit: _GraphAudit, record: CaseRecord, compared: Sequence[GraphCall]) -> None:
        if not record.id:
            others = [other for other, _ in self._watched.graphs.values()]
            nth = 1 + sum((other.name or "").partition(" ")[0] == record.name for other in others)
            record.name = f"{record.name} {nth}" if nth > 1 else record.name
            record.id = hashlib.sha256(f"{record.name} {record.mode}\n{record.program}".encode()).hexdigest()[:16]
        outcome = audit.finding() or Outcome("inconclusive" if audit.doubt else "match", audit.doubt)
        if audit.fault and outcome.verdict != "mismatch":
            outcome = InternalFault(audit.fault).outcome
        if outcome.verdict == "mismatch" and compared and not record.file:
            with audit.working(), suppress(NotCompared, NotImplementedError, OSError):
                record.file = self._save(compared[-1], self._folder / f"{record.id}.py", audit.device)
        audit.fill(outcome)
        outcome.calls, outcome.graphs, outcome.device = audit.calls, 1, audit.device
        versions = dict(self._backend.versions())
        self._watched.hello = Hello(audit.device, hardware(audit.device), versions, numeric_settings(audit.device))
        self._watched.graphs[number] = record, outcome
        self._watched.write(self._found)

    def _save(self, call: GraphCall, path: Path, device: str) -> str:
        """As a model's file, which `triage` and `check` take."""
        program, inputs = call.forward()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(inputs, path.with_suffix(".pt"))
        path.write_text(_MODEL_FILE.format(function=function_source(program, device)))
        return str(path)
