"""How a config sets rotary positions, in the spellings of transformers 4 and 5."""

from typing import Any

import numpy as np

from jqnn.zoo.reading.config import Config, Positive, Size

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


def rope_options(config: Config, size: int, context: int) -> dict[str, Any]:
    """The arguments of `Llama`, for heads of `size`."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    config.require(partial_rotary_factor=1, rope_interleaved=False)
    rope.require(partial_rotary_factor=1)
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", _KINDS, "default")
    base = rope.get("rope_theta", Positive, config.get("rope_theta", Positive, 10_000.0))
    original = config.get(_ORIGINAL, Size, rope.get(_ORIGINAL, Size, context))
    factor, gain = 1.0 if kind == "default" else rope.get("factor", Positive), 1.0

    # The share of each rate that stays as it is. The rest of it slows down by `factor`.
    pairs = np.arange(size // 2)
    kept = np.full(len(pairs), float(kind != "linear"))  # "dynamic" acts only past the context
    if kind == "llama3":
        low, high = (rope.get(f"{end}_freq_factor", Positive) for end in ("low", "high"))
        turns = original * base ** (-2 * pairs / size) / (2 * np.pi)
        kept = np.interp(turns, [low, high], [0, 1])
    elif kind == "yarn":
        rope.require(truncate=True)
        turns = np.array([rope.get("beta_fast", Positive, 32), rope.get("beta_slow", Positive, 1)])
        first, last = size / 2 * np.log(original / (2 * np.pi * turns)) / np.log(base)
        kept = np.interp(pairs, [max(np.floor(first), 0), min(np.ceil(last), size - 1)], [1, 0])
        gain = rope.get("attention_factor", Positive, 1 + 0.1 * float(np.log(max(factor, 1))))
    rope.require_no_others("type")
    stretch = tuple((1 / (kept + (1 - kept) / factor)).tolist())
    return {"rope_base": base, "rope_stretch": stretch, "rope_gain": gain}
