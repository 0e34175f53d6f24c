"""Scales far from 1 give the right codes, or an error that names them."""

import numpy as np
import pytest

from jqnn import QParams, QTensor, ops

A, B = np.int8([[0, 0], [1, -2]]), np.int8([[3, 0], [-1, 0]])
OPS = {
    "linear": (ops.linear, np.matmul),
    "einsum": (lambda a, b, **k: ops.einsum("ij,ij->i", a, b, **k), lambda a, b: (a * b).sum(1)),
    "add": (ops.add, np.add),
    "multiply": (ops.multiply, np.multiply),
    "mean": (lambda a, _, **k: ops.mean(a, 1, **k), lambda a, _: a.mean(1)),
}


def run(op, a, b, out):
    return OPS[op][0](QTensor(A, QParams(a)), QTensor(B, QParams(b)), out_qparams=QParams(out))


@pytest.mark.parametrize("op", OPS)
def test_a_multiplier_that_overflows_is_refused(op):
    with pytest.raises(ValueError, match=r"scales 1e\+20.* and out_qparams.scale=1e-20 give a mul"):
        run(op, 1e20, 1.0, 1e-20)


@pytest.mark.parametrize("op", ["linear", "einsum", "multiply"])
@pytest.mark.parametrize("scales", [(1e20, 1e20, 1e38), (1e-20, 1e-19, 2e-38)])
def test_a_product_of_scales_outside_float32_is_refused(op, scales):
    with pytest.raises(ValueError, match="give a multiplier outside float32"):
        run(op, *scales)


@pytest.mark.sampled(quick=6, thorough=3)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("scales", [(1e-20, 1e-20, 1e20), (1e20, 1.0, 1e19), (1e-20, 1.0, 0.1)])
def test_other_far_scales_give_the_nearest_codes(op, scales):
    a, b, out = scales
    expected = OPS[op][1](A * a, B * b) / out
    np.testing.assert_allclose(run(op, *scales).values, expected, atol=0.501)
