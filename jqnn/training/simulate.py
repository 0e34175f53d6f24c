"""Float arithmetic that gives what the integer model will give, and has gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.norm import unfolded
from jqnn._layers.tensor import simulated
from jqnn.calibration.bias import kernel_qparams, quantize_bias
from jqnn.calibration.observers import Range
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qparams import QParams
from jqnn.frontend.trace import Original
from jqnn.graph.builder import Builder
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Node
from jqnn.graph.passes.constants import inline_kept
from jqnn.graph.passes.rules import GATHERS
from jqnn.graph.run import Runner
from jqnn.numerics.exact import as_float
from jqnn.spec.specs import Spec


def learned(covered: Range, spec: Spec) -> QParams:
    """Parameters for the ranges of several tensors, with gradients for their ends."""
    (low, high), symmetric = covered, spec.symmetric
    plain = lax.stop_gradient(covered).qparams(spec.dtype, symmetric=symmetric, bits=spec.bits)
    span = jnp.maximum(-low, high) if symmetric else high - low
    scale = _with_gradients(plain, span, 0 * low).scale
    return _with_gradients(plain, span, 0 * low if symmetric else -low / scale)


def _with_gradients(qparams: QParams, span: Array, position: Array) -> QParams:
    """The same values, but the scale grows with `span` and the zero point follows `position`.

    Differentiating the exact arithmetic that found them would only cost time.
    """
    (scale, zero_point, bits), static = qparams.tree_flatten()
    fixed_span, fixed_position = lax.stop_gradient((span, position))
    scale *= 1 + (span - fixed_span) / jnp.where(fixed_span > 0, fixed_span, 1)
    return QParams.tree_unflatten(
        static, (scale, as_float(zero_point) + (position - fixed_position), bits)
    )


class FakeLayer:
    """The weight is rounded as it will be once BatchNorm is folded in, and then unfolded again.

    So BatchNorm can go on using the batch's statistics. `contraction` and `end`, the last value
    that is folded, belong to `original`, the model in evaluation mode.
    """

    def __init__(
        self, original: Original, contraction: Node, end: int, weight_first: bool, sizes: Sizes
    ) -> None:
        values, builder = original.values, Builder(original.values)
        for node in original.graph.nodes:
            if node is not contraction:
                builder.add(node)
        self._folding = inline_kept(builder.finish(contraction.outputs, [end]), values)
        self._original, self._sizes, self._weight_first = original, sizes, weight_first
        self._result = values.types[contraction.output]

    def __call__(
        self,
        node: Node,
        inputs: Sequence[Any],
        weights: Sequence[Array],
        input_qparams: QParams,
        numerics: str,
        spec: Spec,
    ) -> Array:
        """`node` on `inputs`. `weights` are the model's, and `spec.clip` has a gradient."""
        is_look_up = node.op in GATHERS  # in a table that is this layer's weight, transposed
        inputs, place = list(inputs), 0 if self._weight_first or is_look_up else 1
        w = inputs[place]
        inner = node.options["axes"][0][place] if node.op == "dot" else range(w.ndim - 1)
        inner = [1] if is_look_up else inner
        order = [*inner, *(axis for axis in range(w.ndim) if axis not in inner)]
        arranged = as_float(w).transpose(order)
        matrix = arranged.reshape(math.prod(arranged.shape[: len(inner)]), -1)

        gain, bias = lax.stop_gradient(self._affine(lax.stop_gradient(weights), matrix.shape[1]))
        folded, fixed = matrix * gain[None], lax.stop_gradient(input_qparams)
        held = lax.stop_gradient(folded)
        plain = kernel_qparams(
            held, bias, fixed.scale, spec.replace(clip=lax.stop_gradient(spec.clip))
        )
        qparams = _with_gradients(plain, spec.clip, 0 * plain.scale)
        rounded = unfolded(simulated(folded, qparams, numerics), matrix, gain)
        inputs[place] = rounded.reshape(arranged.shape).transpose(np.argsort(order)).astype(w.dtype)
        (y,) = Runner({}, {}).call(node, inputs)
        if is_look_up:
            return y

        codes = quantize_bias(bias, fixed, quantize(held, plain))
        shift = unfolded(dequantize(codes) - bias, jnp.zeros_like(bias), gain).astype(y.dtype)
        features = arranged.shape[len(inner) :]
        axes = range(len(features)) if self._weight_first else range(y.ndim - len(features), y.ndim)
        return y + lax.broadcast_in_dim(shift.reshape(features), y.shape, tuple(axes))

    def _affine(self, weights: Sequence[Array], features: int) -> tuple[Array, Array]:
        """The gain and bias that folding gives each channel, found by gradient in any layout."""
        held = dict(zip(self._original.weights, weights, strict=True))
        runner = Runner(self._original.values.constants | held, self._sizes)
        zeros = jnp.zeros(resolve(self._result.shape, self._sizes), self._result.dtype)
        shifts, pull_back = jax.vjp(lambda y: runner.run(self._folding, y)[0], zeros)

        def by_channel(cotangent: Array) -> Array:
            y = as_float(pull_back(cotangent)[0])
            return (
                y.reshape(features, -1)[:, 0] if self._weight_first else y.reshape(-1, features)[0]
            )

        gain = by_channel(jnp.ones_like(shifts))
        return gain, by_channel(shifts) / jnp.where(gain == 0, 1, gain)
