"""A matrix that is held as its file had it still serves as any `QTensor`."""

import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jqnn
from jqnn import ops
from jqnn.core import planes
from jqnn.core.formats import format_of
from jqnn.core.packed import PackedQTensor
from tests.graph.editing import edit_description
from tests.test_fuzzing import TIMES, VALUES, places

ROWS, COLUMNS, BLOCK = 6, 60, 16  # so the last block is short
X = np.random.default_rng(1).normal(size=(3, COLUMNS)).astype("f")
CASES = [("uint8", 3), ("affine8", 5), ("int4", 4), ("iq4_nl", 4), ("float8_e4m3fn", 8)]
CASES += [("int8", 8), ("int8", 6), ("uint2", 2), ("affine4", 4)]


def matrix(dtype, bits):
    """With every part that it may have, and its real values. Scales have each sign, and 0."""
    rng, format = np.random.default_rng(0), format_of(dtype)
    low = -(2 ** (bits - 1)) * dtype.startswith("int")
    codes, zero = (rng.integers(low, low + 2**bits, (ROWS, n)) for n in (COLUMNS, 4))
    codes, zero = codes.astype(format.codes), zero.astype(format.codes)
    parts = {"scale": np.float16(rng.normal(size=(ROWS, 2)))}
    parts["subscale"] = rng.integers(-2, 3, (ROWS, 4), np.int8)
    parts["order"] = np.int32(rng.permutation(COLUMNS)) if bits % 2 else None

    def each(part):
        return np.float32(part).repeat(4 // part.shape[1] * BLOCK, 1)[:, :COLUMNS]

    steps = np.float32(format.codebook)[codes] if format.codebook else np.float32(codes)
    if format.is_integer:
        parts["zero_point"], steps = zero, steps - each(zero)
    reals = steps * (each(parts["scale"]) * each(parts["subscale"]))
    if format.is_affine:
        parts["minimum"] = np.float16(rng.normal(size=(ROWS, 4)))
        reals += each(parts["minimum"])
    if parts["order"] is not None:
        reals[:, parts["order"]] = reals.copy()
    return PackedQTensor.of(codes, dtype, bits, BLOCK, **parts), reals


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_planes_take_just_their_bits(bits):
    fields = np.random.default_rng(0).integers(0, 2**bits, (3, 37), np.uint8)
    data = planes.split(fields, bits)
    assert data.shape == (3, 40 * bits // 8)
    np.testing.assert_array_equal(planes.joined(data, bits, np.uint8(0))[:, :37], fields)


@pytest.mark.sampled(quick=1, thorough=4)
@pytest.mark.parametrize(("dtype", "bits"), CASES)
def test_its_codes_and_parameters_are_those_of_a_valid_tensor(dtype, bits):
    q, reals = matrix(dtype, bits)
    np.testing.assert_array_equal(jqnn.dequantize(q), reals, strict=True)
    for own, expected in ((q, reals), (q.T, reals.T)):
        given = own.qparams
        layout = {"axis": given.axis, "block_size": given.block_size, "bits": given.bits}
        checked = jqnn.QParams(given.scale, given.zero_point, own.dtype, **layout)
        assert_close(jqnn.dequantize(jqnn.QTensor(np.asarray(own.values), checked)), expected)


@pytest.mark.thorough
def test_ops_moves_and_transformations():
    q, reals = matrix("uint8", 3)

    @jax.jit
    def results(q):
        pair = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), q)
        moved = q[1:5:2], q[2], q.T[7:9], q.reshape(-1, 30), ops.embedding(q, jnp.array([4, 0]))
        return (
            *map(jqnn.dequantize, moved),
            *(X @ q.T, q @ X.T, X[:, :ROWS] @ q, jax.grad(lambda x: (x @ q.T).sum())(X)),
            jax.vmap(lambda q: X @ q.T)(pair)[1],
            jqnn.lift(lambda w: w[:, 3:] * 2)(q),
        )

    expected = reals[1:5:2], reals[2], reals.T[7:9], reals.reshape(-1, 30), reals[[4, 0]]
    expected += X @ reals.T, reals @ X.T, X[:, :ROWS] @ reals, np.ones((3, ROWS)) @ reals
    for found, wanted in zip(results(q), (*expected, X @ reals.T, reals[:, 3:] * 2), strict=True):
        assert_close(found, wanted)


def test_it_is_saved_as_it_is(tmp_path):
    tree = {"a": matrix("affine8", 5)[0].T, "b": matrix("float8_e4m3fn", 8)[0]}
    jqnn.save(tree, tmp_path / "m.jqnn")
    blank = jax.tree.map(np.zeros_like, tree)
    by_flax = serialization.from_bytes(blank, serialization.to_bytes(tree))
    for found in (jqnn.load(tmp_path / "m.jqnn"), by_flax):
        assert jax.tree.structure(found) == jax.tree.structure(tree)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(tree), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def test_any_description_loads_or_is_refused_by_name(tmp_path):
    draw, errors, file = random.Random(0), [], tmp_path / "m.jqnn"
    jqnn.save([matrix("uint8", 3)[0]], tmp_path / "sound.jqnn")

    def edit(tree):
        node, key = draw.choice(places(tree["constants"]))
        node[key] = draw.choice((*VALUES, "int4", "nf4", "float8_e5m2", 8))

    for _ in range(40 * TIMES):
        edit_description(shutil.copyfile(tmp_path / "sound.jqnn", file), edit, "jqnn.tree")
        try:
            assert np.isfinite(jqnn.dequantize(jqnn.load(file)[0])).all()
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 20 * TIMES
    assert all("m.jqnn" in error for error in errors)


def test_a_negative_scale_mirrors_the_levels_of_iq4_nl():
    qparams = jqnn.QParams([1.0, -1.0], dtype="iq4_nl", axis=0)
    q = jqnn.quantize(np.float32([[127, -12, 0]] * 2), qparams)
    assert jqnn.dequantize(q).tolist() == [[113, -10, 1], [127, -13, -1]]
    with pytest.raises(TypeError, match="fall where a scale is negative"):
        ops.top_k(q, 1)
    with pytest.raises(ValueError, match="scale must be other than 0"):
        jqnn.QParams(0.0, dtype="iq4_nl")
