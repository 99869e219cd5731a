"""How to call each operator with valid but unusual arguments. Importing a module fills the catalogue."""

from difftest.fuzz.ops import identities, indexing, layers, losses, networks, pointwise, reductions, shapes  # noqa: F401
from difftest.fuzz.ops.catalogue import CATALOGUE, Entry

__all__ = ["CATALOGUE", "Entry"]
