"""A stand-in for `lax.dot_general` that trains on 8-bit products."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jqnn.core import checks
from jqnn.core.sharding import placed
from jqnn.ops.products.backward.codes import as_input, as_weight
from jqnn.ops.products.backward.gradients import checked_backward, labels_of, with_backward
from jqnn.ops.products.backward.product import rounded_product
from jqnn.ops.products.matmul import product_spec, split_axes


def quantized_dot_general(
    *, forward: str | None = "int8", backward: str | None = "int8"
) -> Callable[..., Array]:
    """Make a replacement for `jax.lax.dot_general` that trains with 8-bit products.

    The function takes floats and returns floats. It quantizes its operands dynamically, both for
    the forward product and for the two products of the backward pass.

    Args:
        forward: The format of the forward pass: "int8", "fp8", or None for float. The first operand
            is quantized per token and the second per channel, as in the presets `w8a8-dynamic` and
            `fp8`.
        backward: The format of the backward pass: "int8", "fp8", or None for float. The incoming
            gradient is rounded stochastically.

    Returns:
        A function with the signature of `jax.lax.dot_general`, for the `dot_general` argument of a
        Flax layer. Its `precision` applies only to float passes. Functions with the same settings
        compare equal, so they cause no new compilation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jqnn import ops
        >>> dot = ops.quantized_dot_general(forward="int8", backward="int8")
        >>> x, w = jnp.array([[255.0, 1.2]]), jnp.array([[0.0], [127.0]])
        >>> dot(x, w, (((1,), (0,)), ((), ()))).tolist()  # 1.2 is rounded to 1
        [[127.0]]
    """
    return QuantizedDotGeneral(checked_backward(forward, "forward"), checked_backward(backward))


@dataclasses.dataclass(frozen=True)
class QuantizedDotGeneral:
    forward: str | None
    backward: str | None

    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: Any = None,
    ) -> Array:
        """`precision` applies to the passes that are float."""
        a, b = checks.real_array("lhs", lhs), checks.real_array("rhs", rhs)
        axes = split_axes(a, b, dimension_numbers)
        numbers = (axes[0][2], axes[1][2]), (axes[0][0], axes[1][0])

        def plain(a: Array, b: Array) -> Array:
            return lax.dot_general(
                a, b, numbers, precision, preferred_element_type, out_sharding=out_sharding
            )

        dtype = jax.eval_shape(plain, a, b).dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"preferred_element_type must be a float type, got {dtype}")

        def on_codes(a: Array, b: Array) -> Array:
            labels = labels_of(a, b, numbers)
            return rounded_product(a, b, labels, (as_input, as_weight), self.forward).astype(dtype)

        @jax.custom_jvp
        def rounded(a: Array, b: Array) -> Array:
            return placed(on_codes, (a, b), lambda: product_spec(a, b, *axes), out_sharding)

        rounded.defjvps(lambda t, _, a, b: plain(t, b), lambda t, _, a, b: plain(a, t))
        product = plain if self.forward is None else rounded
        if self.backward is None:
            return product(a, b)
        return with_backward(product(*lax.stop_gradient((a, b))), a, b, numbers, self.backward)
