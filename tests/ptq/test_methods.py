"""Recipes that hold a user's own objects, and the low-bit formats in whole models."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.calibration import GPTQ, Learned, Rescaling
from tests import experts, language, methods, models, transformers
from tests.methods import LEVELS, Sigmas
from tests.models import normal, weight

W, X = weight(0, 32, 12), normal(1, 256, 32)
FLOAT = {"mode": "float"}
TOKENS, UNSEEN = transformers.tokens(16, 12), transformers.tokens(5, 9, seed=2)


def recipe(weights=(), activations=FLOAT, **settings):
    own = {"weights": dict(weights), "activations": activations, "correct_bias": False}
    return {"default": own | settings, "check": False, "repair": "none"}


def linear(x=X, **settings):
    return jqnn.quantize_model(lambda x: x @ W, [x], recipe(**settings))


def only(qmodel):
    (layer,) = qmodel.layers.values()
    return layer


def error(qmodel, model, x):
    return float(np.square(np.asarray(qmodel(x)) - np.asarray(model(x))).mean())


def walk(seed, *shape):
    """Each channel is much like the one before."""
    return np.cumsum(normal(seed, *shape), -1)


def test_an_observer_ranges_each_block_of_a_weight():
    q = only(linear(weights={"observer": Sigmas(), "block_size": 20})).weight
    spreads = [np.sqrt(np.square(part).mean(0)) for part in (W[:20], W[20:])]
    np.testing.assert_allclose(q.qparams.scale, 2.5 * np.array(spreads) / 127, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int4"], ids=["passing codes", "taking floats"])
def test_an_observer_ranges_an_input(dtype):
    own = {"observer": Sigmas(1.0), "symmetric": True, "dtype": dtype}
    qmodel = jqnn.quantize_model(lambda x: x @ W, [X[:99], X[99:]], recipe(activations=own))
    reach = np.sqrt(np.square(X).mean())
    found = qmodel(np.eye(32, dtype=np.float32) * 50)
    np.testing.assert_allclose(found, reach * W, atol=0.03)


def test_a_rule_decides_the_codes():
    q = only(linear(weights={"bits": 4, "rounding": methods.downward})).weight
    steps = W / np.asarray(q.qparams.scale)
    is_clear = abs(steps - np.round(steps)) > 1e-4
    np.testing.assert_array_equal(np.asarray(q.values)[is_clear], np.floor(steps)[is_clear])


def test_a_rule_reads_the_covariance_of_its_inputs():
    x, unseen = walk(0, 512, 32), walk(1, 512, 32)
    plain, own = (
        error(linear(x, weights={"bits": 4, "rounding": rule}), lambda x: x @ W, unseen)
        for rule in ("nearest", methods.carried)
    )
    assert own < plain / 3


def test_a_rule_may_choose_the_parameters():
    def halved(weight):
        reach = abs(weight.rows).max(1) / 2
        return weight.rows, weight.covering(-reach, reach)

    q = only(linear(weights={"rounding": halved})).weight
    np.testing.assert_allclose(q.qparams.scale, abs(W).max(0) / 254, rtol=1e-6)


def test_a_transform_keeps_the_function():
    x = X * np.geomspace(0.1, 30, 32, dtype=np.float32)
    qmodel = linear(x, weights={"dtype": "int16"}, transform=methods.balanced)
    np.testing.assert_allclose(only(qmodel).input_gain, x.std(0) + 0.1, rtol=0.1)
    np.testing.assert_array_equal(only(qmodel).input_rotation, [[0, 1], [1, 0]])
    assert jqnn.compare(x @ W, qmodel(x)).sqnr_db > 80


def test_an_object_that_has_changed_is_read_again():
    class Shrunk:
        def __call__(self, weight):
            return weight.rows * self.factor

    rule, peaks = Shrunk(), []
    for rule.factor in (1, 0.25):
        peaks.append(int(abs(only(linear(weights={"rounding": rule})).weight.values).max()))
    assert peaks == [127, 32]


def test_an_observer_is_read_again_whatever_has_changed_it():
    @dataclasses.dataclass(frozen=True)
    class Outside(Sigmas):
        def finish(self, state):
            return super().finish(state * jnp.stack([settings["gain"] ** 2, 1]))

    observer, settings, scales = Outside(), {}, []
    for settings["gain"] in (1, 2):
        scales.append(only(linear(weights={"observer": observer})).weight.qparams.scale)
    np.testing.assert_allclose(scales[1], 2 * scales[0], rtol=1e-6)


def test_a_partial_reads_what_its_rule_reads():
    own = {"default": {"weights": {"rounding": functools.partial(methods.downward)}}}
    found = jqnn.quantize_params({"kernel": W}, own)["kernel"]
    assert (jqnn.dequantize(found) <= W + 1e-6).all()


@pytest.mark.parametrize("levels", [(-1, 0, 1), (-1, 1)], ids=["ternary", "binary"])
def test_gptq_keeps_weights_that_are_levels_already(levels):
    w = np.random.default_rng(0).choice(np.float32(levels), W.shape)
    own = recipe({"dtype": np.array(levels), "rounding": "gptq"})
    assert jqnn.compare(X @ w, jqnn.quantize_model(lambda x: x @ w, [X], own)(X)).sqnr_db > 100


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_binary_inputs_take_their_mean_magnitude(mode):
    found = linear(activations={"dtype": "binary", "mode": mode})(X)
    sizes = abs(X).mean(1 if mode == "dynamic" else None, keepdims=True)
    assert jqnn.compare(np.sign(X) * sizes @ W, found).sqnr_db > 33


@pytest.mark.parametrize("dtype", ["fp8", "float6_e3m2fn", "fp4", "nf4", "affine4", "ternary"])
def test_mse_searches_the_levels_of_the_format(dtype):
    def error_with(ends):
        return np.square(x - jqnn.fake_quantize(x, ends.qparams(dtype))).mean()

    x = np.random.default_rng(0).standard_t(4, 2**14).astype(np.float32)
    found = (observer := jqnn.calibration.MSE(dtype=dtype)).finish(
        observer.update(observer.init(), x)
    )
    tried = (jqnn.calibration.Range(x.min() / 2**at, x.max() / 2**at) for at in range(7))
    assert error_with(found) < 1.02 * min(map(error_with, tried))


def test_an_input_with_mse_is_ranged_for_its_format():
    x = np.random.default_rng(0).standard_t(4, (2048, 32)).astype(np.float32)
    plain, searched = (
        error(linear(x, activations={"dtype": "fp8", "observer": name}), lambda x: x @ W, x)
        for name in ("minmax", "mse")
    )
    assert searched < 1.02 * plain


OWN = recipe(
    {"dtype": LEVELS, "observer": Sigmas(), "rounding": methods.carried, "block_size": 8},
    {"observer": Sigmas(4.0)},
    transform=methods.balanced,
)


@pytest.mark.thorough
def test_a_model_loads_without_the_users_code(tmp_path):
    qmodel = jqnn.quantize_model(models.mlp, [x := walk(0, 256, 16)], OWN | {"check": True})
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    np.save(tmp_path / "x.npy", x)
    program = "import jqnn, numpy as np; np.save('y', jqnn.load('model.jqnn')(np.load('x.npy')))"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), qmodel(x))


def test_a_recipe_file_holds_a_format_but_no_code(tmp_path):
    own = jqnn.Recipe.from_dict(recipe({"dtype": LEVELS, "block_size": (2, 8)}))
    own.save(tmp_path / "own.yaml")
    assert jqnn.Recipe.load(tmp_path / "own.yaml") == own
    (tmp_path / "typed.yaml").write_text("default:\n  weights: {dtype: [-1, -.5, 1e-1, 1]}\n")
    typed = jqnn.Recipe.load(tmp_path / "typed.yaml")
    assert typed.default.weights.dtype == jqnn.Codebook([-1, -0.5, 0.1, 1])
    with pytest.raises(ValueError, match="cannot save a recipe that holds <"):
        jqnn.Recipe.from_dict(OWN).save(tmp_path / "code.yaml")
    (tmp_path / "named.yaml").write_text(jqnn.Recipe.from_dict(OWN).to_yaml())
    with pytest.raises(ValueError, match="stands for an object"):
        jqnn.Recipe.load(tmp_path / "named.yaml")


@pytest.mark.thorough
def test_a_sweep_scores_objects_as_quantize_model_builds_them():
    x, over = walk(0, 256, 16), {"weights.dtype": ["int4", LEVELS]}
    over |= {
        "weights.rounding": ["nearest", methods.carried],
        "weights.observer": ["mse", Sigmas()],
    }
    result = jqnn.sweep(
        models.mlp, [x], recipe(), over=over, metric=lambda y, _: jnp.square(y).mean()
    )
    assert len(np.unique(result.metric)) == 8
    for at in ((0, 0, 0), (1, 1, 1)):
        found = jqnn.quantize_model(models.mlp, [x], result.recipes[at])(x)
        np.testing.assert_allclose(result.metric[at], np.square(found).mean(), rtol=1e-5)
    assert "codebook8" in repr(result)
    assert "carried" in repr(result)


# With the least SQNR of a transformer's logits.
FORMATS = {
    "nvfp4": (recipe({"dtype": "nvfp4"}), 12),
    "mxfp4 inputs": (recipe({"dtype": "mxfp4"}, {"dtype": "mxfp4"}), 8),
    "nvfp4 inputs": (recipe({"dtype": "nvfp4"}, {"dtype": "nvfp4"}, products=True), 8),
    "int4 inputs": (recipe({}, {"dtype": "int4", "mode": "dynamic"}), 10),
    "static fp6": (recipe({"dtype": "fp6"}, {"dtype": "fp6"}), 15),
    "mxfp6": (recipe({"dtype": "mxfp6_e2m3", "rounding": "gptq", "observer": "mse"}), 22),
    "2-D blocks": (recipe({"dtype": "fp8", "block_size": (8, 8), "rounding": "gptq"}), 22),
    "coded scales": (recipe({"dtype": "int4", "block_size": 8, "scale_dtype": "fp8"}), 12),
    "affine": (recipe({"dtype": "affine4", "rounding": "gptq", "scale_dtype": "float16"}), 12),
    "ternary": (recipe({"dtype": "ternary", "rounding": "gptq"}), 2),
    "binary": (recipe({"dtype": "binary", "block_size": 8}), 0.5),
    "codebook": (recipe({"dtype": LEVELS, "rounding": Learned(steps=4)}), 6),
    "rotated": (recipe({"bits": 5}, {"mode": "dynamic"}, transform="hadamard"), 16),
}


@pytest.mark.sampled(quick=1, thorough=4)
@pytest.mark.parametrize("name", FORMATS)
def test_a_scanned_transformer_takes_each_format_and_loads_the_same(name, tmp_path):
    (own, least), params = FORMATS[name], transformers.weights()
    qmodel = jqnn.quantize_model(transformers.scanned, [TOKENS], own, variables=params)
    found = qmodel(UNSEEN)
    assert jqnn.compare(transformers.scanned(params, UNSEEN), found).sqnr_db > least
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model.jqnn")(UNSEEN), found)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("name", FORMATS)
def test_a_cnn_takes_each_format(name):
    (own, least), model, x = FORMATS[name], models.nnx_net(), normal(0, 32, 8, 8, 3)
    own = own | {"default": own["default"] | {"products": False}}
    assert jqnn.compare(model(x), jqnn.quantize_model(model, [x], own)(x)).sqnr_db > least


def chain(x):
    for seed in range(3):
        x = x + jnp.tanh(x @ weight(seed, 32, 64)) @ weight(seed + 9, 64, 32)
    return x


def errors_of(rules, model, batches, unseen, **settings):
    each = (recipe({"bits": 3, "rounding": rule}, **settings) for rule in rules)
    return [error(jqnn.quantize_model(model, batches, own), model, unseen) for own in each]


@pytest.mark.thorough
def test_each_rule_ends_nearer_to_the_float_model_than_the_one_before():
    rules = "nearest", GPTQ(reads="inputs"), "gptq"
    mixing = normal(3, 32, 32) * (0.9 ** np.arange(32, dtype=np.float32))[:, None] / 2
    *batches, unseen = normal(0, 9, 32, 32, 32) @ mixing
    found = errors_of(rules, chain, batches, unseen)
    assert (np.diff(np.log(found)) < -0.03).all(), found


@pytest.mark.thorough
def test_learned_rounding_sees_what_the_rest_of_the_block_reads():
    def narrowing(x):
        return jnp.tanh(x @ weight(0, 32, 64)) @ weight(1, 64, 4)

    *batches, unseen = normal(0, 9, 32, 32, 32)
    alone, learned = errors_of(["gptq", "learned"], narrowing, batches, unseen)
    assert learned < 0.95 * alone


@pytest.mark.thorough
@pytest.mark.parametrize(("bias", "moves"), [(20, True), (-20, False)])
def test_a_layer_undoes_the_error_of_its_addend_as_far_as_it_passes_the_relu(bias, moves):
    def noting(weight):
        seen.append(np.asarray(weight.rows))
        return weight.rows

    def model(x):
        return jax.nn.relu((x @ weight(1, 32, 12) + bias) + x @ W)

    seen, noting.reads = [], "outputs"
    jqnn.quantize_model(model, [X], recipe({"bits": 3, "rounding": noting}))
    assert (abs(seen[1] - W.T).max() > 1e-3) == moves


def twice(x):
    shared = weight(1, 32, 32)
    return jnp.tanh(jnp.tanh(x @ weight(0, 32, 32)) @ shared) @ shared


def routed(x):
    h = x @ weight(0, 32, 32)
    return jnp.einsum("td,edf->tef", h, weight(1, 32, 32)[None] * np.float32([[[1]], [[2]]]))


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("model", [twice, routed])
def test_shared_weights_and_experts_undo_the_error_of_the_layers_before(model):
    x, unseen = normal(0, 2, 4096, 32)
    coarse = {"match": ":first", "weights": {"bits": 3, "rounding": "nearest"}}
    blind, following = (
        error(jqnn.quantize_model(model, [x], own | {"rules": [coarse]}), model, unseen)
        for own in (recipe({"rounding": rule}) for rule in (GPTQ(reads="inputs"), "gptq"))
    )
    assert following < 0.7 * blind


@pytest.mark.thorough
def test_a_block_is_a_residual_branch_with_the_error_of_its_result():
    class Noting(GPTQ):
        def tune(self, block):
            floats = {name: own.rows for name, own in block.weights.items()}
            errors = (float(block.error(values, 0)) for values in (floats, block.rounded))
            seen.append((list(block.weights), *errors))
            return block.rounded

    seen = []
    tuned, plain = errors_of([Noting(), "gptq"], chain, [X], X)
    assert tuned == plain
    assert [len(names) for names, *_ in seen] == [2, 2, 2]
    assert seen[0][1] < 1e-9 < 1e-3 < seen[0][2]


@pytest.mark.thorough
def test_the_first_block_of_a_transformer_is_its_whole_attention():
    class Noting(GPTQ):
        def tune(self, block):
            sizes.append(len(block.weights))
            return block.rounded

    sizes, model = [], language.llama()
    jqnn.quantize_model(model, [TOKENS % len(language.CHARACTERS)], recipe({"rounding": Noting()}))
    assert sizes[:4] == [4, 3, 4, 3]


@pytest.mark.thorough
def test_experts_are_tuned():
    params, x = experts.PARAMS, experts.TOKENS
    own = recipe({"bits": 6, "rounding": Learned(steps=3)})
    qmodel = jqnn.quantize_model(experts.stacked, [x], own, variables=params)
    assert jqnn.compare(experts.stacked(params, x), qmodel(x)).sqnr_db > 15


def reading(what):
    def rule(weight):
        return weight.covariance

    rule.reads = what
    return rule


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"observer": Sigmas}}, "observer must be an object, got the class Sigmas"),
        ({"weights": {"observer": len}}, r"observer must be .* has no init\(\)"),
        ({"weights": {"rounding": Sigmas()}}, "rounding must be a name or a function"),
        ({"weights": {"rounding": reading("input")}}, "reads='input'.*Did you mean 'inputs'"),
        ({"weights": {"rounding": reading("weights")}}, "is given no covariance"),
        ({"weights": {"rounding": Learned("inputs")}}, "must be 'outputs' for a rule with tune"),
        ({"weights": {"rounding": lambda w: w.rows.T}}, r"rule's result .*\(12, 32\)"),
        ({"weights": {"rounding": lambda w: w.rows / 0}}, "rule's result must be finite"),
        ({"weights": {"rounding": lambda w: None}}, "must return real values.* got None"),
        ({"weights": {"rounding": lambda w: (w.rows, jqnn.QParams(1.0))}}, "must be like"),
        ({"transform": lambda w, x: x}, "a transform must return a Rescaling"),
        ({"transform": lambda w, x: Rescaling(gain=-np.ones(32))}, "gain must be positive"),
        ({"transform": lambda w, x: Rescaling(rotation=np.ones((2, 2)))}, "orthogonal matrix"),
        ({"activations": {"dtype": "mxfp4", "mode": "static"}}, "'static' does not fit mxfp4"),
    ],
)
def test_bad_methods(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear(**settings)
