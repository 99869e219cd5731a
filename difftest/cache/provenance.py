"""The code that a run's backends have used, kept in its folder so that it is not resumed after an edit."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from difftest.cache.fingerprints import Stamp, own_packages, stamp
from difftest.errors import UsageError
from difftest.store.export import replace_file

_FILE = ".code.json"
# No worker is older than this module's import, so a file that changed earlier is the one that they all read.
_STARTED_NS = time.time_ns()


class Stamps(dict[str, Stamp]):
    """Each name's state when it was first asked for. A later edit thus shows in the next run."""

    def __missing__(self, name: str) -> Stamp:
        return self.setdefault(name, stamp(name))

    def is_settled(self, name: str, existed: bool) -> bool:
        """Whether a worker saw it as it is stamped."""
        return self[name].changed_ns < _STARTED_NS and (name.endswith("/") or existed == bool(self[name].changed_ns))


def _is_covered_elsewhere(name: str) -> bool:
    """difftest's own code is in a run's identity, and the system's libraries differ between a cluster's nodes."""
    is_system = name.startswith(("/lib", "/usr/lib")) and "-packages/" not in name
    return is_system or Path(name) in own_packages()


class Provenance:
    def __init__(self, folder: Path, stamps: Stamps, resumed: bool) -> None:
        """Raise `UsageError` if the run is `resumed`, and code that it used has changed."""
        self._path, self._stamps = folder / _FILE, stamps
        self._code: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._code = dict(json.loads(self._path.read_text())) if resumed else {}
        if changed := sorted(name for name, code in self._code.items() if self._stamps[name].code != code):
            named = ", ".join(changed[:3]) + (f" and {len(changed) - 3:,} more" if len(changed) > 3 else "")
            raise UsageError(
                f"{self._path.parent} holds a run that differs in the code of {named}. Give another --out."
            )

    def add(self, names: Iterable[str]) -> None:
        """Code that is newer than the run is left out, since a backend may well have generated it."""
        stamps = self._stamps
        fresh = {
            name: code
            for name in names
            if name not in self._code and not _is_covered_elsewhere(name)
            if (code := stamps[name].code) and stamps.is_settled(name, True)
        }
        if fresh:
            self._code |= fresh
            replace_file(self._path, [json.dumps(self._code)])
