"""ATen-to-JAX rules, one module for each family of operators. Importing a module registers its rules."""

from . import (
    activations,
    attention,
    creation,
    derivatives,
    indexing,
    linear,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from .registry import DERIVATIVES, RULES, Site

__all__ = [
    "DERIVATIVES",
    "RULES",
    "Site",
    "activations",
    "attention",
    "creation",
    "derivatives",
    "indexing",
    "linear",
    "pointwise",
    "pooling",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
]
