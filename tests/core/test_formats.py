"""The formats under 8 bits and the small floats, against ml_dtypes and plain NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import export
from jax.scipy.stats import norm

import jqnn
from jqnn import QParams, QTensor, testing
from jqnn.core.qtensor import stacked
from jqnn.storage.tensors import decode_constant, encode_constant

FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"]
slow = pytest.mark.thorough


def levels(dtype):
    """Every finite value of a float type, in order."""
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype("f4")
    return np.unique(every[np.isfinite(every)])


def around(x):
    return np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)])


def blocked(rng, dtype, shape=(3, 37)):
    x = rng.normal(size=shape).astype("float32")
    return jqnn.quantize(x, jqnn.choose_qparams(x, dtype, axis=-1, block_size=8))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_as_ml_dtypes_does_and_saturate(dtype):
    exact = levels(dtype)
    ties = around((exact[1:] + exact[:-1]) / 2)
    x = np.concatenate([exact, ties, np.float32([-0.0, 1e30, -1e30, np.inf, -np.inf])])
    expected = np.clip(x, exact[0], exact[-1]).astype(dtype)
    q = jqnn.quantize(x * 4, QParams(4.0, dtype=dtype))
    np.testing.assert_array_equal(np.asarray(q.values).view("u1"), expected.view("u1"))
    rounded = jax.jit(jqnn.fake_quantize)(x * 4, q.qparams)
    np.testing.assert_array_equal(rounded, expected.astype("f4") * 4)


@pytest.mark.parametrize(("dtype", "kept"), [("e4m3", np.nan), ("mxfp4", 0), ("nf4", 0)])
def test_nan_stays_where_there_is_a_code_for_it(dtype, kept):
    np.testing.assert_array_equal(jqnn.fake_quantize([np.nan], QParams(1.0, dtype=dtype)), [kept])


@pytest.mark.thorough
def test_nf4_is_the_quantiles_of_qlora():
    table = np.asarray(jqnn.dequantize(QTensor(np.arange(16), QParams(1.0, dtype="nf4"))))
    edge = (1 - 1 / 30 + 1 - 1 / 32) / 2
    below, above = (np.asarray(norm.ppf(np.linspace(0.5, edge, n, dtype="f4"))) for n in (8, 9))
    np.testing.assert_allclose(table, np.r_[-below[:0:-1], above] / above[-1], atol=2e-6)

    x = np.concatenate([table, around((table[1:] + table[:-1]) / 2), np.float32([-9, 9])])
    nearest = abs(x.astype("f8")[:, None] - table[None]).argmin(1)
    np.testing.assert_array_equal(jqnn.quantize(x, QParams(1.0, dtype="nf4")).values, nearest)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_narrow_integers_round_to_even_and_saturate(dtype):
    info, x = ml_dtypes.iinfo(dtype), np.arange(-41, 40, dtype="f4").reshape(3, 27) / 2
    q = jqnn.quantize(x, QParams(1.0, 1, dtype))
    np.testing.assert_array_equal(q.values, np.clip(np.round(x) + 1, info.min, info.max))
    assert (q.dtype, q.shape) == (np.dtype(dtype), x.shape)
    assert (q.data.dtype, q.data.shape) == (np.uint8, (3, -(-27 * info.bits // 8)))
    assert q.nbytes == q.data.size + 5


@pytest.mark.parametrize(
    ("dtype", "codes", "data"),
    [
        ("int4", [[1, -2, 7], [-8, 0, -1]], [[0xE1, 0x07], [0x08, 0x0F]]),
        ("int2", [1, -2, 0, -1, 1], [0b11_00_10_01, 0b01]),
        ("nf4", [15, 0, 7], [0x0F, 0x07]),
        ("mxfp4", [0.5, -6.0, 1.5], [0xF1, 0x03]),
    ],
)
def test_the_first_code_is_in_the_low_bits(dtype, codes, data):
    q = QTensor(codes, QParams(1.0, dtype=dtype))
    assert (q.data.tolist(), np.asarray(q.values, "f4").tolist()) == (data, codes)


def test_a_short_last_block_has_its_own_scale():
    x = [1, -3, 7, 2, 0.5]
    q = jqnn.quantize(x, jqnn.choose_qparams(x, "int4", symmetric=True, axis=0, block_size=4))
    assert q.values.tolist() == [1, -3, 7, 2, 7]
    np.testing.assert_allclose(q.qparams.scale, [1, 1 / 14])


@pytest.mark.parametrize("dtype", ["int4", "nf4", "fp8", "mxfp4"])
def test_a_block_of_zeros_stays_zero(dtype):
    x = np.float32([[0, 0], [1, -1]])
    qparams = jqnn.choose_qparams(x, dtype, symmetric=True, axis=1, block_size=2)
    np.testing.assert_allclose(jqnn.fake_quantize(x, qparams), x, rtol=1e-6)
    assert qparams.scale[0, 0] == 1


@pytest.mark.parametrize(
    ("dtype", "element", "highest"), [("mxfp4", FLOATS[4], 2), ("mxfp8", FLOATS[0], 8)]
)
def test_mx_follows_the_standard(dtype, element, highest, rng):
    x = (rng.normal(size=(4, 70)) * [[1e-37], [1e-3], [1], [1e30]]).astype("float32")
    x[abs(x) < np.finfo("f4").tiny] = 0
    q = jqnn.quantize(x, jqnn.choose_qparams(x, dtype))
    peaks = np.maximum.reduceat(abs(x), [0, 32, 64], 1).astype("f8")
    scale = 2 ** np.maximum(np.floor(np.log2(peaks)) - highest, -126)
    np.testing.assert_array_equal(q.qparams.scale, scale)
    steps = np.clip(x / scale.repeat(32, 1)[:, :70], *levels(element)[[0, -1]])
    np.testing.assert_array_equal(np.asarray(q.values, "f4"), steps.astype(element).astype("f4"))
    assert q.nbytes == x.size * ml_dtypes.finfo(element).bits // 8 + scale.size


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: QParams(0.3, dtype="mxfp4"), ValueError, "scale must be a power of two.*0.3"),
        (lambda: QParams(1.0, 2, "fp8"), ValueError, "zero_point must be 0.*got 2"),
        (lambda: QParams(1.0, 8, "int4"), ValueError, "zero_point must be from -8 to 7"),
        (lambda: QParams(1.0, dtype="nf4", bits=3), ValueError, r"bits must be 4 \(nf4\), got 3"),
        (lambda: QParams(1.0, dtype="nf5"), ValueError, "Did you mean 'nf4'"),
        (lambda: QTensor(jnp.int8([8]), QParams(1.0, dtype="int4")), ValueError, "-8 to 7.*got 8"),
        (lambda: QTensor([16], QParams(1.0, dtype="nf4")), ValueError, "from 0 to 15"),
        (lambda: QTensor([0.3], QParams(1.0, dtype="fp8")), ValueError, "values of float8_e4m3fn"),
        (lambda: jqnn.nnx.Weights("int32"), ValueError, "weights: dtype .* 16 bits, got 'int32'"),
        (lambda: jqnn.nnx.Outputs("nf4"), ValueError, "outputs: dtype must be .* got 'nf4'"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_traced_codes_saturate():
    q = jax.jit(lambda codes: QTensor(codes, QParams(1.0, dtype="int4")))(np.int8([-9, 3, 8]))
    assert q.values.tolist() == [-8, 3, 7]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["nf4", pytest.param("mxfp4", marks=slow)])
def test_stacks_of_scalars_and_vectors(dtype, rng):
    q = blocked(rng, dtype)
    reals = np.asarray(jqnn.dequantize(q))
    for part, expected in ((q, reals), (q[1], reals[1])):
        rows = stacked(part)
        np.testing.assert_array_equal(jax.lax.map(jqnn.dequantize, rows), expected)
        again = jax.vmap(jqnn.quantize)(expected, rows.qparams)
        np.testing.assert_array_equal(jqnn.dequantize(again), expected)


def test_a_packed_vector_cannot_be_split_by_vmap():
    q = QTensor([1, 2, 3, 4], QParams(1.0, dtype="int4"))
    axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, q)
    with pytest.raises(ValueError, match="share their bytes"):
        jax.vmap(jqnn.dequantize, (axes,))(q)


def test_picking_rows_touches_no_others(rng):
    q, ids = blocked(rng, "int4", (500, 37)), np.int32([[7, 499]])
    steps = jax.make_jaxpr(lambda q, ids: q[ids])(q, ids).eqns
    assert max(var.aval.size for step in steps for var in step.outvars) <= 2 * 19
    np.testing.assert_array_equal(jqnn.dequantize(q[ids]), np.asarray(jqnn.dequantize(q))[ids])


@pytest.mark.parametrize("shape", ["b, 5", "b, n", "b, 2 * n"])
def test_export_with_open_sizes(shape):
    x = np.arange(-5, 7, dtype="f4").reshape(2, 6)[:, : 5 if shape == "b, 5" else 6]
    rounding = jax.jit(lambda x: jqnn.quantize(x, QParams(1.0, dtype="int4")))
    exported = export.export(rounding)(jax.ShapeDtypeStruct(export.symbolic_shape(shape), "f4"))
    np.testing.assert_array_equal(export.deserialize(exported.serialize()).call(x).values, x)


@pytest.mark.parametrize("dtype", ["int4", "nf4", "e4m3", "mxfp4"])
def test_gradients_pass_straight_through_within_the_range(dtype):
    x, weights = np.float32([0.4, -1.3, 1e6, -1e6]), np.float32([1, 2, 3, 4])

    def loss(x, scale):
        return jqnn.fake_quantize(x, QParams(scale, dtype=dtype)) @ weights

    by_x, by_scale = jax.grad(loss, (0, 1))(x, 2.0)
    steps = np.asarray(jqnn.fake_quantize(x, QParams(2.0, dtype=dtype))) / 2
    np.testing.assert_array_equal(by_x, [1, 2, 0, 0])
    np.testing.assert_allclose(by_scale, (steps - x / 2 * [1, 1, 0, 0]) @ weights, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "x", "pair"), [("mxfp4", 4.5, (4, 6)), ("nf4", -0.8, (-1, -0.6962))]
)
def test_stochastic_rounding_is_right_on_average(dtype, x, pair):
    y = jqnn.fake_quantize(np.full(20000, x), QParams(1.0, dtype=dtype), key=jax.random.key(0))
    np.testing.assert_allclose(np.unique(y), pair, atol=1e-4)
    assert abs(np.mean(y) - x) < 0.02 * np.ptp(pair)


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("dtype", ["uint2", "nf4", "e5m2", "mxfp4", "mxfp8"])
def test_a_file_holds_the_bytes_of_memory(dtype, rng):
    q = blocked(rng, dtype)
    for content in (q, stacked(q), stacked(q[0])):
        tensors = {}
        entry = encode_constant(0, content, tensors)
        assert all(x.dtype.isbuiltin == 1 for x in tensors.values())
        assert sum(x.nbytes for x in tensors.values()) <= content.nbytes + 5
        again = decode_constant(0, entry, tensors)
        assert jax.tree.structure(again) == jax.tree.structure(content)
        testing.assert_equal(content, again)


@pytest.mark.parametrize(
    ("dtype", "block_size", "bits"),
    [("int4", 128, 4.4), ("mxfp4", 32, 4.35), pytest.param("nf4", 128, 4.35, marks=slow)],
)
def test_a_saved_model_is_as_small_as_its_format(dtype, block_size, bits, rng, tmp_path):
    w, x = (rng.normal(size=(n, 512)).astype("float32") for n in (512, 2))
    weights = {"dtype": dtype, "granularity": "block", "block_size": block_size}
    settings = {
        "weights": weights | {"symmetric": dtype != "int4"},
        "activations": {"mode": "float"},
        "correct_bias": False,
    }
    qmodel = jqnn.quantize_model(lambda x: x @ w, [x], jqnn.Recipe.from_dict({"default": settings}))
    jqnn.save(qmodel, path := tmp_path / "model.safetensors")
    assert 8 * path.stat().st_size <= bits * w.size
    np.testing.assert_array_equal(jqnn.load(path)(x), qmodel(x))


@slow
def test_orbax_restores_a_packed_tensor(rng, tmp_path):
    import orbax.checkpoint as ocp

    tree = {name: blocked(rng, name) for name in ("int4", "fp8", "mxfp4")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tree)
        checkpointer.wait_until_finished()
        again = checkpointer.restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, tree))
    testing.assert_equal(tree, again)


def test_assertions_count_levels():
    q = QTensor([0.5, 4.0], QParams(2.0, dtype="mxfp4"))
    testing.assert_valid(q)
    testing.assert_within_steps(q, [2.0, 12.0])
    with pytest.raises(AssertionError, match="are 2 steps apart"):
        testing.assert_within_steps(q, [3.0, 12.0])
    with pytest.raises(AssertionError, match="type mxfp4, got float4_e2m1fn"):
        testing.assert_equal(q, QTensor([0.5, 4.0], QParams(2.0, dtype="float4_e2m1fn")))
    with pytest.raises(AssertionError, match="scale must be a power of two"):
        testing.assert_valid(jax.tree.map(lambda x: x * 1.5 if x.dtype == "float32" else x, q))
    with pytest.raises(AssertionError, match="values must be finite"):
        testing.assert_valid(jqnn.quantize([np.nan], QParams(1.0, dtype="fp8")))
