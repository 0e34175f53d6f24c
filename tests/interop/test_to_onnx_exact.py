"""What a default session of ONNX Runtime would get wrong, had the file not seen to it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import jqnn
from jqnn.graph.dims import Dim
from jqnn.graph.qmodel import QModel, parts
from jqnn.interop import from_onnx
from jqnn.interop.building import build
from tests.interop.exporting import Exported
from tests.interop.test_to_onnx import conv, dense
from tests.models import normal


@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-dynamic"])
def test_no_sum_saturates_without_vnni(recipe, rng, tmp_path):
    w, x = rng.uniform(-1, 1, (64, 10)).astype("f4"), rng.random((64, 64), "f4")
    exported = Exported(jqnn.quantize_model(lambda x: x @ w, [x], recipe), tmp_path)
    assert (exported.saturating, exported.float_layer_count) == ([], 0)
    (exported.assert_identical if recipe == "w8a8" else exported.assert_close)(x)


def test_weights_too_small_to_saturate_stay_signed(rng, tmp_path):
    w, x = np.sign(normal(0, 64, 10)), rng.random((64, 64), "f4")
    qmodel = jqnn.quantize_model(lambda x: x @ w, [x], {"default": {"weights": {"bits": 7}}})
    exported = Exported(qmodel, tmp_path)
    exported.assert_identical(np.ones_like(x))
    (codes,) = (each for each in exported.file.graph.initializer if len(each.dims) == 2)
    assert (codes.data_type, exported.saturating) == (codes.INT8, [])


@pytest.mark.parametrize("mode", ["edge", "wrap", "symmetric"])
def test_padding_before_a_convolution(mode, tmp_path):
    def model(x):
        return conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0)), mode), 0, 5, padding="VALID")

    x = normal(0, 4, 10, 6)
    exported = Exported(jqnn.quantize_model(model, [x]), tmp_path)
    assert exported(x)[0].shape == (4, 10, 5)
    exported.assert_identical(x)


def test_tensors_without_elements(tmp_path):
    def model(x):
        none, rest = x[:, :, :0], x[:, 1:]  # the second is empty at a length of 1
        return [
            *(jnp.broadcast_to(x[:, :, :1], none.shape), x[:, :, :1] + np.zeros((1, 1, 0), "f4")),
            *(jnp.tile(x, (1, 1, 0)), jnp.pad(none, 1, constant_values=2), none.sum(2)),
            *(none.prod(2), none.mean(2), none.max(2, initial=-3), (none > 0).all(2)),
            *(none @ none.mT, jnp.concatenate([none, x, none], 2), x.at[:, :, 3:3].add(1)),
            *(x[:, :, np.zeros(0, int)], jnp.sort(none), rest.sum(1), rest.mean(1), rest.mT @ rest),
            rest.reshape(*rest.shape[:2], 2, 2),
            rest.transpose(1, 0, 2).reshape(rest.shape[1], 4 * x.shape[0]),
            *(jnp.concatenate([rest, x], 1), jnp.pad(rest, 1), (rest > 0).all(1), rest.cumsum(1)),
        ]

    exported = Exported(build(model, (normal(0, 2, 3, 4),), ("b, t, 4",), metadata={}), tmp_path)
    for length in (1, 3):
        exported.assert_close(normal(1, 2, length, 4))


def test_a_run_past_a_constraint_fails(tmp_path):
    def model(x):
        return dense(x[:, :8].mean(1), 0, 3)

    options = {"shapes": "b, t, 4", "constraints": ["t <= 8"]}
    qmodel = jqnn.quantize_model(model, [normal(0, 4, 6, 4)], **options)
    exported, x = Exported(qmodel, tmp_path), normal(1, 2, 12, 4)
    exported.assert_identical(x[:, :8])
    with pytest.raises(InvalidArgument, match="the model needs t <= 8"):
        exported(x)
    np.testing.assert_array_equal(from_onnx(exported.path)(x[:, :5]), qmodel(x[:, :5]))


def with_condition(qmodel, condition):
    program, constants = parts(qmodel)
    signature = dataclasses.replace(program.signature, constraints=(Dim(condition),))
    return QModel(dataclasses.replace(program, signature=signature), constants)


CONDITIONS = ["t >= 3", "t <= 2*b", "mod(t, 2) == 0", "b*t >= 6", "t == b + 1"]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_run_fails_just_where_a_condition_does_not_hold(condition, tmp_path):
    # The result depends on the sizes alone.
    qmodel = build(lambda x: jnp.arange(x.size), (normal(0, 3, 4),), ("b, t",), metadata={})
    exported = Exported(with_condition(qmodel, condition), tmp_path)
    for b, t in [(b, t) for b in (1, 2, 3) for t in range(1, 6)]:
        if eval(condition, {"b": b, "t": t, "mod": np.mod}):
            np.testing.assert_array_equal(exported(normal(0, b, t))[0], np.arange(b * t))
        else:
            with pytest.raises(InvalidArgument, match="the model needs"):
                exported(normal(0, b, t))


def test_a_run_fails_on_sizes_that_do_not_fit_their_names(tmp_path):
    def model(x, y):
        return x[:, : x.shape[1] // 2] * y

    args = (normal(0, 3, 4), normal(1, 3, 1))
    exported = Exported(build(model, args, ("b, 2*h", "b, 1"), metadata={}), tmp_path)
    exported.assert_identical(normal(0, 2, 6), normal(1, 2, 1))
    with pytest.raises(InvalidArgument, match=r"needs axis 1 of input_0 to be 2\*h"):
        exported(normal(0, 2, 5), normal(1, 2, 1))
    with pytest.raises(InvalidArgument, match="needs axis 0 of input_1 to be b"):
        exported(normal(0, 2, 6), normal(1, 1, 1))
