import collections
import json
import subprocess
import sys
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jqnn
from jqnn.graph import trees
from tests import models
from tests.graph import exchange
from tests.graph.editing import edit_description

ROWS = models.normal(0, 8, 16)


@pytest.fixture(scope="module")
def qmodel():
    return jqnn.quantize_model(models.mlp, [ROWS], "w8a8")


@pytest.fixture
def saved(qmodel, tmp_path):
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    return tmp_path / "m.jqnn"


def round_trip(model, args, folder):
    qmodel = jqnn.quantize_model(model, [args], "w8a8")
    jqnn.save(qmodel, folder / "m.jqnn")
    return qmodel, jqnn.load(folder / "m.jqnn")


@pytest.mark.thorough
def test_a_new_process_gives_identical_outputs_without_the_models_code(tmp_path):
    exchange.save(tmp_path)
    command = [sys.executable, "-m", "tests.graph.exchange", "check", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@pytest.mark.sampled(quick=1)
def test_a_loaded_model_is_the_same_pytree(both_widths, qmodel, saved):
    loaded = jqnn.load(saved)
    assert jax.tree.structure(loaded) == jax.tree.structure(qmodel)
    assert loaded.summary() == qmodel.summary()
    np.testing.assert_array_equal(loaded(ROWS), qmodel(ROWS))


def test_metadata_survives_saving_again(qmodel, saved):
    jqnn.save(qmodel, saved, metadata={"classes": "é"})
    jqnn.save(jqnn.load(saved), saved)
    assert jqnn.load(saved).metadata == {"classes": "é"}


def test_bfloat16_constants(tmp_path):
    def model(x):
        return jax.nn.softmax(
            models.mlp(x).astype(jnp.bfloat16) * jnp.arange(4, dtype=jnp.bfloat16)[None]
        )

    qmodel, loaded = round_trip(model, ROWS, tmp_path)
    np.testing.assert_array_equal(loaded(ROWS), qmodel(ROWS))


def test_containers(tmp_path):
    Pair = collections.namedtuple("Pair", ["z", "a"])

    @flax.struct.dataclass
    class Record:
        z: jax.Array
        a: jax.Array

    def model(x):
        return Pair(Record(models.mlp(x.z), x.a), {2: x.a + 1, 1: None})

    x = Record(ROWS, ROWS[:, 0])
    with pytest.warns(UserWarning, match="cannot hold the class Record"):
        qmodel, loaded = round_trip(model, x, tmp_path)
    found = loaded(x)
    np.testing.assert_array_equal(found.z["z"], qmodel(x).z.z)
    np.testing.assert_array_equal(found.z["a"], x.a)
    np.testing.assert_array_equal(found.a[2], x.a + 1)


def test_an_unknown_primitive_runs_but_is_refused_by_name(saved):
    def model(x):
        return jax.lax.reduce(models.mlp(x), np.float32(0), lambda a, b: jnp.hypot(a, b), (1,))

    with pytest.warns(UserWarning, match="jqnn.save will refuse"):
        before, qmodel = saved.read_bytes(), jqnn.quantize_model(model, [ROWS], "w8a8")
    assert jqnn.compare(model(ROWS[:3]), qmodel(ROWS[:3])).sqnr_db > 30
    with pytest.raises(ValueError, match="cannot save a model that uses 'reduce'"):
        jqnn.save(qmodel, saved)
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: b"", "not a jqnn model"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        (lambda data: data.replace(b"linear_0", b"linear_7"), "does not match its checksum"),
        (lambda data: data.replace(b'version":"1"', b'version":"9"'), "version '9'.*Upgrade"),
        (lambda data: safetensors.numpy.save({"w": ROWS}), "not a model that jqnn saved"),
    ],
)
def test_damaged_files(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jqnn.load(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model["graph"]["nodes"][0].update(op="exec"), "the op 'exec'"),
        (lambda model: model["inputs"][0].update(shape=["batch", 15]), "cannot load"),
        (lambda model: model["inputs"][0].update(shape=["exit()", 16]), "not an expression"),
        (lambda model: model["constants"].popitem(), "has no place for its tensor"),
        (lambda model: model["constants"].update({99: {"has_values": True}}), "'99/values'"),
        (lambda model: model["graph"]["nodes"].reverse(), "before that is defined"),
        (lambda model: model["graph"]["nodes"].pop(0), "which nothing defines"),
        (lambda model: model["graph"]["nodes"].append(model["graph"]["nodes"][0]), "twice"),
        (lambda model: model.update(results=-1), "results do not name each of 1 arrays once"),
        (lambda model: model["example"].update(batch=2**50), "elements in a tensor"),
    ],
)
def test_a_description_that_does_not_fit(saved, edit, message):
    edit_description(saved, edit)
    with pytest.raises(ValueError, match=message):
        jqnn.load(saved)


def test_missing_paths(qmodel, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jqnn' does not exist"):
        jqnn.load(tmp_path / "gone.jqnn")
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        jqnn.save(qmodel, tmp_path / "gone" / "m.jqnn")


def test_qtensors_stay_qtensors_in_a_file():
    q = jqnn.QTensor([[1, 2]], jqnn.QParams([0.5, 2.0], 3, "uint8", axis=1, narrow=True))
    structure = jax.tree.structure({"q": q})
    text = json.dumps(trees.encode(trees.skeleton(structure)))
    assert jax.tree.structure(trees.decode(json.loads(text))) == structure
    assert not trees.custom_types(structure)
