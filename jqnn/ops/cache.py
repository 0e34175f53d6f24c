"""The keys and values that a decoder keeps between steps, as floats or int8."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jqnn.core import checks
from jqnn.ops.products.precision import float_precision

_DTYPES = ("float32", "bfloat16", "float16", "int8")
_LARGEST_CODE = 127


class KVCache(NamedTuple):
    """The keys and values of one attention layer, kept between the steps of decoding.

    Make one with `KVCache.create`. At each step, `append` the new tokens and then call `attend`.
    The cache is an immutable pytree of fixed size, so it can be carried through `jit` and `scan`.
    An int8 cache has one symmetric scale for each token and head.

    Attributes:
        keys: The keys, of shape `(batch, heads, capacity, head_size)`, as floats or int8 codes.
        values: The values, of the same shape and type.
        key_scales: The scales of int8 keys, of shape `(batch, heads, capacity)`, or else None.
        value_scales: The scales of int8 values, of the same shape, or else None.
        length: The number of tokens appended to each sequence, of shape `(batch,)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jqnn
        >>> cache = jqnn.KVCache.create(batch=1, capacity=16, heads=2, head_size=8, dtype="int8")
        >>> queries = keys = values = jnp.ones((1, 3, 2, 8))
        >>> cache = cache.append(keys, values)
        >>> cache.attend(queries).shape, cache.length.tolist()
        ((1, 3, 2, 8), [3])
    """

    keys: Array
    values: Array
    key_scales: Array | None
    value_scales: Array | None
    length: Array

    @classmethod
    def create(
        cls, batch: int, capacity: int, heads: int, head_size: int, dtype: DTypeLike = jnp.float32
    ) -> "KVCache":
        """Make an empty cache.

        Args:
            batch: The number of sequences.
            capacity: The largest number of tokens in a sequence.
            heads: The number of key and value heads, which may be less than that of query heads.
            head_size: The number of features in a head.
            dtype: The type that is stored: "float32", "bfloat16", "float16" or "int8".

        Returns:
            A cache in which every sequence has the length 0.
        """
        sizes = {"batch": batch, "heads": heads, "capacity": capacity, "head_size": head_size}
        shape = tuple(checks.size(name, size, minimum=1) for name, size in sizes.items())
        if not any(dtype == name or dtype == np.dtype(name) for name in _DTYPES):
            raise ValueError(f"dtype={dtype!r} is not one of {', '.join(_DTYPES)}")
        # Separate arrays, since one buffer cannot be donated twice.
        keys, values = (jnp.zeros(shape, dtype) for _ in range(2))
        key_scales, value_scales = (
            jnp.zeros(shape[:3], jnp.float32) if keys.dtype == jnp.int8 else None for _ in range(2)
        )
        return cls(keys, values, key_scales, value_scales, jnp.zeros(shape[:1], jnp.int32))

    @property
    def capacity(self) -> int:
        """The largest number of tokens that a sequence can have."""
        return self.keys.shape[-2]

    def positions(self, tokens: int) -> Array:
        """Compute the positions of the next tokens, for position embeddings.

        Args:
            tokens: How many tokens are about to be appended.

        Returns:
            An int32 array of shape `(batch, tokens)`, which counts up from `length`.
        """
        return self.length[:, None] + jnp.arange(tokens, dtype=jnp.int32)[None]

    def append(self, keys: Array, values: Array) -> "KVCache":
        """Add tokens to the end of every sequence.

        Args:
            keys: Floats of shape `(batch, tokens, heads, head_size)`.
            values: Floats of the same shape.

        Returns:
            A new cache that also holds these tokens.

        Raises:
            ValueError: If the tokens exceed the capacity. A traced `length` cannot be checked, so
                under `jit` the extra tokens are dropped and `attend` returns NaN for them.
        """
        batch, heads, _, size = self._shape()
        _require_floats("keys", keys, (batch, None, heads, size))
        _require_floats("values", values, keys.shape)
        tokens, held = keys.shape[1], 0 if checks.is_traced(self.length) else self.length
        if isinstance(tokens, int) and isinstance(self.capacity, int):
            most = int(np.max(np.asarray(held)))
            if most + tokens > self.capacity:
                raise ValueError(
                    f"the cache is full: it has capacity={self.capacity} and holds {most} tokens, "
                    f"so {tokens} more do not fit"
                )
        places = jnp.broadcast_to(self.positions(tokens)[:, None], (batch, heads, tokens))
        new_keys, key_scales = _stored(self.keys, self.key_scales, keys, places)
        new_values, value_scales = _stored(self.values, self.value_scales, values, places)
        return KVCache(new_keys, new_values, key_scales, value_scales, self.length + tokens)

    def attend(self, queries: Array, *, scale: float | None = None) -> Array:
        """Compute causal attention for the tokens that were appended last.

        Args:
            queries: Floats of shape `(batch, tokens, query_heads, head_size)`. If there are more
                query heads than the cache has, neighbouring ones share a head of the cache.
            scale: The factor for the attention scores. The default is `head_size ** -0.5`.

        Returns:
            The attention output, in the shape and type of `queries`.
        """
        batch, heads, capacity, size = self._shape()
        _require_floats("queries", queries, (batch, None, None, size))
        tokens, (group, rest) = queries.shape[1], divmod(queries.shape[2], heads)
        if rest:
            raise ValueError(
                f"queries has {queries.shape[2]} heads, not a multiple of the cache's {heads}"
            )
        rows = queries.reshape(batch, tokens, heads, group, size).transpose(0, 2, 3, 1, 4)
        scores = _product(rows, self.keys, axis=3)
        scores *= 1 / math.sqrt(size) if scale is None else scale
        if self.key_scales is not None:
            scores *= self.key_scales[:, :, None, None]

        # A token that the cache does not hold sees nothing, and its softmax is NaN.
        own = (self.positions(tokens) - tokens)[:, None, None, :, None]
        slots = jnp.arange(capacity, dtype=jnp.int32).reshape(1, 1, 1, 1, capacity)
        weights = jax.nn.softmax(jnp.where((slots <= own) & (own < capacity), scores, -jnp.inf))
        if self.value_scales is not None:
            weights *= self.value_scales[:, :, None, None]
        mixed = _product(weights.astype(queries.dtype), self.values, axis=2)
        return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)

    def _shape(self) -> tuple[int, ...]:
        meaning = "(batch, heads, capacity, head_size); map or scan over a stack of caches"
        checks.rank("the cache's keys", self.keys, 4, meaning)
        return self.keys.shape


def _require_floats(name: str, x: Any, shape: tuple[Any, ...]) -> None:
    if not hasattr(x, "dtype") or not checks.is_float(x):
        raise TypeError(f"{name} must be an array of floats, got {checks.brief(x)}")
    if x.ndim != 4 or any(
        size not in (None, own) for size, own in zip(shape, x.shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be (batch, tokens, heads, head_size) = ({expected}), got {x.shape}"
        )


def _product(x: Array, held: Array, axis: int) -> Array:
    """A plain batched matmul. With more axes, XLA would transpose the cache at each step."""
    batch, heads, group, tokens, depth = x.shape
    rows, axes = x.reshape(batch, heads, group * tokens, depth), (((3,), (axis,)), ((0, 1), (0, 1)))
    y = lax.dot_general(rows, held.astype(x.dtype), axes, float_precision(), jnp.float32)
    return y.reshape(batch, heads, group, tokens, y.shape[-1])


def _stored(
    held: Array, scales: Array | None, new: Array, places: Array
) -> tuple[Array, Array | None]:
    new = new.transpose(0, 2, 1, 3)
    if scales is None:
        return _scattered(held, new.astype(held.dtype), places), None
    new = new.astype(jnp.float32)
    step = jnp.where(jnp.isnan(new), jnp.inf, jnp.abs(new)).max(-1) / _LARGEST_CODE
    step = jnp.where(step < jnp.inf, step, jnp.nan)  # a maximum may pass over NaN itself
    codes = jnp.round(new / jnp.where(step > 0, step, 1)[..., None])
    codes = jnp.clip(codes, -_LARGEST_CODE, _LARGEST_CODE).astype(jnp.int8)
    return _scattered(held, codes, places), _scattered(scales, step, places)


def _scattered(held: Array, new: Array, places: Array) -> Array:
    """Unlike an updated slice, a scatter needs no bound on open sizes, and can drop a token."""
    axes = lax.ScatterDimensionNumbers(tuple(range(3, new.ndim)), (2,), (2,), (0, 1), (0, 1))
    return lax.scatter(held, places[..., None], new, axes, mode="drop")
