"""Rounding a weight in training, so that it starts with the codes that the recipe gave it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.quantizers import scale_shape
from jqnn._layers.tensor import keeping_nan
from jqnn.calibration.bias import with_room
from jqnn.calibration.fit import stacked
from jqnn.calibration.levels import code_ends
from jqnn.calibration.rescaling import Rescaling
from jqnn.calibration.rounding import weight_codes
from jqnn.core.choose import value_range
from jqnn.core.convert import to_codes, to_reals, with_gradient
from jqnn.core.qparams import QParams, reach, with_scale
from jqnn.core.qtensor import QTensor, stacked_leaves
from jqnn.kernels.lanes import materialized
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.ops.products.float_io import CHANGES
from jqnn.spec.specs import Spec

# The arrays that say how one weight is rounded. Any steps and experts are their leading axes.
# "shares" multiplies its extremes, "offset" is how far its rounding rule has moved it, "clip" is
# the learned logarithm, and "bits" and "learns" are present where its steps differ in those.
WeightState = dict[str, Array]


def weight_state(rows: np.ndarray, start: QTensor, specs: Sequence[Spec]) -> WeightState:
    """The state with which floats `(..., out, depth)` round to `start`, given each step's spec."""
    found, lead = {}, rows.shape[:-2]

    def each(name: str) -> Array:
        own = np.repeat(
            [getattr(spec, name) for spec in specs], np.prod(lead, dtype=int) // len(specs)
        )
        return jnp.asarray(own.reshape(lead), jnp.int32 if name == "bits" else jnp.float32)

    for key, name in (("bits", "bits"), ("learns", "learn")):
        if len({getattr(spec, name) for spec in specs}) > 1:
            found[key] = each(name)
    if all((spec.observer, spec.rounding) == ("minmax", "nearest") for spec in specs):
        found["shares"] = jnp.stack([each("clip")] * 2, -1)
    else:
        found["shares"] = _shares(rows, start, found.get("bits"), _layout(specs[0]))
    if any(spec.rounding != "nearest" for spec in specs):
        found["offset"] = _offset(rows, start)
    return found


def rescaled_rows(rows: Any, changes: Mapping[str, Any], groups: int) -> Any:
    """A weight at one step, as it meets an input with these `CHANGES`."""
    flat = rows.reshape(-1, rows.shape[-1])
    return Rescaling(*map(changes.get, CHANGES)).rows(flat, groups).reshape(rows.shape)


def fake_rounded(
    rows: Array, own: WeightState, spec: Spec, numerics: str, by_columns: bool, bias: Any = None
) -> tuple[Array, QTensor]:
    """The real values of the codes, with gradients for `rows` and the clip, and the codes.

    Args:
        by_columns: Whether the model holds the transpose of `rows`. All steps then run on that,
            since transposing floats would take longer than rounding them.
        bias: If the layer passes codes, its bias and the scale of its input, which need room.
    """
    if rows.ndim > 2:
        return jax.vmap(lambda x, own: fake_rounded(x, own, spec, numerics, by_columns))(rows, own)
    (out, depth), axis = rows.shape, 1 if by_columns else 2
    size = min(spec.block or depth, depth)

    def in_blocks(x: Array) -> Array:
        """`axis` runs within a block."""
        x = jnp.pad(
            x.T if by_columns else x, [(0, -depth % size), (0, 0)][:: 1 if by_columns else -1]
        )
        return x.reshape(-1, size, out) if by_columns else x.reshape(out, -1, size)

    def as_rows(x: Array) -> Array:
        return x.reshape(-1, out)[:depth].T if by_columns else x.reshape(out, -1)[:, :depth]

    def per_block(x: Array) -> Array:
        x = jnp.broadcast_to(x.reshape((*x.shape, 1, 1)[:2]), (out, -(-depth // size)))
        return materialized(jnp.expand_dims(x.T if by_columns else x, axis))

    blocks, fixed = in_blocks(rows), lax.stop_gradient(own)
    ends = (end(lax.stop_gradient(blocks), axis, initial=0) for end in (jnp.min, jnp.max))
    low, high = (x.T if by_columns else x for x in ends)
    peaks = jnp.maximum(-low, high).T
    low, high = (low.min(), high.max()) if spec.axis is None else (low, high)
    shape = scale_shape(rows.shape, spec)
    plain = _covering(low.reshape(shape), high.reshape(shape), fixed, spec)
    plain = plain if bias is None else with_room(plain, peaks, *bias)

    leaves, (dtype, _, _, narrow, _) = with_scale(plain, as_float(plain.scale)).tree_flatten()
    dtype = plain.format.codes if plain.format.is_integer else dtype  # which needs no packing
    qparams = QParams.tree_unflatten((dtype, axis - 3, size, narrow, 3), map(per_block, leaves))
    blocks += in_blocks(as_float(own["offset"])) if "offset" in own else 0
    held = to_codes(x := lax.stop_gradient(blocks), qparams, runtime(numerics))

    # The gradients of `fake_quantize`, from the codes that are at hand.
    reals, (low, high, margin) = keeping_nan(to_reals(held), x), reach(qparams, x.shape)
    inside = (x >= low - margin) & (x <= high + margin)
    by_clip = per_block(jnp.asarray(_clip(own))) * (reals - jnp.where(inside, x, 0))
    reals = with_gradient(reals, jnp.where(inside, blocks, 0) + by_clip)
    # Its codes have no NaN to pass on, but its scales can.
    plain = with_scale(plain, jnp.where(jnp.isnan(x).any(), np.nan, plain.scale))
    return as_rows(reals), QTensor(as_rows(held.values), plain)


def codes(rows: np.ndarray, own: WeightState, spec: Spec, numerics: str) -> QTensor:
    """The codes that `fake_rounded` simulates, in the layout of `Parameters`."""
    lead, layout = rows.shape[:-2], _layout(spec)
    parts = [
        _codes(rows[at], {key: x[at] for key, x in own.items()}, layout, numerics)
        for at in np.ndindex(lead)
    ]
    return stacked(parts, lead)


def _layout(spec: Spec) -> Spec:
    """The spec with only the fields that decide the compiled program."""
    keys = ("dtype", "bits", "symmetric", "granularity", "block_size", "scale_dtype")
    return Spec(**{key: getattr(spec, key) for key in keys})


def _clip(own: WeightState) -> Any:
    return own["clip"] * own.get("learns", 1.0) if "clip" in own else 0.0


def _covering(low: Array, high: Array, own: WeightState, spec: Spec) -> QParams:
    shares, factor = own["shares"], jnp.exp(_clip(own)) if "clip" in own else 1.0
    spec = spec.replace(bits=own.get("bits", spec.bits))
    peak = jnp.maximum(-low, high).max(initial=0)
    return spec.covering(low * shares[..., 0] * factor, high * shares[..., 1] * factor, peak)


@jax.jit(static_argnums=(2, 3))
def _codes(rows: Array, own: WeightState, spec: Spec, numerics: str) -> QTensor:
    low, high = value_range(rows, spec.axis, spec.block)
    moved = rows + as_float(own.get("offset", 0))
    return weight_codes(moved, _covering(low, high, own, spec), numerics)


@jax.jit
def _offset(rows: Array, start: QTensor) -> Array:
    """What to add to each weight so that its nearest code is the one that the rounding rule chose.

    It is a whole number of steps, so that a small update changes as many codes as without the rule.
    Where levels are uneven and that would miss the code, it moves the weight onto the code.
    """

    def nearest(x: Array) -> Array:
        return to_reals(weight_codes(x, start.qparams, "onnx"))

    wanted = to_reals(start)
    steps = (wanted - nearest(rows)).astype(jnp.bfloat16)
    is_reached = nearest(rows + as_float(steps)) == wanted
    return jnp.where(is_reached, steps, (wanted - rows).astype(jnp.bfloat16))


@jax.jit(static_argnums=3)
def _shares(rows: Array, start: QTensor, bits: Array | None, spec: Spec) -> Array:
    if rows.ndim > 2:
        one: Callable[..., Array] = functools.partial(_shares, spec=spec)
        return jax.vmap(one)(rows, *stacked_leaves([start]), bits)
    low, high = value_range(rows, spec.axis, spec.block)
    extremes = jnp.stack([low, high], -1)
    plain = _with_exact_scales(spec if bits is None else spec.replace(bits=bits)).covering(
        low, high
    )
    scale, zero = (_per_range(x, plain) for x in (start.qparams.scale, start.qparams.zero_point))
    shares = jnp.stack([scale / plain.scale] * 2, -1)
    if not (format := spec.format).is_affine and (spec.symmetric or not format.is_integer):
        return shares
    # A rule may have chosen the range for other weights, which make up for the layers before.
    ends = jnp.stack([as_float(end) - zero for end in code_ends(plain)], -1) * scale[..., None]
    is_other = (zero != as_float(plain.zero_point)) | (spec.scale_dtype != "float32")
    is_other = is_other[..., None] & (extremes != 0)
    return jnp.where(is_other, ends / jnp.where(is_other, extremes, 1), shares)


def _with_exact_scales(spec: Spec) -> Spec:
    """The spec with float32 scales, since a rounded scale does not determine its range."""
    if (format := spec.format).block and format.scales:
        size = spec.block_rows, spec.block
        return spec.replace(dtype=format.codes.name, granularity="block", block_size=size)
    return spec.replace(scale_dtype="float32")


def _per_range(leaf: Array, like: QParams) -> Array:
    """Stacking may have given a leaf of the parameters more axes, of size 1."""
    shape, leaf = like.scale.shape, as_float(leaf)
    return leaf.reshape(shape) if leaf.size > 1 else jnp.broadcast_to(leaf.reshape(()), shape)
