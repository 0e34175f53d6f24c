"""A mixture of experts, written in each of the usual ways."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.models import normal

EXPERTS, WIDTH, HIDDEN = 4, 64, 96
PARAMS = {
    "router": jnp.asarray(normal(0, WIDTH, EXPERTS) / 8),
    "up": jnp.asarray(normal(1, EXPERTS, WIDTH, HIDDEN) / 8),
    "down": jnp.asarray(normal(2, EXPERTS, HIDDEN, WIDTH) / 10),
}
TOKENS, UNSEEN = normal(3, 2, 200, WIDTH)


def stacked(p, x):
    h = jax.nn.relu(jnp.einsum("td,edf->etf", x, p["up"]))
    y = jnp.einsum("etf,efd->etd", h, p["down"])
    return (y * jax.nn.softmax(x @ p["router"]).T[..., None]).sum(0)


def gathered(p, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ p["router"]), 2)
    h = jax.nn.relu(jnp.einsum("td,tkdf->tkf", x, p["up"][chosen]))
    return jnp.einsum("tkf,tkfd->td", h * gates[..., None], jnp.take(p["down"], chosen, 0))


def mapped(p, x):
    def token(x, expert):
        return p["down"][expert].T @ jax.nn.relu(x @ p["up"][expert])

    return jax.vmap(token)(x, (x @ p["router"]).argmax(-1))


def ragged(p, x):
    chosen = (x @ p["router"]).argmax(-1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
    h = jax.nn.relu(lax.ragged_dot(x[order], p["up"], sizes))
    return lax.ragged_dot(h, p["down"], sizes)[jnp.argsort(order)]
