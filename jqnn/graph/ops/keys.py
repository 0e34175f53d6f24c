"""The graph's ops on PRNG keys. Each takes an array of keys, as JAX's own steps do."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, random

from jqnn.graph.ops.arrays import usable
from jqnn.graph.ops.op import Op

GENERATORS = ("threefry2x32", "rbg", "unsafe_rbg")


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def generator_of(dtype: Any) -> str | None:
    """The name of a key type's generator, if every supported JAX has it."""
    return next((name for name in GENERATORS if random.key_dtype(name) == dtype), None)


def _for_each(function: Callable[..., Array], *arrays: Array) -> Array:
    mapped = functools.reduce(lambda f, _: jax.vmap(f), range(arrays[0].ndim), function)
    return mapped(*arrays)


def _pairs(function: Callable[..., Array], keys: Array, others: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, others.shape)
    return _for_each(function, jnp.broadcast_to(keys, shape), jnp.broadcast_to(others, shape))


def _gamma(keys: Array, alpha: Array, *, log_space: bool) -> Array:
    draw = random.loggamma if log_space else random.gamma
    inner = alpha.shape[keys.ndim :]
    return _for_each(lambda key, a: draw(key, a, inner, alpha.dtype), keys, alpha)


def _poisson(keys: Array, rate: Array, *, dtype: str) -> Array:
    return _for_each(lambda key, r: random.poisson(key, r, dtype=usable(dtype)), keys, rate)


_OPS: dict[str, Callable[..., Any]] = {
    "random_seed": lambda seeds, *, generator: _for_each(
        functools.partial(random.key, impl=generator), seeds
    ),
    "random_wrap": lambda data, *, generator: random.wrap_key_data(data, impl=generator),
    "random_unwrap": random.key_data,
    "random_split": lambda keys, *, shape: _for_each(lambda key: random.split(key, shape), keys),
    "random_fold_in": functools.partial(_pairs, random.fold_in),
    "random_bits": lambda keys, *, shape, dtype: _for_each(
        lambda key: random.bits(key, shape, dtype), keys
    ),
    "random_gamma": _gamma,
    "random_poisson": _poisson,
}

RANDOM_OPS: dict[str, Op] = {name: Op(run) for name, run in _OPS.items()}
