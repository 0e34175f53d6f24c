import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor


def test_leaves_share_one_shape(both_widths):
    qparams = QParams([1, 2], 3, "uint8", axis=0, bits=4)
    leaves = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(qparams)]
    assert leaves == [((2,), np.float32), ((2,), np.uint8), ((2,), np.int32)]


def test_scalar_parameters_ignore_the_axis():
    assert QParams(1.0, axis=5).axis is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": 0.0}, r"scale must be positive.*got 0\.0"),
        ({"scale": -1.0}, r"scale .*got -1\.0"),
        ({"scale": 1e-40}, "scale .*subnormal.*got 1e-40"),
        ({"scale": 1e39}, r"scale .*got 1e\+39"),
        ({"scale": [1.0, np.nan], "axis": 0}, "scale .*got nan at index 1"),
        ({"zero_point": 128}, r"zero_point must be from -128 to 127 \(int8\), got 128"),
        ({"zero_point": -1, "dtype": "uint8"}, "zero_point .*got -1"),
        ({"zero_point": 8, "bits": 4}, "zero_point must be from -8 to 7"),
        ({"bits": 9}, "bits .*got 9"),
        ({"bits": 1}, "bits .*got 1"),
        ({"dtype": jnp.float32}, "dtype='float32' is not one of"),
        ({"scale": [1.0, 2.0]}, r"axis=None needs scalar parameters, got shape \(2,\)"),
        ({"scale": [1.0, 2.0], "zero_point": [0, 0, 0], "axis": 0}, "do not broadcast"),
        ({"scale": [[1.0]], "axis": 0, "block_size": 0}, "block_size must be at least 1, got 0"),
    ],
)
def test_bad_parameters_are_named_even_inside_jit(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: QParams(**{"scale": 1.0, **arguments}))()


def test_parameters_must_fit_the_tensor():
    with pytest.raises(ValueError, match=r"scale has shape \(3,\), but axis=1 .* needs \(4,\)"):
        jqnn.quantize(np.zeros((3, 4)), QParams([1, 2, 3], axis=1))
    with pytest.raises(ValueError, match="axis=2 is out of range"):
        jqnn.quantize(np.zeros((3, 4)), QParams([1, 2, 3], axis=2))


def test_codes_are_never_wrapped_or_guessed():
    with pytest.raises(ValueError, match=r"values must be from -128 to 127 .* got 200"):
        QTensor([200], QParams(1.0))
    with pytest.raises(TypeError, match="values must be integer codes"):
        QTensor([0.5], QParams(1.0))
    with pytest.raises(TypeError, match="does not convert to an array"):
        np.asarray(QTensor([1], QParams(1.0)))


def test_unflattening_neither_validates_nor_computes():
    q = jax.tree.map(lambda _: "leaf", QTensor([1], QParams(1.0)))
    assert q.values == q.qparams.scale == "leaf"
    assert "leaf" in repr(q)


def test_new_parameters_do_not_recompile():
    traces = []

    @jax.jit
    def round_trip(x, qparams):
        traces.append(1)
        return jqnn.fake_quantize(x, qparams)

    results = [round_trip(9.0, QParams(s, 0, bits=b)) for s, b in ((1.0, 8), (2.0, 3))]
    assert (results, len(traces)) == ([9.0, 6.0], 1)


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("settings", [{}, {"axis": 0}, {"axis": -1}, {"axis": 0, "block_size": 2}])
def test_a_stack_of_tensors_is_a_tensor(rng, settings):
    def quantized(x):
        return jqnn.quantize(x, jqnn.choose_qparams(x, **settings))

    xs = rng.normal(size=(3, 3, 3)).astype(np.float32)
    expected = np.stack([jqnn.dequantize(quantized(x)) for x in xs])
    stack = jax.vmap(quantized)(xs)
    np.testing.assert_array_equal(jqnn.dequantize(stack), expected)
    np.testing.assert_array_equal(jqnn.quantize(xs, stack.qparams).values, stack.values)


def test_bits_do_not_change_the_size():
    sizes = {QTensor(np.zeros(10, np.int8), QParams(1.0, bits=bits)).nbytes for bits in (2, 8)}
    assert sizes == {10 + 4 + 1}
