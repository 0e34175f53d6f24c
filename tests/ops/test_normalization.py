import numpy as np
import pytest

from jqnn import QParams, QTensor, ops
from tests.reference import assert_rounds, random_qtensor, reals


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_softmax_and_norms(rng, axis):
    q, (gain, shift) = random_qtensor(rng, (5, 12), axis=axis), np.float32(rng.normal(size=(2, 12)))
    x, out = reals(q), QParams(0.03, 5)
    centred = x - x.mean(1, keepdims=True)
    assert_rounds(
        ops.softmax(q, 0, out_qparams=QParams(1 / 256, -128)), np.exp(x) / np.exp(x).sum(0)
    )
    expected = centred / np.sqrt(x.var(1, keepdims=True) + 1e-6) * gain + shift
    assert_rounds(ops.layer_norm(q, gain, shift, out_qparams=out), expected)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain
    np.testing.assert_allclose(ops.rms_norm(q, gain), expected, atol=1e-5)


def test_equal_values_normalize_to_exactly_zero():
    assert not ops.layer_norm(QTensor([77] * 7, QParams(0.3)), epsilon=0).any()
