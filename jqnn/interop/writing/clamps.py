"""Activations that only clamp, which both formats apply to the codes themselves."""

import math
from typing import Any

from jqnn.ops.functions import FUNCTIONS, Clamp

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


def clamp_bounds(activation: Any) -> Bounds | None:
    """The bounds of an op's `activation` option, or None if it does more than clamp."""
    match activation:
        case None:
            return UNBOUNDED
        case str(name) if isinstance(clamp := FUNCTIONS.get(name), Clamp):
            return clamp.low, clamp.high
        case (low, high) if not isinstance(low, str):
            return low, high
    return None
