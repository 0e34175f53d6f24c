"""What the zoo's transformers share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.core import checks
from jqnn.data.text import Tokenizer
from jqnn.ops.cache import KVCache
from jqnn.ptq.params.lift import lift

Cache = tuple[KVCache, ...]
Linear = Callable[..., nnx.Linear]
Method = TypeVar("Method", bound=Callable[..., Any])
# Under the names that configs give them.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nnx.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nnx.gelu),
    "quick_gelu": lambda x: x * nnx.sigmoid(1.702 * x),
    "relu": nnx.relu,
    **dict.fromkeys(("silu", "swish"), nnx.silu),
}


def on_codes(method: Method) -> Method:
    """A model's method, which also runs when weights are `QTensor`s."""

    @functools.wraps(method)
    def lifted(model: nnx.Module, *args: Any) -> Any:
        return lift(method, dtype=float_type(model))(model, *args)

    return lifted  # type: ignore[return-value]


def float_type(model: nnx.Module) -> Any:
    """The type that a model computes in, whatever its weights are held as."""
    firsts = (each for each in vars(model).values() if isinstance(each, nnx.Embed | nnx.Conv))
    return next((layer.param_dtype for layer in firsts), jnp.float32)


class LanguageModel(nnx.Module):
    """A decoder, whose output head is its embedding table unless it has an `lm_head`.

    A token outside the vocabulary, or past the `context` or the cache's capacity, is an error.
    Where it cannot be, because it is traced, the logits of its sequence are NaN from there on.

    Attributes:
        context: The longest sequence that it takes.
        tokenizer: Turns text into its tokens, if it came with one.
    """

    context: int
    tokenizer: Tokenizer | None
    cache_shape: tuple[int, int, int]  # layers, key heads and head size
    lm_head: nnx.Embed | None

    def __call__(self, tokens: Array) -> Array:
        """`(batch, length)` tokens to float32 logits of shape `(batch, length, vocabulary)`."""
        return self._score(self.checked(tokens))

    @on_codes
    def _score(self, tokens: Array) -> Array:
        positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        rows = table_rows(tokens, len(self._table()))
        x, _ = self._hidden(rows, positions, [None] * self.cache_shape[0])
        return self._logits(x, positions < self.context)

    def step(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Reads a prompt or one more token. Gives the last token's logits, and the new cache."""
        layers = self.cache_shape[0]
        if len(cache) != layers or not all(isinstance(own, KVCache) for own in cache):
            raise TypeError(
                f"cache must be {layers} KVCaches, as from model.cache(batch, capacity)"
            )
        held = 0 if checks.is_traced(cache[0].length) else int(np.asarray(cache[0].length).max())
        return self._step(self.checked(tokens, held), cache)

    @on_codes
    def _step(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        rows = table_rows(tokens, len(self._table()))
        x, caches = self._hidden(rows, cache[0].positions(rows.shape[1]), cache)
        length = caches[0].length
        fits = (length <= self.context) & (length <= caches[0].capacity)
        return self._logits(x[:, -1:][:, 0], fits), tuple(caches)

    def cache(self, batch: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty `KVCache` for each layer: of the model's own type, or `dtype="int8"`."""
        if checks.integer("capacity", capacity, minimum=1) > self.context:
            raise ValueError(f"capacity={capacity} is more than the context of {self.context}")
        layers, heads, size = self.cache_shape
        dtype = float_type(self) if dtype is None else dtype
        return tuple(KVCache.create(batch, capacity, heads, size, dtype) for _ in range(layers))

    def _table(self) -> Array:
        raise NotImplementedError

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        raise NotImplementedError

    def _logits(self, x: Array, is_valid: Array) -> Array:
        head = self._table() if self.lm_head is None else self.lm_head.embedding[...]
        head = head.astype(x.dtype)
        logits = jnp.einsum("...d,vd->...v", x, head, preferred_element_type=jnp.float32)
        # A NaN from further up would not survive being quantized.
        return jnp.where(is_valid[..., None], logits, jnp.nan)

    def checked(self, tokens: Any, held: int = 0) -> Array:
        """`tokens` as an array, once they are known to fit after `held` others."""
        return checked_tokens("tokens", tokens, len(self._table()), self.context, held)


def checked_tokens(name: str, tokens: Any, vocabulary: int, context: int, held: int = 0) -> Array:
    tokens = checks.exact_array(name, tokens)
    checks.integers(name, tokens)
    checks.rank(name, tokens, 2, "(batch, length)")
    if not checks.is_traced(tokens):
        require_known(name, np.asarray(tokens), vocabulary)
    length = tokens.shape[1]
    if isinstance(length, int) and not 0 < length <= context - held:
        raise ValueError(
            f"{name} has length {length}{f', after {held} in the cache' if held else ''}, "
            f"but the model takes 1 to {context} in all"
        )
    return tokens


def table_rows(tokens: Array, vocabulary: int) -> Array:
    """A table gives NaN for a row past its end, but would count a negative one from there."""
    rows = tokens if tokens.dtype.itemsize > 4 else tokens.astype(jnp.int32)
    return jnp.where((rows >= 0) & (rows < vocabulary), rows, vocabulary).astype(jnp.int32)


def int32_tokens(name: str, tokens: Array) -> np.ndarray:
    checks.integers(name, tokens)
    given = np.asarray(tokens)
    checks.require_all(name, given, given == given.astype(np.int32), "within int32")
    return given.astype(np.int32)


def require_known(name: str, tokens: np.ndarray, vocabulary: int) -> None:
    is_known = (tokens >= 0) & (tokens < vocabulary)
    checks.require_all(name, tokens, is_known, f"from 0 to {vocabulary - 1}")


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    cache: KVCache | None,
    scale: float | None = None,
    window: int | None = None,
) -> tuple[Array, KVCache]:
    """Heads of `(batch, tokens, heads, head_size)` to `(batch, tokens, width)`."""
    batch, tokens, heads, size = q.shape
    if cache is None:
        length = jnp.full((batch,), tokens, jnp.int32)
        cache = KVCache(k.swapaxes(1, 2), v.swapaxes(1, 2), None, None, length)
    else:
        cache = cache.append(k, v)
    y = cache.attend(q, scale=scale) if window is None else _attend_within(window, q, cache)
    return y.reshape(batch, tokens, heads * size), cache


def _attend_within(window: int, q: Array, cache: KVCache) -> Array:
    """`cache.attend`, where a token sees only the last `window` tokens, itself included."""
    (batch, tokens, heads, size), key_heads = q.shape, cache.keys.shape[1]
    keys, values = (
        held.astype(q.dtype) if scales is None else held.astype(scales.dtype) * scales[..., None]
        for held, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales))
    )
    rows = q.reshape(batch, tokens, key_heads, heads // key_heads, size).astype(keys.dtype)
    scores = jnp.einsum("bthgd,bhsd->bhgts", rows, keys, preferred_element_type=jnp.float32)
    slots = jnp.arange(cache.capacity, dtype=jnp.int32)[None, None]
    ages = ((cache.positions(tokens) - tokens)[..., None] - slots)[:, None, None]
    scores = jnp.where((ages >= 0) & (ages < window), scores / math.sqrt(size), -jnp.inf)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return jnp.einsum("bhgts,bhsd->bthgd", weights, values).astype(q.dtype)


def for_each_layer(name: str, values: Sequence[Any] | None, depth: int) -> Sequence[Any]:
    if values is not None and len(values) != depth:
        raise ValueError(f"{name}={values!r} must have one value for each of {depth} layers")
    return [None] * depth if values is None else values


def size_of_heads(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}")
    return width // heads


def split_heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def normalized(norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> Array:
    """Norms hold and compute float32, whatever the model's type."""
    return norm(x.astype(jnp.float32)).astype(x.dtype)
