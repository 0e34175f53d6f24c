"""Observers, which find the range of a stream of batches with a state of fixed size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration import histogram
from jqnn.calibration.levels import Levels
from jqnn.core import checks
from jqnn.core.choose import qparams_for_range
from jqnn.core.formats import Format, format_of
from jqnn.core.qparams import NO_BITS, QParams, checked_bits
from jqnn.numerics.exact import as_float
from jqnn.spec.methods import method_of
from jqnn.spec.specs import Spec

# The shares of each extreme that `MSE` tries: 1 down to 1/256, in steps of 2%.
_SHARES = (2.0 ** np.linspace(0, -8, 257)).astype(np.float32)
_OCTAVES = 18  # smaller values round to 0 with every share


class Range(NamedTuple):
    """The interval of real values that a tensor's codes should cover.

    Attributes:
        low: The lower end: a scalar, or a vector with an entry for each channel.
        high: The upper end, in the same shape.
    """

    low: Any
    high: Any

    def qparams(
        self, dtype: Any = jnp.int8, *, symmetric: bool = False, bits: Any = None
    ) -> QParams:
        """Choose the scale and zero point that cover the range and 0.

        Args:
            dtype: The format of the codes.
            symmetric: Whether to centre the codes on 0.
            bits: The bit width, if it is less than that of `dtype`.

        Returns:
            Per-tensor parameters, or per-channel ones along the last axis if the ends are vectors.

        Raises:
            ValueError: If an end is not finite. Under `jit`, the scale is NaN instead.
        """
        ends = [checks.real_array(name, end) for name, end in self._asdict().items()]
        for end in () if checks.is_traced(ends) else map(np.asarray, ends):
            requirement = "finite (the observer saw NaN, infinity or no data)"
            checks.require_all("the range", end, np.isfinite(end), requirement)
        if checks.is_traced(ends):  # infinity leaves no valid scale
            ends[1] = jnp.where(jnp.isfinite(ends[0]) & jnp.isfinite(ends[1]), ends[1], np.inf)
        axis = -1 if ends[0].ndim else None
        return qparams_for_range(ends[0], ends[1], dtype, symmetric=symmetric, axis=axis, bits=bits)


@dataclasses.dataclass(frozen=True, eq=False)
class MinMax:
    """The observer that keeps the smallest and the largest value: `observer: minmax`.

    Examples:
        >>> import jqnn
        >>> observer = jqnn.calibration.MinMax()
        >>> state = observer.init()
        >>> for batch in [-1.0, 3.0], [0.5, 254.0]:
        ...     state = observer.update(state, batch)
        >>> observer.finish(state).qparams("uint8")
        QParams(scale=1.0, zero_point=1, dtype=uint8)
    """

    def init(self) -> Range:
        """Start observing.

        Returns:
            The state before any data.
        """
        return Range(jnp.float32(jnp.inf), jnp.float32(-jnp.inf))

    def update(self, state: Range, x: Any) -> Range:
        """Observe one batch.

        Args:
            state: The state so far.
            x: Real values of any shape.

        Returns:
            The new state.
        """
        x = _values(x)
        # The minimum and maximum of some XLA back ends pass over NaN.
        nan_or_zero = jnp.where(jnp.isnan(x).any(), np.float32(np.nan), 0)
        ends = x.min(initial=jnp.inf), x.max(initial=-jnp.inf)
        return self.merge(state, Range(*(end + nan_or_zero for end in ends)))

    def merge(self, a: Range, b: Range) -> Range:
        """Join two streams of batches.

        Args:
            a: The state of the earlier batches.
            b: The state of the later batches.

        Returns:
            The state of all the batches.
        """
        return Range(jnp.minimum(a.low, b.low), jnp.maximum(a.high, b.high))

    def finish(self, state: Range) -> Range:
        """Compute the range.

        Args:
            state: The state after the last batch.

        Returns:
            The smallest and the largest value.
        """
        return state


class Averages(NamedTuple):
    batches: Array
    first: Range  # lets `merge` undo the start of the later stream
    current: Range


@dataclasses.dataclass(frozen=True, eq=False)
class MovingAverage:
    """The observer that averages each batch's minimum and maximum: `observer: moving_average`.

    The average is exponential, and starts from the first batch.

    Args:
        momentum: The share of the average that each new batch leaves in place, from 0 to 1.
    """

    momentum: Any = 0.9

    def __post_init__(self) -> None:
        self._is_valid()

    def _is_valid(self) -> Any:
        return _is_between("momentum", self.momentum, 0, 1)

    def init(self) -> Averages:
        """Start observing.

        Returns:
            The state before any data.
        """
        return Averages(jnp.float32(0), MinMax().init(), MinMax().init())

    def update(self, state: Averages, x: Any) -> Averages:
        """Observe one batch.

        Args:
            state: The state so far.
            x: Real values of any shape.

        Returns:
            The new state.
        """
        x = _values(x)
        seen = MinMax().update(MinMax().init(), x)
        return self.merge(state, Averages(jnp.float32(x.size > 0), seen, seen))

    def merge(self, a: Averages, b: Averages) -> Averages:
        """Join two streams of batches.

        Args:
            a: The state of the earlier batches.
            b: The state of the later batches.

        Returns:
            The state of all the batches.
        """
        kept = as_float(self.momentum) ** b.batches

        def joined(earlier: Array, first: Array, later: Array) -> Array:
            both = jnp.where(b.batches == 0, earlier, later + kept * (earlier - first))
            return jnp.where(a.batches == 0, later, both)

        first = jax.tree.map(lambda x, y: jnp.where(a.batches == 0, y, x), a.first, b.first)
        current = jax.tree.map(joined, a.current, b.first, b.current)
        return Averages(a.batches + b.batches, first, current)

    def finish(self, state: Averages) -> Range:
        """Compute the range.

        Args:
            state: The state after the last batch.

        Returns:
            The averages of the minimum and of the maximum.
        """
        return _if_valid(self._is_valid(), state.current)


class Distribution(NamedTuple):
    extremes: Range
    counts: Array


class _FromDistribution:
    def init(self) -> Distribution:
        """Start observing.

        Returns:
            The state before any data.
        """
        return Distribution(MinMax().init(), jnp.zeros(histogram.BINS, jnp.float32))

    def update(self, state: Distribution, x: Any) -> Distribution:
        """Observe one batch.

        Args:
            state: The state so far.
            x: Real values of any shape.

        Returns:
            The new state.
        """
        x = _values(x)
        return Distribution(MinMax().update(state.extremes, x), state.counts + histogram.counts(x))

    def merge(self, a: Distribution, b: Distribution) -> Distribution:
        """Join two streams of batches.

        Args:
            a: The state of the earlier batches.
            b: The state of the later batches.

        Returns:
            The state of all the batches.
        """
        return Distribution(MinMax().merge(a.extremes, b.extremes), a.counts + b.counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Percentile(_FromDistribution):
    """The observer that leaves out the most extreme values at both ends: `observer: percentile`.

    Its state is a histogram with one bin for each bfloat16 value. So each end is accurate to 1%,
    whatever the order of the data and however large its outliers.

    Args:
        percentile: The percentile of the upper end, from 50 to 100. That of the lower end is
            `100 - percentile`.
    """

    percentile: Any = 99.99

    def __post_init__(self) -> None:
        self._is_valid()

    def _is_valid(self) -> Any:
        return _is_between("percentile", self.percentile, 50, 100)

    def finish(self, state: Distribution) -> Range:
        """Compute the range.

        Args:
            state: The state after the last batch.

        Returns:
            The range between the two percentiles.
        """
        return _if_valid(self._is_valid(), _trimmed(state, as_float((100 - self.percentile) / 100)))


@dataclasses.dataclass(frozen=True, eq=False)
class MSE(_FromDistribution):
    """The observer that minimizes the mean squared error (MSE) of the codes: `observer: mse`.

    It clips rare large values where finer steps for the others are worth more. Its state is the
    same histogram as that of `Percentile`. In a model, both count an operand of `relu(a + b)` only
    as far below 0 as changes the result.

    Args:
        bits: The bit width of the integer codes.
        symmetric: Whether the codes are centred on 0.
        dtype: The format of the codes. If it is not an integer type, its levels replace `bits`.
    """

    bits: Any = 8
    symmetric: bool = False
    dtype: Any = "int16"

    def __post_init__(self) -> None:
        self._bits()

    def _bits(self) -> Any:
        format = format_of(self.dtype)
        return checked_bits(self.bits if format.is_integer else None, format.dtype)

    def finish(self, state: Distribution) -> Range:
        """Compute the range.

        Args:
            state: The state after the last batch.

        Returns:
            The range with the least error.
        """
        found = _least_error(
            state, bits := self._bits(), bool(self.symmetric), format_of(self.dtype)
        )
        return _if_valid(bits != NO_BITS, found)


def observer_of(spec: Spec) -> Any:
    if not isinstance(spec.observer, str):
        return method_of(spec.observer, {})
    if spec.observer == "mse":
        return MSE(spec.bits, spec.symmetric, "int16" if spec.format.is_integer else spec.dtype)
    if spec.observer == "percentile":
        return Percentile(spec.percentile)
    return MovingAverage(spec.momentum) if spec.observer == "moving_average" else MinMax()


@jax.jit
def _trimmed(state: Distribution, tail: Array) -> Range:
    # Counting each tail from its own end keeps it exact in float32.
    low, high = (
        histogram.quantile(state.counts, tail),
        -histogram.quantile(state.counts[::-1], tail),
    )
    ends = Range(*(jnp.clip(end, *state.extremes) for end in (low, high)))
    return _if_finite(jax.tree.map(lambda *e: jnp.where(tail > 0, *e), ends, state[0]), state)


@jax.jit(static_argnums=(2, 3))
def _least_error(state: Distribution, bits: Array, symmetric: bool, format: Format) -> Range:
    low, high = jnp.minimum(state.extremes.low, 0), jnp.maximum(state.extremes.high, 0)
    reach = jnp.maximum(jnp.maximum(-low, high), np.finfo(np.float32).tiny)
    counts, *bounds = histogram.outer_bins(state.counts, reach, _OCTAVES)
    # In units of the reach, squares cannot overflow.
    start, end = (jnp.clip(bound, *state.extremes) / reach for bound in bounds)
    centre = (start + end) / 2

    def error(shares: Array) -> Array:
        ends = Range(low / reach * shares[0], high / reach * shares[1])
        levels = Levels.of(ends.qparams(format.dtype, symmetric=symmetric, bits=bits))
        scale, first, last = levels = Levels(*(x.reshape(()) for x in levels))
        errors = (centre - levels.nearest(centre, format)) ** 2
        if format.has_zero_point:
            # A bin that is wide beside a step holds every rounding error, not just its centre's.
            is_wide = (end - start > scale / 4) & (centre > first * scale) & (centre < last * scale)
            errors = jnp.where(is_wide, scale**2 / 12, errors)
        return jnp.matmul(counts, errors, precision="highest")

    def best(low_shares: Any, high_shares: Any) -> Array:
        tried = jnp.stack(jnp.broadcast_arrays(low_shares, high_shares), 1)
        return tried[lax.map(error, tried, batch_size=len(_SHARES)).argmin()]

    shares = best(_SHARES, _SHARES)
    for _ in range(0 if symmetric else 2):
        shares = best(best(_SHARES, shares[1])[0], _SHARES)
    return _if_finite(Range(low * shares[0], high * shares[1]), state)


def _if_finite(found: Range, state: Distribution) -> Range:
    is_finite = jnp.isfinite(state.extremes.low) & jnp.isfinite(state.extremes.high)
    return jax.tree.map(lambda *ends: jnp.where(is_finite, *ends), found, state.extremes)


def _values(x: Any) -> Array:
    return lax.stop_gradient(as_float(checks.real_array("x", x)))


def _is_between(name: str, value: Any, least: int, most: int) -> Any:
    """A concrete value that is not between them is an error."""
    array = checks.numbers(name, value)
    valid = (array >= least) & (array <= most)
    if not checks.is_traced(array):
        checks.require_all(name, array, valid, f"from {least} to {most}")
    return valid


def _if_valid(valid: Any, found: Range) -> Range:
    if not checks.is_traced(valid):
        return found
    return Range(*(jnp.where(valid, end, np.float32(np.nan)) for end in found))
