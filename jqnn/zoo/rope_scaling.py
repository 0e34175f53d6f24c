"""Recovering a config's `rope_scaling` from a `Llama`'s rotary frequencies, for export."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.rope import rope_options


def settings_for(base: float, stretch: np.ndarray, gain: float, context: int) -> dict[str, Any]:
    """The `rope_scaling` that gives these, or nothing if none of the usual ones does."""
    if (stretch == 1).all() and gain == 1:
        return {"rope_type": "default"}
    # The slowest pair shows the factor, unless it still lies on the ramp.
    factors = [round(float(stretch.max()), 5), 2.0, 4.0, 8.0, 16.0, 32.0]
    for tried in (each for factor in factors for each in _usual(factor, gain, context)):
        config = Config("rope_scaling", {"rope_theta": base, "rope_scaling": tried})
        found = rope_options(config, 2 * len(stretch), context)
        pairs = (found["rope_stretch"], stretch), (found["rope_gain"], gain)
        if all(np.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs):
            return tried
    return {}


def _usual(factor: float, gain: float, context: int) -> Iterator[dict[str, Any]]:
    if not (factor > 0 and gain > 0):
        return
    yield {"rope_type": "linear", "factor": factor}
    for original in (max(round(context / factor), 1), context, *(2**n for n in range(2, 21))):
        own = {"factor": factor, "original_max_position_embeddings": original}
        yield {"rope_type": "llama3", **own, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        yield {"rope_type": "yarn", **own}
        yield {"rope_type": "yarn", **own, "attention_factor": gain}
