"""Finding a convolution's result type without tracing its kernels, which is much quicker."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.op import Options
from jqnn.numerics import runtime
from jqnn.ops.arguments import output_grid
from jqnn.ops.products import convolution, epilogue, wide


def outline(op: str, operands: Sequence[Any], options: Options) -> QTensor | None:
    """Run the op's checks and return zeros like its result, or None if it must be traced."""
    if op != "q.conv" or len(operands) != 4 or callable(options["activation"]):
        return None
    (x, w, bias, out), geometry = operands, convolution.Geometry(*options["geometry"])
    sizes = (*x.shape[1:], *w.shape, *(size for pair in geometry.padding for size in pair))
    is_plain = all(isinstance(size, int) and size >= 0 for size in sizes)
    if out is None or not is_plain or max(geometry.input_dilation) > 1:
        return None
    convolution.check_codes(x, w, geometry.groups, runtime(options["numerics"]))
    if wide.is_wide(w):
        return None
    output_grid(out, shape := convolution.output_shape(x, w, geometry))
    epilogue.checked_weights(w, not options.get("within_step"))
    epilogue.checked_bias(bias, w.shape[-1])
    return QTensor(jnp.zeros(shape, out.format.codes), out)
