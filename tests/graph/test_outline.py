"""An outline has the type of the op's own result, and refuses what the op refuses."""

import jax
import numpy as np
import pytest

from jqnn import QParams, QTensor
from jqnn.graph.outline import outline
from jqnn.graph.run import OPS
from jqnn.ops.products.convolution import Geometry

X = QTensor(np.zeros((2, 9, 8, 6), np.int8), QParams(0.5))
W = QTensor(np.zeros((3, 2, 3, 4), np.int8), QParams(0.5))
OUT = QParams(0.5, 3, "uint8")
OPTIONS = {
    "geometry": Geometry((2, 1), ((1, 2), (0, 0)), (1, 3), (1, 1), 2),
    "activation": (0.0, 6.0),
    "dtype": "float32",
    "numerics": "litert",
}
FORMS = (
    lambda *operands: outline("q.conv", operands, OPTIONS),
    lambda *operands: OPS["q.conv"].run(None, *operands, **OPTIONS),
)


def test_the_type_is_the_op_s():
    found, expected = (jax.eval_shape(form, X, W, None, OUT).data for form in FORMS)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype) == ((2, 5, 5, 4), "uint8")


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ((X[..., :4], W, None, OUT), "w reads 6 channels, but x has 4"),
        ((QTensor(X.values, QParams(np.ones(6), axis=3)), W, None, OUT), "x must have the same"),
        ((X, QTensor(W.values, QParams(np.ones(3), axis=0)), None, OUT), "w must have the same"),
        ((X, W, np.zeros(5, np.float32), OUT), "bias must have shape"),
        ((X, W, None, QParams(0.5, 0, "int32")), "at most 16 bits"),
    ],
)
def test_the_errors_are_the_op_s(operands, message):
    for form in FORMS:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(form, *operands)
