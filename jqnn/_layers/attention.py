"""Multi-head attention, from parts that NNX or Linen holds."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.layer import LayerConfig
from jqnn._layers.operations import DenseProduct, Floats, Shape, SumOfProducts
from jqnn._layers.settings import activations_spec
from jqnn._layers.tensor import reals_of
from jqnn.core import checks
from jqnn.graph.calls import call_of_layer

Cache = tuple[Array, Array, Array]  # keys, values, and the index of the next position

PROJECTIONS = ("query", "key", "value", "out")
# The fields that Flax's layer has in both libraries.
FIELDS = (
    *("num_heads", "qkv_features", "out_features", "use_bias", "normalize_qk", "decode"),
    *("dropout_rate", "broadcast_dropout", "deterministic"),
)


@dataclasses.dataclass(frozen=True)
class Projection(DenseProduct):
    """A product with a kernel that Flax splits into heads. Its inputs and results are not split."""

    heads: int
    joins_heads: bool = False

    def weight_shape(self, in_features: int, out_features: int) -> Shape:
        if self.joins_heads:
            return self.heads, in_features // self.heads, out_features
        return in_features, *self.bias_shape(out_features)

    def bias_shape(self, out_features: int) -> Shape:
        return (out_features,) if self.joins_heads else (self.heads, out_features // self.heads)

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        out = shape[2] * (1 if self.joins_heads else shape[1])
        return out, math.prod(shape) // out

    def arranged(self, weight: Array) -> Array:
        return weight.reshape(self.matrix_shape(weight.shape)[::-1])

    def initializer(self, init: Callable[..., Array]) -> Callable[..., Array]:
        def unsplit(key: Array, shape: Shape, dtype: Any) -> Array:
            whole = self.matrix_shape(shape)[::-1] if len(shape) == 3 else (math.prod(shape),)
            return init(key, whole, dtype).reshape(shape)

        return unsplit


@dataclasses.dataclass(frozen=True)
class Dot(SumOfProducts):
    """A product of two activations `(batch, heads, rows, columns)`."""

    summed: int  # the axis of the second that meets the columns of the first

    roles = ("input", "other")

    def summed_axes(self, *inputs: Any) -> Sequence[Sequence[int]]:
        return (3,), (self.summed,)

    def on_floats(self, given: Floats, *parameters: Any) -> Array:
        if given.format is None:
            return self.on_reals(*given.inputs)
        operands = (*given.inputs, *given.spans)
        return call_of_layer("mixed.dot", *operands, axes=self._axes, **given.options)

    def on_reals(self, *operands: Any) -> Array:
        return lax.dot_general(operands[0], operands[1], self._axes)

    @property
    def _axes(self) -> Any:
        return ((3,), (self.summed,)), ((0, 1), (0, 1))


_DOTS = Dot(3), Dot(2)


def head_size(qkv_features: int, num_heads: int, num_kv_heads: int) -> int:
    checks.integer("qkv_features", qkv_features, minimum=1)
    if qkv_features % checks.integer("num_heads", num_heads, minimum=1):
        raise ValueError(f"num_heads={num_heads} must divide qkv_features={qkv_features}")
    if num_heads % checks.integer("num_kv_heads", num_kv_heads, minimum=1):
        raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
    return qkv_features // num_heads


def input_settings(activations: Any) -> Any:
    """Without any, attention rounds its inputs as a recipe does by default."""
    return {} if activations is None else activations


def product_layers(products: Any, activations: Any, numerics: str) -> list[LayerConfig]:
    """The layers for the scores and for the sum of values, or none if those stay float."""
    if products is False:
        return []
    is_inherited = products is None or products is True
    spec = activations_spec(
        *((input_settings(activations),) if is_inherited else (products, "products"))
    )
    if spec.mode == "float" and products is True:
        raise ValueError("products=True has no effect, since the mode of activations is float")
    return [
        LayerConfig.of(op, None, numerics, activations=spec) for op in _DOTS if spec.mode != "float"
    ]


class Parts(NamedTuple):
    """The parts of an attention layer that NNX or Linen holds, each as a function."""

    projections: Sequence[Callable[[Any], Any]]
    products: Sequence[Callable[[Array, Array], Array]]
    norms: Sequence[Callable[[Array], Array]]  # of the queries and the keys, if it has them
    # For the keys and values of one step, the cache that includes them, or None without decoding.
    decoded: Callable[[Array, Array], Cache | None]
    record: Callable[[Array], Any]  # sees the attention weights
    dropout: Callable[[Array], Array]  # of those weights, as a stack of matrices


def attend(
    parts: Parts, size: int, inputs: Sequence[Any], mask: Any, is_causal: bool = False
) -> Any:
    """The layer's result for `inputs_q`, `inputs_k` and `inputs_v`. `size` is that of a head."""
    query, key, value = (
        _in_heads(project(x), size)
        for project, x in zip(parts.projections, _all_inputs(*inputs), strict=False)
    )
    if parts.norms:
        query, key = parts.norms[0](query), parts.norms[1](key)
    *batch, length, heads, _ = query.shape
    masks = [] if mask is None else [jnp.asarray(mask).astype(bool)]
    if (cache := parts.decoded(key, value)) is not None:
        key, value, filled = cache
        # An index past the cache cannot be refused once it is traced, so the result is NaN.
        query = jnp.where(filled > key.shape[-3], np.float32(np.nan), query)
        masks.append(_is_before(filled - length, length, key.shape[-3]))
    elif is_causal:
        masks.append(_is_before(0, length, key.shape[-3]))

    # The queries that share a head of keys are the rows of one matrix.
    count, (others, groups) = math.prod(batch), key.shape[-3:-1]
    query, key, value = (
        x.reshape(count, *x.shape[-3:]).transpose(0, 2, 1, 3) for x in (query, key, value)
    )
    score, mix = parts.products or [op.on_reals for op in _DOTS]
    rows, shape = (count, groups, heads // groups * length), (*batch, heads, length, others)
    scores = score(query.reshape(*rows, size), key).reshape(shape) * np.float32(size**-0.5)
    for own in masks:
        scores = jnp.where(_checked_mask(own, shape), scores, np.finfo(np.float32).min)
    parts.record(weights := jax.nn.softmax(scores))
    weights = parts.dropout(weights.reshape(count * heads, length, others))
    y = mix(weights.reshape(*rows, others), value).reshape(count, heads, length, size)
    return parts.projections[3](y.transpose(0, 2, 1, 3).reshape(*batch, length, heads * size))


def appended(cache: Cache, key: Array, value: Array) -> Cache:
    """The cache with these positions after its last."""
    keys, values, index = cache
    if key.shape[:-3] + key.shape[-2:] != keys.shape[:-3] + keys.shape[-2:]:
        raise ValueError(f"the cache of shape {keys.shape} does not fit keys of shape {key.shape}")
    filled = index + key.shape[-3]
    if not checks.is_traced(filled) and filled > keys.shape[-3]:
        raise ValueError(f"the cache holds {keys.shape[-3]} positions, but this needs {filled}")
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), index, old.ndim - 3)
        for old, new in ((keys, key), (values, value))
    )
    return keys, values, filled


def require_usual(layer: Any, attention_fn: Any) -> None:
    """Raise if Flax's layer computes its attention in a way of its own."""
    for name, value in vars(layer).items():
        is_hook = "dot_general" in name or name.endswith("einsum_cls") or name == "attention_fn"
        if is_hook and value not in (None, attention_fn):
            raise ValueError(
                f"layer has {name}={checks.brief(value)}, which an integer op cannot follow"
            )


def _all_inputs(query: Any, key: Any, value: Any) -> list[Any]:
    if key is None and value is not None:
        raise ValueError("inputs_v needs inputs_k. If they are the same, give only inputs_k")
    key = query if key is None else key
    given = {"inputs_q": query, "inputs_k": key, "inputs_v": key if value is None else value}
    shapes = {name: np.shape(reals_of(x)) for name, x in given.items()}
    q, k, v = shapes.values()
    if min(map(len, (q, k, v))) < 2 or q[:-2] != k[:-2] or k[:-1] != v[:-1]:
        raise ValueError(
            "the inputs must have shapes (*batch, length, features) with one batch, and one "
            f"length for keys and values, got {shapes}"
        )
    return list(given.values())


def _in_heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _is_before(start: Any, length: int, others: int) -> Array:
    """For each of `length` queries from position `start` on, the keys that it may see."""
    rows, columns = (lax.broadcasted_iota(jnp.int32, (length, others), axis) for axis in (0, 1))
    return columns <= rows + start


def _checked_mask(mask: Array, shape: Shape) -> Array:
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or not all(own == n or own == 1 for own, n in sizes):
        raise ValueError(
            f"mask must broadcast to (*batch, heads, queries, keys) = {shape}, got {mask.shape}"
        )
    return lax.broadcast_to_rank(mask, len(shape))
