"""The fused operators of transformers: ONNX's own, and those that ONNX Runtime's tools write."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.interop.arrays import same_rank
from jqnn.interop.faults import Faults
from jqnn.interop.onnx_in.operators.layers import matmul
from jqnn.interop.onnx_in.operators.quantized import matmul_to_float
from jqnn.interop.onnx_in.operators.reductions import layer_norm, rms_norm
from jqnn.interop.onnx_in.values import Value, traced
from jqnn.interop.operators import Operator


def _heads(x: Value, count: int) -> Array:
    """`(batch, heads, positions, features)`."""
    x = traced(x)
    if x.ndim == 4:
        return x
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _merged(x: Array) -> Array:
    batch, heads, positions, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, positions, heads * features)


def _sum(*terms: Value) -> Array:
    return functools.reduce(jnp.add, same_rank(*(traced(x) for x in terms if x is not None)))


def _attended(q: Array, k: Array, v: Array, scale: float, mask: Callable[[Array], Array]) -> Array:
    k, v = (
        jnp.repeat(x, q.shape[1] // x.shape[1], 1) if x.shape[1] != q.shape[1] else x
        for x in (k, v)
    )
    scores = mask(q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5))
    # A position that may see nothing gets zeros.
    is_blind = scores.max(-1, keepdims=True) == -np.inf
    return jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, scores))) @ v


def _ahead(scores: Array) -> Array:
    """How far each key lies after each query."""
    queries, keys = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
    return keys - queries


def _attention(
    *inputs: Value,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> list[Array]:
    q, k, v = map(_heads, inputs[:3], (q_num_heads, kv_num_heads, kv_num_heads))
    given, past_k, past_v = (*inputs, None, None, None)[3:6]
    if past_k is not None:
        k, v = jnp.concatenate([traced(past_k), k], 2), jnp.concatenate([traced(past_v), v], 2)

    def mask(scores: Array) -> Array:
        scores = jnp.tanh(scores / softcap) * softcap if softcap else scores
        if given is not None:
            bias = traced(given)
            bias = jnp.where(bias, 0, -np.inf).astype(q.dtype) if bias.dtype == bool else bias
            widths = [(0, 0)] * (bias.ndim - 1) + [(0, k.shape[2] - bias.shape[-1])]
            scores = _sum(scores, jnp.pad(bias, widths, constant_values=-np.inf))
        past = 0 if past_k is None else past_k.shape[2]
        return jnp.where(_ahead(scores) > past, -np.inf, scores) if is_causal else scores

    y = _attended(q, k, v, scale, mask)
    return [y if inputs[0].ndim == 4 else _merged(y), k, v]


def _self_attention(
    project: Callable[..., tuple[Array, Value]],
    *inputs: Value,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Any = None,
) -> Array:
    """`project` gives queries, keys and values at once, and the mask."""
    projected, given = project(*inputs)
    sizes = qkv_hidden_sizes or (projected.shape[2] // 3,) * 3
    q, k, v = (_heads(x, num_heads) for x in lax.split(projected, sizes, 2))

    def mask(scores: Array) -> Array:
        if given is not None:
            kept = traced(given)
            if kept.shape == scores.shape[:1]:  # the length of each sequence
                kept = jnp.arange(k.shape[2], dtype=kept.dtype)[None] < kept[:, None]
            if kept.ndim not in (2, 3):
                raise ValueError(f"a mask of shape {given.shape} is not supported")
            kept = kept[:, None, None] if kept.ndim == 2 else kept[:, None]
            scores = jnp.where(kept.astype(bool), scores, scores + mask_filter_value)
        return jnp.where(_ahead(scores) > 0, -np.inf, scores) if unidirectional else scores

    return _merged(_attended(q, k, v, scale, mask))


def _in_floats(x: Value, w: Value, bias: Value = None, mask: Value = None) -> tuple[Array, Value]:
    return matmul(x, w, bias), mask


def _in_integers(*inputs: Value) -> tuple[Array, Value]:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero = (*inputs, None, None, None)[:8]
    return matmul_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias), mask


def _rows(table: Value, ids: Value, faults: Faults) -> Array:
    faults.note_indices(ids, table.shape[0], wraps=False)
    return jnp.take(traced(table), traced(ids), 0, mode="clip")


def _rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value = None,
    *,
    faults: Faults,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads, cos, sin = _heads(x, num_heads), traced(cos), traced(sin)
    if positions is not None:
        cos, sin = (_rows(table, positions, faults) for table in (cos, sin))
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    turned, rest = heads[..., : 2 * half], heads[..., 2 * half :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, 3)
    pairs = jnp.stack([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3)
    y = jnp.concatenate([pairs.reshape(turned.shape), rest], 3)
    return y if x.ndim == 4 else _merged(y)


def _skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value = None,
    bias: Value = None,
    *,
    epsilon: float = 1e-12,
) -> list[Array]:
    total = _sum(x, skip, bias)
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


def _skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12
) -> list[Array]:
    total = _sum(x, skip, bias)
    y, inverse = rms_norm(total, scale, epsilon=epsilon)
    return [y, jnp.zeros_like(inverse), inverse, total]


def _embed_layer_norm(*inputs: Value, faults: Faults, epsilon: float = 1e-12) -> list[Array]:
    ids, kinds, words, places, segments, scale, shift = inputs[:7]
    mask, positions = (*inputs, None, None)[7:9]
    positions = jnp.arange(ids.shape[1])[None] if positions is None else positions
    total = _sum(
        *(
            _rows(table, rows, faults)
            for table, rows in ((words, ids), (places, positions), (segments, kinds))
            if rows is not None
        )
    )
    kept = jnp.zeros(ids.shape, bool) if mask is None else traced(mask) == 1
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], kept.sum(1, jnp.int32), total]


OPERATORS = {
    "Attention": Operator(
        _attention,
        allowed={"inputs": (3, 4, 6), "outputs": (1, 2, 3)},
        ignored=("qk_matmul_output_mode", "softmax_precision"),
    ),
    "RotaryEmbedding": Operator(_rotary_embedding),
    "com.microsoft.Attention": Operator(
        functools.partial(_self_attention, _in_floats),
        "without a cache",
        {"inputs": (2, 3, 4), "outputs": (1,)},
    ),
    "com.microsoft.QAttention": Operator(
        functools.partial(_self_attention, _in_integers),
        "without a cache",
        {"inputs": (5, 6, 7, 8), "outputs": (1,)},
    ),
    "com.microsoft.SkipLayerNormalization": Operator(_skip_layer_norm),
    "com.microsoft.SkipSimplifiedLayerNormalization": Operator(_skip_rms_norm),
    "com.microsoft.EmbedLayerNormalization": Operator(
        _embed_layer_norm, ignored=("mask_index_type",)
    ),
}
