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
_MEMORY = 0.99


@dataclasses.dataclass(frozen=True)
class Learned(GPTQ):
    """The rule `learned`: it starts from GPTQ's codes, and keeps those where it cannot beat them.

    Args:
        steps: Of gradient descent for each block, each on one batch.
    """

    steps: int = 64

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps, minimum=1)

    def tune(self, block: Block) -> Mapping[str, Rounded]:
        def nearest(states: Mapping[str, _State]) -> dict[str, Array]:
            return {name: own.nearest(states[name].place) for name, own in block.weights.items()}

        def error(values: Mapping[str, Array]) -> float:
            return sum(float(block.error(values, at)) for at in range(block.batches)[:_CHECKED])

        states = {name: _start(own, block.rounded[name]) for name, own in block.weights.items()}
        for step in range(self.steps):
            slopes = jax.grad(block.error)(nearest(states), step % block.batches)
            rate = 2 * _REACH / self.steps * (1 - step / self.steps)
            states = _stepped(states, slopes, np.float32(rate), np.float32(step + 1))
        return min(block.rounded, nearest(states), key=error)


class _State(NamedTuple):
    """Of RMSProp, for one weight."""

    place: Array
    gap: Array
    power: Array


def _start(weight: Weight, rounded: Array) -> _State:
    """Each leans towards its float value. From their codes, all would cross at the same step."""
    below, above = weight.neighbours(weight.rows)
    gap = jnp.where(above > below, above - below, (above - below).max(1, keepdims=True))
    lean = jnp.tanh(1.5 * (weight.rows - rounded) / jnp.where(gap > 0, gap, 1))
    return _State(rounded + 0.49 * gap * lean, gap, jnp.zeros_like(gap))


@jax.jit
def _stepped(
    states: Mapping[str, _State], slopes: Mapping[str, Array], rate: Array, count: Array
) -> dict[str, _State]:
    def step(state: _State, slope: Array) -> _State:
        slope *= state.gap  # in a unit that the weight's size does not change
        power = _MEMORY * state.power + (1 - _MEMORY) * jnp.square(slope)
        direction = slope / (jnp.sqrt(power / (1 - _MEMORY**count)) + 1e-18)
        return _State(state.place - rate * state.gap * direction, state.gap, power)

    return {name: step(state, slopes[name]) for name, state in states.items()}
