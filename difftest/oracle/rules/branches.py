"""What the branches of an activation's backward give for a NaN. One that is not listed has no branch to choose."""

import math
from collections.abc import Callable, Sequence

from difftest.aten.tables import Arguments, Table

SLOPES: Table[Callable[[Arguments], Sequence[float]]] = Table(
    {
        "threshold_backward hardtanh_backward hardshrink_backward softshrink_backward": lambda a: (0, 1),
        "leaky_relu_backward": lambda a: (a.negative_slope, 1),
        "elu_backward": lambda a: (math.nan, a.scale),
        "softplus_backward": lambda a: (math.nan, 1),
        "hardswish_backward": lambda a: (0, math.nan, 1),
        "hardsigmoid_backward": lambda a: (0, 1 / 6),
        "logit_backward": lambda a: (0, math.nan),
    }
)
"""The factor by which each branch multiplies the gradient."""
