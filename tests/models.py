"""Small models, each written as a user of its framework would write it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import lax

from jqnn.core.formats import format_of
from jqnn.spec.recipe import as_recipe
from jqnn.spec.specs import Spec


def normal(seed, *shape):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def weight(seed, *shape):
    return normal(seed, *shape) / np.float32(np.sqrt(np.prod(shape[:-1])))


def unsettled(tree):
    """Moves BatchNorm's statistics and every bias off their neutral starting values."""
    return jax.tree.map(lambda x: x + 0.3 * abs(normal(1, *x.shape)) if x.ndim == 1 else x, tree)


class NnxNet(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Conv(3, 20, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(20, rngs=rngs)
        self.block = nnx.List([nnx.Conv(20, 20, (3, 3), rngs=rngs)])
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.head = nnx.Linear(320, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x)))
        x = nnx.max_pool(nnx.relu(x + self.block[0](x)), (2, 2), (2, 2))
        x = x if self.dropout is None else self.dropout(x)
        return self.head(x.reshape(x.shape[0], -1))


def nnx_net():
    model = NnxNet()
    nnx.update(model, unsettled(nnx.state(model)))
    model.eval()
    return model


class TiedNet(nnx.Module):
    """The embedding table is also the output head."""

    def __init__(self):
        self.embed = nnx.Embed(500, 16, rngs=nnx.Rngs(0))
        self.mix = nnx.Linear(16, 16, rngs=nnx.Rngs(1))

    def __call__(self, ids):
        x = self.embed(ids)
        return self.embed.attend(x + nnx.relu(self.mix(x)))


class LinenNet(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=not self.train)(nn.Conv(8, (3, 3), 2)(x))
        x = nn.Conv(8, (3, 3), feature_group_count=8, name="depthwise")(nn.relu6(x))
        x = nn.avg_pool(nn.gelu(x), (3, 3), padding="SAME", count_include_pad=False)
        return nn.remat(nn.Dense)(10, name="head")(x.mean((1, 2)))


def linen_net():
    return LinenNet(), unsettled(LinenNet().init(jax.random.key(0), jnp.ones((1, 8, 8, 3))))


def equinox_net():
    """Channels first, one example at a time."""
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0]),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(8, 8, 3, key=keys[1]),
        eqx.nn.Lambda(jax.nn.silu),
        eqx.nn.AdaptiveAvgPool2d(1),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(8, 10, key=keys[2]),
    ]
    return eqx.nn.Sequential(layers)


def mlp(x):
    return jnp.maximum(x @ weight(0, 16, 32) + normal(1, 1, 32), 0) @ weight(2, 32, 4)


def residual_cnn(channels_first):
    layout = "NCHW" if channels_first else "NHWC"
    channels, space = (1, (2, 3)) if channels_first else (3, (1, 2))

    def conv(x, seed, inputs):
        y = lax.conv_general_dilated(
            x, weight(seed, 3, 3, inputs, 8), (1, 1), "SAME", None, None, (layout, "HWIO", layout)
        )
        return y + jnp.expand_dims(normal(seed, 8), [a for a in range(4) if a != channels])

    def model(x):
        x = jax.nn.relu(conv(x, 0, 3))
        window = [2 if axis in space else 1 for axis in range(4)]
        x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
        x = jnp.concatenate([jax.nn.relu(x + conv(x, 1, 8)), x], channels)
        x = jnp.pad(x, [(1, 0) if axis in space else (0, 0) for axis in range(4)])
        return jax.nn.leaky_relu(conv(x, 2, 16)).mean(space) @ weight(3, 8, 10)

    return model


def everything(x, extra):
    """Several inputs, pytree outputs, and many ops that have no integer form."""
    h = jax.nn.relu(x @ weight(0, 16, 8)) + jnp.asarray(normal(1, 5, 8))[extra["token"]]
    h = jax.nn.softmax(jnp.cumsum(h, 1)) @ weight(2, 8, 8)
    state, steps = lax.scan(lambda c, row: (c + jnp.sin(row), c), jnp.zeros(8, h.dtype), h)
    grown = lax.while_loop(lambda y: abs(y).sum() < 99, lambda y: y * 2 + 1, state)
    picked = lax.cond(x[0, 0] > 0, jnp.cos, jnp.exp, h).at[:, 1].add(1.0)
    return {
        "logits": h,
        "ranked": (jnp.sort(h, 1)[:, ::-2], lax.top_k(h, 2)[0], None),
        "others": [steps, grown, jnp.stack([picked, jnp.tile(h[:, :4], (1, 2))]), h.var(0)],
    }


def everything_batch(size, seed=0):
    return normal(seed, size, 16), {"token": np.arange(size, dtype=np.int32) % 5}


def spec_of(dtype="int8", **settings):
    return Spec(dtype, **{"bits": format_of(dtype).bits, **settings})


def unchecked(recipe="w8a8"):
    """For a model that is far from float on purpose, or whose accuracy is beside the point."""
    return as_recipe(as_recipe(recipe).to_dict() | {"check": False})
