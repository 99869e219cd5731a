"""Finding the step that brings a failure, or takes it away, in few experiments."""

from collections.abc import Callable


def turning_point(count: int, has_turned: Callable[[int], bool | None]) -> range:
    """Which of `count` steps turns the outcome, given that it has not turned with none of them, and has with all.

    `has_turned(n)` tries the first `n` steps, and answers None if that tells nothing. The result is one step's
    position, or several where the experiments between them told nothing.
    """
    before, after = 0, count
    untried = list(range(1, count))
    while untried:
        steps = untried.pop(len(untried) // 2)
        answer = has_turned(steps)
        if answer is not None:
            before, after = (before, steps) if answer else (steps, after)
            untried = [other for other in untried if before < other < after]
    return range(before, after)
