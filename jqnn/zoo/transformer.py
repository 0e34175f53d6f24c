"""Helpers that all of the zoo's transformers share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jqnn.ptq.params.lift import lift

Linear = Callable[..., nnx.Linear]
Method = TypeVar("Method", bound=Callable[..., Any])
# Under the names that configs give them.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nnx.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), nnx.gelu),
    "quick_gelu": lambda x: x * nnx.sigmoid(1.702 * x),
    "relu": nnx.relu,
    **dict.fromkeys(("silu", "swish"), nnx.silu),
}


def on_codes(method: Method) -> Method:
    """Make a model's method also run when its weights are `QTensor`s."""

    @functools.wraps(method)
    def lifted(model: nnx.Module, *args: Any) -> Any:
        return lift(method, dtype=float_type(model))(model, *args)

    return lifted  # type: ignore[return-value]


def float_type(model: nnx.Module) -> Any:
    """The type that a model computes in, whatever its weights are held as."""
    firsts = (each for each in vars(model).values() if isinstance(each, nnx.Embed | nnx.Conv))
    return next((layer.param_dtype for layer in firsts), jnp.float32)


def for_each_layer(name: str, values: Sequence[Any] | None, depth: int) -> Sequence[Any]:
    if values is not None and len(values) != depth:
        raise ValueError(f"{name}={values!r} must have one value for each of {depth} layers")
    return [None] * depth if values is None else values


def size_of_heads(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}")
    return width // heads


def split_heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def normalized(norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> Array:
    """Norms hold and compute float32, whatever the model's type."""
    return norm(x.astype(jnp.float32)).astype(x.dtype)
