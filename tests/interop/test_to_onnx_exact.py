"""What a default session of ONNX Runtime would get wrong, had the file not seen to it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import jqnn
from jqnn.interop import from_onnx
from jqnn.interop.building import build
from tests.interop.exporting import CONDITIONS, Exported, counting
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


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("mode", ["edge", "wrap", "symmetric"])
def test_padding_before_a_convolution(mode, tmp_path):
    def model(x):
        return conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0)), mode), 0, 5, padding="VALID")

    x = normal(0, 4, 10, 6)
    exported = Exported(jqnn.quantize_model(model, [x], "w8a8"), tmp_path)
    assert exported(x)[0].shape == (4, 10, 5)
    exported.assert_identical(x)


def test_a_layer_on_what_is_left_of_a_strided_length(tmp_path):
    x = normal(0, 4, 9, 4)
    qmodel = jqnn.quantize_model(
        lambda x: dense(x[:, ::2][:, ::2][:, 1:], 0, 3), [x], "w8a8", shapes="b, t, 4"
    )
    Exported(qmodel, tmp_path).assert_identical(x[:3, :7])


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


@pytest.mark.thorough
@pytest.mark.parametrize("fuse_as", [None, "onnx-qdq"])
def test_the_optimizer_drops_no_rounding_and_adds_none(fuse_as, tmp_path):
    def rounded(x, *grid):
        return jqnn.dequantize(jqnn.quantize(x, jqnn.QParams(*grid)))

    def model(x):
        coarse = rounded(x, 0.3)
        return [
            *(rounded(y, 0.07) for y in (coarse, coarse + 0.0, coarse[:, 1:], coarse.mT - 0.0)),
            *(rounded(layer(coarse + 0.0, 0, 4), 0.07) for layer in (conv, dense)),
            rounded(jax.nn.softmax(coarse), 0.3),
            rounded(jnp.where(x > 0, coarse, rounded(-x, 0.2)), 0.07),
            x @ rounded(normal(1, 16, 32), 0.03),
        ]

    x = normal(0, 3, 5, 16)
    Exported(build(model, (x,), metadata={}, fuse_as=fuse_as), tmp_path).assert_close(x)


SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 5, -9, 20, -20, -80, 1e-20])


def assert_same_on_all_pairs(function, values, folder):
    pairs = tuple(np.meshgrid(values, values))
    for found, expected in Exported(build(function, pairs, metadata={}), folder).pairs(*pairs):
        if found.dtype.kind == "f":
            tiny = np.finfo(np.float32).tiny  # XLA takes what is less for 0
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=tiny, strict=True)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.thorough
def test_nan_and_infinity_in_maxima_and_sorts(tmp_path):
    def model(x, y):
        finders = (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort, jax.nn.softmax)
        stacks = {axis: jnp.stack([x, y, y], axis) for axis in (0, 2)}
        return [
            *(f(stack, axis) for f in finders for axis, stack in stacks.items()),
            *lax.top_k(stacks[2], 2),
            *(jqnn.ops.top_k(stacks[2], 2, largest=side)[1] for side in (True, False)),
            *(x.at[np.arange(len(x))[::-1]].max(y), x.at[np.arange(len(x))[::-1]].min(y)),
            lax.reduce_window(stacks[2], -np.inf, lax.max, (1, 1, 2), (1, 1, 1), "SAME"),
            lax.reduce_window(stacks[0], np.inf, lax.min, (2, 1, 1), (1, 1, 1), "VALID"),
            *(jnp.maximum(x, y), jax.nn.relu(x), jax.nn.relu6(x), jnp.arctan2(x, y)),
        ]

    assert_same_on_all_pairs(model, SPECIAL, tmp_path)


def test_the_tails_of_functions_keep_their_digits(tmp_path):
    x = np.linspace(-9, 9, 1001, dtype="f4")
    model = build(lambda x: (lax.erfc(x), lax.logistic(9 * x)), (x,), metadata={})
    erfc, logistic = Exported(model, tmp_path)(x)
    np.testing.assert_allclose(erfc, list(map(math.erfc, x)), rtol=1e-5)
    np.testing.assert_allclose(logistic, 1 / (1 + np.exp(-np.float64(9 * x))), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_integers_wrap_divide_and_index_as_in_jax(dtype, tmp_path):
    def model(x, y):
        stack, table = jnp.stack([x, y, y]), y[:, 0]
        return [
            *(stack.sum(0), stack.prod(0), lax.div(x, y), lax.rem(x, y), table[x]),
            *(jnp.take(table, x, mode=mode) for mode in ("clip", "fill")),
            jax.vmap(lambda i: lax.dynamic_slice(table, (i,), (2,)))(x[0]),
        ]

    values = np.int32([0, 1, 3, 100, -1, -7, 2**31 - 1, -(2**31)]).astype(dtype)
    assert_same_on_all_pairs(model, values, tmp_path)


def test_a_run_past_a_constraint_fails(tmp_path):
    def model(x):
        return dense(x[:, :8].mean(1), 0, 3)

    options = {"shapes": "b, t, 4", "constraints": ["t <= 8"]}
    qmodel = jqnn.quantize_model(model, [normal(0, 4, 6, 4)], "w8a8", **options)
    exported, x = Exported(qmodel, tmp_path), normal(1, 2, 12, 4)
    exported.assert_identical(x[:, :8])
    with pytest.raises(InvalidArgument, match="the model needs t <= 8"):
        exported(x)
    np.testing.assert_array_equal(from_onnx(exported.path)(x[:, :5]), qmodel(x[:, :5]))


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_run_fails_just_where_a_condition_does_not_hold(condition, tmp_path):
    exported = Exported(counting(condition), tmp_path)
    for b, t in itertools.product((1, 2, 3), range(1, 6)):
        if CONDITIONS[condition](b, t):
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
