"""Sampling text from a language model, float or quantized."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jqnn import ops
from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.formats import HALVES
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.dims import resolve
from jqnn.model.entries import EntryPoints
from jqnn.model.language import STEP
from jqnn.model.qmodel import QModel, own_call, parts
from jqnn.ptq.params.lift import lift
from jqnn.zoo.decoder import LanguageModel
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.tokens import int32_tokens, require_known
from jqnn.zoo.transformer import float_type
from jqnn.zoo.uncached import Uncached

_FLOAT32 = np.finfo(np.float32)
_CAPACITY_STEP = 64  # so that texts of similar length share compiled code
_TOKENS_AT_ONCE = 64  # between them, Python can be interrupted


class Decoder:
    """A model's compiled step, which writes into its cache in place."""

    def __init__(self, model: Any, cache_dtype: DTypeLike | None = None) -> None:
        self._cache_dtype = cache_dtype
        if isinstance(model, Mapping | QModel):
            if cache_dtype is not None:
                raise ValueError(
                    f"cache_dtype={cache_dtype!r} cannot change a quantized model: "
                    "pass it to zoo.quantize"
                )
            model = (
                Uncached(model)
                if isinstance(model, QModel)
                else lookup("the entry point", STEP, model)
            )
        elif not all(hasattr(model, name) for name in ("step", "cache", "context")):
            raise TypeError(
                "model must be a language model, or entry points with a 'step', "
                f"got {checks.brief(model)}"
            )
        # Flattening a model anew for each token would take a good part of the time.
        self._model, (self._weights, self._structure) = model, jax.tree.flatten(model)

    def cache(self, batch: int, tokens: int) -> Any:
        """An empty cache with room for at least `tokens`."""
        rounded = math.ceil(tokens / _CAPACITY_STEP) * _CAPACITY_STEP
        if isinstance(self._model, Uncached):
            return self._model.cache(batch, tokens)
        if not isinstance(self._model, QModel):
            if tokens > (context := self._model.context):
                raise ValueError(f"the model takes at most {context} tokens in all, not {tokens}")
            return self._model.cache(batch, min(rounded, context), self._cache_dtype)
        try:
            return _cache_of(self._model, batch, rounded)
        except ValueError:
            return _cache_of(self._model, batch, tokens)

    def __call__(self, tokens: Any, cache: Any) -> tuple[Array, Any]:
        return self._call(_step, tokens, cache)

    def sample(self, tokens: Array, cache: Any, key: Array, *settings: Any, top_k: int) -> Any:
        """The tokens that follow `(batch,)` others. See `_Sampling`."""
        return self._call(_Sampling(top_k), tokens, cache, key, *settings)

    def _call(self, function: Any, *args: Any) -> Any:
        own = isinstance(self._model, QModel) and own_call(self._model, function, *args, donated=1)
        return own or _compiled(function, self._structure, self._weights, *args)

    def lower(self, tokens: Any, cache: Any) -> Any:
        return _compiled.lower(_step, self._structure, self._weights, tokens, cache)


def generate(
    model: GPT2 | Llama | EntryPoints | QModel,
    prompt: ArrayLike | Sequence[int],
    count: int,
    *,
    top_k: int = 40,
    temperature: float = 1.0,
    seed: int = 0,
    stop: int | None = None,
    cache_dtype: DTypeLike | None = None,
) -> np.ndarray:
    """Continue a prompt by sampling tokens from a language model.

    Args:
        model: A `GPT2` or `Llama`, or what `quantize` or `jqnn.quantize_params` made of one.
            It may also be a `QModel` from tokens to logits, as `LoRA.convert` returns. That has
            no key-value cache, so it reads the whole text again for each token.
        prompt: Token ids of shape `(length,)` or `(batch, length)`, without padding.
        count: The most tokens to add.
        top_k: Each token is sampled from this many of the likeliest ones. 1 is greedy decoding.
        temperature: What the logits are divided by before sampling.
        seed: The seed of the random samples.
        stop: A token that ends a sequence, such as `model.tokenizer.end`. A sequence that has ended
            is padded with it, and generation stops once all have ended.
        cache_dtype: "int8" gives a float model an int8 key-value cache.

    Returns:
        The new tokens, without the prompt, as an int32 array of the prompt's rank.

    Raises:
        ValueError: If the prompt and the new tokens do not fit the model's context, or if the
            logits hold NaN.

    Examples:
        >>> from flax import nnx
        >>> from jqnn import zoo
        >>> model = zoo.GPT2(vocabulary=32, context=16, width=12, depth=1, rngs=nnx.Rngs(0))
        >>> zoo.generate(model, [3, 1, 4], 5, top_k=1).shape
        (5,)
    """
    count, top_k = (
        checks.integer(n, v, minimum=1) for n, v in (("count", count), ("top_k", top_k))
    )
    if not _FLOAT32.tiny.item() <= temperature <= _FLOAT32.max.item():
        raise ValueError(
            f"temperature must be above 0 and within float32, got {temperature}. "
            "For none, use top_k=1"
        )
    if not -(2**31) <= checks.integer("seed", seed) < 2**32:
        raise ValueError(f"seed must fit 32 bits, got {seed}")  # JAX would drop the others
    given = int32_tokens("prompt", prompt)
    if given.ndim not in (1, 2) or not given.size:
        raise ValueError(f"prompt must be (length,) or (batch, length) tokens, got {given.shape}")
    rows, decoder = np.atleast_2d(given), Decoder(model, cache_dtype)
    logits, cache = decoder(rows, decoder.cache(len(rows), rows.shape[1] + count - 1))
    require_known("prompt", rows, logits.shape[-1])
    if stop is not None:
        require_known("stop", np.asarray(checks.integer("stop", stop)), logits.shape[-1])

    top_k, divisor = min(top_k, logits.shape[-1]), np.float32(temperature)
    tokens, key = _sample(logits, jax.random.key(seed), divisor, top_k)
    drawn, end = np.asarray(tokens)[None], np.int32(-2 if stop is None else stop)
    while len(drawn) < count and drawn[-1].min() >= 0 and (drawn[-1] != end).any():
        most = np.int32(min(count - len(drawn), _TOKENS_AT_ONCE))
        more, steps, cache, key = decoder.sample(
            drawn[-1], cache, key, divisor, end, most, top_k=top_k
        )
        drawn = np.concatenate([drawn, np.asarray(more)[: int(steps)]])
    if drawn[-1].min() < 0:
        raise ValueError(f"the model's logits for new token {len(drawn) - 1} hold NaN or infinity")
    return np.ascontiguousarray(drawn.T).reshape(*given.shape[:-1], -1)


def _cache_of(step: QModel, batch: int, capacity: int) -> Any:
    """Zeros for the second argument. Its leading size is the batch, and any other the capacity."""
    signature = parts(step)[0].signature
    arguments = signature.arguments.children()
    if len(arguments) != 2 or arguments[0].num_leaves != 1:
        raise TypeError(f"'step' must take (tokens, cache), but takes {signature.names[:8]}")
    tokens, *held = signature.types
    sizes = {name: capacity for name, _ in signature.example} | {str(tokens.shape[0]): batch}
    shapes = [resolve(each.shape, sizes) for each in held]
    signature.sizes([(batch, 1), *shapes])
    pairs = zip(shapes, held, strict=True)
    return arguments[1].unflatten(jnp.zeros(shape, each.dtype) for shape, each in pairs)


@jax.jit(static_argnums=(0, 1), donate_argnums=4)
def _compiled(function: Any, structure: Any, weights: list[Array], *args: Any) -> Any:
    return function((jax.tree.unflatten(structure, weights), None), *args)


def _step(weights: tuple[Any, Any], tokens: Array, cache: Any) -> tuple[Array, Any]:
    model = weights[0]
    if isinstance(model, Uncached):
        return model.step(tokens, cache)
    if isinstance(model, LanguageModel):
        return _with_halves_as_codes(model).step(tokens, cache)
    return (model if isinstance(model, QModel) else lift(model.step))(tokens, cache)


def _with_halves_as_codes(model: LanguageModel) -> LanguageModel:
    """Wrap half-precision matrices as `QTensor`s, or XLA widens each whole for every token."""

    def held(x: Any) -> Any:
        is_half = isinstance(x, Array) and x.ndim == 2 and x.dtype.name in HALVES
        return QTensor(x, QParams(1.0, dtype=f"held_{x.dtype.name}")) if is_half else x

    is_wide = np.dtype(float_type(model)) == np.float32
    return jax.tree.map(held, model, is_leaf=QTensor.__instancecheck__) if is_wide else model


@dataclasses.dataclass(frozen=True)
class _Sampling:
    """Samples up to `most` tokens in one loop, since each call has a cost for every weight.

    It ends once a token is -1, or all are `stop`. It returns the tokens `(_TOKENS_AT_ONCE, batch)`,
    the number of valid rows, the cache and the key.
    """

    top_k: int

    def __call__(
        self, weights: Any, tokens: Array, cache: Any, key: Array, *settings: Array
    ) -> Any:
        temperature, stop, most = settings

        def continues(state: Any) -> Array:
            last, _, steps, *_ = state
            return (steps < most) & (last.min() >= 0) & (last != stop).any()

        def step(state: Any) -> Any:
            last, drawn, steps, cache, key = state
            logits, cache = _step(_behind_barriers(weights, last), last[:, None], cache)
            new, key = _sample(logits, key, temperature, self.top_k)
            new = jnp.where((last == stop) & (new >= 0), stop, new)
            return new, drawn.at[steps].set(new), steps + 1, cache, key

        drawn = jnp.zeros((_TOKENS_AT_ONCE, len(tokens)), jnp.int32)
        return lax.while_loop(continues, step, (tokens, drawn, jnp.int32(0), cache, key))[1:]


def _behind_barriers(weights: Any, tokens: Array) -> Any:
    """Stop XLA from converting every weight ahead of the loop and keeping all those copies."""
    return jax.tree.map(
        lambda w: lax.optimization_barrier((w, tokens))[0] if jnp.ndim(w) > 1 else w, weights
    )


@jax.jit(static_argnums=3)
def _sample(logits: Array, key: Array, temperature: Array, k: int) -> tuple[Array, Array]:
    """A token for each row, or -1 where its chances are NaN. A logit of -inf only bans a token."""
    (key, own), (best, tokens) = jax.random.split(key), ops.top_k(logits.astype(jnp.float32), k)
    choice = jax.random.categorical(own, (best - best[:, :1]) / temperature)
    drawn = jnp.take_along_axis(tokens, choice[:, None], axis=1)[:, 0]
    return jnp.where(jnp.isnan(logits).any(-1) | jnp.isinf(best[:, 0]), -1, drawn), key
