"""Every case that ONNX ships for the operators that jqnn lists is matched, or refused by name.

`pytest -m exhaustive -s` on this file prints the counts.
"""

import collections
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from jqnn.interop import from_onnx
from jqnn.interop.onnx_in import OPERATORS
from jqnn.model.qmodel import parts
from tests.interop.onnx_files import in_runtime

pytestmark = pytest.mark.exhaustive

REFUSALS = ("does not support", "is not supported", "in training mode", "must be within int32")
SETTING = "must follow from constants"


def array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def agree(found, expected, case):
    def is_close(a, b):
        # Half floats round at other steps than in the reference: four units in the last place.
        rtol = {"float16": 2**-8, "bfloat16": 2**-5}.get(b.dtype.name, case.rtol)
        a, b = np.asarray(a).astype("float64"), b.astype("float64")
        return a.shape == b.shape and np.allclose(a, b, rtol, 1e-5, equal_nan=True)

    return len(found) == len(expected) and all(map(is_close, found, expected))


def outcome(case, path, fed):
    """With the first `fed` inputs given at the call, and the others as constants."""
    model = onnx.load_from_string(case.model.SerializeToString())
    given, expected = ([array(x) for x in side] for side in case.data_sets[0])
    names = [each.name for each in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, given[fed:], names[fed:]))
    # The few cases of older versions mean the same in the oldest that jqnn reads.
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    onnx.save(model, path)
    try:
        qmodel = from_onnx(path)
    except ValueError as error:
        if SETTING in str(error) and fed:  # shapes and axes have to be constants
            return outcome(case, path, int(fed > 1))
        is_needed = "quantizelinear" in case.name and "float6" not in case.name
        if (
            is_needed
            or "to float64" in str(error)
            or not any(words in str(error) for words in REFUSALS)
        ):
            raise
        return "refused"
    assert "foreign" not in {node.op for node in parts(qmodel)[0].graph.walk()}
    found = jax.tree.leaves(qmodel(*given[:fed]))
    if agree(found, expected, case):
        return "matched"
    assert agree(found, in_runtime(path, *given[:fed]), case), "it differs from the runtime too"
    return "a fault of the case: ONNX Runtime gives what jqnn does"


@pytest.mark.filterwarnings("ignore:.*(float64|only batches of 1)")
def test_no_case_differs_silently(tmp_path, subtests):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    outcomes, matched = collections.defaultdict(list), set()
    for case in cases:
        graph = case.model.graph
        operators = {node.op_type for node in graph.node}
        takes_tensors = all(each.type.HasField("tensor_type") for each in graph.input)
        if operators <= OPERATORS.keys() and takes_tensors:
            with subtests.test(case.name):
                found = outcome(case, tmp_path / "case.onnx", len(graph.input))
                outcomes[found].append(case.name)
                matched |= operators if found == "matched" else set()
    for found, names in outcomes.items():
        print(f"\n{len(names):,} {found}", *(names if found.startswith("a fault") else ()))
    assert {op for op in OPERATORS if "." not in op} - matched == {"SimplifiedLayerNormalization"}
