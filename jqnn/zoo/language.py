"""Quantizing and scoring the zoo's language models."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn._util import PathLike, lookup
from jqnn.core import checks
from jqnn.data.text import Tokenizer
from jqnn.model.entries import EntryPoints
from jqnn.model.language import SCORE, STEP, description_of, metadata_of
from jqnn.model.qmodel import QModel, require_qmodel, with_metadata
from jqnn.ops.cache import KVCache
from jqnn.ptq.params.lift import lift
from jqnn.ptq.quantize import quantize_model
from jqnn.spec.recipe import Recipe
from jqnn.zoo.decoder import LanguageModel
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.tokens import int32_tokens, require_known

_PROMPTS, _PROMPT = 16, 64  # what `step` calibrates on, in tokens; `score` sees all the data


def quantize(
    model: GPT2 | Llama,
    windows: Iterable[ArrayLike],
    recipe: Recipe | PathLike = "auto",
    *,
    cache_dtype: DTypeLike | None = None,
) -> EntryPoints:
    """Quantize a language model, both for scoring whole texts and for generating with a cache.

    This calls `jqnn.quantize_model` with two entry points that share their weights. Both take any
    batch size, and any length and cache capacity up to `model.context`.

    Args:
        model: The float model.
        windows: The calibration data: sequences of token ids, each of shape `(length,)`, such as
            the rows that `Tokenizer.windows` returns.
        recipe: A preset's name, the path of a YAML file, or a `Recipe`.
        cache_dtype: "int8" for an int8 key-value cache. By default it has the model's float type.

    Returns:
        The entry points "score", which is called as `model` is, and "step", which is called as
        `model.step` is. Their metadata holds the architecture and the tokenizer, also after
        `jqnn.save`, for `interop.to_gguf` and `interop.to_compressed_tensors`.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"model must be a zoo.GPT2 or zoo.Llama, got {type(model).__name__}. Any other takes "
            "its inputs as arrays: in quantize_model, or in a .npz file for the command"
        )
    batches = [model._checked(_batch(index, window)) for index, window in enumerate(windows)]
    if not batches:
        raise ValueError("windows holds no sequence of tokens")
    length = min(_PROMPT, batches[0].shape[1])
    cuts = (x[:, at : at + length] for at in range(0, _PROMPTS * length, length) for x in batches)
    prompt = np.concatenate([cut for cut in cuts if cut.shape[1] == length][:_PROMPTS])
    cache = model.cache(len(prompt), length, cache_dtype)
    scales = None if cache[0].key_scales is None else "batch, _, capacity"
    held = KVCache(*["batch, _, capacity, _"] * 2, scales, scales, "batch")  # type: ignore[call-arg,arg-type]
    fits = f"length <= {model.context}"
    entries = quantize_model(
        {SCORE: model, STEP: model.step},
        {SCORE: batches, STEP: [(prompt, cache)]},
        recipe,
        shapes={SCORE: "batch, length", STEP: ("batch, length", (held,) * len(cache))},
        constraints={SCORE: [fits], STEP: [fits, f"capacity <= {model.context}"]},
    )
    metadata = metadata_of(model, entries[SCORE])
    return EntryPoints({name: with_metadata(own, metadata) for name, own in entries.items()})


def tokenizer_of(model: QModel | EntryPoints) -> Tokenizer:
    """Return the tokenizer that a quantized language model carries, also after `jqnn.load`.

    Args:
        model: The result of `quantize`, or of `convert` after training a `GPT2` or `Llama`.

    Returns:
        The tokenizer of the float model that it was made from.

    Raises:
        ValueError: If the model carries none.
    """
    if not isinstance(model, EntryPoints):
        require_qmodel(model, "a QModel or EntryPoints")
    description = description_of(model)
    if description is None or (tokenizer := description.tokenizer()) is None:
        raise ValueError(f"model carries no tokenizer: its metadata has {list(model.metadata)}")
    return tokenizer


def perplexity(
    model: Callable[[Any], Array] | Mapping[str, Any], windows: Iterable[ArrayLike]
) -> float:
    """Measure a language model's perplexity on a text. Lower is better.

    Every token but the first of each window is predicted from the tokens before it in that window.
    So compare only results for the same windows.

    Args:
        model: A `GPT2` or `Llama`, the result of `quantize`, or any function from token ids of
            shape `(1, length)` to logits.
        windows: Sequences of token ids, such as the rows that `Tokenizer.windows` returns.

    Returns:
        The exponential of the mean cross-entropy of those tokens.

    Raises:
        ValueError: If the logits hold NaN or infinity.
    """
    score: Any = lookup("the entry point", SCORE, model) if isinstance(model, Mapping) else model
    loss, count = 0.0, 0
    for index, window in enumerate(windows):
        tokens = _batch(index, window)
        logits = _compiled(score, tokens) if isinstance(score, nnx.Module) else score(tokens)
        checks.shape("the model's logits", logits, (*tokens.shape, None))
        require_known(f"window {index}", tokens, logits.shape[-1])
        loss, count = loss + float(_loss(logits, tokens)), count + tokens.shape[1] - 1
        if math.isnan(loss):
            raise ValueError(f"the model's logits for window {index} hold NaN or infinity")
    if not count:
        raise ValueError("windows holds no sequence of two tokens or more")
    return math.exp(loss / count) if loss / count < math.log(np.finfo(float).max) else math.inf


def _batch(index: int, window: Any) -> np.ndarray:
    name = f"window {index}"
    tokens = int32_tokens(name, window)
    if tokens.shape[:-1] not in ((), (1,)) or not tokens.ndim:
        raise ValueError(f"{name} must be one sequence of tokens, got shape {tokens.shape}")
    return tokens.reshape(1, -1)


@jax.jit
def _compiled(model: Any, tokens: Array) -> Array:
    return (model if isinstance(model, LanguageModel) else lift(model))(tokens)


@jax.jit
def _loss(logits: Array, tokens: Array) -> Array:
    logits = logits[0].astype(jnp.float32)
    following = logits[jnp.arange(len(logits) - 1), tokens[0, 1:]]
    return (jax.nn.logsumexp(logits, axis=-1)[:-1] - following).sum()
