"""Which kernel a CPU takes for a product with a weight of any format."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.qtensor import loose
from jqnn.kernels.cpu import fused, tiled
from jqnn.kernels.devices import device_count, stripe_count
from jqnn.kernels.reductions import SAFE_DEPTH
from jqnn.kernels.runs import ColumnRuns, Runs
from jqnn.numerics.exact import as_float
from jqnn.ops.products.matrix import Matrix, code_reader, readable

_LONG_BLOCK = 4096  # the parts of a row that is too long for one int32 sum
_WHOLE_COLUMNS = 64  # the runs of a column that has one scale
_SHORT_BLOCK = 8  # below this, a fused loop has too little to add up
_FEW_ROWS = 2  # a matrix product wins above this, or above twice this where it costs more


def product(x: Array, w: Matrix, reverse: bool) -> Array:
    """`x @ w.T`, or with `reverse` `x @ w`, for a matrix `x` of floats or of 8-bit codes' steps."""
    # Tied to the input, the decoding can neither be done early nor leave a loop over tokens.
    x, data = lax.optimization_barrier((x, w.data))
    w = w._replace(data=data)
    rows, devices, is_integer = x.shape[0], device_count(x, w.data), x.dtype == jnp.int16
    stored, (out, depth), (scale, zero, given) = w.stored, w.shape, w.parameters()
    is_whole = given is None and (depth <= SAFE_DEPTH or not is_integer)
    block = given or _LONG_BLOCK
    longest = _LONG_BLOCK if block > SAFE_DEPTH else None
    run = math.gcd(depth // stripe_count(depth, devices), 0 if is_whole else block, longest or 0)
    in_columns = w.is_transposed and not is_integer and devices == 1

    def runs() -> Runs:
        q = loose(stored) if w.is_transposed or block % code_reader(stored).places else stored
        data = readable(q).T if w.is_transposed else readable(q)
        return Runs(data[:, None], scale, zero, code_reader(q))

    def few(x: Array) -> Array:
        x = x if is_integer else as_float(x)
        if w.is_transposed:
            parameters = scale.T, None if zero is None else zero.T
            return fused.by_columns(
                x, readable(stored), *parameters, code_reader(stored), block, run
            )
        if is_whole and is_integer:
            return fused.whole_rows(x, runs())
        if is_integer:
            return fused.by_runs(x, runs(), block, devices)
        return fused.by_lanes(x, runs().cut(block, devices, fused.SPAN), devices)

    def many(x: Array) -> Array:
        x = x if is_integer or (is_whole and not in_columns) else as_float(x)
        if in_columns:
            parameters, size = (scale, zero), given or _WHOLE_COLUMNS
            columns = ColumnRuns.of(readable(stored), parameters, code_reader(stored), size)
            y = (tiled.by_tiles if reverse else tiled.by_sums)(x, columns)
            return y[:, : depth if reverse else out]
        whole = runs()
        size, most = (whole.length, None) if is_whole else (block, longest)
        cut = whole.cut(size, devices, most)
        return tiled.by_sums(x, cut)[:, :depth] if reverse else tiled.by_tiles(x, cut)

    if reverse or math.gcd(run if w.is_transposed else block, fused.SPAN) < _SHORT_BLOCK:
        return many(x)
    decodes_integers = is_integer and not (is_whole and w.spare is None)
    limit = _FEW_ROWS * (2 if decodes_integers or (w.is_transposed and not in_columns) else 1)
    if isinstance(rows, int):
        # XLA stores the levels that it looks up for several rows: the whole weight.
        return few(x) if rows <= (1 if w.qparams.format.codebook else limit) else many(x)
    return lax.cond(jnp.asarray(rows) <= limit, few, many, x)
