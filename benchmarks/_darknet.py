"""A Darknet-style network for the MNIST digits, and a plain optax loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

Digits = tuple[np.ndarray, np.ndarray]
Apply = Callable[[Any, Any, Array], tuple[Array, Any]]
BATCH, TRAINING_EXAMPLES = 50, 6000


class Unit(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(self.norm(self.conv(x)), 0.1)


class Darknet(nnx.Module):
    """Strided 3×3 units, with a residual pair of 1×1 and 3×3 units after the second."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem, self.down = Unit(1, 16, 3, 2, rngs), Unit(16, 32, 3, 2, rngs)
        self.squeeze, self.expand = Unit(32, 16, 1, 1, rngs), Unit(16, 32, 3, 1, rngs)
        self.last = Unit(32, 64, 3, 2, rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.down(self.stem(x))
        x = self.last(x + self.expand(self.squeeze(x)))
        return self.head(self.dropout(x.reshape(x.shape[0], -1)))


def digits(file: Path) -> tuple[Digits, Digits]:
    """A seeded split into digits to train on and digits to score."""
    with np.load(file) as content:
        x, y = (content["x"] / 255).astype(np.float32).reshape(-1, 28, 28, 1), content["y"]
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [TRAINING_EXAMPLES])
    return (x[train], y[train].astype(np.int32)), (x[test], y[test].astype(np.int32))


def fit(apply: Apply, params: Any, state: Any, data: Digits, epochs: int, rate: float) -> Any:
    """The parameters and state after training."""
    (x, y), random = data, np.random.default_rng(0)
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, epochs * len(y) // BATCH))

    @jax.jit
    def step(params: Any, state: Any, moments: Any, x: Array, y: Array) -> Any:
        def loss(params: Any) -> Any:
            logits, changed = apply(params, state, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed

        gradients, changed = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), changed, moments

    moments = optimizer.init(params)
    for _ in range(epochs):
        for rows in random.permutation(len(y)).reshape(-1, BATCH):
            params, state, moments = step(params, state, moments, x[rows], y[rows])
    return params, state


def trained(data: Digits, epochs: int = 10) -> Darknet:
    """The float model, in evaluation mode."""
    graphdef, params, state = nnx.split(Darknet(nnx.Rngs(0)), nnx.Param, ...)

    def apply(params: Any, state: Any, x: Array) -> tuple[Array, Any]:
        model = nnx.merge(graphdef, params, state, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    model = nnx.merge(graphdef, *fit(apply, params, state, data, epochs, 5e-3))
    model.eval()
    return model
