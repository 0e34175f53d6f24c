"""What a rounding rule is given, and what becomes of its result. docs/guides/methods.md is its guide."""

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

# Values for a weight, which then go to their nearest codes, and maybe other parameters for them.
Rounded = Array | tuple[Array, QParams]


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A layer's weight as a rounding rule gets it. A large one comes in several slabs of rows.

    Attributes:
        rows: Float32 `(outputs, inputs)`. A convolution's inputs are its taps, each with its
            group's channels.
    """

    rows: Array
    spec: Spec = dataclasses.field(repr=False)
    moments: Moments | None = dataclasses.field(default=None, repr=False)
    peak: Any = dataclasses.field(default=None, repr=False)  # of all slabs, if the scales need it
    fixed: QParams | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def qparams(self) -> QParams:
        """The parameters that the recipe's observer chooses."""
        importance = self.moments.importance if self.moments else None
        with jax.ensure_compile_time_eval():  # a rule may first ask inside a traced loop
            return self.fixed or weights.chosen(self.rows, self.spec, importance, self.peak)

    @property
    def covariance(self) -> Array:
        """`(groups, inputs, inputs)`, of what the layer gets in calibration, up to a factor."""
        if self.moments is None or self.moments.products is None:
            raise ValueError('a rule with reads = "weights" is given no covariance')
        return self.moments.covariance

    def covering(self, low: Array, high: Array) -> QParams:
        """The recipe's parameters for other ranges, each in the shape of `qparams.scale`."""
        return weights.covering(self.spec, low, high, self.peak)

    def nearest(self, x: Array, qparams: QParams | None = None) -> Array:
        """For values in the shape of `rows`, the nearest that codes can stand for."""
        return _by_block(Levels.nearest, x, qparams or self.qparams)

    def neighbours(self, x: Array, qparams: QParams | None = None) -> tuple[Array, Array]:
        """Likewise the nearest at or below, and at or above. Past an end, both are that end."""
        return _by_block(Levels.neighbours, x, qparams or self.qparams)


_by_block = jax.jit(weights.by_block, static_argnums=0)


class Block(NamedTuple):
    """Neighbouring layers that are rounded already, as a rule's `tune` gets them.

    Attributes:
        weights: By layer, the float `rows`, with the `qparams` that the rule gave them.
        rounded: By layer, the real values of its codes.
        batches: How many batches of calibration samples there are.
        error: `error(values, batch)` is the mean squared distance of the block's result from the
            float model's, with these values for its layers. It has a gradient.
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
    require_held(q.qparams.scale, weight.spec.scale_dtype)
    return q


def _require_like(qparams: QParams, weight: Weight) -> None:
    """Slabs, steps and experts are joined, so all need the recipe's type and layout."""
    like = jax.eval_shape(weights.chosen, weight.rows, weight.spec)
    forms = [
        jax.eval_shape(lambda own: fitted(own, weight.rows.shape), each) for each in (qparams, like)
    ]
    if len({(jax.tree.structure(each), *jax.tree.leaves(each)) for each in forms}) > 1:
        raise ValueError(f"a rounding rule's parameters must be like {like}, got {qparams}")
    if (
        weight.fixed is not None
        and weight.spec.axis is None
        and qparams.scale != weight.fixed.scale
    ):
        raise ValueError("a rounding rule must keep the one scale that the slabs of a weight share")


@jax.jit(static_argnums=2)
def weight_codes(rows: Array, qparams: QParams, numerics: str) -> QTensor:
    """The nearest codes. A runtime would divide by a half scale in half precision."""
    wide = fitted(with_scale(qparams, as_float(qparams.scale)), rows.shape)
    q = to_codes(rows, wide, runtime(numerics))
    return QTensor.tree_unflatten(q.tree_flatten()[1], (q.data, fitted(qparams, rows.shape)))
