"""Ops that move values: each value keeps its parameters, as if it had been dequantized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, ops
from tests.reference import assert_rounds, random_qtensor, reals

PICKS = np.array([[[4, 0], [1, 1], [2, 3]]] * 4)
MOVES = [
    lambda xp, q: q[1],
    lambda xp, q: q[::-2, None, 1:],
    lambda xp, q: q[..., [4, 0]],
    lambda xp, q: q[[0, 3], :, [1, 2]],
    lambda xp, q: q[np.array([True, False, True, True])],
    lambda xp, q: q[:0],
    lambda xp, q: q.T,
    lambda xp, q: q.reshape(2, 2, 15),
    lambda xp, q: q.reshape(5, 12),
    lambda xp, q: xp.squeeze(xp.expand_dims(q, (0, 2)), 0),
    lambda xp, q: xp.broadcast_to(q[:, :1], (2, 4, 6, 5)),
    lambda xp, q: xp.flip(q, (0, 2)),
    lambda xp, q: xp.split(q, [1, 3], 2)[1],
    lambda xp, q: xp.take(q, [[2], [-1]], 1),
    lambda xp, q: xp.take_along_axis(q, PICKS, 2),
    lambda xp, q: xp.pad(q, ((1, 0), (0, 0), (2, 1))),
    lambda xp, q: xp.pad(q, 2, "reflect"),
    lambda xp, q: xp.pad(q, (0, 1), "edge"),
]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "granularity", [{}, {"axis": 0}, {"axis": -1}, {"axis": 2, "block_size": 2}], ids=str
)
def test_moves_match_numpy(rng, granularity):
    x = rng.normal(size=(4, 3, 5)).astype(np.float32)
    q = jqnn.quantize(x, jqnn.choose_qparams(x, "uint8", **granularity))
    results = jax.jit(lambda q: [move(ops, q) for move in MOVES])(q)
    for move, found in zip(MOVES, results, strict=True):
        np.testing.assert_array_equal(reals(found), move(np, reals(q)), strict=True)


def test_rows_of_a_per_row_table_keep_one_scale_each(rng):
    table = random_qtensor(rng, (6, 4), axis=0)
    rows = ops.embedding(table, [[5, 0, 5]])
    assert rows.qparams.scale.size == 3
    np.testing.assert_array_equal(reals(rows), reals(table)[[[5, 0, 5]]])
    assert_rounds(ops.embedding(table, [2], out_qparams=QParams(0.2)), reals(table)[[2]])
    with pytest.raises(ValueError, match="ids must be from 0 to 5, got 6 at index 1"):
        ops.embedding(table, [0, 6])


def test_padding_with_a_value_rounds_it():
    assert ops.pad(QTensor([5], QParams(0.5, 3)), (1, 0), value=2.0).values.tolist() == [7, 5]


@pytest.mark.parametrize(
    "accident", [np.asarray, jnp.asarray, jnp.sum, bool, lambda q: q + 1, lambda q: jnp.ones(1) * q]
)
def test_a_tensor_never_becomes_its_codes(accident):
    with pytest.raises(TypeError):
        accident(QTensor([1], QParams(0.5)))


@pytest.mark.thorough
@pytest.mark.parametrize("size", [(3, 9), (7, 2)])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_resize_matches_jax(rng, size, method):
    q = random_qtensor(rng, (2, 5, 4, 3), axis=-1)
    expected = jax.image.resize(jqnn.dequantize(q), (2, *size, 3), method, antialias=False)
    assert jqnn.compare(expected, ops.resize(q, size, method=method)).max_abs_diff < 1e-5


def test_the_other_ways_to_line_up_a_resize():
    q = QTensor([[[0], [6], [12]]], QParams(1.0))
    found = ops.resize(q, 5, method="linear", coordinates="align_corners")
    assert found.ravel().tolist() == [0, 3, 6, 9, 12]
    assert ops.resize(q, 5, coordinates="asymmetric").values.ravel().tolist() == [0, 0, 6, 6, 12]
