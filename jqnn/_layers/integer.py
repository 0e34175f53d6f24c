"""A layer's integer form: its arrays as `QTensor`s and `QParams`, handed to an op of the graph."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn._layers.activations import LayerOutput
from jqnn._layers.layer import LayerConfig
from jqnn._layers.operations import Floats, Lookup, SumOfProducts, Weighted
from jqnn._layers.quantizers import Arrays
from jqnn._layers.tensor import FakeQTensor
from jqnn.core import checks, subbyte
from jqnn.core.convert import dequantize, quantize, to_reals
from jqnn.core.qparams import QParams, fitted, reach
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import placed, spec_of
from jqnn.graph.calls import INTEGER
from jqnn.ops.products.float_io import InputFormat


@jax.named_scope(INTEGER)
def run(layer: LayerConfig, arrays: Arrays, inputs: Sequence[Any]) -> QTensor | Array:
    """The integer form's result."""
    if any(isinstance(x, FakeQTensor) for x in inputs):
        raise TypeError(
            "an integer layer got the result of a trainable one, whose gradient it would "
            "lose. Convert the whole model with to_integer"
        )
    return on_codes(layer, arrays, layer.accept(inputs))


def on_codes(layer: LayerConfig, arrays: Arrays, inputs: Sequence[Any]) -> QTensor | Array:
    """`run`, for inputs that the layer has accepted. On a mesh, its result follows their batch."""
    return placed(
        lambda arrays, inputs: _result(layer.joined(arrays), arrays, inputs),
        (arrays, tuple(inputs)),
        lambda: spec_of(inputs[0])[:1] if inputs[0].ndim > 1 else (),
    )


def weight_qparams(layer: LayerConfig, scale: Array, zero_point: Any) -> QParams:
    spec = layer.weights
    # The ops skip a pass over the input when they can see that the zero point is 0.
    is_zero = not spec.format.has_zero_point or (spec.symmetric and spec.dtype.startswith("int"))
    layout = {"axis": spec.axis, "block_size": spec.block} if layer.holds_rows else {"axis": -1}
    options: dict[str, Any] = {"bits": spec.bits, "narrow": spec.symmetric, **layout}
    return QParams(scale, 0 if is_zero else zero_point, spec.format.dtype, **options)


def per_token(layer: LayerConfig, x: Array, axes: Sequence[int]) -> Array:
    """The real values of an input's dynamic codes. Their width may be traced."""
    spec = layer.activations
    assert spec is not None
    format = InputFormat(spec.dtype, spec.symmetric, spec.bits, layer.numerics)
    return to_reals(format.rounded(lax.stop_gradient(x), None, axes))


def _result(layer: LayerConfig, arrays: Arrays, inputs: Sequence[Any]) -> QTensor | Array:
    qparams = {
        role: each.qparams(arrays[f"{role}_scale"], arrays[f"{role}_zero_point"])
        for role, each in layer.quantizers.items()
    }
    op, output = (
        layer.op,
        LayerOutput(layer.activation, qparams.pop("output", None), layer.numerics),
    )
    parameters: tuple[Any, ...] = ()
    if isinstance(op, Weighted):
        parameters = _weight(layer, arrays), arrays.get("bias")
    if not isinstance(op, SumOfProducts) or isinstance(op, Lookup):
        return op.on_codes(output, *inputs, *parameters)

    spec, has_kernel = layer.activations, bool(parameters) and not layer.holds_rows
    has_traced_bits = spec is not None and checks.is_traced(spec.bits)
    if qparams and (has_kernel or has_traced_bits):
        pairs = zip(inputs, qparams.values(), strict=True)
        inputs = [quantize(x, own, numerics=layer.numerics) for x, own in pairs]
    if isinstance(inputs[0], QTensor):
        if layer.sums_codes(inputs[0]):
            return op.on_codes(output, *inputs, *parameters)
        given = _from_codes(inputs, layer.numerics)
    elif has_traced_bits:  # an op's width is static, so it gets the real values of the codes
        axes = op.summed_axes(*inputs)
        reals = [per_token(layer, *pair) for pair in zip(inputs, axes, strict=True)]
        given = Floats(reals, [None] * len(reals), None)
    else:
        assert spec is not None
        spans = [_span(qparams[role]) if qparams else None for role in op.roles]
        given = Floats(inputs, spans, spec.input_format(layer.numerics))
    if has_kernel:  # which its input has turned out too wide for
        kernel, bias = parameters
        parameters = kernel.reshape(-1, kernel.shape[-1]).T, bias
    return output.of_reals(op.on_floats(given, *parameters))


def _weight(layer: LayerConfig, arrays: Arrays) -> QTensor:
    assert isinstance(layer.op, Weighted)
    data, (out, depth) = arrays[layer.op.weight_name], layer.matrix_shape
    qparams = weight_qparams(layer, arrays["weight_scale"], arrays.get("weight_zero_point"))
    shape = (*data.shape[:-1], depth if layer.holds_rows else out)
    spare = subbyte.spare_codes(shape, qparams.format)
    return QTensor.tree_unflatten(spare, (jnp.asarray(data), fitted(qparams, shape)))


def _from_codes(inputs: Sequence[QTensor], numerics: str) -> Floats:
    """Codes as floats, with the ranges that round them to the same codes again."""
    given = [q.qparams for q in inputs]
    wholes = (QParams(p.scale.reshape(()), p.zero_point.reshape(()), p.dtype) for p in given)
    format = InputFormat(given[0].format.name, False, None, numerics)
    return Floats(list(map(dequantize, inputs)), list(map(_span, wholes)), format)


def _span(qparams: QParams) -> Array:
    return jnp.stack(reach(qparams, ())[:2])
