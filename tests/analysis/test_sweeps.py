import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.analysis import scoring, search
from jqnn.spec.rules import Roles, layer_specs, with_layers
from tests import models
from tests.models import normal, unchecked, weight

ROWS, UNSEEN = normal(0, 64, 16), normal(1, 64, 16)
PARAMS = {"in": weight(0, 16, 16), "faint": weight(1, 16, 16) / 30, "out": weight(2, 16, 16)}


def net(params, x):
    x = jax.nn.relu(x @ params["in"])
    return x @ params["out"] + x @ params["faint"]


def alone(recipe, batches=(ROWS,), params=PARAMS):
    return jqnn.quantize_model(net, batches, unchecked(recipe), variables=params)


def score(recipe):
    return jqnn.compare(net(PARAMS, ROWS), alone(recipe)(ROWS)).sqnr_db


@pytest.mark.thorough
def test_64_settings_compile_once_and_each_equals_that_setting_alone():
    traces = []

    def outputs(found, batch):
        traces.append(batch)
        return found

    over = {
        "weights.bits": np.array([2, 3, 4, 8]),
        "calibration": [[ROWS], [1.1 * ROWS]],
        "out:activations.bits": [4, 8],
        "activations.clip": jnp.linspace(0.4, 1, 4),
    }
    result = jqnn.sweep(net, [UNSEEN], over=over, metric=outputs, chunk_size=7, variables=PARAMS)
    assert len(traces) == 1
    assert result.sqnr_db.shape == (4, 2, 2, 4)
    assert len(np.unique(result.sqnr_db)) == 64
    expected = net(PARAMS, UNSEEN)
    for at in list(np.ndindex(4, 2, 2, 4))[::13]:
        recipe = {
            "default": {
                "weights": {"bits": int(over["weights.bits"][at[0]])},
                "activations": {"clip": float(over["activations.clip"][at[3]])},
            },
            "rules": [{"match": "out", "activations": {"bits": (4, 8)[at[2]]}}],
        }
        qmodel = alone(recipe, over["calibration"][at[1]])
        found = qmodel(UNSEEN)
        np.testing.assert_array_equal(result.metric[at], found)
        assert result.packed_nbytes[at] == qmodel.packed_nbytes
        assert result.sqnr_db[at] == pytest.approx(jqnn.compare(expected, found).sqnr_db, abs=1e-4)
        assert result.agreement[at] == np.mean(np.argmax(expected, 1) == np.argmax(found, 1))
        swept, written = result.recipes[at], jqnn.Recipe.from_dict(recipe)
        assert layer_specs(swept, Roles(list(PARAMS))) == layer_specs(written, Roles(list(PARAMS)))
    assert len(repr(result).splitlines()) == 65


@pytest.mark.exhaustive
def test_a_sweep_holds_few_models_and_weighs_batches_by_their_size(monkeypatch):
    alive, most, build = weakref.WeakSet(), [], scoring.build

    def counted(calibration):
        alive.add(qmodel := build(calibration))
        most.append(len(alive))
        return qmodel

    monkeypatch.setattr(scoring, "build", counted)
    labels = np.arange(64) % 16
    result = jqnn.sweep(
        net,
        ((x, y) for x, y in [(ROWS[:50], labels[:50]), (ROWS[50:], labels[50:])]),
        over={"faint:skip": [False, True], "weights.clip": np.linspace(0.5, 1, 10)},
        metric=lambda logits, batch: {"top-1": (logits.argmax(1) == batch[1]).mean(dtype=float)},
        chunk_size=2,
        variables=PARAMS,
        inputs=lambda batch: batch[0],
    )
    assert max(most) <= 5
    for at in ((0, 9), (1, 3)):
        qmodel = alone(result.recipes[at])
        assert result.metric["top-1"][at] == pytest.approx(
            np.mean(np.argmax(qmodel(ROWS), 1) == labels)
        )
        assert result.packed_nbytes[at] == qmodel.packed_nbytes


@pytest.mark.thorough
def test_scalars_text_and_masked_logits_do_not_upset_the_scores():
    def model(batch):
        logits = batch["a"] * (batch["x"] @ PARAMS["in"])
        return jnp.where(np.arange(16)[None] < 9, logits, -jnp.inf)

    items = [({"a": 1.0, "x": x}, "name", value) for x, value in ((ROWS[:16], 0), (ROWS[:2], 1))]
    over, inputs = {"weights.bits": [8]}, lambda item: item[0]
    result = jqnn.sweep(model, items, over=over, metric=lambda _, item: item[2], inputs=inputs)
    assert result.metric == pytest.approx([2 / 18])
    assert 30 < result.sqnr_db[0] < 60


@pytest.mark.thorough
def test_a_recipe_gives_its_row_where_ranges_could_be_repaired():
    batches = [np.concatenate([ROWS, 1000 * ROWS[:1]])]
    result = jqnn.sweep(net, batches, over={"weights.bits": [8]}, variables=PARAMS)
    assert jqnn.quantize_model(net, batches, "w8a8", variables=PARAMS).summary().repairs
    with pytest.warns(UserWarning, match="far from float"):
        qmodel = jqnn.quantize_model(net, batches, result.recipes[0], variables=PARAMS)
    found = jqnn.report(net, qmodel, batches, variables=PARAMS)
    assert found.sqnr_db == pytest.approx(result.sqnr_db[0], abs=1e-3)


@pytest.mark.thorough
def test_sensitivity_puts_the_layer_that_hardly_matters_last():
    result = jqnn.sensitivity(net, [ROWS], variables=PARAMS)
    assert result.over["layer"][-1] == "faint"
    assert result.sqnr_db[0, 0] <= result.sqnr_db[1, 0] < result.sqnr_db[2, 0] - 10
    expected = score({"rules": [{"match": "faint", "weights": {"bits": 4}}]})
    assert result.sqnr_db[2, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.thorough
def test_the_searched_recipe_beats_the_uniform_one_of_equal_size(tmp_path):
    uniform = {"default": {"weights": {"bits": 4}}}
    size = alone(uniform).packed_nbytes
    jqnn.search_recipe(net, [ROWS], max_bytes=size, variables=PARAMS).save(tmp_path / "r.yaml")
    assert alone(tmp_path / "r.yaml").packed_nbytes <= size
    assert jqnn.Recipe.load(tmp_path / "r.yaml").repair == "none"
    assert score(tmp_path / "r.yaml") > score(uniform) + 3


def test_the_knapsack_finds_what_trying_every_choice_finds(rng):
    noise, size = rng.random((5, 4)), rng.integers(1, 50, (5, 4))
    rows = np.arange(5)
    fitting = [c for c in itertools.product(range(4), repeat=5) if size[rows, c].sum() <= 100]
    assert search._best_choices(noise, size, 100)[0] == min(
        fitting, key=lambda c: noise[rows, c].sum()
    )


def test_a_rule_for_one_layer_spares_the_layers_within_it():
    names = ["block/inner", "block", "w[0]", "w0"]
    changes = {name: {"weights": {"bits": 3}} for name in ("block", "w[0]")}
    settings = layer_specs(with_layers(jqnn.Recipe(), Roles(names), changes), Roles(names))
    assert [settings[name].weights.bits for name in names] == [8, 3, 3, 8]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"over": ["weights.bits"]}, TypeError, "over must be a dict"),
        ({"over": {"weights.bits": 4}}, ValueError, "must be a list of values, got 4"),
        ({"over": {"weights.bit": [4]}}, ValueError, r"over\['weights.bit'\].*Did you mean 'bits'"),
        ({"over": {"weights.bits": [4, 17]}}, ValueError, "bits must be from 2 to 16, got 17"),
        ({"over": {"fait:weights.bits": [4]}}, ValueError, "fits no layer. Did you mean 'faint'"),
        ({"over": {"weights.bits": [4]}, "chunk_size": 0}, ValueError, "chunk_size must be at"),
        ({"over": {"weights.bits": [4]}, "evaluation": []}, ValueError, "no batches to evaluate"),
    ],
)
def test_bad_sweeps(options, error, message):
    with pytest.raises(error, match=message):
        jqnn.sweep(net, [ROWS], variables=PARAMS, **options)


def test_a_sensitivity_that_changes_nothing_is_refused():
    with pytest.raises(ValueError, match="changes no layer"):
        jqnn.sensitivity(net, [ROWS], {"default": {"weights": {"bits": 4}}}, variables=PARAMS)


def test_a_budget_that_nothing_fits_is_refused():
    with pytest.raises(ValueError, match=r"max_bytes=100 is less than the [\d,]+ bytes.*2 bits"):
        jqnn.search_recipe(net, [ROWS], max_bytes=100, bits=[2], variables=PARAMS)


@pytest.mark.thorough
def test_models_stack_as_an_ensemble():
    qmodels = [
        alone({"default": {"weights": {"bits": bits}}}, params=jax.tree.map(change, PARAMS))
        for bits, change in [(8, np.positive), (4, np.negative), (3, np.transpose)]
    ]
    expected = [qmodel(ROWS) for qmodel in qmodels]
    for ensemble in (jqnn.stack(qmodels), jax.tree.map(lambda *x: jnp.stack(x), *qmodels)):
        np.testing.assert_array_equal(jax.vmap(lambda qmodel: qmodel(ROWS))(ensemble), expected)
    with pytest.raises(ValueError, match=r"qmodels\[1\].*the weight of layer 'in'"):
        jqnn.stack([qmodels[0], alone({"default": {"weights": {"granularity": "tensor"}}})])
    with pytest.raises(TypeError, match=r"stack of 3 models.*jax\.vmap"):
        jqnn.stack(qmodels)(ROWS)


@pytest.mark.thorough
def test_convolutional_models_stack_and_sweep():
    model, x = models.nnx_net(), normal(0, 8, 8, 8, 3)
    result = jqnn.sweep(
        model,
        [x],
        over={"weights.symmetric": [True], "activations.bits": [3, 8]},
        metric=lambda y, _: y,
    )
    qmodels = [jqnn.quantize_model(model, [x], recipe) for recipe in result.recipes.flat]
    np.testing.assert_array_equal(result.metric[0], [qmodel(x) for qmodel in qmodels])
    np.testing.assert_array_equal(result.metric[0], jax.vmap(lambda q: q(x))(jqnn.stack(qmodels)))


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("with_scores", [True, False])
def test_a_sweep_and_a_report_measure_outputs_alike(with_scores):
    x, w = normal(0, 64, 8), normal(1, 8, 6)

    def model(x):
        return ((x @ w).argmax(-1), x @ w)[: 1 + with_scores]

    swept = jqnn.sweep(model, [x], over={"weights.bits": [3]})
    recipe = jqnn.Recipe.from_dict({"default": {"weights": {"bits": 3}}})
    reported = jqnn.report(model, jqnn.quantize_model(model, [x], recipe), [x])
    assert swept.sqnr_db[0] == pytest.approx(reported.sqnr_db, abs=1e-3)
    assert swept.agreement[0] == pytest.approx(reported.agreement or np.nan, nan_ok=True)
