"""Quantized trees in jqnn's files, in Orbax's and in Flax's."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jqnn
from jqnn.core.formats import FORMATS
from jqnn.interop.loading import open_any
from tests.params.common import is_codes

thorough = pytest.mark.thorough
EVERY = [name for name, format in FORMATS.items() if format.bits <= 16]


def tree_of(rng, names):
    params = {"kernel": rng.normal(size=(2, 40, 7)), "bias": jnp.ones((2, 7), jnp.bfloat16)}
    rules = [{"dtype": name, "block_size": 32} for name in names] + [{"bits": 5}]
    return {
        "layers": [jqnn.quantize_params(params, {"default": {"weights": own}}) for own in rules],
        "step": jnp.int32(3),
    }


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def through_jqnn(tree, path):
    jqnn.save(tree, path)
    return jqnn.load(path)


def through_flax(tree, _):
    return serialization.from_bytes(
        jax.tree.map(jnp.zeros_like, tree), serialization.to_bytes(tree)
    )


def through_orbax(tree, path):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, jax.eval_shape(lambda: tree))


@pytest.mark.parametrize(
    ("through", "names"),
    [
        (through_jqnn, ["nf4"]),
        (through_flax, ["nf4"]),
        pytest.param(through_orbax, ["nf4"], marks=thorough),
        *(
            pytest.param(through, EVERY, marks=pytest.mark.exhaustive)
            for through in (through_jqnn, through_flax, through_orbax)
        ),
    ],
)
def test_a_tree_comes_back_as_it_was(rng, tmp_path, through, names):
    tree = tree_of(rng, names)
    assert_same(through(tree, tmp_path / "tree"), tree)


def test_other_leaves_and_containers(tmp_path):
    q = jqnn.QTensor([1, 2], jqnn.QParams(0.5))
    tree = {"q": (q, None, q.qparams), "n": {2: [1, 2.5, float("inf"), True, "a"]}, "x": np.ones(2)}
    assert_same(through_jqnn(tree, tmp_path / "tree"), tree)
    assert_same(through_jqnn(q, tmp_path / "tree"), q)


@thorough
@pytest.mark.parametrize(
    "build",
    [
        lambda: eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0)),
        lambda: nnx.Sequential(
            nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        ),
    ],
)
def test_a_module_loads_into_the_shapes_of_its_floats(tmp_path, build):
    model, x = jqnn.quantize_params(build(), "nf4"), jnp.arange(8.0)
    jqnn.save(model, tmp_path / "model")
    loaded = jqnn.load(tmp_path / "model", like=eqx.filter_eval_shape(build))
    assert any(map(is_codes, jax.tree.leaves(loaded, is_codes)))
    np.testing.assert_array_equal(jqnn.lift(loaded)(x), jqnn.lift(model)(x))
    assert isinstance(jqnn.load(tmp_path / "model"), dict)


def test_what_does_not_fit_is_named(tmp_path):
    floats, path = {"w": np.ones((4, 4))}, tmp_path / "tree.jqnn"
    jqnn.save(tree := jqnn.quantize_params(floats, "w8"), path)
    for like, message in [
        ({"v": floats["w"]}, "no place for its leaf 'w'"),
        (floats | {"v": 1}, "the leaf 'v', which the file lacks"),
        ({"w": np.ones((4, 2))}, r"shape \(4, 4\), but like has \(4, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            jqnn.load(path, like=like)
    with pytest.raises(ValueError, match="holds a tree of parameters"):
        open_any(path)
    with pytest.raises(TypeError, match="a QModel or a tree with QTensors"):
        jqnn.save(floats, path)
    with pytest.raises(TypeError, match="cannot hold the leaf 'v'"):
        jqnn.save(tree | {"v": object()}, path)
    with pytest.raises(ValueError, match="metadata= is for models"):
        jqnn.save(tree, path, metadata={"a": "b"})
    with pytest.raises(ValueError, match="not quantized as its target is"):
        serialization.from_bytes(jqnn.quantize_params(floats, "nf4"), serialization.to_bytes(tree))


@pytest.mark.exhaustive
def test_flax_may_be_imported_later():
    code = (
        "import jqnn, numpy; tree = jqnn.quantize_params(numpy.ones((4, 4)));"
        "import flax.serialization as s; print(s.from_bytes(tree, s.to_bytes(tree)).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(4, 4)\n"
