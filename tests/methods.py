"""A format, an observer, rounding rules and a transform, as a user would write them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jqnn
from jqnn.calibration import Range, Rescaling

LEVELS = jqnn.Codebook([-1, -0.6, -0.35, -0.15, 0, 0.2, 0.5, 1])


@dataclasses.dataclass(frozen=True)
class Sigmas:
    """An observer that covers a multiple of the root mean square."""

    width: float = 2.5

    def init(self):
        return jnp.zeros(2, "float32")

    def update(self, state, x):
        return state + jnp.stack([jnp.square(x).sum(), jnp.float32(x.size)])

    def merge(self, a, b):
        return a + b

    def finish(self, state):
        reach = self.width * jnp.sqrt(state[0] / state[1])
        return Range(-reach, reach)


def downward(weight):
    return weight.neighbours(weight.rows)[0]


downward.reads = "weights"


def carried(weight):
    """Each weight takes on the error of the one before, as far as their inputs are alike."""
    covariance, rows = weight.covariance[0], weight.rows
    shares = jnp.append(jnp.float32(0), jnp.diagonal(covariance, 1) / jnp.diagonal(covariance)[1:])

    def step(_, aims):
        return rows + shares[None] * jnp.roll(aims - weight.nearest(aims), 1, 1)

    return jax.lax.fori_loop(0, rows.shape[1], step, rows)


def balanced(kernel, inputs):
    """Channels of one size, which swap places in pairs."""
    return Rescaling(gain=inputs.std(0) + 0.1, rotation=np.eye(2)[::-1])
