"""The arguments of a rounding rule, and the conversion of its result to codes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jqnn.calibration import weights
from jqnn.calibration.levels import Levels
from jqnn.calibration.moments import Moments
from jqnn.core import checks
from jqnn.core.choose import require_held
from jqnn.core.convert import to_codes
from jqnn.core.qparams import QParams, fitted, with_scale
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.spec.specs import Spec

# What a rule returns: values that are then rounded to nearest, optionally with their parameters.
Rounded = Array | tuple[Array, QParams]


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A layer's weight, as jqnn passes it to a rounding rule.

    A large weight arrives in several calls, each with some of its rows.

    Attributes:
        rows: The weight after any transform, as float32 `(outputs, inputs)`. A convolution's inputs
            are the positions of its window, each with the channels of one group.
    """

    rows: Array
    _spec: Spec = dataclasses.field(repr=False)
    _moments: Moments | None = dataclasses.field(default=None, repr=False)
    _peak: Any = dataclasses.field(default=None, repr=False)  # of all slabs, if the scales need it
    _fixed: QParams | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def qparams(self) -> QParams:
        """The scales and zero points that the recipe's observer chooses for `rows`."""
        importance = self._moments.importance if self._moments else None
        with jax.ensure_compile_time_eval():  # a rule may first ask inside a traced loop
            return self._fixed or weights.chosen(self.rows, self._spec, importance, self._peak)

    @property
    def covariance(self) -> Array:
        """The covariance `(groups, inputs, inputs)` of the layer's calibration inputs.

        It is known only up to a factor, and is damped so that it can be inverted. A rule with
        `reads = "weights"` has none.
        """
        if self._moments is None or self._moments.products is None:
            raise ValueError('a rule with reads = "weights" is given no covariance')
        return self._moments.covariance

    def covering(self, low: Array, high: Array) -> QParams:
        """Make parameters in the recipe's format for ranges of your choice.

        Args:
            low: The lower ends, in the shape of `qparams.scale`.
            high: The upper ends, in the same shape.

        Returns:
            Parameters to pass to `nearest` or `neighbours`, and to return beside the values.
        """
        return weights.covering(self._spec, low, high, self._peak)

    def nearest(self, x: Array, qparams: QParams | None = None) -> Array:
        """Round values to the nearest that codes can represent.

        Args:
            x: Real values in the shape of `rows`.
            qparams: Parameters from `covering`. The default is this weight's `qparams`.

        Returns:
            Real values in the same shape.
        """
        return _by_block(Levels.nearest, x, qparams or self.qparams)

    def neighbours(self, x: Array, qparams: QParams | None = None) -> tuple[Array, Array]:
        """Round values down and up to the nearest that codes can represent.

        Args:
            x: Real values in the shape of `rows`.
            qparams: Parameters from `covering`. The default is this weight's `qparams`.

        Returns:
            The values at or below `x`, and those at or above. Beyond the range, both are its end.
        """
        return _by_block(Levels.neighbours, x, qparams or self.qparams)


_by_block = jax.jit(weights.by_block, static_argnums=0)


class Block(NamedTuple):
    """Neighbouring layers that are already rounded, as jqnn passes them to a rule's `tune`.

    A block has up to eight layers. It ends where one tensor holds all that the next layers need,
    as after a residual connection. A weight that is used more than once, and a head that is also
    an embedding table, are rounded but not tuned.

    Attributes:
        weights: Each layer's `Weight` by name, with its float `rows` and the chosen `qparams`, but
            without a covariance.
        rounded: The real values of each layer's codes, by name.
        batches: The number of batches of calibration samples.
        error: A differentiable function `error(values, batch)`. It returns the mean squared error
            of the block's result against the float model's on the batch with that index, when the
            layers have the weights `values`.
    """

    weights: Mapping[str, Weight]
    rounded: Mapping[str, Array]
    batches: int
    error: Callable[[Mapping[str, Array], int], Array]


def nearest(weight: Weight) -> Array:
    return weight.rows


def codes_of(weight: Weight, result: Any, numerics: str) -> QTensor:
    """What a rule's result stands for, with NumPy leaves."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], QParams)
    values, qparams = result if is_pair else (result, weight.qparams)
    if not checks.is_float(values) if hasattr(values, "dtype") else True:
        raise TypeError(
            "a rounding rule must return real values, or those and a QParams, "
            f"got {checks.brief(result)}"
        )
    checks.shape("a rounding rule's result", values, weight.rows.shape)
    if is_pair:
        _require_like(qparams, weight)
    if values is not weight.rows:
        checks.require_all(
            "a rounding rule's result", x := np.asarray(values), np.isfinite(x), "finite"
        )
    q = jax.device_get(weight_codes(as_float(values), qparams, numerics))
    require_held(q.qparams.scale, weight._spec.scale_dtype)
    return q


def _require_like(qparams: QParams, weight: Weight) -> None:
    """Slabs, steps and experts are joined, so all need the recipe's type and layout."""
    like = jax.eval_shape(weights.chosen, weight.rows, weight._spec)
    forms = [
        jax.eval_shape(lambda own: fitted(own, weight.rows.shape), each) for each in (qparams, like)
    ]
    if len({(jax.tree.structure(each), *jax.tree.leaves(each)) for each in forms}) > 1:
        raise ValueError(f"a rounding rule's parameters must be like {like}, got {qparams}")
    if (
        weight._fixed is not None
        and weight._spec.axis is None
        and qparams.scale != weight._fixed.scale
    ):
        raise ValueError("a rounding rule must keep the one scale that the slabs of a weight share")


@jax.jit(static_argnums=2)
def weight_codes(rows: Array, qparams: QParams, numerics: str) -> QTensor:
    """The nearest codes. A runtime would divide by a half scale in half precision."""
    wide = fitted(with_scale(qparams, as_float(qparams.scale)), rows.shape)
    q = to_codes(rows, wide, runtime(numerics))
    return QTensor.tree_unflatten(q.tree_flatten()[1], (q.data, fitted(qparams, rows.shape)))
