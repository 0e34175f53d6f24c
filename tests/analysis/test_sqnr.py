"""The SQNR and agreement of reports, sweeps and the command."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.cli.measuring import evaluate
from jqnn.frontend.models import traceable
from tests.models import normal, unchecked

A, B, X = normal(0, 16, 32) / 4, normal(1, 32, 4) / 4, normal(2, 64, 16)
EXACT = normal(3, 64, 12)
FOUND = EXACT + normal(4, 64, 12) / 100


def mlp(x):
    return jax.nn.relu(x @ A) @ B


def db(exact, found):
    exact, found = np.asarray(exact, float), np.asarray(found, float)
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - found).sum())


def measured(*batches):
    """The `Fidelity` of batches, each a pair of lists of outputs."""
    from jqnn.calibration.fidelity import Fidelity, output_sums

    fidelity = Fidelity()
    for batch in batches:
        fidelity.add(output_sums(*jax.tree.map(jnp.asarray, batch)))
    return fidelity


def figure(exact, found):
    return measured(([exact], [found])).sqnr_db


@pytest.mark.thorough
def test_a_masked_output_gives_the_figure_of_the_real_ones():
    def model(x):
        return mlp(x) + np.float32([[0, 0, 0, -1e9]])

    swept = jqnn.sweep(model, [X], over={"weights.bits": [2, 8]})
    for recipe, found in zip(swept.recipes, swept.sqnr_db, strict=True):
        qmodel = jqnn.quantize_model(model, [X], unchecked(recipe))
        expected = db(model(X)[:, :3], qmodel(X)[:, :3])
        assert found == pytest.approx(expected, abs=0.01)
    report = jqnn.report(model, qmodel, [X])
    last = max(report.layers, key=lambda layer: layer.index)
    assert [report.sqnr_db, last.sqnr_accumulated_db] == pytest.approx([expected] * 2, abs=0.01)
    assert expected < last.sqnr_alone_db < expected + 10
    command = evaluate(traceable(model, None), qmodel, [(X[:40],), (X[40:],)], 40)
    assert command.sqnr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.thorough
def test_sensitivity_and_search_see_the_scores_beside_the_boxes():
    weights = {"boxes": 300 * normal(5, 16, 16), "scores": normal(6, 16, 16) / 4}

    def model(weights, x):
        return x @ weights["boxes"], x @ weights["scores"]

    swept = jqnn.sensitivity(model, [X], variables=weights)
    assert (swept.sqnr_db < 30).all()
    even = jqnn.quantize_model(model, [X], {"default": {"weights": {"bits": 5}}}, variables=weights)
    recipe = jqnn.search_recipe(
        model, [X], max_bytes=even.packed_nbytes, bits=[2, 5, 8], variables=weights
    )
    found = jqnn.quantize_model(model, [X], recipe, variables=weights)(X)
    assert min(map(db, model(weights, X), found)) > 25


PLACES = {
    "by example": normal(5, 64, 12) > 0,
    "nearly all": normal(5, 64, 12) > -1.5,
    "whole rows": np.broadcast_to(normal(5, 64, 1) > 0, (64, 12)),
    "causal": np.tile(np.triu(np.ones((8, 12), bool), 1), (8, 1)),
}


@pytest.mark.sampled(quick=16, thorough=3)
@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("level", [-100, -1e4, -1e9, -1e30, np.finfo("f").min, -np.inf, 1e9])
def test_masks_are_left_out(places, level):
    masked = PLACES[places]
    mask = np.where(masked, np.float32(level), np.float32(0))
    expected = db(EXACT[~masked], FOUND[~masked])
    assert figure(EXACT + mask, FOUND + mask) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("offset", "level"),
    [
        (0, -50),
        (0, 1000),
        (-110, -1e3),
        (0, -1e9 * np.linspace(0.5, 2, 64)[:, None]),
        (0, -1e9 * np.random.default_rng(0).integers(1, 9, (64, 12))),
    ],
)
def test_masks_of_any_level_do_not_flatter(offset, level):
    masked = PLACES["by example"]
    exact, found = (np.float32(np.where(masked, level, y + offset)) for y in (EXACT, FOUND))
    assert figure(exact, found) == pytest.approx(db(EXACT[~masked], FOUND[~masked]), abs=0.5)


def test_masks_that_add_up_or_fill_a_batch():
    first, second = PLACES["by example"], PLACES["causal"]
    mask = np.float32(-1e9) * first + np.float32(-1e9) * second
    mask[0, 0], mask[1, 1] = -1e4, -np.inf
    padding = [np.full((1, 12), -1e9, "f")]
    found = measured(([EXACT + mask], [FOUND + mask]), (padding, padding))
    assert found.sqnr_db == pytest.approx(db(EXACT[mask == 0], FOUND[mask == 0]), abs=0.01)


@pytest.mark.parametrize("level", [-1e4, -np.inf])
def test_a_mask_that_is_lost_or_added_is_noise(level):
    mask = np.where(PLACES["by example"], np.float32(level), np.float32(0))
    fewer = mask.copy()
    fewer[tuple(np.argwhere(mask)[0])] = 0
    assert figure(EXACT + mask, FOUND + fewer) < 0
    assert figure(EXACT + fewer, FOUND + mask) < 0


OFFSETS = {
    "common": np.float32(1000),
    "negative": np.float32(-1e4),
    "small": np.float32(20),
    "rows": 50 * normal(5, 64, 1) - 100,
    "columns": 300 * normal(5, 1, 12),
    "one column": np.float32(1000) * np.eye(12, dtype="f")[:1],
    "rows and columns": 500 * normal(5, 64, 1) + 300 * normal(6, 1, 12),
}


@pytest.mark.parametrize("offset", OFFSETS)
def test_large_offsets_are_no_signal(offset):
    exact, found = EXACT + OFFSETS[offset], FOUND + OFFSETS[offset]
    assert figure(exact, found) == pytest.approx(db(EXACT, FOUND), abs=0.5)
    singly = measured(*(([a[None]], [b[None]]) for a, b in zip(exact, found, strict=True)))
    assert singly.sqnr_db == pytest.approx(figure(exact, found), abs=0.01)


@pytest.mark.thorough
def test_offsets_under_a_mask_and_in_one_example():
    masked = PLACES["by example"]
    exact, found = (np.where(masked, -1e9, y + OFFSETS["rows"]) for y in (EXACT, FOUND))
    assert figure(exact, found) == pytest.approx(db(EXACT[~masked], FOUND[~masked]), abs=1)
    for shape in ((1, -1), (-1,)):
        exact, found = EXACT.reshape(shape) + 1000, FOUND.reshape(shape) + 1000
        assert figure(exact, found) == pytest.approx(db(EXACT, FOUND), abs=0.5)


def test_an_error_in_the_offset_is_noise():
    assert figure(EXACT + 1000, EXACT + 1001) == pytest.approx(0, abs=0.5)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("layout", ["outputs", "columns", "channels first"])
@pytest.mark.parametrize("damaged", ["boxes", "scores"])
def test_boxes_and_scores_are_measured_apart(layout, damaged):
    def parts(y, noise=0):
        boxes = 320 + 100 * (y[:, :4] + noise * (damaged == "boxes") * normal(5, 64, 4))
        return [boxes, 0.5 + (y[:, 4:] + noise * (damaged == "scores") * normal(5, 64, 8)) / 8]

    exact, found = parts(EXACT), parts(FOUND, 0.3)
    if layout != "outputs":
        exact, found = ([np.concatenate(y, 1)] for y in (exact, found))
    if layout == "channels first":
        exact, found = ([y.reshape(4, 16, 12).swapaxes(1, 2)] for (y,) in (exact, found))
    # The noise is 10 dB under the variation, and a little of the offset still counts.
    assert 9 < measured((exact, found)).sqnr_db < 16


def _softmax(y):
    return np.asarray(jax.nn.softmax(y * 2 + np.arange(12, dtype="f")[None] % 4 * -2))


@pytest.mark.sampled(quick=1, thorough=4)
@pytest.mark.parametrize(
    "shaped",
    [
        lambda y: y,
        lambda y: y[:1],
        lambda y: y[:2],
        lambda y: y[0, 0],
        lambda y: y + 1,
        lambda y: y * 1e5,
        lambda y: np.tile(y[:1], (64, 1)),
        lambda y: np.tile(y[:, :1], (1, 12)),
        lambda y: np.maximum(y - np.linspace(0, 3, 12, dtype="f"), 0),
        lambda y: y.reshape(4, 16, 12),
        lambda y: y.reshape(4, 8, 8, 3).mean(-1, keepdims=True) + y.reshape(4, 8, 8, 3) / 20,
        lambda y: y[:, :6] + 1j * y[:, 6:],
        _softmax,
    ],
)
def test_ordinary_outputs_get_the_plain_figure(shaped):
    exact, found = shaped(EXACT), shaped(FOUND)
    expected = db(*(np.stack([y.real, y.imag]) for y in (exact, found)))
    assert figure(exact, found) == pytest.approx(expected, abs=0.01)


@pytest.mark.thorough
def test_lengths_may_vary():
    found = measured(([EXACT[:, :5]], [FOUND[:, :5]]), ([EXACT[:, 5:]], [FOUND[:, 5:]]))
    assert found.sqnr_db == pytest.approx(db(EXACT, FOUND), abs=0.01)


@pytest.mark.parametrize("column", [0, 1])
def test_nan_is_no_agreement_and_no_good_figure(column):
    exact = EXACT + np.float32([[20, -1e9, *[0] * 10]])
    found = exact.copy()
    found[:16, column] = np.nan
    fidelity = measured(([exact], [found]))
    assert (fidelity.sqnr_db, fidelity.agreement) == (-np.inf, 0.75)
    with pytest.raises(ValueError, match="the float model returns NaN"):
        measured(([found], [exact]))


def test_padding_makes_no_choices():
    padded = PLACES["whole rows"]
    exact, found = (np.where(padded, -1e9, y) for y in (EXACT, -EXACT))
    assert measured(([exact], [found])).agreement == 0
