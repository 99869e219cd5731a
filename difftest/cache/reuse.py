"""The result cache: which earlier results still hold, and which new ones to keep. docs/speed.md gives the rules."""

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from difftest.cache import installation
from difftest.cache.database import Cache
from difftest.cache.environment import gpus, surroundings
from difftest.cache.fingerprints import digest, stamp
from difftest.cache.folder import cache_folder, results_bound
from difftest.program import Program, format_program
from difftest.registry import is_bundled
from difftest.results import Result
from difftest.results.hello import Hello
from difftest.settings import EAGER, BackendSpec, Settings

Code = dict[tuple[str, str], str]


class Reuse:
    """Only the results of bundled backends, in workers that have loaded nobody else's code, are kept."""

    def __init__(self, specs: Sequence[BackendSpec], settings: Settings, recalls: bool = True) -> None:
        """Call it before any worker starts. Unless it `recalls`, results are kept but none is reused."""
        self.doubts: dict[str, str] = {}
        """Why the results of a bundled backend are not kept."""
        self._settings, self._recalls, self._bound = settings, recalls, results_bound()
        self._mutex = threading.Lock()
        self._labels = [spec.label for spec in specs]
        self._collected: dict[str, tuple[list[Result], Code]] = {}
        self._cache = Cache(cache_folder())
        self._valid: Sequence[Program] | None = None
        # A file that changes after this has another stamp for ever, so what is stored under the old one is never found.
        shared = digest(installation.state(), surroundings(), settings.device, settings.threads)
        self._keys = {spec.label: digest(shared, spec.label, _options(spec)) for spec in specs if is_bundled(spec)}

    @property
    def problem(self) -> str | None:
        return self._cache.problem

    def hellos(self) -> dict[str, Hello]:
        """What the backends that have not changed would say, if they were started."""
        return {label: Hello(**stored) for label, key in self._keys.items() if (stored := self._cache.get(key))}

    def _problems_key(self, programs: Sequence[Program]) -> str:
        return digest(self._keys[EAGER], "problems", list(map(format_program, programs)))

    def problems(
        self, ask: Callable[[Sequence[Program]], list[str | None]], programs: Sequence[Program]
    ) -> list[str | None]:
        """`ask(programs)`, which starts eager, unless they were all found valid before."""
        if self._cache.get(self._problems_key(programs)):
            return [None] * len(programs)
        found = ask(programs)
        self._valid = None if any(found) else programs
        return found

    def begin(self, hellos: Mapping[str, Hello]) -> None:
        self._labels = list(hellos)
        for label, hello in hellos.items():
            if label in self._keys and hello.other_code:
                self.doubts[label] = f"it loads the module {min(hello.other_code)}"
            elif label in self._keys and hello.device == "cuda" and not gpus():
                self.doubts[label] = "nvidia-smi does not name the GPU"
        # Every result rests on eager's worker.
        kept = [] if EAGER in self.doubts else [label for label in hellos if label not in self.doubts]
        self._keys = {label: key for label, key in self._keys.items() if label in kept}
        self._cache.put({key: vars(hellos[label]) for label, key in self._keys.items()})
        if self._valid is not None and self._keys:
            self._cache.put({self._problems_key(self._valid): True})

    def _entry_keys(self, case: str, program: Program) -> dict[str, str]:
        files = [stamp(spec.data.file) for _, spec in program.inputs if spec.data and spec.data.file]
        # Reasons quote the program's names, which the case's id leaves out.
        shared = digest(case, format_program(replace(program, name=None)), files, repr(self._settings))
        return {label: digest(shared, key) for label, key in self._keys.items()}

    def _company(self) -> str:
        return digest([self._keys.get(label) for label in sorted(self._labels)])

    def recall(self, case: str, program: Program) -> tuple[list[Result], Code]:
        """The case's results that still hold. A backend has them for every profile, or for none."""
        if not self._recalls:
            return [], {}
        found = {label: self._cache.get(key) for label, key in self._entry_keys(case, program).items()}
        # A mismatch's reason says which other backends agree, so it holds only together with all their results.
        allowed = (None, self._company()) if all(map(found.get, self._labels)) else (None,)
        entries = {label: entry for label, entry in found.items() if entry and entry["company"] in allowed}
        results = [Result(**fields | {"cached": True}) for entry in entries.values() for fields in entry["results"]]
        return results, {(case, label): entry["code"] for label, entry in entries.items() if entry["code"]}

    def collect(self, results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
        """Hold new results until their case has ended."""
        with self._mutex:
            for result in results:
                held, texts = self._collected.setdefault(result.case, ([], {}))
                held.append(replace(result, known=None))  # each run labels by its own known issues
                texts |= {key: text for key, text in code.items() if key[0] == result.case}

    def case_ended(self, case: str, program: Program, lasting: Collection[str]) -> None:
        """Keep the results of the `lasting` backends."""
        with self._mutex:
            results, code = self._collected.pop(case, ([], {}))
            entries: dict[str, Any] = {}
            for label, key in self._entry_keys(case, program).items():
                own = [result for result in results if result.backend == label]
                is_social = any(result.verdict == "mismatch" for result in own)
                is_sure = not is_social or self._keys.keys() == set(self._labels)
                if is_sure and label in lasting and len(own) == len(self._settings.values):
                    entries[key] = {
                        "results": list(map(vars, own)),
                        "code": code.get((case, label)),
                        "company": self._company() if is_social else None,
                    }
            self._cache.put(entries)

    def close(self) -> None:
        self._cache.trim(self._bound)
        self._cache.close()


def _options(spec: BackendSpec) -> dict[str, tuple[str, str | None]]:
    """With the state of any file that one names."""
    return {key: (value, stamp(value) if os.path.isfile(value) else None) for key, value in spec.options.items()}
