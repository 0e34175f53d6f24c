"""`FakeQTensor`, which trainable layers pass to each other."""

import dataclasses
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import dequantize, fake_quantize, with_gradient
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import ROUNDED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FakeQTensor:
    """A `QTensor` together with its real values, which carry the gradient that codes cannot.

    It indexes, reshapes and transposes as a `QTensor` does, so one model serves both forms. It is
    not a `QTensor`, since an integer op would take that and lose the gradient.
    """

    codes: QTensor
    reals: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reals.shape

    @property
    def ndim(self) -> int:
        return self.reals.ndim

    @property
    def size(self) -> int:
        return self.reals.size

    @property
    def qparams(self) -> QParams:
        return self.codes.qparams

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Any) -> Self:
        return type(self)(self.codes.reshape(*shape), self.reals.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        return type(self)(self.codes.transpose(*axes), self.reals.transpose(*axes))

    def __getitem__(self, key: Any) -> Self:
        return type(self)(self.codes[key], self.reals[key])

    def __len__(self) -> int:
        return len(self.reals)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a FakeQTensor does not convert to an array: use a Dequantize layer")

    __bool__ = __array__

    def __repr__(self) -> str:
        return f"FakeQTensor({checks.brief(self.reals)})"


def simulated(x: Array, qparams: QParams, numerics: str) -> Array:
    """`fake_quantize` for training, where NaN has to reach the loss."""
    return keeping_nan(fake_quantize(x, qparams, numerics=numerics), x)


def keeping_nan(value: Array, source: Array) -> Array:
    """`value`, but NaN where `source` is. No code stands for that."""
    with jax.named_scope(ROUNDED):  # by which `report` finds the values without their rounding
        return jnp.where(jnp.isnan(source), source.astype(value.dtype), value)


def codes_of(x: Any) -> Any:
    """What the integer form gets in place of `x`."""
    return x.codes if isinstance(x, FakeQTensor) else lax.stop_gradient(x)


def reals_of(x: Any) -> Any:
    """What the float form gets in place of `x`."""
    if isinstance(x, FakeQTensor):
        return x.reals
    return dequantize(x) if isinstance(x, QTensor) else x


def require_quantized(name: str, x: Any, otherwise: str = "") -> Any:
    if not isinstance(x, QTensor | FakeQTensor):
        raise TypeError(
            f"{name} must be quantized, got {checks.brief(x)}. "
            f"Put a Quantize layer before this one{otherwise}"
        )
    return x


def with_float_gradient(exact: QTensor | Array, simulation: Any) -> FakeQTensor | Array:
    """The result of an integer op, with the gradient of its simulation in floats."""
    guide = reals_of(simulation)
    reals = with_gradient(keeping_nan(reals_of(exact), guide), guide)
    return FakeQTensor(exact, reals) if isinstance(exact, QTensor) else reals
