"""The default recipe, which measures its result and repairs it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import scipy.linalg

import jqnn
from tests.models import normal, weight
from tests.ptq.patterns import PATTERNS, A, B, mlp, plain

UNREPAIRED = {"check": False, "repair": "none"}
FEATURE = PATTERNS["a large feature"]
BATCHES = [plain(seed) for seed in range(8)]
POOR = (
    r"far from float: -?\d+\.\d dB.*Most of the noise comes from 'linear_0'.*Try the recipe 'auto'"
)


def called(model, batch):
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def sqnr(model, qmodel, batch):
    return jqnn.compare(called(model, batch), called(qmodel, batch)).sqnr_db


def assert_same_model(a, b):
    assert jax.tree.all(jax.tree.map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


@pytest.fixture(scope="module")
def repaired():
    return jqnn.quantize_model(FEATURE.model, FEATURE.batches())


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_ruinous_pattern_is_repaired_saved_and_exported(name, tmp_path):
    pattern = PATTERNS[name]
    model, x = pattern.model, pattern.unseen
    qmodel = jqnn.quantize_model(model, pattern.batches())
    summary = qmodel.summary()
    assert sqnr(model, qmodel, x) > 25
    assert summary.sqnr_db == pytest.approx(sqnr(model, qmodel, x), abs=6)
    assert summary.repairs
    assert summary.integer_share > 0.9

    summary.recipe.save(tmp_path / "recipe.yaml")
    again = jqnn.quantize_model(model, pattern.batches(), tmp_path / "recipe.yaml")
    assert_same_model(again, qmodel)

    jqnn.save(qmodel, tmp_path / "m.jqnn")
    loaded = jqnn.load(tmp_path / "m.jqnn")
    assert loaded.summary() == summary
    np.testing.assert_array_equal(called(loaded, x), called(qmodel, x))

    session = onnxruntime.InferenceSession(jqnn.interop.to_onnx(loaded, tmp_path / "m.onnx").path)
    feeds = zip((port.name for port in session.get_inputs()), jax.tree.leaves(x), strict=True)
    assert jqnn.compare(called(qmodel, x), session.run(None, dict(feeds))[0]).sqnr_db > 50


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "a mask"])
def test_a_pattern_is_ruinous_without_repairs(name):
    """No recipe lets a mask set a range."""
    pattern = PATTERNS[name]
    qmodel = jqnn.quantize_model(pattern.model, pattern.batches(), UNREPAIRED)
    assert sqnr(pattern.model, qmodel, pattern.unseen) < 17


def test_a_heavy_tail_is_not_clipped_as_an_outlier():
    batches = [np.exp(2 * plain(seed)) for seed in range(12)]
    qmodel = jqnn.quantize_model(mlp, batches[:8])
    assert min(sqnr(mlp, qmodel, x) for x in batches) > 25


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("rows", [[3, 200], [3, 200, 700, 1500, 2100, 3000, 3900]])
def test_large_rows_that_recur_are_real_data(rows):
    x = normal(0, 4096, 16)
    x[rows] *= np.float32(200) / abs(x[rows]).max(1, keepdims=True)
    batches, others = np.split(x, 16), plain(1)
    qmodel = jqnn.quantize_model(mlp, batches)
    assert min(sqnr(mlp, qmodel, x[rows]), sqnr(mlp, qmodel, others)) > 25
    with pytest.warns(UserWarning, match="far from float"):
        assert sqnr(mlp, jqnn.quantize_model(mlp, batches, "w8a8"), x[rows]) > 25


def test_a_model_that_static_int8_serves_is_that_of_w8a8():
    qmodel = jqnn.quantize_model(mlp, BATCHES)
    assert_same_model(qmodel, jqnn.quantize_model(mlp, BATCHES, "w8a8"))
    summary = qmodel.summary()
    assert (summary.repairs, summary.is_held_out, summary.checked_examples) == ((), True, 64)
    assert summary.sqnr_db == pytest.approx(sqnr(mlp, qmodel, plain(50)), abs=3)


def test_the_summary_gives_the_figure_and_each_repair_with_its_reason(repaired):
    summary = repaired.summary()
    first = summary.repairs[0]
    assert (first.layer, first.remedy) == ("linear_0", "a range for each channel")
    assert "of the noise" in first.reason
    for text in (f"{summary.sqnr_db:.1f} dB, on 64 held-out", first.remedy, first.reason):
        assert text in repr(summary)


def test_it_is_deterministic_and_reads_the_batches_once(repaired):
    again = jqnn.quantize_model(FEATURE.model, iter(FEATURE.batches()))
    assert_same_model(again, repaired)
    assert again.summary() == repaired.summary()


@pytest.mark.parametrize(
    "hidden",
    [
        lambda y, x: y + 1000,
        lambda y, x: jnp.concatenate([y, jnp.full_like(y, -1e9)], -1),
        lambda y, x: (1000 * x, y),
        lambda y, x: y.argmax(-1),
    ],
    ids=["an offset", "a mask", "a larger output", "an index"],
)
@pytest.mark.sampled(quick=1)
def test_damage_is_seen_behind(hidden):
    def model(x):
        return hidden(FEATURE.model(x), x)

    with pytest.warns(UserWarning, match=POOR):
        jqnn.quantize_model(model, FEATURE.batches(), "w8a8")
    assert jqnn.quantize_model(model, FEATURE.batches()).summary().sqnr_db > 25


@pytest.mark.thorough
def test_tokens_from_a_loop_are_judged_by_their_scores():
    table = normal(7, 8, 16)

    def generate(x):
        def step(state):
            at, tokens = state
            best = FEATURE.model(x + jnp.asarray(table)[tokens[:, at]]).argmax(-1)
            return at + 1, tokens.at[:, at + 1].set(best)

        start = 0, jnp.zeros((x.shape[0], 4), jnp.int32)
        return jax.lax.while_loop(lambda s: (s[0] < 3) & (s[1].min() < 7), step, start)[1]

    x = FEATURE.unseen
    shares = [
        np.mean(jqnn.quantize_model(generate, FEATURE.batches(), recipe)(x) == generate(x))
        for recipe in (UNREPAIRED, "auto")
    ]
    assert shares[0] < 0.6 < 0.9 < shares[1]


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("name", ["a mask", "a missing value", "padding"])
def test_a_named_preset_takes_the_repairs_that_keep_its_types(name):
    pattern = PATTERNS[name]
    qmodel = jqnn.quantize_model(pattern.model, pattern.batches(), "w8a8")
    summary = qmodel.summary()
    assert sqnr(pattern.model, qmodel, pattern.unseen) > 35
    assert summary.repairs
    assert {(own.input_dtype, own.weight_dtype) for own in summary.layers} == {("int8", "int8")}


def test_a_named_preset_that_is_poor_warns_and_stays_as_it_is():
    with pytest.warns(UserWarning, match=POOR):
        qmodel = jqnn.quantize_model(FEATURE.model, FEATURE.batches(), "w8a8")
    assert_same_model(qmodel, jqnn.quantize_model(FEATURE.model, FEATURE.batches(), UNREPAIRED))


def test_an_observer_that_the_user_wrote_is_kept():
    pattern, recipe = PATTERNS["a missing value"], {"activations": {"observer": "minmax"}}
    with pytest.warns(UserWarning, match=POOR):
        qmodel = jqnn.quantize_model(mlp, pattern.batches(), {"default": recipe})
    assert sqnr(mlp, qmodel, pattern.unseen) < 5


def test_repairs_go_around_the_settings_that_the_user_wrote():
    pattern, rule = (
        PATTERNS["a time step"],
        {"match": "linear_0", "activations": {"mode": "static"}},
    )
    with pytest.warns(UserWarning, match="No repair that the recipe allows was enough"):
        jqnn.quantize_model(pattern.model, pattern.batches(), {"repair": "all", "rules": [rule]})

    recipe = {"repair": "all", "rules": [{"match": "linear_2", "rescale": "none"}]}
    pattern = PATTERNS["a concatenation"]
    qmodel = jqnn.quantize_model(pattern.model, pattern.batches(), recipe)
    assert qmodel.layers["linear_2"].input_gain is None
    assert sqnr(pattern.model, qmodel, pattern.unseen) > 25


@pytest.mark.parametrize(
    "matrix",
    [scipy.linalg.hadamard(32) / 32**0.5, scipy.linalg.dft(32, "sqrtn").real],
    ids=["Hadamard", "DFT"],
)
def test_a_fixed_matrix_is_not_rounded_to_four_bits(matrix):
    def model(x):
        return x @ matrix.astype(np.float32) @ B

    batches = [normal(0, 32, 32)]
    summary = jqnn.quantize_model(model, batches, "w4").summary()
    assert [own.weight_dtype for own in summary.layers] == ["int8", "int4"]
    assert [(own.layer, own.remedy) for own in summary.repairs] == [("linear_0", "8-bit weights")]
    asked = {"rules": [{"match": "linear_0", "weights": {"dtype": "int4"}}]}
    assert jqnn.quantize_model(model, batches, asked).summary().layers[0].weight_dtype == "int4"


def test_an_orthogonal_parameter_is_no_fixed_matrix():
    params = {"w": np.linalg.qr(weight(0, 32, 32))[0]}
    qmodel = jqnn.quantize_model(
        lambda p, x: x @ p["w"], [normal(0, 8, 32)], "w4", variables=params
    )
    assert qmodel.summary().layers[0].weight_dtype == "int4"


@pytest.mark.thorough
def test_entry_points_get_one_repair_of_the_weight_they_share(tmp_path):
    models = {"scores": FEATURE.model, "best": lambda x: FEATURE.model(x).max(-1)}
    entries = jqnn.quantize_model(models, dict.fromkeys(models, FEATURE.batches()))
    assert entries.nbytes < 1.2 * entries["scores"].nbytes
    jqnn.save(entries, tmp_path / "m.jqnn")
    for name, qmodel in jqnn.load(tmp_path / "m.jqnn").items():
        assert sqnr(models[name], qmodel, FEATURE.unseen) > 25
        assert qmodel.summary().repairs


def test_progress_is_shown_on_request(capsys):
    jqnn.quantize_model(FEATURE.model, FEATURE.batches(), progress=False)
    assert not capsys.readouterr().err
    jqnn.quantize_model(FEATURE.model, FEATURE.batches(), progress=True)
    assert "repairing 1 layer" in capsys.readouterr().err
    with pytest.raises(TypeError, match="progress must be True, False or None, got 'yes'"):
        jqnn.quantize_model(mlp, BATCHES, progress="yes")


def test_the_examples_that_it_keeps_are_bounded():
    def held():
        found = (x for own in gc.get_objects() if type(own) is list for x in own)
        return sum(isinstance(x, np.ndarray) and x.shape[1:] == (len(A),) for x in found)

    counts = []

    def batches():
        for seed in range(121):
            if seed in (60, 120):
                counts.append(held())
            yield plain(seed)

    jqnn.quantize_model(mlp, batches())
    assert 0 < counts[1] <= counts[0]


def test_a_table_of_rotary_angles_is_no_weight_to_warn_of():
    angles = np.arange(512)[:, None] * 0.9 ** np.arange(16)[None]
    waves = np.float32(np.concatenate([np.sin(angles), np.cos(angles)], -1))[:, None]

    def model(x, positions):
        sin, cos = jnp.split(jnp.asarray(waves)[positions][:, 0], 2, -1)
        return mlp(x * cos + x[:, ::-1] * sin)

    qmodel = jqnn.quantize_model(model, [(plain(0), np.arange(32))], "w8")
    assert list(qmodel.layers) == ["linear_0", "linear_1"]
