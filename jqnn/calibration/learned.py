"""Learned rounding, block by block (AdaRound, Nagel et al., 2020; AutoRound, Cheng et al., 2024).

GPTQ sees one layer, and counts all its outputs alike. Gradients of a whole block's error also see
the activations, the attention and the layers that follow. They move each weight by a fraction of
the gap to its neighbouring level, until some cross over.
"""

import dataclasses
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.gptq import GPTQ
from jqnn.calibration.rounding import Block, Rounded
from jqnn.core import checks

_CHECKS = 5
E = lambda k, v: type(v)(os.environ.get(k, v))


@dataclasses.dataclass(frozen=True)
class Learned(GPTQ):
    """The rule `learned`: it starts from GPTQ, and keeps what does best on samples set aside.

    Args:
        steps: Of gradient descent for each block, each on one batch.
    """

    steps: int = E("STEPS", 100)

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps, minimum=1)

    def tune(self, block: Block) -> Mapping[str, Rounded]:
        aside = range(block.batches // 8 or block.batches > 1) or range(1)
        used = range(len(aside), block.batches) or aside

        def error(values: Mapping[str, Array]) -> float:
            return sum(float(block.error(values, batch)) for batch in aside)

        best = values = moved = dict(block.rounded)
        least, gradient = error(best), jax.grad(block.error)
        gaps = {}
        for name, weight in block.weights.items():
            below, above = weight.neighbours(weight.rows * (1 - 1e-4) + 1e-12)
            gaps[name] = jnp.maximum(above - below, 0)
            gaps[name] = jnp.where(gaps[name] > 0, gaps[name], gaps[name].max(1, keepdims=True))
            if E("INIT", 0.0):
                moved = moved | {
                    name: moved[name]
                    + E("INIT", 0.0)
                    * jnp.clip(weight.rows - moved[name], -gaps[name] / 2, gaps[name] / 2)
                }
        moments = jax.tree.map(jnp.zeros_like, (values, values))
        log = [least]
        for step in range(self.steps):
            rate = np.float32(E("RATE", 3.0) / self.steps * (1 - step / self.steps))
            slopes = gradient(values, used[step % len(used)])
            moved, moments = _stepped(moved, moments, slopes, gaps, rate, np.float32(step + 1))
            values = {name: weight.nearest(moved[name]) for name, weight in block.weights.items()}
            if (self.steps - 1 - step) % -(-self.steps // _CHECKS) == 0:
                log.append(own := error(values))
                if own < least:
                    best, least = values, own
        print(
            list(best),
            np.round(np.array(log) / log[0], 3),
            log[0],
            np.mean([(values[n] != block.rounded[n]).mean() for n in best]),
            flush=True,
        )
        return best


@jax.jit
def _stepped(moved, moments, slopes, gaps, rate, t):
    b = E("B1", 0.9)
    m = jax.tree.map(lambda m, g: b * m + (1 - b) * g, moments[0], slopes)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], slopes)
    moved = jax.tree.map(
        lambda x, m, v, gap: (
            x - rate * gap * m / (1 - b**t) / (jnp.sqrt(v / (1 - 0.99**t)) + 1e-30)
        ),
        moved,
        m,
        v,
        gaps,
    )
    return moved, (m, v)
