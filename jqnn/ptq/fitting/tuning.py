"""Handing a block's fitted layers to a rounding rule's `tune`, and taking their codes back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.fit import stacked
from jqnn.calibration.rescaling import Rescaling
from jqnn.calibration.rounding import Block, Weight, codes_of
from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qtensor import QTensor
from jqnn.graph.passes.rules import group_count
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.fitting.blocks import BlockError
from jqnn.ptq.plan import Use


def tuned(
    tune: Callable[[Block], Any],
    layers: Mapping[str, tuple[Use, Parameters]],
    error: BlockError,
    numerics: str,
) -> dict[str, QTensor]:
    """Return the layers' tuned weights. The rule sees each expert as a separate layer."""
    parts = {name: list(_matrices(name, *own)) for name, own in layers.items()}
    weights = {key: weight for own in parts.values() for key, weight, _ in own}
    rounded = {key: reals for own in parts.values() for key, _, reals in own}

    def with_values(values: Mapping[str, Array], batch: int) -> Array:
        given = {**rounded, **values}
        return error(
            {
                use.site.node.output: jnp.stack([given[key] for key, *_ in parts[name]]).reshape(
                    fitted.weight.shape
                )
                for name, (use, fitted) in layers.items()
            },
            batch,
        )

    results = tune(Block(weights, rounded, error.batches, with_values))
    if not isinstance(results, Mapping) or results.keys() != weights.keys():
        raise TypeError(f"tune must return values for {list(weights)}, got {checks.brief(results)}")
    codes = {key: codes_of(weight, results[key], numerics) for key, weight in weights.items()}
    return {
        name: stacked(
            [jax.device_put(codes[key]) for key, *_ in parts[name]], fitted.weight.shape[:-2]
        )
        for name, (_, fitted) in layers.items()
    }


def _matrices(name: str, use: Use, fitted: Parameters) -> Iterator[tuple[str, Weight, Array]]:
    kernel, groups = use.site.weight[use.at].astype(np.float32), group_count(use.site.node)
    for at in np.ndindex(fitted.weight.shape[:-2]):
        rows, q = (
            kernel[at].reshape(-1, kernel.shape[-1]).T,
            fitted.weight[at] if at else fitted.weight,
        )
        rows = jnp.asarray(Rescaling(*fitted.changes).rows(rows, groups))
        weight = Weight(rows, use.spec.weights.for_ranges(), None, abs(rows).max(), q.qparams)
        yield name + "".join(f"[{expert}]" for expert in at), weight, dequantize(q)
