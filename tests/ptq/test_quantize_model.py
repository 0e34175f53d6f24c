import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import export

import jqnn
from tests import models
from tests.compiled import contraction_operands
from tests.models import normal, weight

PICTURES = normal(0, 32, 8, 8, 3)
ROWS = normal(0, 64, 16)


def assert_close(expected, found, least_db=28):
    assert jqnn.compare(expected, found).sqnr_db > least_db


def assert_all_integer(qmodel):
    summary = qmodel.summary()
    assert (summary.integer_share, summary.float_ops) == (1.0, ())
    assert [layer.output_dtype for layer in summary.layers[:-1]] == ["int8"] * (
        len(summary.layers) - 1
    )


@pytest.fixture(scope="module")
def net():
    model = models.nnx_net()
    return model, jqnn.quantize_model(model, [PICTURES[:20], PICTURES[20:]], "w8a8")


def test_nnx(net):
    model, qmodel = net
    assert list(qmodel.layers) == ["stem", "block/0", "head"]
    assert_all_integer(qmodel)
    assert_close(model(PICTURES), qmodel(PICTURES))
    assert set(contraction_operands(qmodel, PICTURES)) == {("s8", "s8")}


@pytest.mark.thorough
def test_linen():
    module, variables = models.linen_net()
    qmodel = jqnn.quantize_model(module, [PICTURES], "w8a8", variables=variables)
    assert list(qmodel.layers) == ["Conv_0", "depthwise", "head"]
    assert_all_integer(qmodel)
    assert_close(module.apply(variables, PICTURES[:3]), qmodel(PICTURES[:3]))


@pytest.mark.thorough
def test_equinox():
    model, x = models.equinox_net(), PICTURES.transpose(0, 3, 1, 2)
    qmodel = jqnn.quantize_model(eqx.filter_vmap(model), [x], "w8a8")
    assert_all_integer(qmodel)
    assert_close(jax.vmap(model)(x[:5]), qmodel(x[:5]))
    with pytest.warns(UserWarning, match=r"takes only float32\[3, 8, 8\].*jax.vmap"):
        single = jqnn.quantize_model(model, list(x), "w8a8")
    assert list(single.layers) == [f"layers/{i}/weight" for i in (0, 3, 7)]
    assert_close(jax.vmap(model)(x), jax.vmap(single)(x))


@pytest.mark.thorough
def test_a_plain_function(both_widths):
    qmodel = jqnn.quantize_model(models.mlp, [ROWS], "w8a8")
    assert list(qmodel.layers) == ["linear_0", "linear_1"]
    assert_all_integer(qmodel)
    assert_close(models.mlp(ROWS), qmodel(ROWS.astype(np.float64)))


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_other_float_types(dtype):
    def model(x):
        return jnp.tanh(x @ weight(0, 16, 8).astype(dtype)) @ weight(1, 8, 4).astype(dtype)

    with jax.enable_x64(dtype == jnp.float64):
        x = jnp.asarray(ROWS, dtype)
        found = jqnn.quantize_model(model, [x], "w8a8")(x)
        assert found.dtype == dtype
        assert_close(model(x), found)


@pytest.mark.thorough
def test_it_sees_through_wrappers():
    @jax.custom_vjp
    def first(x):
        return x @ weight(0, 16, 8)

    @jax.custom_jvp
    def second(x):
        return jax.jit(jax.checkpoint(lambda x: x @ weight(1, 8, 4)))(x)

    first.defvjp(lambda x: (x, None), lambda _, g: (g,))
    second.defjvp(lambda x, t: (x, t))
    qmodel = jqnn.quantize_model(
        lambda x: second(jnp.where((y := first(x)) > 0, y, 0)), [ROWS], "w8a8"
    )
    assert_all_integer(qmodel)
    assert qmodel.intermediates(ROWS)["linear_0"].qparams.zero_point == -128  # relu was fused
    assert_close(second(jax.nn.relu(first(ROWS))), qmodel(ROWS))


@pytest.mark.thorough
def test_results_do_not_depend_on_how_it_is_called(net):
    _, qmodel = net
    expected, specs = qmodel(PICTURES), export.symbolic_args_specs((PICTURES,), "b, ...")
    for found in (
        jnp.concatenate([qmodel(PICTURES[:1]), qmodel(PICTURES[1:])]),
        jax.jit(qmodel)(PICTURES),
        jax.jit(lambda model, x: model(x))(qmodel, PICTURES),
        jax.vmap(qmodel)(PICTURES.reshape(4, 8, 8, 8, 3)).reshape(32, 10),
        export.export(jax.jit(qmodel), platforms=["cpu", "cuda", "tpu"])(*specs).call(PICTURES),
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.thorough
def test_a_large_batch_runs_in_chunks_with_the_same_results():
    def model(x):
        return jax.nn.relu(x @ weight(0, 2, 512)).max(1) @ weight(1, 512, 3)

    def centred(x):
        return model(x - x.max(0, keepdims=True))

    x = normal(0, 15, 2000, 2)
    apart, mixing = (jqnn.quantize_model(f, [x], "w8a8") for f in (model, centred))
    assert "while" in jax.jit(apart).lower(x).as_text()
    np.testing.assert_array_equal(apart(x), np.concatenate([apart(row[None]) for row in x]))
    assert "while" not in jax.jit(mixing).lower(x).as_text()
    assert_close(centred(x), mixing(x))


def test_results_do_not_depend_on_the_batching(net):
    model, qmodel = net
    other = jqnn.quantize_model(model, (PICTURES[i : i + 8] for i in (24, 16, 8, 0)), "w8a8")
    np.testing.assert_array_equal(other(PICTURES), qmodel(PICTURES))


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["auto", "w8a8"])
def test_batches_are_not_kept(recipe):
    alive = []

    def batches():
        for seed in range(8):
            batch = normal(seed, 4, 16)
            alive.append(weakref.ref(batch))
            yield batch
        gc.collect()
        assert [ref() is None for ref in alive[:-2]] == [True] * 6

    jqnn.quantize_model(models.mlp, batches(), recipe)


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
def test_channels_first_becomes_the_same_program(both_widths):
    first = PICTURES.transpose(0, 3, 1, 2)
    qlast = jqnn.quantize_model(models.residual_cnn(False), [PICTURES], "w8a8")
    qfirst = jqnn.quantize_model(models.residual_cnn(True), [first], "w8a8")
    assert_all_integer(qfirst)
    assert_close(models.residual_cnn(True)(first), qfirst(first))
    np.testing.assert_array_equal(qfirst(first), qlast(PICTURES))
    counts = [
        jax.jit(q).lower(x).as_text().count(".transpose")
        for q, x in ((qlast, PICTURES), (qfirst, first))
    ]
    assert counts[1] == counts[0] + 1  # of the input


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(6, (3,), kernel_dilation=2, padding="CAUSAL"), (9, 4)),
        (nn.Conv(6, (3, 2, 3), 2), (5, 5, 5, 4)),
        (nn.Conv(6, (3, 3), feature_group_count=2, padding="CIRCULAR"), (6, 6, 4)),
        (nn.ConvTranspose(6, (3, 3), (2, 2)), (4, 4, 4)),
        (nn.DenseGeneral((3, 5), (-3, -1), bias_init=nn.initializers.normal(1)), (2, 3, 4)),
    ],
    ids=["1-D", "3-D", "grouped", "transposed", "einsum"],
)
def test_kinds_of_layer(layer, shape):
    x = abs(normal(0, 8, *shape))
    variables = layer.init(jax.random.key(0), x)
    qmodel = jqnn.quantize_model(layer, [x], "w8a8", variables=variables)
    assert qmodel.summary().integer_share == 1
    assert_close(layer.apply(variables, x[:3]), qmodel(x[:3]), 35)


@pytest.mark.thorough
def test_several_inputs_and_pytree_outputs():
    qmodel = jqnn.quantize_model(models.everything, [models.everything_batch(64)], "w8a8")
    args = models.everything_batch(7)
    expected, found = models.everything(*args), qmodel(*args)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(found), strict=True):
        assert_close(a, b, 20)


@pytest.mark.thorough
def test_sizes_that_vary_or_are_named_stay_open():
    module, variables = models.linen_net()
    batches, larger = [PICTURES, normal(1, 4, 10, 12, 3)], normal(2, 2, 11, 9, 3)
    for qmodel in (
        jqnn.quantize_model(module, batches, "w8a8", variables=variables),
        jqnn.quantize_model(module, [PICTURES], "w8a8", variables=variables, shapes="b, h, w, 3"),
    ):
        assert_close(module.apply(variables, larger), qmodel(larger), 25)


def test_constraints_are_checked_on_each_call():
    def model(x):
        return (x + jnp.asarray(normal(0, 1, 8, 16))[:, : x.shape[1]]) @ weight(1, 16, 4)

    x = normal(2, 16, 6, 16)
    qmodel = jqnn.quantize_model(model, [x], "w8a8", shapes="b, t, 16", constraints=["t <= 8"])
    assert_close(model(x[:, :3]), qmodel(x[:, :3]))
    with pytest.raises(ValueError, match=r"needs t <= 8.*'t': 9"):
        qmodel(normal(0, 1, 9, 16))


def test_a_model_that_needs_fixed_sizes_still_takes_a_short_last_batch():
    def model(x):
        return models.mlp(x) + np.ones((len(x), 4), np.float32)

    with pytest.warns(UserWarning, match=r"takes only float32\[8, 16\]"):
        qmodel = jqnn.quantize_model(model, [ROWS[:8], 3 * ROWS[8:11]], "w8a8")
    x = np.concatenate([3 * ROWS[8:11], ROWS[:5]])
    assert_close(model(x), qmodel(x))


@pytest.mark.thorough
def test_layers_and_intermediates(net):
    model, qmodel = net
    gain = model.norm.scale[...] / np.sqrt(model.norm.var[...] + 1e-5)
    stem = qmodel.layers["stem"]
    assert (stem.op, stem.weight.dtype, stem.bias.dtype) == ("conv", np.int8, np.int32)
    assert_close(np.asarray(model.stem.kernel[...]) * np.asarray(gain), stem.weight, 40)
    outputs = qmodel.intermediates(PICTURES)
    assert_close(nnx.relu(model.norm(model.stem(PICTURES))), outputs["stem"], 35)
    np.testing.assert_array_equal(outputs["head"], qmodel(PICTURES))
    with pytest.raises(KeyError, match="Did you mean 'stem'"):
        qmodel.layers["steam"]


def test_no_float_copy_of_a_weight_is_kept(net):
    floats = [x.size for x in jax.tree.leaves(net[1]) if x.dtype == np.float32]
    assert max(floats) == 20


def test_the_summary_says_what_stayed_float():
    def model(x):
        h = x @ weight(0, 16, 8)
        return jax.nn.softmax(h @ h.T), jnp.tanh(h @ weight(1, 8, 8))

    recipe = {"rules": [{"match": "linear_1", "skip": True}]}
    summary = jqnn.quantize_model(model, [ROWS], recipe).summary()
    assert (summary.multiply_adds, summary.integer_share) == (128 + 8 + 64, 128 / 200)
    assert [(x.weight_dtype, x.nbytes) for x in summary.layers][1] == ("float32", 256)
    reasons = {(op.op, op.reason) for op in summary.float_ops}
    assert ("linear", "the recipe skips it") in reasons
    assert (
        "dot",
        "neither operand is a weight, and the recipe does not ask for products",
    ) in reasons
    assert "64.0% of 200 multiply-adds" in str(summary)


def test_weights_never_stay_float_in_silence():
    def model(x):
        return (x[:, :, None] * weight(0, 1, 16, 16)).sum(1)

    with pytest.warns(UserWarning, match="weights stay float.*written as a sum"):
        qmodel = jqnn.quantize_model(model, [ROWS], "w8a8")
    assert (qmodel.summary().multiply_adds, qmodel.summary().integer_share) == (256, 0)
    with pytest.warns(UserWarning, match="nothing was quantized"):
        jqnn.quantize_model(jnp.sin, [ROWS], "w8a8")


@pytest.mark.thorough
def test_sums_that_could_pass_int32_are_still_exact():
    x = np.ones((2, 70_000), "float32")
    x[1, 0] = 0
    qmodel = jqnn.quantize_model(lambda x: x @ jnp.ones((70_000, 1)), [x], "w8a8")
    assert qmodel.summary().integer_share == 1
    np.testing.assert_allclose(qmodel(x), [[70_000], [69_999]], rtol=1e-6)


def test_a_shared_weight_is_one_copy():
    w = weight(0, 16, 16)
    qmodel = jqnn.quantize_model(lambda x: jax.nn.relu(x @ w) @ w, [ROWS], "w8a8")
    first, second = qmodel.layers.values()
    assert first.weight is second.weight


@pytest.mark.parametrize("gain", [0.0, 1e-9, 1e-37])
def test_a_dead_channel_keeps_its_bias(gain):
    def model(x):
        return (x @ weight(0, 16, 2)) * jnp.array([[gain, 1]]) + jnp.array([[0.5, 0]])

    np.testing.assert_allclose(
        jqnn.quantize_model(model, [ROWS], "w8a8")(ROWS)[:, 0], 0.5, rtol=1e-6
    )


@pytest.mark.thorough
@pytest.mark.parametrize("groups", [1, 2])
def test_bias_correction_removes_the_mean_error(groups):
    layer = nn.Conv(6, (3, 3), 2, feature_group_count=groups, use_bias=groups == 1)
    x = abs(normal(0, 200, 3, 3, 8))
    variables = layer.init(jax.random.key(0), x)

    def mean_error(correct):
        recipe = {"default": {"weights": {"bits": 4}, "correct_bias": correct}}
        qmodel = jqnn.quantize_model(layer, [x], recipe, variables=variables)
        return abs((qmodel(x) - layer.apply(variables, x)).mean((0, 1, 2))).max()

    assert mean_error(True) < mean_error(False) / 20
