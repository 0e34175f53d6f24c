"""Learned rounding, block by block (AdaRound, Nagel et al., 2020; AutoRound, Cheng et al., 2024).

GPTQ sees one layer, and counts all its outputs alike. Gradients of a whole block's error also see
the activations, the attention and the layers that follow. They move each weight by a fraction of
the gap between its levels, until some cross over.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.gptq import GPTQ
from jqnn.calibration.rounding import Block, Rounded, Weight
from jqnn.core import checks

_CHECKED = 4  # batches, on which the result has to beat GPTQ's
_REACH = 0.6  # in gaps, of a weight whose gradient never changes
_DECAY = 0.99


@dataclasses.dataclass(frozen=True)
class Learned(GPTQ):
    """The rounding rule `learned`, which improves GPTQ's codes by gradient descent.

    It moves all the weights of a `Block` of layers to lower the block's error, until some cross
    over to a neighbouring level (after AdaRound, by Nagel et al., 2020, and AutoRound, by Cheng et
    al., 2024). A block that does not improve keeps GPTQ's codes.

    Args:
        reads: What the rule needs. Tuning requires `"outputs"`.
        steps: The number of gradient steps for each block. Each step uses one batch.
    """

    steps: int = 64

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps, minimum=1)

    def tune(self, block: Block) -> Mapping[str, Rounded]:
        """Tune the weights of one block.

        Args:
            block: The layers, rounded by GPTQ.

        Returns:
            The new rounded values of each layer's weight, by the layer's name.
        """

        def nearest(states: Mapping[str, _State]) -> dict[str, Array]:
            return {name: own.nearest(states[name].place) for name, own in block.weights.items()}

        def error(values: Mapping[str, Array]) -> float:
            return sum(float(block.error(values, at)) for at in range(block.batches)[:_CHECKED])

        states = {name: _start(own, block.rounded[name]) for name, own in block.weights.items()}
        for step in range(self.steps):
            gradients = jax.grad(block.error)(nearest(states), step % block.batches)
            rate = 2 * _REACH / self.steps * (1 - step / self.steps)
            states = _updated(states, gradients, np.float32(rate), np.float32(step + 1))
        return min(block.rounded, nearest(states), key=error)


class _State(NamedTuple):
    """The state of RMSProp for one weight."""

    place: Array
    gap: Array
    power: Array


def _start(weight: Weight, rounded: Array) -> _State:
    """Start between the code and the float value, or all weights would cross at the same step."""
    below, above = weight.neighbours(weight.rows)
    gap = jnp.where(above > below, above - below, (above - below).max(1, keepdims=True))
    lean = jnp.tanh(1.5 * (weight.rows - rounded) / jnp.where(gap > 0, gap, 1))
    return _State(rounded + 0.49 * gap * lean, gap, jnp.zeros_like(gap))


@jax.jit
def _updated(
    states: Mapping[str, _State], gradients: Mapping[str, Array], rate: Array, count: Array
) -> dict[str, _State]:
    def step(state: _State, gradient: Array) -> _State:
        gradient *= state.gap  # in a unit that the weight's size does not change
        power = _DECAY * state.power + (1 - _DECAY) * jnp.square(gradient)
        direction = gradient / (jnp.sqrt(power / (1 - _DECAY**count)) + 1e-18)
        return _State(state.place - rate * state.gap * direction, state.gap, power)

    return {name: step(state, gradients[name]) for name, state in states.items()}
