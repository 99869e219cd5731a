"""Several runs, or the shards of one, as one run."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from difftest.errors import UsageError
from difftest.results import KnownRecord
from difftest.store.database import StoredRun, differences
from difftest.store.shards import SHARD, Shard, shards_in

_PARTS = ("backends", "cases", "values", "timing", SHARD)
_INSTRUCTIONS = "instruction set"
_AND = " + "


def joined(names: Iterable[str]) -> str:
    """One name for the hardware of several machines."""
    return _AND.join(sorted({part for name in names for part in name.split(_AND)}))


def is_mixed(identity: Mapping[str, Any]) -> bool:
    """Whether the run's cases ran on unlike machines."""
    return _AND in identity.get("hardware", "")


def merge(runs: Sequence[StoredRun]) -> StoredRun:
    """One run with all their results. The runs must agree on everything but their cases, backends and machines.

    Of two results for one case, backend and profile, the later run's is kept.
    """
    if len(runs) == 1:
        return runs[0]
    identities = [run.meta["identity"] for run in runs]
    identity: dict[str, Any] = {key: value for key, value in identities[0].items() if key != SHARD}
    identity["versions"], identity["code"] = {}, {}
    for theirs in identities:
        if found := conflicts(identity, theirs):
            raise UsageError(f"these runs cannot be merged, because they differ in {'; '.join(found)}")
        for key in ("backends", "values"):
            identity[key] = list(dict.fromkeys([*identity[key], *theirs[key]]))
        identity["versions"] |= theirs["versions"]
        identity["code"] |= theirs.get("code", {})
    notes = [*_join_shards(identity, identities), *_join_machines(identity, identities)]
    meta = runs[0].meta | {
        "identity": identity,
        "command": "\n".join(dict.fromkeys(run.meta.get("command", "") for run in runs)),
        "known": _merged_known(runs),
        "comparison": None,  # one part's comparison would excuse the findings of the others
        "notes": notes,
        "passes": {label: passes for run in runs for label, passes in run.passes.items()},
    }
    cases = {key: case for run in runs for key, case in run.cases.items()}
    results = {result.key: result for run in runs for result in run.results}
    code = {key: text for run in runs for key, text in run.code.items()}
    considered = {key: case for run in runs for key, case in run.considered.items()}
    return StoredRun(meta, cases, list(results.values()), code, considered)


def conflicts(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The differences that keep two identities from being parts of one run."""
    shared = first["versions"].keys() & second["versions"].keys()
    return differences(_essence(first, shared), _essence(second, shared))


def missing_shards(identity: Mapping[str, Any]) -> str | None:
    """The complaint, if the run is only a part of a sharded one."""
    if SHARD not in identity:
        return None
    held = shards_in(identity[SHARD])
    count, numbers = held[0].count, {shard.number for shard in held}
    absent = (f"{number}/{count}" for number in range(1, count + 1) if number not in numbers)
    listed, total = list(itertools.islice(absent, 20)), count - len(numbers)
    if not total:
        return None
    more = f" and {total - len(listed):,} more" if total > len(listed) else ""
    return f"Missing shard{'s' * (total > 1)}: {', '.join(listed)}{more}."


def _essence(identity: Mapping[str, Any], backends: Iterable[str]) -> dict[str, Any]:
    """What all the parts of a run must share."""
    kept = {key: value for key, value in identity.items() if key not in (*_PARTS, "hardware", "threads", "environment")}
    numerics = {key: value for key, value in identity.get("numerics", {}).items() if key != _INSTRUCTIONS}
    libraries = {key: {name: identity.get(key, {}).get(name) for name in backends} for key in ("versions", "code")}
    return kept | libraries | {"numerics": numerics, "setup": sorted(identity.get("setup", {}).values())}


def _join_shards(identity: dict[str, Any], parts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Record which shards the merger holds, unless it has them all. Returns what the user should know."""
    held = [(shard, part) for part in parts if SHARD in part for shard in shards_in(part[SHARD])]
    splits = sorted({f"{shard.count} shards of {part['cases']}" for shard, part in held})
    if len(splits) > 1:
        raise UsageError(f"these shards cannot be merged, because they come from {' and from '.join(splits)}")
    if not held:
        return []
    numbers, count = sorted({shard.number for shard, _ in held}), held[0][0].count
    if len(numbers) < count:
        identity[SHARD] = f"{','.join(map(str, numbers))}/{count}"
    # One shard may well be run once for each backend.
    given = Counter(
        (shard.number, *slot) for shard, part in held for slot in itertools.product(part["backends"], part["values"])
    )
    repeated = sorted({number for (number, _, _), times in given.items() if times > 1})
    return [f"Shard {Shard(number, count)} is duplicated: the last one given counts." for number in repeated]


def _join_machines(identity: dict[str, Any], parts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Record all the machines that the parts ran on. Returns what the user should know."""
    notes = []
    if len(names := {part.get("hardware", "") for part in parts}) > 1:
        identity["hardware"] = joined(names)
        notes.append(f"The parts ran on different hardware: {identity['hardware']}. Their times are not comparable.")
    if len(sets := {part.get("numerics", {}).get(_INSTRUCTIONS, "") for part in parts}) > 1:
        identity["numerics"] = identity["numerics"] | {_INSTRUCTIONS: joined(sets)}
        notes.append(f"The parts used different instruction sets: {joined(sets)}. A bug may show on only one.")
    first = parts[0].get("environment", {})
    if changed := [each for part in parts for each in differences(first, part.get("environment", {}))]:
        notes.append(f"The parts ran in different environments: {'; '.join(dict.fromkeys(changed))}.")
    if len(threads := sorted({part.get("threads", 0) for part in parts})) > 1:
        identity["threads"] = threads[-1]
        notes.append(f"The parts used {' or '.join(map(str, threads))} threads. Give --threads to make them alike.")
    return notes


def _merged_known(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    merged: dict[str, KnownRecord] = {}
    for record in (record for run in runs for record in run.known):
        total = merged.setdefault(record.id, record)
        total.labelled = sorted({*total.labelled, *record.labelled})
        total.other_versions = sorted({*total.other_versions, *record.other_versions})
        total.passed = [] if total.labelled or total.other_versions else sorted({*total.passed, *record.passed})
    return [vars(record) for record in merged.values()]
