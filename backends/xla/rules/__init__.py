"""ATen-to-JAX rules, one module for each family of operators. Importing a module registers its rules."""

from . import (
    activations,
    attention,
    creation,
    indexing,
    linear,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from .registry import RULES, Site

__all__ = [
    "RULES",
    "Site",
    "activations",
    "attention",
    "creation",
    "indexing",
    "linear",
    "pointwise",
    "pooling",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
]
