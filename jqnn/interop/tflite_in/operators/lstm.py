"""UNIDIRECTIONAL_SEQUENCE_LSTM with int8 weights, inputs and outputs, and an int16 cell.

A gate's sum has 3 integer bits of 16, and the gate itself has none. The gates lie side by side:
input, unless it is coupled to the next, then forget, cell and output.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.tflite_in.model import Tensor
from jqnn.interop.tflite_in.operators.fixed import inverse_sqrt, logistic, multiplier, tanh
from jqnn.interop.tflite_in.step import LITERT, Step, on_host
from jqnn.numerics.fixed_point import Multiplier, shift_right
from jqnn.numerics.tables import is_near_power

# Where each kind of parameter is among the node's inputs, for each of the four gates.
_WEIGHTS, _RECURRENT, _PEEPHOLES = (1, 2, 3, 4), (5, 6, 7, 8), (9, 10, None, 11)
_BIASES, _NORMS = (12, 13, 14, 15), (20, 21, 22, 23)
_PROJECTION, _PROJECTION_BIAS, _STATE, _CELL = 16, 17, 18, 19


class _Product(NamedTuple):
    """From codes to `(batch, groups, rows)`."""

    weights: QTensor
    offset: np.ndarray  # `(groups, rows)`: the bias, and what the zero point adds
    factor: Multiplier

    @classmethod
    def of(
        cls, weights: np.ndarray, scales: np.ndarray, zero: int, bias: Any, factors: Any
    ) -> Self:
        """For weights `(groups, rows, depth)`, with a scale and a factor for each group."""
        _, rows, depth = weights.shape
        w = QTensor(weights.reshape(-1, depth).T, QParams(scales.repeat(rows), axis=-1))
        offset = (bias - zero * weights.sum(-1, dtype=np.int64)).astype(np.int32)
        return cls(w, offset, _multiplier(factors[:, None]))

    def sums(self, codes: Array) -> Array:
        return LITERT.linear(QTensor(codes, QParams(1.0)), self.weights, None, None, dtype="int32")

    def rescaled(self, sums: Array) -> Array:
        return _times(self.factor, sums.reshape(-1, *self.offset.shape) + self.offset[None])

    def __call__(self, codes: Array) -> Array:
        return self.rescaled(self.sums(codes))


class _Gates(NamedTuple):
    step: Step
    kept: range  # which of the four it has
    cells: int

    def parameters(self, places: Sequence[int], dtype: str, *shape: int) -> np.ndarray:
        """Stacked along a first axis."""
        return np.stack([_constant(self.step, places[i], dtype, *shape) for i in self.kept])

    def scales(self, places: Sequence[int]) -> np.ndarray:
        return np.float32([self.step.tensor(places[i]).scale for i in self.kept])

    @property
    def has_norm(self) -> bool:
        return self.step.optional(_NORMS[1]) is not None

    @property
    def units(self) -> np.ndarray:
        """The scale of each gate's sum."""
        given = self.step.node.intermediates
        return np.float32([given[i].scale if self.has_norm else 2.0**-12 for i in self.kept])

    def product(self, places: Sequence[int], source: Tensor, depth: int, bias: Any) -> _Product:
        """From the codes of `source` to the units of the gates' sums."""
        scales, zero = self.scales(places), source.zero_point
        weights = self.parameters(places, "int8", self.cells, depth)
        return _Product.of(weights, scales, zero, bias, scales * source.scale / self.units)


def unidirectional(step: Step) -> Array:
    x, state, cell = step[0], step.tensor(_STATE), step.tensor(_CELL)
    if x.ndim != 3 or len(step.node.intermediates) != 5:
        raise ValueError(
            f"it needs an input of 3 axes and 5 intermediate tensors, got the shape {x.shape} "
            f"and {len(step.node.intermediates)}"
        )
    if (
        (state.type, cell.type) != ("int8", "int16")
        or not state.is_variable
        or not cell.is_variable
    ):
        raise ValueError(f"{state.name!r} and {cell.name!r} must be variables of int8 and int16")
    power = round(math.log2(cell.scale))
    if not (-15 <= power <= -9 and is_near_power(cell.scale, power)):
        raise ValueError(f"the cell's scale {cell.scale} must be a power of two, 2**-15 to 2**-9")
    is_time_major = step.option("time_major")
    x = x if is_time_major else x.swapaxes(0, 1)
    (cells, width), (_, batch, depth) = step[_RECURRENT[1]].shape, x.shape
    gates = _Gates(step, range(int(step.optional(_WEIGHTS[0]) is None), 4), cells)

    biases = 0 if gates.has_norm else gates.parameters(_BIASES, "int32", cells)
    of_input = gates.product(_WEIGHTS, step.tensor(0), depth, biases)
    of_state = gates.product(_RECURRENT, state, width, 0)
    peephole = _peephole(gates, power, batch if is_time_major else 1, width)
    output, most = _output(step, cells, width), _limit(step, "cell_clip", cell)

    def finished(sums: Array, c: Array, which: slice) -> Array:
        sums = sums[:, which] if peephole is None else peephole(sums[:, which], c, which)
        return _normalized(gates._replace(kept=gates.kept[which]), sums) if gates.has_norm else sums

    def advance(states: tuple[Array, Array], given: Array) -> Any:
        h, c = states[0], states[1].astype(jnp.int32)
        with jax.named_scope("recurrent"):
            products = _saturated(_saturated(of_input.rescaled(given)) + of_state(h))
        sums = finished(products, c, slice(None))
        opened = logistic(jnp.concatenate([sums[:, :-2], sums[:, -1:]], 1))
        forget, out = opened[:, -2], opened[:, -1]
        taken = opened[:, 0] if 0 in gates.kept else 2**15 - 1 - forget
        new = shift_right(taken * tanh(sums[:, -2], 3), 30 + power)
        c = _saturated(shift_right(forget * c, 15) + new)
        c = jnp.clip(c, -most, most) if most else c
        if peephole is not None:  # the output gate sees the new cell
            out = logistic(finished(products, c, slice(-1, None))[:, 0])
        h = output(out * tanh(c, 15 + power))
        return (h, c.astype(jnp.int16)), h

    start = step[_STATE].reshape(batch, width), step[_CELL].reshape(batch, cells)
    ends, y = lax.scan(advance, start, of_input.sums(x))
    for tensor, end in zip((state, cell), ends, strict=True):
        step.updates[tensor] = end.reshape(tensor.shape)
    return y if is_time_major else y.swapaxes(0, 1)


def _constant(step: Step, index: int, dtype: str, *shape: int) -> np.ndarray:
    value, tensor = step[index], step.tensor(index)
    if not on_host(value) or (tensor.type, value.shape) != (dtype, shape):
        raise ValueError(f"{tensor.name!r} must be a constant {dtype}{list(shape)}")
    return value


def _multiplier(reals: Any) -> Multiplier:
    """The runtime works out each of them in float32."""
    return Multiplier(*map(jnp.asarray, Multiplier.nearest(np.float32(reals).astype(np.float64))))


def _times(factor: Multiplier, x: Array) -> Array:
    return Multiplier(*(lax.broadcast_to_rank(part, x.ndim) for part in factor))(x)


def _saturated(x: Array) -> Array:
    return jnp.clip(x, -(2**15), 2**15 - 1)


def _limit(step: Step, option: str, tensor: Tensor) -> int:
    """In codes, or 0 for none."""
    steps = np.float32(step.option(option, 0.0)) / tensor.scale
    return int(min(steps, np.iinfo(tensor.dtype).max)) if steps > 0 else 0


def _peephole(gates: _Gates, power: int, batch: int, width: int) -> Callable[..., Array] | None:
    """The runtime takes the output's width for the cell's, and misplaces weights if they differ."""
    step, cells = gates.step, gates.cells
    if step.optional(_PEEPHOLES[3]) is None:
        return None
    if width > cells:
        raise ValueError(f"peepholes need an output of at most {cells} values, got {width}")
    weights, scales = np.zeros((4, batch * cells), np.int32), np.zeros(4, np.float32)
    for gate in gates.kept:
        if (place := _PEEPHOLES[gate]) is not None:
            own = _constant(step, place, "int16", cells)
            weights[gate, : batch * width] = np.tile(own[:width], batch)
            scales[gate] = step.tensor(place).scale
    gains: Any = weights[gates.kept].reshape(-1, batch, cells).swapaxes(0, 1)
    factors = (2.0**power * scales[gates.kept] / gates.units)[:, None]

    def add(sums: Array, c: Array, which: slice) -> Array:
        return _saturated(sums + _times(_multiplier(factors[which]), gains[:, which] * c[:, None]))

    return add


def _normalized(gates: _Gates, x: Array) -> Array:
    """Layer normalization, with 10 more bits for the mean."""
    count, scales = gates.cells, gates.scales(_NORMS)[:, None]
    if count > 2**15:
        raise ValueError(f"layer normalization takes at most {2**15:,} cells, got {count:,}")

    def total(values: Array) -> Array:
        return values.sum(-1, jnp.int32, keepdims=True)

    size = abs(total(x))
    size = (size // count << 10) + (size % count << 10) // count
    mean = jnp.where(total(x) < 0, -size, size)
    # The variance needs 50 bits before its last shift, so it is summed as digits of 10.
    low, middle, high = (
        total(digit) * (2**20 // count) for digit in (x * x & 1023, x * x >> 10 & 1023, x * x >> 20)
    )
    a, b = size >> 10, size & 1023
    variance = high - a * a + (middle - 2 * a * b + (low - b * b >> 10) >> 10)
    guards = np.clip(10_000 * scales, 1, 2**30).astype(np.int32)
    standard = inverse_sqrt(jnp.where(variance < 1, guards[None], variance))((x << 10) - mean)
    gains = gates.parameters(_NORMS, "int16", count).astype(np.int32)
    biases = gates.parameters(_BIASES, "int32", count)
    mantissa, shift = _multiplier(scales)
    scaled = shift_right(standard * gains[None] + biases[None], 10)
    return _saturated(_times(Multiplier(mantissa, shift + 12), scaled))


def _output(step: Step, cells: int, width: int) -> Callable[[Array], Array]:
    """From products of two fractions to the output's codes."""
    hidden, state = step.node.intermediates[4], step.tensor(_STATE)
    factor = multiplier(np.float32(2.0**-30 / float(hidden.scale)))

    def codes(x: Array) -> Array:
        return jnp.clip(x, -128, 127).astype(jnp.int8)

    if step.optional(_PROJECTION) is None:
        if width != cells:
            raise ValueError(f"it has {cells} cells and no projection to {width} outputs")
        return lambda x: codes(factor(x) + hidden.zero_point)
    weights, scale = (
        _constant(step, _PROJECTION, "int8", width, cells),
        step.tensor(_PROJECTION).scale,
    )
    has_bias = step.optional(_PROJECTION_BIAS) is not None
    bias = _constant(step, _PROJECTION_BIAS, "int32", width) if has_bias else 0
    # Before a projection, the runtime gives the hidden values the opposite zero point.
    zero, most = -hidden.zero_point, _limit(step, "proj_clip", step.out)
    scales = np.float32([scale])
    project = _Product.of(weights[None], scales, zero, bias, scales * hidden.scale / state.scale)

    def run(x: Array) -> Array:
        with jax.named_scope("projection"):
            y = project(codes(factor(x) + zero))[:, 0] + state.zero_point
        return codes(jnp.clip(y, -most, most) if most else y)

    return run
