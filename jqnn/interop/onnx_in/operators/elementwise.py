"""ONNX's operators on each element."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.errors import InconclusiveDimensionOperation

from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import cast, same_rank
from jqnn.interop.faults import Faults
from jqnn.interop.onnx_in.reading import numpy_type
from jqnn.interop.onnx_in.real_sizes import RealSize
from jqnn.interop.onnx_in.values import (
    Value,
    byte_sized,
    each,
    is_known,
    is_real,
    is_symbolic,
    library,
    setting,
    traced,
    usable,
)
from jqnn.interop.operators import Operator

# The types of ONNX that tensors may have: floats of 16 bits or more, integers and truth values.
TYPES = (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16)
_OF_FLOAT8 = ("saturate", "round_mode")  # attributes of the casts that are refused anyway


def _arithmetic(name: str, on_sizes: Callable[[Any, Any], Any] | None = None) -> Operator:
    """The NumPy function of that name, over any number of operands."""

    def pair(a: Value, b: Value) -> Value:
        if is_known(a, b) and (is_symbolic(a) or is_symbolic(b)):
            try:
                if is_real(a) or is_real(b):
                    if hasattr(RealSize, name):
                        return each(getattr(RealSize, name), _reals(a), _reals(b))
                elif on_sizes is not None:
                    result = each(on_sizes, a, b)
                    return result.astype(bool) if name in _ORDERS else result
            except InconclusiveDimensionOperation:
                pass  # it depends on the sizes of each call
            a, b = traced(a), traced(b)
        xp, *operands = library(a, b)
        a, b = same_rank(*operands)
        return _divide(xp, a, b) if name == "divide" else getattr(xp, name)(a, b)

    return Operator(lambda *operands: functools.reduce(pair, operands))


def _reals(x: np.ndarray) -> Any:
    return np.frompyfunc(RealSize.of, 1, 1)(x)


def _rounding(name: str) -> Operator:
    return Operator(
        lambda x: (
            each(getattr(RealSize, name), _reals(x))
            if is_real(x)
            else getattr(jnp, name)(traced(x))
        )
    )


def _divide(xp: Any, a: Any, b: Any) -> Any:
    """Integers round toward zero."""
    return a / b if checks.is_float(a) else (a - xp.fmod(a, b)) // b


def _quotient_of_sizes(a: Any, b: Any) -> Any:
    if a % b == 0:
        return a // b
    sign = 1 if (a >= 0) == (b >= 0) else -1
    return sign * ((a if a >= 0 else -a) // (b if b >= 0 else -b))


def _remainder_of_sizes(a: Any, b: Any) -> Any:
    """Written so that JAX sees `b` divide `a` less it."""
    return a - b * (a // b)


_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    # A symbolic size says that it differs from anything that it is not written like.
    "equal": lambda a, b: a == b or not (a < b or a > b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _extreme(name: str, on_sizes: Callable[[Any, Any], Any]) -> Operator:
    """A quantized bound is just its numbers, so that the op is seen to be an activation."""

    def run(*operands: Value) -> Value:
        bounds = (setting("", x) if isinstance(x, QTensor) else x for x in operands)
        return _arithmetic(name, on_sizes).run(*bounds)

    return Operator(run)


_MAX, _MIN = _extreme("maximum", jax.core.max_dim), _extreme("minimum", jax.core.min_dim)
_ADD = _arithmetic("add", operator.add)


def _dividing(row: Operator, a: Value, b: Value, faults: Faults) -> Value:
    if not isinstance(b, QTensor) and checks.is_integer(b):
        faults.note_divisor(b)
    return row.run(a, b)


def _div(a: Value, b: Value, *, faults: Faults) -> Value:
    return _dividing(_arithmetic("divide", _quotient_of_sizes), a, b, faults)


def _mod(a: Value, b: Value, *, faults: Faults, fmod: int = 0) -> Value:
    row = _arithmetic("fmod") if fmod else _arithmetic("mod", _remainder_of_sizes)
    return _dividing(row, a, b, faults)


def _pow(x: Value, exponent: Value) -> Array:
    x = traced(x)
    if is_known(exponent) and exponent.size == 1 and exponent.item() in (2, 3):
        return same_rank(x, exponent)[0] ** int(exponent.item())
    x, exponent = same_rank(x, traced(exponent))
    dtype = exponent.dtype if checks.is_float(exponent) and checks.is_integer(x) else x.dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.power(x.astype(dtype), exponent.astype(dtype)).astype(x.dtype)
    # Squaring and multiplying: the exponent of an integer is below its width, or it overflows.
    result = jnp.where((exponent < 0) & (abs(x) > 1), 0, jnp.ones_like(x))
    exponent = jnp.minimum(abs(exponent), 62 + (exponent & 1))
    for bit in range(6):
        result, x = jnp.where(exponent >> bit & 1 == 1, result * x, result), x * x
    return result


def _where(condition: Value, a: Value, b: Value) -> Value:
    xp, *operands = library(condition, a, b)
    return xp.where(*same_rank(*operands))


def _clip(
    x: Value, low: Value = None, high: Value = None, *, min: Any = None, max: Any = None
) -> Value:
    for limit, bound, attribute in ((_MAX, low, min), (_MIN, high, max)):
        bound = bound if attribute is None else np.asarray(attribute, x.dtype)
        if is_known(bound) and bound is not None and bound.dtype == np.int64:
            info = np.iinfo(usable(np.int64))  # "no bound" is written as the end of the type
            bound = np.asarray(bound.clip(info.min, info.max))
        x = x if bound is None else limit.run(x, bound)
    return x


def _cast_to(x: Value, dtype: np.dtype) -> Value:
    if byte_sized(dtype) != dtype or (dtype.itemsize == 1 and dtype.name.startswith("float")):
        raise ValueError(f"a cast to {dtype} is not supported")
    if isinstance(x, QTensor) and dtype == np.float32:
        return x
    if is_symbolic(x) and dtype == np.float32:
        return x if is_real(x) else each(RealSize, x)
    if is_symbolic(x) and jnp.issubdtype(dtype, jnp.integer):
        with contextlib.suppress(InconclusiveDimensionOperation):
            return each(RealSize.truncated, _reals(x))
    if is_known(x) and not is_symbolic(x):
        return x.astype(dtype)
    return cast(traced(x), dtype)


def _cast(x: Value, *, to: int) -> Value:
    return _cast_to(x, numpy_type(to))


def _dropout(x: Value, _: Value = None, training: Value = None) -> Value:
    if training is not None and setting("training_mode", training).any():
        raise ValueError("it is in training mode")
    return x, np.ones((), bool) if is_known(x) and not x.ndim else jnp.ones(x.shape, bool)


def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = traced(x)
    return (x == -np.inf) & bool(detect_negative) | (x == np.inf) & bool(detect_positive)


def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(traced(x) * alpha + beta, 0, 1)


def _selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return gamma * jax.nn.elu(traced(x), alpha)


def _gelu(x: Value, bias: Value = None, *, approximate: str = "none") -> Array:
    x = traced(x if bias is None else _ADD.run(x, bias))
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def _swish(x: Value, *, alpha: float = 1.0) -> Array:
    x = traced(x)
    return x * jax.nn.sigmoid(alpha * x)


def _thresholded_relu(x: Value, *, alpha: float = 1.0) -> Array:
    x = traced(x)
    return jnp.where(x > alpha, x, 0)


def _unary(function: Callable[[Array], Array]) -> Operator:
    return Operator(lambda x: function(traced(x)))


_NUMPY_NAMES = {
    **{name: name.lower() for name in ("Abs", "Round", "Sign", "IsNaN")},
    **{name: name.lower() for name in ("Exp", "Log", "Sqrt")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
}

OPERATORS = {
    **{op: _unary(getattr(jnp, name)) for op, name in _NUMPY_NAMES.items()},
    **{op: _arithmetic(f"logical_{op.lower()}") for op in ("And", "Or", "Xor")},
    **{f"Bitwise{op}": _arithmetic(f"bitwise_{op.lower()}") for op in ("And", "Or", "Xor")},
    **{
        name.replace("_", "_or_").title().replace("_", ""): _arithmetic(name, order)
        for name, order in _ORDERS.items()
    },
    "Floor": _rounding("floor"),
    "Ceil": _rounding("ceil"),
    "Neg": Operator(lambda x: -(traced(x) if is_real(x) else library(x)[1])),
    "Add": _ADD,
    "Sum": _ADD,
    "Mean": Operator(lambda *operands: traced(_ADD.run(*operands)) * (1 / len(operands))),
    "Sub": _arithmetic("subtract", operator.sub),
    "Mul": _arithmetic("multiply", operator.mul),
    "Div": Operator(_div),
    "Mod": Operator(_mod),
    "Pow": Operator(_pow),
    "Max": _MAX,
    "Min": _MIN,
    "Clip": Operator(_clip),
    "Where": Operator(_where),
    "Cast": Operator(
        _cast, "not to strings or to types of under 8 bits", {"to": TYPES}, _OF_FLOAT8
    ),
    "CastLike": Operator(lambda x, _, *, types: _cast_to(x, types[1]), ignored=_OF_FLOAT8),
    "Identity": Operator(lambda x: x),
    "Dropout": Operator(_dropout, "not in training mode", ignored=("ratio", "seed")),
    "IsInf": Operator(_is_inf),
    "Reciprocal": _unary(lambda x: 1 / x),
    "Erf": _unary(lax.erf),
    "Relu": _unary(lambda x: jnp.maximum(x, 0)),
    "Sigmoid": _unary(jax.nn.sigmoid),
    "Softplus": _unary(jax.nn.softplus),
    "Softsign": _unary(lambda x: 1 / (1 + abs(x)) * x),
    "Mish": _unary(jax.nn.mish),
    "HardSwish": _unary(lambda x: x * _hard_sigmoid(x, alpha=1 / 6)),
    "HardSigmoid": Operator(_hard_sigmoid),
    "LeakyRelu": Operator(lambda x, *, alpha=0.01: jax.nn.leaky_relu(traced(x), alpha)),
    "PRelu": Operator(lambda x, slope: jax.nn.leaky_relu(*same_rank(traced(x), traced(slope)))),
    "Elu": Operator(lambda x, *, alpha=1.0: jax.nn.elu(traced(x), alpha)),
    "Celu": Operator(lambda x, *, alpha=1.0: jax.nn.celu(traced(x), alpha)),
    "Selu": Operator(_selu),
    "Swish": Operator(_swish),
    "ThresholdedRelu": Operator(_thresholded_relu),
    "Gelu": Operator(_gelu, allowed={"approximate": ("none", "tanh")}),
    "com.microsoft.Gelu": Operator(_gelu),
    "com.microsoft.BiasGelu": Operator(_gelu),
    "com.microsoft.FastGelu": Operator(functools.partial(_gelu, approximate="tanh")),
    "com.microsoft.QuickGelu": Operator(functools.partial(_swish, alpha=1.702)),
}
