"""A 3-D CNN in the style of VoxNet, with BatchNorm and two more convolutions, and its training."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

_EPOCHS, _BATCH = 4, 16


class Block(nnx.Module):
    def __init__(self, channels: int, features: int, size: int, **options: Any) -> None:
        self.conv = nnx.Conv(channels, features, (size,) * 3, use_bias=False, **options)
        self.norm = nnx.BatchNorm(features, momentum=0.9, rngs=options["rngs"])

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(self.norm(self.conv(x)), 0.1)


class VoxNet(nnx.Module):
    """Occupancy grids `(batch, 30, 30, 30, 1)` to the scores of ten classes.

    `tuned` computes the same function in forms that XLA runs much faster on a CPU.
    """

    def __init__(self, tuned: bool = False) -> None:
        rngs, self.tuned = nnx.Rngs(0), tuned
        shared = {"rngs": rngs, **({"conv_general_dilated": _conv_as_2d} if tuned else {})}
        self.block1 = Block(1, 32, 5, strides=2, padding=1, **shared)  # to 14³
        self.block2 = Block(32, 32, 3, padding=0, **shared)  # to 12³, pooled to 6³
        self.block3 = Block(32, 64, 3, padding=1, **shared)
        self.block4 = Block(64, 64, 3, padding=0, **shared)  # to 4³, pooled to 2³
        self.hidden = nnx.Linear(8 * 64, 128, rngs=rngs)
        self.scores = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self._pool(self.block2(self.block1(x)))
        x = self._pool(self.block4(self.block3(x)))
        return self.scores(nnx.relu(self.hidden(x.reshape(x.shape[0], -1))))

    def _pool(self, x: Array) -> Array:
        if not self.tuned:
            return nnx.max_pool(x, (2, 2, 2), (2, 2, 2))
        for axis in (1, 2, 3):
            x = jnp.maximum(*(lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1)))
        return x


def _conv_as_2d(
    x: Array, w: Array, strides: Sequence[int], padding: Sequence[tuple[int, int]], **_: Any
) -> Array:
    """A 3-D convolution with its depth taps as channels, and its depth as part of the batch."""
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    span = x.shape[1] - len(w) + 1
    x = jnp.concatenate([x[:, tap : tap + span : strides[0]] for tap in range(len(w))], axis=-1)
    y = lax.conv_general_dilated(
        x.reshape(-1, *x.shape[2:]),
        jnp.concatenate(list(w), axis=-2),
        strides[1:],
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(*x.shape[:2], *y.shape[1:])


def train(grids: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The weights and statistics after a fixed schedule."""
    graphdef, params, statistics = nnx.split(VoxNet(tuned=True), nnx.Param, ...)
    steps = len(grids) // _BATCH
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(_EPOCHS * steps, 2e-3, 0.15), 0.9, 0.99)

    def loss(params: Any, statistics: Any, x: Array, y: Array) -> tuple[Array, Any]:
        model = nnx.merge(graphdef, params, statistics, copy=True)
        errors = optax.softmax_cross_entropy_with_integer_labels(model(x), y)
        return errors.mean(), nnx.state(model, nnx.BatchStat)

    @jax.jit
    def step(params: Any, statistics: Any, moments: Any, x: Array, y: Array) -> tuple[Any, ...]:
        (error, statistics), slopes = jax.value_and_grad(loss, has_aux=True)(
            params, statistics, x, y
        )
        updates, moments = optimizer.update(slopes, moments, params)
        return optax.apply_updates(params, updates), statistics, moments, error

    rng, moments = np.random.default_rng(0), optimizer.init(params)
    for epoch in range(_EPOCHS):
        total = 0.0
        for rows in rng.permutation(len(grids))[: steps * _BATCH].reshape(steps, _BATCH):
            x, y = grids[rows].astype(np.float32), labels[rows].astype(np.int32)
            params, statistics, moments, error = step(params, statistics, moments, x, y)
            total += float(error)
        print(f"epoch {epoch + 1} of {_EPOCHS}: loss {total / steps:.3f}", file=sys.stderr)
    return jax.device_get(jax.tree.leaves(nnx.state(nnx.merge(graphdef, params, statistics))))


def cached_weights(file: Path | None, grids: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    if file is not None and file.exists():
        with np.load(file) as stored:
            return list(stored.values())
    weights = train(grids, labels)
    if file is not None:
        with file.open("wb") as stream:
            np.savez(stream, *weights)
    return weights


def with_weights(weights: Sequence[Any], tuned: bool = False) -> VoxNet:
    """The model in evaluation mode."""
    graphdef, state = nnx.split(nnx.eval_shape(lambda: VoxNet(tuned)))
    if [w.shape for w in weights] != [w.shape for w in jax.tree.leaves(state)]:
        raise SystemExit("--weights holds the weights of another network: give a new file")
    model = nnx.merge(graphdef, jax.tree.structure(state).unflatten(map(jnp.asarray, weights)))
    model.eval()
    return model
