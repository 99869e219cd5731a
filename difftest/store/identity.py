"""All that decides a run's results. A run is resumed only if none of it has changed."""

from typing import Any, NotRequired, TypedDict

ByBackend = dict[str, dict[str, str]]

# The keys are shown to people when two runs differ. Runs of format 1 lack those that are not required.
Identity = TypedDict(
    "Identity",
    {
        "difftest build": str,
        "backends": list[str],
        "versions": ByBackend,
        "code": NotRequired[ByBackend],
        "environment": NotRequired[dict[str, str]],
        "options": ByBackend,
        "setup": NotRequired[dict[str, str]],
        "device": str,
        "hardware": str,
        "numerics": dict[str, Any],
        "seed": int,
        "dtype": str | None,
        "values": list[str],
        "full-size": bool,
        "timing": bool,
        "threads": int,
        "cases": str,
        "shard": NotRequired[str],
        "fired": NotRequired[list[str]],
        "limit": NotRequired[int],
        "fuzz": NotRequired[dict[str, list[str]]],
    },
)
