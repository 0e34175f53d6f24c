"""Generating text from a quantized model that has no key-value cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.model.qmodel import QModel

_Text = tuple[Array, Array]  # the tokens so far, padded with zeros, and how many they are


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncached:
    """A causal model from tokens to logits, with a `step` that reads the whole text again."""

    score: QModel

    def cache(self, batch: int, capacity: int) -> _Text:
        return jnp.zeros((batch, capacity), jnp.int32), jnp.int32(0)

    def step(self, tokens: Array, cache: _Text) -> tuple[Array, _Text]:
        text, length = cache
        text = lax.dynamic_update_slice_in_dim(text, tokens, length, axis=1)
        logits, length = self.score(text), length + tokens.shape[1]
        if not isinstance(logits, Array) or logits.shape[:-1] != text.shape:
            raise TypeError(
                "model must return logits of shape (batch, length, vocabulary), "
                f"got {checks.brief(logits)}"
            )
        return logits[:, length - 1], (text, length)
