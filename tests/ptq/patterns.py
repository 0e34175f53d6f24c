"""Small models that static int8 with plain ranges ruins, each with data to calibrate and test."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.models import normal, weight

A, B = weight(1, 16, 32), weight(2, 32, 8)


class Pattern(NamedTuple):
    model: Callable
    draw: Callable  # gives a batch for a seed
    spoil: Callable = list  # changes the calibration batches

    def batches(self, count=8):
        return self.spoil([self.draw(seed) for seed in range(count)])

    @property
    def unseen(self):
        return self.draw(1000)


def plain(seed):
    return normal(seed, 32, 16)


def mlp(x, first=A):
    return jax.nn.relu(x @ first) @ B


_UNITS = np.where(np.arange(16) == 3, 5e4, 1).astype(np.float32)[None]


def _with_large_feature(seed):
    return np.where(_UNITS > 1, _UNITS * (1 + plain(seed) / 10), plain(seed))


def _with_missing_value(batches):
    batches[2][5, 7] = -9999
    return batches


_HALVES = np.concatenate([weight(3, 32, 8), weight(4, 32, 8) / 200])


def _concatenation(x):
    parts = [jax.nn.relu(x @ A), jax.nn.relu(x @ (200 * weight(5, 16, 32)))]
    return jnp.concatenate(parts, -1) @ _HALVES


_MASK = np.where(np.arange(32) % 4, 0, -1e9).astype(np.float32)[None]
_FREQUENCIES = np.float32(10_000 ** -np.linspace(0, 1, 16))[None]


def _time(seed):
    return np.random.default_rng(seed).uniform(0, 1000, (32, 1)).astype(np.float32)


def _padded(seed):
    is_token = np.broadcast_to(np.arange(16)[:, None] < 4, (8, 16, 1))
    pad = 30 * normal(99, 16)
    return np.where(is_token, normal(seed, 8, 16, 16), pad), is_token.astype(np.float32)


def _masked_mean(x, mask):
    return (mlp(x) * mask).sum(1) / mask.sum(1)


def _recurrence(x):
    def step(state, row):
        return jnp.tanh(row @ (A / _UNITS.T) + state @ weight(6, 32, 32) / 2), None

    return jax.lax.scan(step, jnp.zeros((x.shape[0], 32)), x.swapaxes(0, 1))[0] @ B


def _sequences(seed):
    return np.stack([_with_large_feature(3 * seed + step) for step in range(3)], 1)


PATTERNS = {
    "a large feature": Pattern(lambda x: mlp(x, A / _UNITS.T), _with_large_feature),
    "a missing value": Pattern(mlp, plain, _with_missing_value),
    "a concatenation": Pattern(_concatenation, plain),
    "a mask": Pattern(lambda x: jax.nn.sigmoid(x @ A + _MASK) @ B, plain),
    "a time step": Pattern(lambda t: mlp(jnp.sin(t @ _FREQUENCIES)), _time),
    "both": Pattern(lambda x: mlp(x, A / _UNITS.T), _with_large_feature, _with_missing_value),
    "a loop before a layer": Pattern(_recurrence, _sequences),
    "padding": Pattern(_masked_mean, _padded),
}
