"""Holding a whole dataset's results in little memory."""

import functools
import json
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from difftest.results import Result


class Listings(Mapping[tuple[str, str], str]):
    """Generated code by case and backend, kept deflated until it is asked for."""

    def __init__(self, rows: Iterable[tuple[str, str, bytes]]) -> None:
        self._deflated = {(case, backend): deflated for case, backend, deflated in rows}
        for deflated in self._deflated.values():
            zlib.decompress(deflated).decode()  # damage must show while the file is being read

    def __getitem__(self, key: tuple[str, str]) -> str:
        return zlib.decompress(self._deflated[key]).decode()

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._deflated)

    def __len__(self) -> int:
        return len(self._deflated)


def parse_results(records: Iterable[str]) -> list[Result]:
    """Results repeat most of their texts and counts, so equal ones become one object."""
    texts: dict[str, str] = {}

    def shared(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {sys.intern(key): texts.setdefault(v, v) if type(v) is str else v for key, v in pairs}

    decoder = json.JSONDecoder(object_pairs_hook=shared, parse_int=functools.cache(int))
    results = []
    for record in records:
        results.append(result := Result(**decoder.decode(record)))
        result.fired = result.fired and list(map(sys.intern, result.fired))
    return results
