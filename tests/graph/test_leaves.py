"""A model's leaves are its parameters, and whatever is derived from them follows them."""

import jax
import numpy as np
import pytest

import jqnn
from tests.models import normal, weight

X = normal(0, 32, 16)
PARAMS = {"first": weight(1, 16, 24), "second": weight(2, 24, 8)}


def model(p, x):
    return jax.nn.relu(x @ p["first"]) @ p["second"]


def doubled(tree, path):
    paths = [jax.tree_util.keystr(own) for own, _ in jax.tree.leaves_with_path(tree)]
    assert paths.count(path) == 1
    return jax.tree.map_with_path(
        lambda own, x: 2 * x if jax.tree_util.keystr(own) == path else x, tree
    )


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_doubling_a_scale_doubles_the_product(mode, tmp_path):
    recipe = {"default": {"correct_bias": False, "activations": {"mode": mode}}}
    qmodel = jqnn.quantize_model(model, [X], recipe, variables=PARAMS)
    before = qmodel(X)
    changed = doubled(qmodel, "['second']['weight'].qparams.scale")
    jqnn.save(changed, tmp_path / "model")
    for each in (changed(X), jqnn.load(tmp_path / "model")(X), jax.jit(lambda m: m(X))(changed)):
        np.testing.assert_array_equal(each, 2 * before)


@pytest.mark.thorough
def test_any_change_gives_what_its_saved_copy_gives(tmp_path):
    qmodel = jqnn.quantize_model(model, [X], "w8a8", variables=PARAMS)
    names = {(a.key, b.key) for (a, b, *_), _ in jax.tree.leaves_with_path(qmodel)}
    assert names == {
        *(("first", part) for part in ("input", "weight", "bias", "output")),
        *(("second", part) for part in ("weight", "bias")),
    }
    changed = jax.tree.map(
        lambda x: x // 2 if x.dtype == np.int8 else x * x.dtype.type(1.5), qmodel
    )
    jqnn.save(changed, tmp_path / "model")
    assert not np.allclose(changed(X), qmodel(X), atol=0.1)
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(X), changed(X))


def test_leaves_that_change_in_place_are_read_anew():
    held = jax.tree.map(np.array, jqnn.quantize_model(model, [X], "w8a8", variables=PARAMS))
    before = held(X).block_until_ready()  # it may still be reading those arrays
    held.layers["second"].weight.qparams.scale[...] *= 2
    held.layers["second"].bias.qparams.scale[...] *= 2
    np.testing.assert_array_equal(held(X), 2 * before)


def test_a_shared_weight_is_one_leaf_of_the_entry_points():
    models = {"whole": model, "end": lambda p, h: h @ p["second"]}
    batches = {"whole": [X], "end": [h := normal(3, 4, 24)]}
    entries = jqnn.quantize_model(models, batches, "w8", variables=PARAMS)
    changed = doubled(entries, "['whole']['second']['weight'].qparams.scale")
    np.testing.assert_array_equal(changed["end"](h), 2 * entries["end"](h))
