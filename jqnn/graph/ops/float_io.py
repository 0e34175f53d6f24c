"""The graph's ops for layers with float inputs and outputs, such as weight-only and dynamic ones.

A weight is a matrix `(out, depth)`, so an output head and an embedding table can be one tensor.
Saved files hold these ops' names, which start with `mixed.`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import as_real, has_kernels, to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.arrays import ARRAY_OPS, usable
from jqnn.graph.ops.op import Op
from jqnn.kernels.lanes import materialized
from jqnn.numerics.exact import as_float, hold, narrow
from jqnn.numerics.platforms import if_accelerator
from jqnn.ops.products import float_io
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.experts import by_expert
from jqnn.ops.products.float_io import InputFormat
from jqnn.ops.products.precision import at_precision, half_of

Inputs = Mapping[str, Any]  # by the names in the op's row

_LAYER = ("input", "weight", "bias", "input_shift", "input_gain", "input_range")
_ROTATED = (*_LAYER, "input_rotation")
_STATIC = ("codes", "dtype", "window", "geometry", "precision", "axes")


def rounded_operands(
    inputs: Inputs, *, codes: Any, geometry: Any = None, axes: Any = None, **_: Any
) -> list[tuple[Array, Array | QTensor]]:
    """Each activation that the op multiplies, before and after it is rounded."""

    def rounded(x: Array, name: str, over: Any) -> tuple[Array, Any]:
        if checks.is_integer(x):  # codes already, as in an int8 cache
            return x, QTensor(x, QParams(1.0, dtype=x.dtype))
        x, span = as_float(x), inputs[f"{name}_range"]
        if codes is None:
            return x, x
        # Apart from its producer, or XLA would merge the division by a gain into that by the scale.
        return x, InputFormat(*codes).rounded(if_accelerator(hold, materialized, x), span, over)

    if axes is not None:
        return [
            rounded(inputs[n], n, own) for n, own in zip(("input", "other"), axes[0], strict=True)
        ]
    shift, gain, rotation = map(inputs.get, float_io.CHANGES)
    # What becomes codes stays in float32, so that every device rounds it alike.
    half = half_of(inputs["input"]) if codes is None else None
    x = float_io.rescaled(inputs["input"], shift, gain, rotation, half)
    return [rounded(x, "input", (-1,) if geometry is None else range(1, x.ndim))]


def simulated(
    base: str, inputs: Inputs, options: Mapping[str, Any], reals: Callable[..., Array] | None = None
) -> Array:
    """What the op gives, from its float namesake `base` on the real values of the codes.

    `reals(codes, x)` gives those of a rounded activation, where they need a derivative. The weight
    may be real values already.
    """
    floats = rounded_operands(inputs, **{**options, "codes": None})
    codes = rounded_operands(lax.stop_gradient(inputs), **options)
    operands = [
        (reals(q, x) if reals else to_reals(q)) if isinstance(q, QTensor) else x
        for (x, _), (_, q) in zip(floats, codes, strict=True)
    ]
    is_quantized = isinstance(weight := inputs.get("weight"), QTensor)
    if base == "linear" and reals and is_quantized:  # the backward pass decodes as it multiplies
        with at_precision(options.get("precision")):
            y = float_io.project(operands[0], inputs["weight"], half=half_of(inputs["input"]))
        return _result(y, inputs["bias"], options["dtype"])
    if base != "dot":
        operands.append(
            float_io.as_kernel(
                to_reals(weight) if is_quantized else weight, options.get("window", ())
            )
        )
        operands += [inputs[name] for name in ARRAY_OPS[base].inputs[2:]]
    own = {key: options[key] for key in ("geometry", "axes") if key in options}
    y = ARRAY_OPS[base].run(*operands, **own, dtype="float32", precision=options.get("precision"))
    return as_real(y, usable(options["dtype"]))


@jax.jit(static_argnames=_STATIC)
def _layer(x: Array, rows: QTensor, bias: Array | None, *rest: Any, **options: Any) -> Array:
    inputs = dict(zip(_ROTATED, (x, rows, bias, *rest), strict=False))
    ((_, given),), geometry = rounded_operands(inputs, **options), options.get("geometry")
    is_exact = isinstance(given, QTensor) and has_kernels(given.qparams, rows.qparams)
    with at_precision(None if is_exact else options.get("precision")):
        if geometry is None:
            y = float_io.project(given, rows, half=half_of(x))
        else:
            y = float_io.convolve(given, rows, options["window"], Geometry(*geometry), half_of(x))
    return _result(y, bias, options["dtype"])


def _result(y: Array, bias: Array | None, dtype: str) -> Array:
    y = y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)
    # bfloat16 has the range of float32, and a clamp would cost an accelerator one more kernel.
    return (narrow if dtype == "bfloat16" else as_real)(y, usable(dtype))


@jax.jit(static_argnames=_STATIC)
def _experts(x: Array, rows: QTensor, bias: Array | None, *rest: Any, **options: Any) -> Array:
    *shared, route = rest
    return by_expert(lambda *own: _layer(*own, *shared, **options), x, (rows, bias), route)


@jax.jit(static_argnames=_STATIC)
def _dot(*given: Any, **options: Any) -> Array:
    inputs = dict(zip(FLOAT_IO_OPS["mixed.dot"].inputs, given, strict=True))
    a, b = (q for _, q in rounded_operands(inputs, **options))
    assert isinstance(a, QTensor)
    assert isinstance(b, QTensor)
    with at_precision(None if has_kernels(a.qparams, b.qparams) else options.get("precision")):
        return as_real(float_io.multiply(a, b, options["axes"]), usable(options["dtype"]))


def _embed(
    indices: Array | None, table: QTensor, gain: Array | None, *, row: Any, fill: Any, dtype: str
) -> Array:
    """A gather of whole rows, each of shape `row`. Without `fill`, indices are clamped.

    Without indices it gives the whole table, in the shape `row`.
    """
    if indices is None:
        return as_real(float_io.rescaled(to_reals(table), None, gain), usable(dtype)).reshape(row)
    ids, last = indices[..., 0].astype(jnp.int32), table.shape[0] - 1
    y = float_io.rescaled(to_reals(table[jnp.clip(ids, 0, last)]), None, gain)
    if fill is not None:
        y = jnp.where(((ids >= 0) & (ids <= last))[..., None], y, np.float32(fill))
    return as_real(y, usable(dtype)).reshape(*ids.shape, *row)


def op_for(base: str, rotation: Any) -> str:
    """The op that stands in for a float one."""
    return f"mixed.{base}" if rotation is None else f"mixed.rotated.{base}"


_on_rows = functools.partial(Op, holds_rows=True)
FLOAT_IO_OPS: dict[str, Op] = {
    "mixed.linear": _on_rows(_layer, inputs=_LAYER),
    "mixed.conv": _on_rows(_layer, inputs=_LAYER),
    "mixed.experts": _on_rows(_experts, inputs=(*_LAYER, "route")),
    # These have names of their own, since a file has a layer's steps right after its inputs.
    "mixed.rotated.linear": _on_rows(_layer, inputs=_ROTATED),
    "mixed.rotated.conv": _on_rows(_layer, inputs=_ROTATED),
    "mixed.rotated.experts": _on_rows(_experts, inputs=(*_ROTATED, "route")),
    "mixed.dot": Op(_dot, inputs=("input", "other", "input_range", "other_range")),
    "mixed.embed": Op(_embed, inputs=("indices", "weight", "input_gain")),
}
