import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jqnn
from jqnn import QParams, QTensor, ops, testing

Q = QTensor([[4, -8]], QParams(0.5, 1))


def with_scale(scale):
    return QTensor(Q.values, QParams(scale))


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize(
    ("q", "message"),
    [
        (QTensor([9], QParams(1.0, bits=4)), "q.values must be within bits and narrow, got 9"),
        ({"w": QTensor([-128], QParams(1.0, narrow=True))}, r"q\['w'\].values .* got -128"),
        (jax.jit(with_scale)(-1.0), "q.qparams.scale must be positive.* got nan"),
        (jax.tree.map(lambda x: x.astype(float), Q), "q.values"),
        (np.zeros(3), "holds no QTensor"),
    ],
)
def test_invalid_tensors(q, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_valid(q)


def test_traced_values_are_checked_under_checkify():
    checked = jax.jit(checkify.checkify(lambda scale: testing.assert_valid(with_scale(scale))))
    assert checked(1.0)[0].get() is None
    assert "scale must be positive" in checked(0.0)[0].get()


def test_equal():
    testing.assert_equal(
        (Q, jnp.arange(2)), (QTensor(Q.values, QParams([0.5] * 2, 1, axis=1)), jnp.arange(2))
    )
    for other in (Q.T, Q[:, ::-1], with_scale(0.5), QTensor(Q.values, QParams(1.0, 1)), Q.values):
        with pytest.raises(AssertionError):
            testing.assert_equal(Q, other)


def test_within_steps():
    far = QTensor([[4, -6]], Q.qparams)
    testing.assert_within_steps(Q, far, 2)
    with pytest.raises(AssertionError, match=r"1 of 2 values .* index \(0, 1\) are 2 steps apart"):
        testing.assert_within_steps(Q, far)
    with pytest.raises(AssertionError, match="1 of 2 values"):
        testing.assert_within_steps(Q, [[np.nan, -4.5]])
    with pytest.raises(AssertionError):  # 255 steps apart, not 1
        testing.assert_within_steps(QTensor([127], Q.qparams), QTensor([-128], Q.qparams))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q: jqnn.dequantize(q) @ jqnn.dequantize(q).T, r"a dot on float32\[1, 2\]"),
        (lambda q: jqnn.quantize(jnp.sort(jqnn.dequantize(q)), q.qparams), "between codes: sort"),
        (lambda q: jnp.sin(q.qparams.scale), "never works on codes"),
    ],
)
def test_runs_on_integers(function, message):
    testing.assert_runs_on_integers(lambda q: ops.conv(q[None], q.T[None]), Q)
    with pytest.raises(AssertionError, match=message):
        testing.assert_runs_on_integers(function, Q)
