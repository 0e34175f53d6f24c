"""A tiny language model as plain functions, with its blocks stacked for `scan`."""

import jax
import jax.numpy as jnp
import numpy as np

WORDS, WIDTH, DEPTH = 96, 32, 3


def weights(seed=0, tied=True):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return (random.normal(size=shape) / np.sqrt(shape[-2])).astype(np.float32)

    blocks = {"qkv": normal(DEPTH, WIDTH, 3, WIDTH) / 3, "up": normal(DEPTH, WIDTH, 48)}
    blocks["down"] = normal(DEPTH, 48, WIDTH)
    # One range for all the blocks would round the first one's weights to 0.
    sizes = np.float32([1e-3, 1, 1e3])[:, None, None]
    blocks["up"], blocks["down"] = blocks["up"] * sizes, blocks["down"] / sizes
    head = {} if tied else {"head": normal(WIDTH, WORDS)}
    return {"table": normal(WORDS, WIDTH) * 10, "blocks": blocks, **head}


def norm(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def block(x, w):
    q, k, v = jnp.einsum("btd,dne->nbte", norm(x), w["qkv"])
    scores = jnp.einsum("bte,bse->bts", q, k) / WIDTH**0.5
    is_seen = jnp.tril(jnp.ones(scores.shape[1:], bool))[None]
    x += jax.nn.softmax(jnp.where(is_seen, scores, -1e9)) @ v
    return x + jax.nn.relu(norm(x) @ w["up"]) @ w["down"], None


def logits_of(params, x):
    return norm(x) @ params.get("head", params["table"].T)


def scanned(params, tokens):
    x = jnp.take(params["table"], tokens, axis=0)
    return logits_of(params, jax.lax.scan(block, x, params["blocks"])[0])


def unrolled(params, tokens):
    x = jnp.take(params["table"], tokens, axis=0)
    for index in range(DEPTH):
        x, _ = block(x, jax.tree.map(lambda w, at=index: w[at], params["blocks"]))
    return logits_of(params, x)


def tokens(*shape, seed=1):
    return np.random.default_rng(seed).integers(0, WORDS, shape, np.int32)
