"""NaN, an index past a table and a full cache spoil their own example, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from jax import lax

import jqnn
from tests.models import normal, weight

A, B, C = weight(0, 16, 16), weight(1, 16, 4), weight(2, 16, 16)
K, TABLE = weight(3, 3, 16, 16), normal(4, 40, 16)
X = normal(5, 6, 8, 16)
TOKENS = np.random.default_rng(0).integers(40, size=(6, 8), dtype="int32")
STATIC_INT4 = {"default": {"weights": {"dtype": "int4"}}}


def mlp(x):
    return jax.nn.relu(x @ A) @ B


def conv(x, padding="SAME"):
    return lax.conv_general_dilated(x, K, (1,), padding, dimension_numbers=("NWC", "WIO", "NWC"))


def cnn(x):
    y = jax.nn.relu(conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0))), "VALID"))
    y = nnx.max_pool(jax.nn.relu(y + conv(y)), (2,), (2,))
    return (lax.reduce_window(y, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID") / 2).mean(1) @ B


def time_major(x):
    y = jax.nn.relu(x @ A).swapaxes(0, 1)
    y = jax.nn.relu(y.reshape(-1, 16) @ C).reshape(y.shape)
    return (y[::-1][:5] @ B).swapaxes(0, 1)


def moves_examples(x):
    y = jax.nn.relu(x @ A)
    y = jnp.concatenate([jnp.pad(y, ((1, 0), (0, 0), (0, 0))), jax.nn.relu(x @ C)])[::-1]
    first, second = jnp.split(y @ C, [x.shape[0]])
    return (first @ B)[::-1] + (second[:-1] @ B)[::-1]


def picks_channels(x):
    y = jax.nn.relu(x @ A)[..., np.arange(16)[::-1]]
    return jnp.take(jnp.concatenate([y, y @ C], -1).max(1), np.arange(0, 32, 2), 1) @ B


def products_of_codes(x):
    y = jax.nn.relu(x @ A)
    return y @ B, jnp.einsum("bid,bjd->bij", y, y), lax.top_k(y, 2)[0]


def recurrent(x):
    def step(h, row):
        return jnp.tanh(row @ A + h @ C), None

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[0] @ B


def assert_spoils_one(model, qmodel, good, bad, example=2):
    outputs = (jax.tree.leaves(y) for y in (model(bad), qmodel(bad), qmodel(good)))
    for expected, found, clean in zip(*outputs, strict=True):
        assert np.isfinite(clean).all()
        assert np.isnan(found[example]).any()
        assert np.isnan(found[np.isnan(expected)]).all()
        np.testing.assert_array_equal(*(np.delete(y, example, 0) for y in (found, clean)))


def spoiled(x, value):
    x = x.copy()
    x[(2, 3, 5)[: x.ndim]] = value
    return x


@pytest.mark.sampled(thorough=4)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "model", [mlp, cnn, time_major, moves_examples, picks_channels, products_of_codes, recurrent]
)
def test_nan_in_one_example(model):
    assert_spoils_one(model, jqnn.quantize_model(model, [X], "w8a8"), X, spoiled(X, np.nan))


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["w8a8-dynamic", "fp8", "w4", STATIC_INT4], ids=str)
def test_nan_in_layers_that_take_floats(recipe):
    assert_spoils_one(cnn, jqnn.quantize_model(cnn, [X], recipe), X, spoiled(X, np.nan))


@pytest.mark.thorough
def test_infinity_and_fixed_sizes():
    qmodel = jqnn.quantize_model(cnn, [X], "w8a8", shapes="6, 8, 16")
    assert_spoils_one(cnn, qmodel, X, spoiled(X, np.inf))


@pytest.mark.parametrize("function", [jnp.sqrt, jnp.log1p, jnp.arcsin])
def test_nan_that_the_model_makes(function):
    def model(x):
        return function(x) @ B + x @ B

    good = np.minimum(abs(X), 1)
    assert_spoils_one(model, jqnn.quantize_model(model, [good], "w8a8"), good, spoiled(good, -900))


@pytest.mark.thorough
def test_nan_that_the_model_replaces_or_masks_does_no_harm():
    def model(x):
        is_missing = jnp.isnan(x).any(-1, keepdims=True)
        return (
            mlp(jnp.nan_to_num(x)),
            jnp.nan_to_num(x @ B),
            jnp.where(is_missing, 0, mlp(x)).sum(1),
        )

    bad = spoiled(X, np.nan)
    for expected, found in zip(
        model(bad), jqnn.quantize_model(model, [X], "w8a8")(bad), strict=True
    ):
        assert jqnn.compare(expected, found).sqnr_db > 30


def test_an_activation_that_passes_nan_on_still_runs_on_codes():
    def model(x):
        return jax.nn.mish(x @ A) @ B

    qmodel = jqnn.quantize_model(model, [X], "w8a8")
    assert not qmodel.summary().float_ops
    assert_spoils_one(model, qmodel, X, spoiled(X, np.nan))


LOOK_UPS = {
    "take": lambda tokens: mlp(jnp.take(TABLE, tokens, 0)),
    "index": lambda tokens: mlp(jnp.asarray(TABLE)[tokens]),
    "tied take": lambda tokens: (jnp.take(TABLE, tokens, 0) @ A) @ TABLE.T,
    "tied index": lambda tokens: (jnp.asarray(TABLE)[tokens] @ A) @ TABLE.T,
    "one at a time": jax.vmap(jax.vmap(lambda token: mlp(jnp.asarray(TABLE)[token]))),
    "in a loop": lambda tokens: lax.map(lambda t: mlp(jnp.asarray(TABLE)[t[3]]), tokens),
}


@pytest.mark.sampled(thorough=4)
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["w8a8", pytest.param("w4", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_token_past_the_table(name, recipe):
    qmodel = jqnn.quantize_model(LOOK_UPS[name], [TOKENS], recipe)
    for token in (40, -41):
        assert_spoils_one(LOOK_UPS[name], qmodel, TOKENS, spoiled(TOKENS, token))
    assert np.isfinite(qmodel(spoiled(spoiled(TOKENS, 39)[::-1], -40))).all()


def test_a_look_up_that_asks_to_clamp():
    qmodel = jqnn.quantize_model(
        lambda t: mlp(jnp.take(TABLE, t, 0, mode="clip")), [TOKENS], "w8a8"
    )
    np.testing.assert_array_equal(qmodel(spoiled(TOKENS, 99)), qmodel(spoiled(TOKENS, 39)))


def at_offset(x, offset):
    return mlp(x + lax.dynamic_slice_in_dim(TABLE, offset, x.shape[0]))


@pytest.mark.thorough
def test_a_window_past_a_table_of_positions():
    def each(offsets):
        return jax.vmap(at_offset)(X, offsets)

    offsets = np.int32([0, 7, 32, 32, 5, 1])
    qmodel = jqnn.quantize_model(each, [offsets], "w8a8", shapes="6")
    assert_spoils_one(each, qmodel, offsets, spoiled(offsets, 33))
    qmodel = jqnn.quantize_model(
        at_offset, [(X[0], np.int32(3))], "w8a8", shapes=("t, 16", ""), constraints=["t <= 40"]
    )
    assert np.isfinite(qmodel(X[0, :5], 35)).all()
    assert np.isnan(qmodel(X[0, :5], 36)).all()


@pytest.mark.parametrize("name", ["index", "in a loop"])
def test_calibration_data_that_relies_on_clamping_is_refused(name):
    padded = np.where(TOKENS < 30, TOKENS, -100)
    with pytest.raises(ValueError, match=r'batch 1 has an index past.*mode="clip"'):
        jqnn.quantize_model(LOOK_UPS[name], [TOKENS, padded], "w8a8")


def test_a_bad_index_that_the_model_discards():
    def model(tokens):
        return mlp(jnp.where(tokens[..., None] < 0, 0, jnp.asarray(TABLE)[tokens]))

    padded = np.where(TOKENS < 30, TOKENS, -100)
    assert (
        jqnn.compare(model(padded), jqnn.quantize_model(model, [padded], "w8a8")(padded)).sqnr_db
        > 30
    )


def test_intermediates_in_floats_show_nan():
    *_, last = jqnn.quantize_model(mlp, [X], "w8a8").intermediates(spoiled(X, np.nan)).values()
    assert np.isnan(last).any((1, 2)).tolist() == [False, False, True, False, False, False]


def attend(x, cache):
    q, k, v = ((x @ w).reshape(*x.shape[:2], 2, 8) for w in (A, C, A.T))
    cache = cache.append(k, v)
    return cache.attend(q).reshape(x.shape) @ B, cache


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_fifth_token_in_a_cache_of_four(dtype):
    empty = jqnn.KVCache.create(6, 4, 2, 8, dtype)
    qmodel = jqnn.quantize_model(attend, [(X[:, :1], empty)], "w8a8")
    cache = empty._replace(length=jnp.int32([0, 0, 1, 0, 0, 0]))
    for step in range(4):
        y, cache = qmodel(X[:, step : step + 1], cache)
        assert np.isnan(y).all((1, 2)).tolist() == [False, False, step == 3, False, False, False]
        assert np.isfinite(np.delete(y, 2, 0)).all()


@pytest.mark.parametrize("place", range(2))
def test_an_int8_cache_keeps_nan(place):
    good = normal(0, 6, 8, 8, 64)
    bad = good.copy()
    bad[2, 3, 5, 17] = np.nan
    given = (good, bad) if place else (bad, good)
    y = jax.jit(lambda k, v: jqnn.KVCache.create(6, 8, 8, 64, "int8").append(k, v).attend(good))(
        *given
    )
    assert np.isnan(y[2, 3:, 5, 17]).all()
    assert np.isfinite(np.delete(y, 2, 0)).all()


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [(cnn, X, spoiled(X, np.nan)), (LOOK_UPS["tied index"], TOKENS, spoiled(TOKENS, 40))],
)
def test_saved_and_exported_models_do_the_same(model, good, bad, tmp_path):
    qmodel = jqnn.quantize_model(model, [good], "w8a8")
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    assert_spoils_one(model, jqnn.load(tmp_path / "model.jqnn"), good, bad)
    session = onnxruntime.InferenceSession(jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx").path)
    assert_spoils_one(model, lambda x: session.run(None, {"input": x}), good, bad)


def test_a_model_that_was_trained():
    def model(w, x):
        return jax.nn.relu(x @ w) @ B

    qat = jqnn.prepare_qat(model, [X], variables=A)
    assert_spoils_one(mlp, qat.convert(qat.params, qat.state), X, spoiled(X, np.nan))
