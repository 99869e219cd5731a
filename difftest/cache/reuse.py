"""The result cache: which earlier results still hold, and which new ones to keep. docs/speed.md gives the rules."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.cache.database import Build, Cache
from difftest.cache.environment import gpus, surroundings
from difftest.cache.fingerprints import build, digest
from difftest.cache.folder import cache_folder, results_bound
from difftest.cache.provenance import Provenance, Stamps
from difftest.program import Program, format_program
from difftest.registry import registered
from difftest.results import Result
from difftest.results.hello import Footprint, Hello
from difftest.settings import EAGER, BackendSpec, Settings

Code = dict[tuple[str, str], str]


class Reuse:
    def __init__(self, specs: Sequence[BackendSpec], settings: Settings, recalls: bool = True) -> None:
        """Unless it `recalls`, results are kept but none is reused. Without `settings.cache`, neither."""
        self.doubts: dict[str, str] = {}
        """Why a backend's results are not kept."""
        self._settings, self._recalls = settings, recalls
        self._stamps, self._bound = Stamps(), results_bound()
        self._mutex = threading.Lock()
        self._labels = [spec.label for spec in specs]
        self._provenance: Provenance | None = None
        self._collected: dict[str, tuple[list[Result], Code]] = {}
        self._cache = Cache(cache_folder()) if settings.cache else None
        self._valid: Sequence[Program] | None = None
        self._has_recalled = False
        self._keys: dict[str, str] = {}
        self._builds: dict[str, Build] = {}
        if self._cache is not None:
            shared = (build(), surroundings(), settings.device, settings.threads)
            adapters = registered()
            for spec in specs:
                here = spec.argument and str(Path.cwd())
                key = digest(shared, spec.label, dict(spec.options), spec.setup, adapters[spec.name].value, here)
                self._keys[spec.label] = key
                if current := next(filter(self._is_current, self._cache.builds(key)), None):
                    self._builds[spec.label] = current

    def _is_current(self, stored: Build) -> bool:
        return all(self._stamps[name].exact == exact for name, exact in stored.stamps.items())

    @property
    def problem(self) -> str | None:
        return None if self._cache is None else self._cache.problem

    def hellos(self) -> dict[str, Hello]:
        """What the backends that have not changed would say, if they were started."""
        return {label: Hello(**stored.hello) for label, stored in self._builds.items()}

    def _problems_key(self, programs: Sequence[Program]) -> str:
        return digest(self._builds[EAGER].id, "problems", list(map(format_program, programs)))

    def problems(
        self, ask: Callable[[Sequence[Program]], list[str | None]], programs: Sequence[Program]
    ) -> list[str | None]:
        """`ask(programs)`, which starts eager, unless they were all found valid before."""
        if self._cache is not None and EAGER in self._builds and self._cache.get(self._problems_key(programs)):
            return [None] * len(programs)
        found = ask(programs)
        self._valid = None if any(found) else programs
        return found

    def begin(self, hellos: Mapping[str, Hello], folder: Path, resumed: bool) -> None:
        """Raise `UsageError` if the folder's results came from code that has changed since."""
        self._labels = list(hellos)
        self._provenance = Provenance(folder, self._stamps, resumed)
        for label, hello in hellos.items():
            if hello.device == "cuda" and self._cache is not None and not gpus():
                self.doubts[label] = "nvidia-smi does not name the GPU"
            if hello.footprint is not None:
                self._note(label, hello.footprint, hello)
        if self._cache is not None and self._valid is not None and self._keeps(EAGER):
            self._cache.put({self._problems_key(self._valid): True})

    def _keeps(self, label: str) -> bool:
        return label in self._builds and label not in self.doubts

    def _note(self, label: str, footprint: Footprint, hello: Hello | None = None) -> None:
        if self._provenance is not None:
            self._provenance.add(footprint.used)
        if self._cache is None:
            return
        unsettled = (name for name, existed in footprint.used.items() if not self._stamps.is_settled(name, existed))
        if doubt := footprint.doubt or next((f"{name} changed during the run" for name in unsettled), None):
            self.doubts.setdefault(label, doubt)
        if label in self.doubts:
            return
        stamps = {name: self._stamps[name].exact for name in footprint.used}
        if stored := self._builds.get(label):
            if fresh := {name: exact for name, exact in stamps.items() if name not in stored.stamps}:
                self._cache.extend_build(stored, fresh)
        elif hello is not None:
            self._builds[label] = self._cache.add_build(self._keys[label], vars(hello) | {"footprint": None}, stamps)

    def _entry_keys(self, case: str, program: Program) -> dict[str, str]:
        if EAGER not in self._builds:
            return {}
        files = [self._stamps[spec.data.file].exact for _, spec in program.inputs if spec.data and spec.data.file]
        # Reasons quote the program's names, which the case's id leaves out.
        text = format_program(replace(program, name=None))
        shared = digest(case, text, files, repr(self._settings), self._builds[EAGER].id)
        return {label: digest(shared, self._builds[label].id) for label in self._labels if label in self._builds}

    def _company(self) -> str:
        return digest([self._builds[label].id if label in self._builds else None for label in sorted(self._labels)])

    def recall(self, case: str, program: Program) -> tuple[list[Result], Code]:
        """The case's results that still hold. A backend has them for every profile, or for none."""
        if self._cache is None or not self._recalls:
            return [], {}
        found = {label: self._cache.get(key) for label, key in self._entry_keys(case, program).items()}
        # A mismatch's reason says which other backends agree, so it holds only together with all their results.
        allowed = (None, self._company()) if all(map(found.get, self._labels)) else (None,)
        entries = {label: entry for label, entry in found.items() if entry and entry["company"] in allowed}
        results = [Result(**fields | {"cached": True}) for entry in entries.values() for fields in entry["results"]]
        if results and self._provenance is not None and not self._has_recalled:
            self._has_recalled = True
            self._provenance.add(name for stored in self._builds.values() for name in stored.stamps)
        return results, {(case, label): entry["code"] for label, entry in entries.items() if entry["code"]}

    def collect(self, results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
        """Hold new results until their case has ended."""
        with self._mutex:
            for result in results if self._cache is not None else ():
                held, texts = self._collected.setdefault(result.case, ([], {}))
                held.append(replace(result, known=None))  # each run labels by its own known issues
                texts |= {key: text for key, text in code.items() if key[0] == result.case}

    def case_ended(
        self, case: str, program: Program, footprints: Mapping[str, Footprint], lasting: Collection[str]
    ) -> None:
        """Keep the results of the `lasting` backends, once all that they used is on record."""
        with self._mutex:
            for label, footprint in footprints.items():
                self._note(label, footprint)
            results, code = self._collected.pop(case, ([], {}))
            if self._cache is None or not self._keeps(EAGER):
                return
            entries: dict[str, Any] = {}
            for label, key in self._entry_keys(case, program).items():
                own = [result for result in results if result.backend == label]
                is_social = any(result.verdict == "mismatch" for result in own)
                is_sure = all(map(self._keeps, self._labels if is_social else [label]))
                if is_sure and label in lasting and len(own) == len(self._settings.values):
                    entries[key] = {
                        "results": list(map(vars, own)),
                        "code": code.get((case, label)),
                        "company": self._company() if is_social else None,
                    }
            self._cache.put(entries)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.trim(self._bound, list(self._builds.values()))
            self._cache.close()
