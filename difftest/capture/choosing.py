"""Which chains are worth keeping."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from difftest.aten import resolve, traits
from difftest.program import Program

# What a compiler can fuse, or has to order, counts for more than a view beside a call.
_WEIGHTS = {"write": 4, "fusion": 3, "dtype": 1, "edge": 1}


def varied_first(programs: Sequence[Program]) -> Iterator[int]:
    """Positions in the list, so that each chain adds the most new links between operators for its length.

    Once no chain adds a link, the rest are ordered afresh.
    """
    links = [_links(program) for program in programs]
    left = list(range(len(programs)))

    def loss(index: int, covered: set[tuple[str, Hashable]]) -> float:
        return -sum(_WEIGHTS[kind] for kind, _ in links[index] - covered) / math.sqrt(len(programs[index].calls))

    while left:
        covered: set[tuple[str, Hashable]] = set()
        heap, left = sorted((loss(index, covered), index) for index in left), []
        while heap:  # a chain's gain only falls, so it is counted again when it reaches the top
            promised, index = heapq.heappop(heap)
            actual = loss(index, covered)
            if covered and not actual:
                left.append(index)
            elif actual > promised:
                heapq.heappush(heap, (actual, index))
            else:
                covered |= links[index]
                yield index


def _links(program: Program) -> set[tuple[str, Hashable]]:
    dtypes = frozenset(spec.dtype for _, spec in program.inputs)
    producer: dict[str, str] = {}
    computed_by: dict[str, str | None] = {}
    links: set[tuple[str, Hashable]] = set()
    for call in program.calls:
        op = resolve(call.op)
        is_view = traits.is_view(op)
        links |= {("edge", (producer[name], call.op)) for name in call.uses if name in producer}
        if not is_view:
            links |= {("fusion", (computed_by[name], call.op)) for name in call.uses if computed_by.get(name)}
            links |= {("dtype", pair) for pair in itertools.product([call.op], dtypes)}
        if op._schema.is_mutable and call.uses and call.uses[0] in producer:
            links.add(("write", (producer[call.uses[0]], call.op)))
        producer |= dict.fromkeys(call.names, call.op)
        computed_by |= dict.fromkeys(call.names, computed_by.get(call.uses[0]) if is_view else call.op)
    return links
