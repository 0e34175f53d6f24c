import jax
import numpy as np
import pytest

from tests.oracles import onnx_runtime
from tests.oracles.cases import all_cases


@pytest.mark.parametrize("case", list(all_cases()), ids=str)
def test_the_runtime_gives_the_same_integers(case):
    expected, arguments = onnx_runtime.run(case), case.arguments()
    np.testing.assert_array_equal(case.run(*arguments), expected, "eagerly")
    np.testing.assert_array_equal(jax.jit(case.run)(*arguments), expected, "traced")
    np.testing.assert_array_equal(jax.jit(lambda: case.run(*arguments))(), expected, "as constants")
