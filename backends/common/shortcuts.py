"""Work that torch does for every graph, and whose result nothing reads. A name that this torch lacks is left alone."""

import functools

import torch._dynamo.guards
from torch._decomp import decompositions_for_rng
from torch._functorch import config


@functools.cache
def skip_unread_work() -> None:
    """For the rest of the process, since a later call may compile again."""
    # Dynamo flushes the CPU's caches to time each new set of guards, only for its log.
    vars(torch._dynamo.guards)["profile_guard_manager"] = lambda *_: 0.0
    # AOTAutograd makes a dozen fake tensors for the state of random numbers, which only one setting uses.
    if reset := getattr(tracker := getattr(decompositions_for_rng, "PhiloxStateTracker", None), "reset", None):
        reset()
        setattr(tracker, "reset", staticmethod(lambda: config.functionalize_rng_ops and reset()))  # noqa: B010
