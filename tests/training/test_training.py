import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from tests import models
from tests.models import normal, weight
from tests.training.loops import trained

W4A4 = {"default": {"weights": {"bits": 4}, "activations": {"bits": 4}}}
PICTURES = normal(0, 32, 8, 8, 3)


def assert_converts_faithfully(qat, params, state, *args):
    """At 4 bits, a rounding that training did not simulate would leave about 20 dB."""
    simulated, _ = qat.apply(params, state, *args)
    assert jqnn.compare(simulated, qat.convert(params, state)(*args)).sqnr_db > 45


def differs(a, b):
    return any(
        not jnp.array_equal(x, y) for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True)
    )


@pytest.mark.thorough
def test_a_model_with_batch_norm_and_dropout_trains_and_converts():
    model = models.NnxNet(dropout=0.2)
    before = jax.tree.map(jnp.copy, nnx.state(model))
    qat = jqnn.prepare_qat(model, [PICTURES], W4A4)
    params, state, losses = trained(qat, PICTURES, normal(1, 32, 10), 40, rate=3e-3)
    assert losses[-1] < losses[0] / 3
    assert all(np.any(np.asarray(clip) != 0) for clip in params["clips"].values())
    assert differs(state["model"]["norm"], qat.state["model"]["norm"])
    assert all(differs(state["ranges"][n], qat.state["ranges"][n]) for n in ("head/input",))
    assert not differs(before, nnx.state(model))
    assert not model.norm.use_running_average

    assert_converts_faithfully(qat, params, state, PICTURES)
    qmodel = qat.convert(params, state)
    assert qmodel.summary().integer_share == 1
    assert abs(np.asarray(qmodel.layers["stem"].weight.values)).max() == 7
    assert qmodel(PICTURES[:5]).shape == (5, 10)

    first, frozen = qat.apply(params, state, 9 * PICTURES)
    assert not differs(frozen, state)
    np.testing.assert_array_equal(first, qat.apply(params, frozen, 9 * PICTURES)[0])


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(x))
        x = nn.Dropout(0.5, deterministic=not train)(2 * nn.leaky_relu(x))
        return nn.Dense(16, use_bias=False, kernel_init=lambda *_: jnp.eye(16), name="copy")(x)


@pytest.mark.thorough
def test_dropout_comes_after_the_rounding_and_draws_anew_at_each_step():
    x = normal(0, 64, 8)
    variables = Dropping().init(jax.random.key(0), x, False)
    qat = jqnn.prepare_qat(Dropping(), [x], W4A4, variables=variables)
    first, state = qat.apply(qat.params, qat.state, x, train=True)
    second, _ = qat.apply(qat.params, {**qat.state, "key": state["key"]}, x, train=True)
    kept = np.asarray(first)[np.asarray(second) != 0] != 0
    assert kept.mean() == pytest.approx(0.5, abs=0.1)

    low, high = np.asarray(qat.state["ranges"]["copy/input"])
    steps = np.asarray(first) / ((high - low) / 15)
    np.testing.assert_allclose(steps / 2, np.round(steps / 2), atol=1e-3)
    assert steps.max() > 16


@pytest.mark.thorough
def test_before_training_it_converts_to_the_calibrated_model():
    recipe = {"default": {**W4A4["default"], "correct_bias": False}}
    params, x = {"a": weight(0, 16, 32), "b": weight(1, 32, 4)}, normal(2, 3, 16, 16)

    def model(params, x):
        return jnp.tanh(x @ params["a"]) @ params["b"]

    qat = jqnn.prepare_qat(model, list(x), recipe, variables=params)
    calibrated = jqnn.quantize_model(model, list(x), recipe, variables=params)
    both = jqnn.stack([calibrated, qat.convert(qat.params, qat.state)])
    assert jqnn.compare(*jax.vmap(lambda qmodel: qmodel(x[0]))(both)).sqnr_db > 100


@pytest.mark.thorough
def test_custom_gradients_survive():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def model(params, x):
        h = reversed_gradient(x @ params["a"]) + jax.lax.stop_gradient(x @ params["b"])
        return h @ params["c"]

    params, x = {name: weight(i, 8, 8) for i, name in enumerate("abc")}, normal(5, 64, 8)
    qat = jqnn.prepare_qat(model, [x], variables=params)
    found = jax.grad(lambda p: jnp.square(qat.apply(p, qat.state, x, train=True)[0]).sum())(
        qat.params
    )
    expected = jax.grad(lambda p: jnp.square(model(p, x)).sum())(params)
    assert not np.any(found["model"]["b"])
    assert jqnn.compare(expected, found["model"]).sqnr_db > 20


def zero_gamma():
    model = models.nnx_net()
    model.norm.scale[...] = model.norm.scale[...].at[:3].set(jnp.array([0.0, -1.0, 3.0]))
    return model, None, PICTURES


def shared_input():
    """One reader of `x` is float, and its two layers want different codes."""

    def model(p, x):
        return jnp.sin(x) * (x @ p["a"]) + jax.nn.gelu(x @ p["fine"]) @ p["a"].T + x

    return model, {"a": weight(0, 8, 8), "fine": weight(1, 8, 8)}, normal(2, 64, 8)


def pre_activation():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = nn.Conv(8, (3, 3))(x / 2)
            y = nn.Conv(8, (3, 3))(nn.relu(nn.BatchNorm(use_running_average=not train)(x)))
            a, b = jnp.split(x + y, 2, -1)
            return nn.ConvTranspose(4, (2, 2), (2, 2))(jnp.concatenate([nn.elu(b), a], -1))

    return Net(), models.unsettled(Net().init(jax.random.key(0), PICTURES)), PICTURES


def attention():
    layer = nnx.MultiHeadAttention(2, 16, decode=False, dropout_rate=0.1, rngs=nnx.Rngs(0))
    return layer, None, normal(0, 8, 5, 16)


MODELS = {
    "tied": lambda: (models.TiedNet(), None, np.arange(48).reshape(8, 6)),
    "zero gamma": zero_gamma,
    "shared input": shared_input,
    "pre-activation": pre_activation,
    "attention": attention,
    "linen": lambda: (*models.linen_net(), PICTURES),
    "equinox": lambda: (eqx.filter_vmap(models.equinox_net()), None, normal(0, 16, 3, 8, 8)),
}


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("name", MODELS)
def test_training_simulates_every_rounding(name):
    model, variables, x = MODELS[name]()
    weights = {"bits": 4, "granularity": "tensor", "symmetric": name != "zero gamma"}
    rules = [{"match": "fine", "activations": {"bits": 6}}] * (name == "shared input")
    recipe = {"default": {"weights": weights, "activations": {"bits": 4}}, "rules": rules}
    qat = jqnn.prepare_qat(model, [x], recipe, variables=variables)
    assert_converts_faithfully(qat, qat.params, qat.state, x)
    params, state, losses = trained(qat, x, 0, 10)
    assert losses[-1] < losses[0]
    assert_converts_faithfully(qat, params, state, x)


class Merging(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x, deterministic=None):
        is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
        return nn.Dropout(0.5)(nn.Dense(8)(x), is_off)


class Switching(nnx.Module):
    def __init__(self):
        self.training, self.linear = False, nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    def __call__(self, x, rngs=None):
        return nnx.Dropout(0.5)(self.linear(x), deterministic=not self.training, rngs=rngs)


def with_variables(module, wrap=lambda module: module, *flags):
    return wrap(module), module.init(jax.random.key(0), normal(0, 1, 8), *flags)


def by_hand(params, key, train, dropout_rng=None):
    y = key @ params["w"]  # `key` is data, as in attention
    return y * jax.random.bernoulli(dropout_rng, 0.5, y.shape).astype(y.dtype) if train else y


def per_example(model, x, key):
    return jax.vmap(lambda x, key: model(x, key=key))(x, jax.random.split(key, x.shape[0]))


WAYS_TO_DROP = {
    "apply": lambda: with_variables(Dropping(), lambda m: m.apply, False),
    "method": lambda: with_variables(
        Dropping(), lambda m: functools.partial(m.apply, method="__call__"), False
    ),
    "fields": lambda: with_variables(nn.Sequential([nn.Dense(8), nn.Dropout(0.5, (), True)])),
    "merge_param": lambda: with_variables(Merging(True)),
    "attribute": lambda: (Switching(), None),
    "wrapped": lambda: (lambda model, x, rngs=None: model(x, rngs), Switching()),
    "function": lambda: (by_hand, {"w": weight(0, 8, 8)}),
    "equinox": lambda: (
        per_example,
        eqx.nn.Sequential([eqx.nn.Linear(8, 8, key=jax.random.key(0)), eqx.nn.Dropout()]),
    ),
}


@pytest.mark.sampled(thorough=3)
@pytest.mark.thorough
@pytest.mark.parametrize("way", WAYS_TO_DROP)
def test_each_way_to_set_the_mode_is_found(way):
    (model, variables), x = WAYS_TO_DROP[way](), normal(0, 32, 8)
    qat = jqnn.prepare_qat(model, [x], variables=variables)
    assert "batch_stats" not in str(jax.tree.structure(qat.params))
    evaluated, dropped = (qat.apply(qat.params, qat.state, x, train=t)[0] for t in (False, True))
    assert np.mean(np.asarray(evaluated) == 0) < 0.3 < np.mean(np.asarray(dropped) == 0)


def test_batch_norm_is_never_frozen_or_trained_by_gradient_in_silence():
    class Frozen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(True)(nn.Dense(8)(x))

    (model, variables), x = with_variables(Frozen()), normal(0, 4, 8)
    with pytest.warns(UserWarning, match="no flag for its mode"):
        jqnn.prepare_qat(model, [x], variables=variables)
    with pytest.raises(ValueError, match="'batch_stats', which a plain function cannot update"):
        jqnn.prepare_qat(lambda v, x: model.apply(v, x), [x], variables=variables)


@pytest.mark.thorough
def test_quantize_model_sets_a_flag_that_has_no_default():
    (model, variables), x = with_variables(Dropping(), lambda m: m, False), normal(0, 32, 8)
    qmodel = jqnn.quantize_model(model, [x], "w8a8", variables=variables)
    assert jqnn.compare(model.apply(variables, x, False), qmodel(x)).sqnr_db > 30


def test_ranges_that_are_not_learned_follow_a_moving_average():
    recipe = {
        "default": {"weights": {"learn": False}, "activations": {"learn": False, "momentum": 0.75}}
    }
    x = np.array([[-1, 2]], np.float32)
    qat = jqnn.prepare_qat(lambda w, x: x @ w["w"], [x], recipe, variables={"w": weight(0, 2, 3)})
    assert qat.params["clips"] == {}
    _, state = qat.apply(qat.params, qat.state, 5 * x, train=True)
    np.testing.assert_allclose(state["ranges"]["w/input"], [-2, 4])


def test_bad_input_is_named():
    x, params = normal(0, 4, 8), {"a": weight(0, 8, 8), "b": weight(1, 8, 8)}

    def model(p, x, phase):
        return (jnp.tanh if phase == "fit" else jnp.sin)(x @ p["a"]) @ p["b"]

    with pytest.raises(ValueError, match="no weights to train"):
        jqnn.prepare_qat(models.mlp, [normal(0, 4, 16)])
    with pytest.raises(ValueError, match=r"flags names 'fase'.*Did you mean 'phase'"):
        jqnn.prepare_qat(model, [x], variables=params, flags={"fase": ("test", "fit")})
    qat = jqnn.prepare_qat(model, [x], variables=params, flags={"phase": ("test", "fit")})
    with pytest.raises(ValueError, match=r"cannot find the tensor 'a/output'.*same steps"):
        qat.apply(qat.params, qat.state, x, train=True)
    with pytest.raises(TypeError, match=r"params must be like qat\.params"):
        qat.apply(params, qat.state, x)
    diverged = {**qat.params, "model": {**params, "b": params["b"] * np.nan}}
    with pytest.raises(ValueError, match="'model/b' holds NaN"):
        qat.convert(diverged, qat.state)


def two_layers(p, x):
    return jnp.tanh(x @ p["a"]) @ p["b"]


TWO_LAYERS = {"a": weight(0, 8, 8), "b": weight(1, 8, 8)}


@pytest.mark.thorough
@pytest.mark.parametrize("prepare", [jqnn.prepare_qat, jqnn.prepare_lora])
def test_params_and_state_alone_decide_the_model(prepare):
    data = normal(0, 6, 32, 8) ** 3
    first, resumed = (
        prepare(two_layers, list(own), "w8a8-accurate", variables=TWO_LAYERS)
        for own in (data[:3], data[3:])
    )
    params, state, _ = trained(first, data[0], 0, 2)
    np.testing.assert_array_equal(
        *(own.convert(params, state)(data[5]) for own in (first, resumed))
    )


@pytest.mark.thorough
@pytest.mark.parametrize("prepare", [jqnn.prepare_qat, jqnn.prepare_lora])
def test_a_step_may_donate_what_it_starts_from(prepare):
    model = models.nnx_net()
    own, expected = prepare(model, [PICTURES], "w8"), model(PICTURES)
    params, state = jax.tree.map(jnp.copy, (own.params, own.state))
    for leaf in jax.tree.leaves((own.params, own.state)):
        leaf.delete()
    np.testing.assert_array_equal(model(PICTURES), expected)
    assert jqnn.compare(expected, own.convert(params, state)(PICTURES)).sqnr_db > 30
    if prepare is jqnn.prepare_qat:
        assert own.distill(params, state, PICTURES, train=False)[0] < 1e-3


@pytest.mark.parametrize(
    "recipe", ["w4", pytest.param(W4A4, marks=pytest.mark.thorough)], ids=["w4", "w4a4"]
)
def test_an_extra_use_in_training_does_not_take_the_place_of_a_layer(recipe):
    def model(p, x, train):
        extra = [x @ p["b"]] * train
        return (two_layers(p, x), *extra) if train else two_layers(p, x)

    def twice(p, x, train):
        return sum(two_layers(p, x) for _ in range(1 + train))

    x = normal(2, 32, 8)
    qat = jqnn.prepare_qat(model, [x], recipe, variables=TWO_LAYERS)
    (main, _), evaluated = (qat.apply(qat.params, qat.state, x, train=t)[0] for t in (True, False))
    assert jqnn.compare(evaluated, main).sqnr_db > 100
    losses = (qat.distill(qat.params, qat.state, x, train=t)[0] for t in (True, False))
    np.testing.assert_allclose(*losses, rtol=1e-4)
    qat = jqnn.prepare_qat(twice, [x], recipe, variables=TWO_LAYERS)
    with pytest.raises(ValueError, match="cannot find 'a' in this call"):
        qat.apply(qat.params, qat.state, x, train=True)


@pytest.mark.thorough
def test_an_nnx_scan_with_remat_and_dropout_is_in_evaluation_mode_and_exports(tmp_path):
    def block(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    class Stack(nnx.Module):
        def __init__(self):
            self.blocks = nnx.vmap(block)(jax.random.split(jax.random.key(0), 2))

        def __call__(self, x):
            step = nnx.remat(lambda x, block: block(x))
            return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)

    model, x = Stack(), normal(0, 32, 8)
    with pytest.raises(ValueError, match="a call changes"):
        jqnn.quantize_model(model, [x], "w8")
    model.eval()
    qat = jqnn.prepare_qat(model, [x], "w8")
    assert np.mean(np.asarray(qat.apply(qat.params, qat.state, x, train=True)[0]) == 0) > 0.3
    for qmodel in (jqnn.quantize_model(model, [x], "w8"), qat.convert(qat.params, qat.state)):
        assert jqnn.compare(model(x), qmodel(x)).sqnr_db > 35
        jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx")
