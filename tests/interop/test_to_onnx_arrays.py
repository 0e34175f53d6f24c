"""The graph's array ops, as ONNX Runtime runs their exported form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jqnn.graph.run import OPS
from jqnn.interop.building import build
from jqnn.interop.onnx_out import OPERATORS
from tests.interop.exporting import Exported
from tests.models import normal, weight

TABLE = normal(5, 7, 4)


def functions(x):
    positive, unit = abs(x) + 0.5, jnp.tanh(x) * 0.9
    on_any = (jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.exp, jnp.exp2)
    more = (jnp.cbrt, jnp.floor, jnp.ceil, jnp.sign, jnp.square, lax.erf, lax.erfc, lax.logistic)
    halves = jnp.round(x * 4) / 2
    return [
        *(f(x) for f in (*on_any, *more, jax.nn.softplus, jax.nn.gelu, jax.nn.elu, jax.nn.relu6)),
        *(f(positive) for f in (jnp.log, jnp.sqrt, lax.rsqrt)),
        *(f(unit) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh)),
        *(f(x * 1e-9) * 1e9 for f in (jnp.expm1, jnp.log1p)),
        *(x**3, positive**-2, x**0, positive**x, x % 0.7, jnp.arccosh(positive + 1)),
        *(lax.round(halves), jnp.round(halves), jnp.arctan2(halves, halves[:, ::-1])),
        *(jnp.isfinite(1 / halves), (1e10 * x / halves * halves).astype(jnp.int32)),
        *(jax.nn.leaky_relu(x, 0.3), jax.nn.softmax(x.transpose(0, 2, 1, 3), 1)),
    ]


def integers(x):
    n = (x * 50).astype(jnp.int8)
    wide, mask = n.astype(jnp.int32), x > 0
    return [
        *(n + n, n * n, -n, abs(n), ~n, n & 21, n | 3, n ^ 9, wide // 7, wide % -5, n.max(1)),
        *(n.astype(jnp.uint8), n.astype(jnp.int16).sum(2), n.astype(jnp.uint32), n != 0, n <= 3),
        *(mask & (x < 1), mask ^ ~mask[:, ::-1], mask.any(1), mask.all(3), jnp.where(mask, n, -n)),
        *(jnp.pad(n, 1, constant_values=-3), n.astype(bool), jnp.where(x < 1, mask, ~mask)),
        *(lax.select_n(wide % 3, x, -x, x * 2), lax.bitcast_convert_type(n, jnp.uint8)),
        *(jnp.pad(mask, 1), jnp.pad(n.astype(jnp.int16), 1), wide @ wide[0, 0].T, mask.argmax(1)),
        lax.reduce_window(n, np.int8(127), lax.min, (1, 2, 2, 1), (1, 1, 1, 1), "SAME"),
        lax.reduce_window(wide, 0, lax.add, (1, 2, 3, 1), (1, 1, 2, 1), "SAME"),
    ]


def moves(x):
    t = x.transpose(0, 3, 1, 2)
    batch, height = x.shape[:2]
    return [
        *(t, t.reshape(batch, -1), x.reshape(-1, 2, 2), t[:, 1:, ::2, ::-1], *jnp.split(t, [1], 1)),
        *(jnp.tile(t, (1, 2, 1, 3)), jnp.repeat(x, 2, 1), jnp.concatenate([t, t * 2], 2)),
        *(lax.pad(t, 1.5, [(0, 0, 0), (1, -1, 2), (0, 2, 1), (-1, 0, 0)]), x[:, : height // 2]),
        *(t * t.mean((2, 3), keepdims=True), jnp.arange(height * batch), x[:, :0], x / height**2),
        jnp.tril(jnp.ones((height, height))),
        jnp.pad(x, [(0, 0), (0, -height % 4), (0, 0), (0, 0)]),
        jnp.pad(x, [(0, 0), (0, 0), (2, 1), (0, 0)], "reflect"),
        jax.image.resize(x, (batch, height, 9, 4), "nearest"),
        jax.image.resize(x, (batch, height, 9, 4), "linear"),
    ]


def indexing(x):
    ids = (x[:, :, 0, 0] * 5).astype(jnp.int32)  # some lie outside each axis
    start = ids[0, 0]
    return [
        *(jnp.asarray(TABLE)[ids], jnp.take(TABLE, ids, 0), jnp.take(x, ids[0], 2, mode="clip")),
        *(x[:, :, ids[0], ids[0] % 4], x[jnp.arange(x.shape[0]), ids[:, 0]], x[:, -1]),
        jnp.take_along_axis(x, (x * 2).astype(jnp.int32), 2),
        jax.vmap(lambda row, i: lax.dynamic_slice(row, (0, i, i), (1, 3, 2)))(x, ids[:, 0]),
        lax.dynamic_slice_in_dim(x, start, 2, 2),
        lax.dynamic_update_slice_in_dim(x, -x[:, :, :2], start, 2),
        *(x.at[:, :, 1].set(3.0), x.at[:, :, ids[0]].add(1.0), x.at[:, :, start].mul(2.0)),
        *(x.at[:, :, ids[0]].max(0.0, mode="clip"), x.at[:, 0, 1:3].min(0.0)),
    ]


def ordering(x):
    t = jnp.floor(x.transpose(0, 3, 1, 2))  # with many ties
    return [
        *(t.argmax(1), t.argmin(3), jnp.sort(t, 1), jnp.argsort(t, 3), *lax.top_k(t, 3)),
        *lax.sort((t, t[..., ::-1], x.transpose(0, 3, 1, 2)), 3, num_keys=2),
        *(t.cumsum(2), lax.cumsum(t, 1, reverse=True), t.sum((0, 2)), t.prod(1), t.min(), x.var(1)),
    ]


def windows(x):
    def pool(x, start, op, window, strides, padding, dilation=None):
        return lax.reduce_window(x, start, op, window, strides, padding, None, dilation)

    def conv(strides, padding, gaps=None, dilation=None, groups=1):
        kernel, layout = weight(0, 3, 2, 4 // groups, 6), ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, strides, padding, gaps, dilation, layout, groups)

    square, ones, wide = (1, 2, 2, 1), (1, 1, 1, 1), [(0, 0), (3, 0), (1, 2), (0, 0)]
    bordered = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return [
        pool(x, -np.inf, lax.max, (1, 3, 2, 1), square, "SAME"),
        pool(bordered, -np.inf, lax.max, square, ones, "VALID"),
        pool(x, -np.inf, lax.max, square, ones, wide),
        pool(x, -np.inf, lax.max, (1, 1, 2, 2), ones, "SAME", (1, 1, 2, 1)),
        pool(x[0, 0, :, 0], np.inf, lax.min, (3,), (2,), "SAME"),
        pool(x, 0.0, lax.add, square, square, wide),
        pool(x, 0.0, lax.add, (1, x.shape[1], 5, 1), ones, "VALID"),
        pool(x, 0.0, lax.add, (1, 3, 3, 1), square, "SAME")
        / pool(jnp.ones_like(x), 0.0, lax.add, (1, 3, 3, 1), square, "SAME"),
        *(conv((2, 2), "SAME"), conv((1, 1), [(3, 2), (-1, 1)], dilation=(1, 2), groups=2)),
        *(conv((1, 1), [(2, 3), (0, 1)], (2, 3)), conv((1, 2), [(4, 1), (1, 1)], (2, 2))),
        *(jnp.einsum("bhwc,bkwc->wbkh", x, x), jnp.einsum("bhwc,c->hb", x, TABLE[0])),
    ]


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("ops", [functions, integers, moves, indexing, ordering, windows])
def test_results_equal_those_of_jax(ops, tmp_path):
    model = build(ops, (normal(0, 2, 6, 5, 4),), ("b, h, 5, 4",), ["h >= 2"], metadata={})
    Exported(model, tmp_path).assert_close(normal(1, 3, 7, 5, 4))


def test_shifts_and_the_bits_of_floats_are_exact(rng, tmp_path):
    def model(x, words, counts):
        shifts = (lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical)
        return [
            lax.bitcast_convert_type(x, jnp.int32),
            lax.bitcast_convert_type(lax.bitcast_convert_type(words, jnp.float32), jnp.uint32),
            *(f(words.astype(t), counts.astype(t)) for f in shifts for t in ("i4", "u4", "i1")),
        ]

    # Both signs of every exponent, with the least, the greatest and a random fraction.
    fractions = [0, 1, 2**23 - 1, rng.integers(2**23)]
    x = (np.arange(512)[:, None] << 23 | fractions).astype(np.uint32).view(np.float32).ravel()
    x = np.where(np.isnan(x), np.float32("nan"), x)
    args = (x, x.view(np.int32), rng.integers(-2, 35, x.shape, np.int32))
    Exported(build(model, args, metadata={}), tmp_path).assert_identical(*args)


def test_sizes_are_solved_from_the_shapes_of_the_inputs(tmp_path):
    def model(x, y):
        return jnp.arange(x.shape[0] // 2), y[x.shape[0] // 2 :].reshape(-1, 1)

    args = (normal(0, 5), normal(1, 5))
    exported = Exported(build(model, args, ("2*n + 1", "n + m"), metadata={}), tmp_path)
    exported.assert_identical(normal(2, 9), normal(3, 6))


def test_every_rule_is_for_an_op_of_the_graph_and_every_integer_op_has_one():
    assert OPERATORS.keys() <= OPS.keys()
    assert {op for op in OPS if op.startswith("q.")} <= OPERATORS.keys()
