"""Seeded random programs on sequences `(batch, length, channels)`, each with a random recipe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.models import normal, weight

LAYOUT = ("NWC", "WIO", "NWC")
RECIPES = [
    *("w8a8", "w8a8", "w8a8", "w8a8", "w4a8", "w8a8-dynamic", "w4a8-dynamic", "w8", "w4", "fp8"),
    {"default": {"weights": {"symmetric": False}}},
    {"default": {"weights": {"bits": 7}, "activations": {"symmetric": True, "bits": 6}}},
    {"default": {"weights": {"dtype": "uint8"}, "activations": {"dtype": "uint8"}}},
    {"fuse_activations": "all"},
    {"rules": [{"match": ":first", "skip": True}]},
    *({"numerics": name} for name in ("litert", "torch-x86", "torch-qnnpack")),
]


class Draw:
    """Makes the same choices each time that a program is traced."""

    def __init__(self, seed, is_open=False):
        self._rng, self.is_open = np.random.default_rng(seed), is_open

    def __call__(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def seed(self):
        return int(self._rng.integers(2**31))


def dense(draw, x, features=None):
    features = features or draw(4, 6, 8, 32)
    y = x @ weight(draw.seed(), x.shape[-1], features)
    return draw(y, y + normal(draw.seed(), *[1] * (x.ndim - 1), features))


def conv(draw, x):
    channels = x.shape[-1]
    groups = draw(1, 1, channels, 2 - channels % 2)
    kernel = weight(draw.seed(), draw(1, 2, 3), channels // groups, groups * draw(1, 2, 4))
    strides, dilation = (draw(1, 1, 2),), (draw(1, 1, 2),)
    padding = draw("SAME", [(2, 2)], [(4, 0)])
    y = lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, LAYOUT, groups)
    return y + normal(draw.seed(), 1, 1, y.shape[-1])


def upsample(draw, x):
    kernel = weight(draw.seed(), draw(2, 3), x.shape[-1], 4)
    return lax.conv_transpose(x, kernel, (2,), "SAME", dimension_numbers=LAYOUT)


def attention(draw, x):
    q, k, v = (dense(draw, x, 8) for _ in range(3))
    scores, mask = q @ k.mT / 4, jnp.tril(jnp.ones((1, x.shape[1], x.shape[1]), bool))
    return jax.nn.softmax(draw(scores, jnp.where(mask, scores, -jnp.inf))) @ v


def activation(draw, x):
    nn = jax.nn
    return draw(
        *(nn.relu, nn.relu, nn.relu6, nn.leaky_relu, nn.sigmoid, nn.silu, nn.gelu, nn.elu),
        *(nn.softmax, nn.softplus, nn.hard_swish, jnp.tanh, jnp.abs, jnp.negative, jnp.square),
        lambda x: nn.gelu(x, approximate=False),
        lambda x: jnp.clip(x, -0.5, 0.7),
        lambda x: 1 / (1 + x * x) * x,
    )(x)


def combine(draw, x):
    other = draw(
        lambda: dense(draw, x, x.shape[-1]),
        lambda: x[:, ::-1],
        lambda: dense(draw, x, x.shape[-1]).mean(1, keepdims=True),
        lambda: dense(draw, x, 1),
        lambda: normal(draw.seed(), 1, 1, x.shape[-1]),
    )()
    operands = draw((x, other), (other, x))
    return draw(jnp.add, jnp.add, jnp.multiply, jnp.subtract, jnp.maximum)(*operands)


def pad(draw, x):
    mode = draw("constant", "constant", "edge", "edge", "edge" if draw.is_open else "wrap")
    fill = {"constant_values": draw(0, 0, -1.5)} if mode == "constant" else {}
    return jnp.pad(x, ((0, 0), draw((1, 1), (0, 1), (1, 0)), draw((0, 0), (1, 1))), mode, **fill)


def pool(draw, x):
    window, strides = (1, draw(2, 3), 1), (1, draw(1, 2), 1)
    if draw(True, False):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME")
    return lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME") / window[1]


def move(draw, x):
    batch, length, channels = x.shape
    return draw(
        lambda: x[:, ::2],
        lambda: x[:, ::-1, ::-1],
        lambda: jnp.roll(x, 1, 1),
        lambda: jnp.repeat(x, 2, 1),
        lambda: jnp.tile(x, (1, 1, 2)),
        lambda: x.mT.reshape(batch, length, channels),
        lambda: jnp.concatenate([x, dense(draw, x)], 2),
        lambda: jnp.concatenate([x, 2 * x[:, :1]], 1),
    )()


def empty_slice(draw, x):
    return draw(
        lambda: jnp.concatenate([x[:, :0], x, x[:, 1:]], 1),
        lambda: jnp.concatenate([x, dense(draw, x, x.shape[-1])[:, :0]], 1),
        lambda: jnp.concatenate([jax.nn.relu(dense(draw, x[:, 1:], x.shape[-1])), x], 1),
        lambda: x + x[:, :, :0].sum(2, keepdims=True),
        lambda: jnp.concatenate([jnp.repeat(x[:, :, :1], 0, 2), x], 2),
    )()


def gather(draw, x):
    picks = np.int32([draw(0, 1, 2, -1, 40) for _ in range(6)])
    return draw(
        lambda: jnp.take(x, picks, 2, mode="clip"),
        lambda: jnp.take(x, picks, 2, fill_value=0.5),
        lambda: x[:, picks],
        lambda: x.at[:, 0].set(0.25),
        lambda: x.at[:, :, picks].add(1.0),
        lambda: lax.dynamic_slice_in_dim(x, picks[0], 1, 1) + x,
    )()


def statistics(draw, x):
    return draw(
        lambda: jax.nn.standardize(x, epsilon=0.1),
        lambda: x - x.max(draw(1, 2), keepdims=True),
        lambda: x + x.sum(1, keepdims=True) / x.shape[1],
        lambda: x.cumsum(1),
        lambda: jnp.sort(x, draw(1, 2)),
        lambda: lax.top_k(x, min(3, x.shape[-1]))[0],
    )()


STEPS = [
    *(dense, dense, conv, conv, conv, upsample, attention, activation, activation, activation),
    *(combine, combine, pad, pad, pool, pool, move, move, empty_slice, gather, statistics),
]
REFUSED = {"cummax": lambda _, x: lax.cummax(x, 1), "lgamma": lambda _, x: lax.lgamma(1 + abs(x))}


class Program(NamedTuple):
    function: object
    recipe: object
    shapes: str
    calibration: np.ndarray
    inputs: list
    refused: str | None  # the op in it that has no ONNX form


def program(seed):
    choose, rng = Draw([seed, 0]), np.random.default_rng(seed)
    steps = [choose(*STEPS) for _ in range(choose(3, 4, 5, 6))]
    steps.insert(choose(0, 0, 1, 2), choose(dense, conv))
    refused = list(REFUSED)[seed // 50 % 2] if seed % 50 == 49 else None
    steps += [REFUSED[refused]] if refused else []
    takes_tokens, is_open = choose(True, False, False, False), choose(True, False)
    length, channels = choose(5, 8), choose(3, 4, 16, 64)

    def function(x):
        draw = Draw([seed, 1], is_open)
        if takes_tokens:
            x = jnp.take(normal(seed, 20, channels), x, 0, mode=draw("fill", "clip"))
        for step in steps:
            x = step(draw, x)
        return draw(lambda: x, lambda: dense(draw, x), lambda: dense(draw, x.mean(1)))()

    def examples(batch, length, is_spoiled=False):
        if takes_tokens:
            x = rng.integers(20, size=(batch, length), dtype=np.int32)
        else:
            x = rng.normal(0.5, 1, (batch, length, channels)).astype(np.float32)
        if is_spoiled:
            x.reshape(batch, -1)[1, 1] = 20 if takes_tokens else np.nan
        return x

    lengths = (1, 7) if is_open else (length, length)
    inputs = [examples(1, lengths[0]), examples(5, lengths[1]), examples(5, lengths[1], True)]
    shapes = "b, t, ..." if is_open else "b, ..."
    return Program(function, choose(*RECIPES), shapes, examples(16, length), inputs, refused)
