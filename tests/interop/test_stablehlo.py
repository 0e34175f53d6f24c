import collections
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn.graph.dims import for_jax
from jqnn.interop import to_stablehlo
from jqnn.interop.building import build
from tests import models
from tests.interop.exporting import CONDITIONS, counting
from tests.models import normal, weight

WITHOUT_JQNN = """
import sys
import jax, numpy as np
exported = jax.export.deserialize(bytearray(open("model.jaxexport", "rb").read()))
for batch in (1, 5):
    np.save(f"y{batch}.npy", exported.call(np.load("x.npy")[:batch]))
assert "jqnn" not in sys.modules
"""


@pytest.mark.thorough
def test_a_process_without_jqnn_gets_identical_results(tmp_path):
    x = normal(0, 8, 8, 8, 3)
    qmodel = jqnn.quantize_model(models.nnx_net(), [x], "w8a8")
    exported = to_stablehlo(qmodel, tmp_path / "model.jaxexport")
    assert exported.platforms == ("cpu", "cuda", "tpu")
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", WITHOUT_JQNN], cwd=tmp_path, check=True)
    for batch in (1, 5):
        np.testing.assert_array_equal(np.load(tmp_path / f"y{batch}.npy"), qmodel(x[:batch]))


@pytest.mark.thorough
def test_open_picture_sizes_keep_their_constraints():
    def model(x):
        layout = ("NHWC", "HWIO", "NHWC")
        for seed in (0, 1):
            kernel = weight(seed, 3, 3, 3, 3)
            x = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout)
        return x

    recipe = {"rules": [{"match": ":first", "skip": True}]}
    options = {"shapes": "b, h, w, 3", "constraints": ["h <= 16"]}
    qmodel = jqnn.quantize_model(model, [normal(0, 2, 8, 8, 3)], recipe, **options)
    exported, x = to_stablehlo(qmodel, platforms="cpu"), normal(1, 3, 7, 10, 3)
    np.testing.assert_array_equal(exported.call(x), qmodel(x))
    with pytest.raises(ValueError, match="h <= 16"):
        exported.call(normal(0, 1, 17, 8, 3))


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_call_fails_just_where_a_condition_does_not_hold(condition):
    restored = jax.export.deserialize(to_stablehlo(counting(condition)).serialize())
    for b, t in [(1, 2), (2, 3), (2, 5), (3, 4)]:
        if CONDITIONS[condition](b, t):
            np.testing.assert_array_equal(restored.call(normal(0, b, t)), np.arange(b * t))
        else:
            with pytest.raises(ValueError, match="shape") as error:
                restored.call(normal(0, b, t))
            assert for_jax(condition) in f"{error.value} {error.value.__cause__}"


def test_a_call_fails_on_sizes_that_do_not_fit_their_names():
    args = (normal(0, 3, 4), normal(1, 3, 1))
    exported = to_stablehlo(build(lambda x, _: -x, args, ("b, 2*h", "b, 1"), metadata={}))
    for first, second in [((2, 5), (2, 1)), ((2, 6), (1, 1))]:
        with pytest.raises(ValueError, match="do not match the polymorphic shapes"):
            exported.call(normal(0, *first), normal(1, *second))


def test_custom_containers_become_dicts():
    Pair = collections.namedtuple("Pair", ["second", "first"])
    pair = Pair(normal(0, 2), normal(1, 3))
    qmodel = build(lambda p: [Pair(-p.second, p.first * 2), None], (pair,), metadata={})
    found, nothing = jax.export.deserialize(to_stablehlo(qmodel).serialize()).call(pair._asdict())
    np.testing.assert_equal(jax.device_get(found), qmodel(pair)[0]._asdict())
    assert nothing is None


def test_bad_arguments_are_named():
    qmodel = build(lambda x: -x, (normal(0, 2),), metadata={})
    with pytest.raises(ValueError, match="platforms='gpu' is not one of"):
        to_stablehlo(qmodel, platforms=["gpu"])
    with pytest.raises(TypeError, match="qmodel must be a QModel"):
        to_stablehlo(models.mlp)
