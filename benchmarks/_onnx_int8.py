"""Float ONNX models, and the int8 ones that ONNX Runtime's own tools make of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization


class Builder:
    """A graph whose one input is "x"."""

    def __init__(self) -> None:
        self._nodes, self._weights = [], []

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
        self._nodes.append(helper.make_node(op, names, [f"t{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def model(self, output: str, shape: tuple[int, ...], classes: int) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *shape])
        logits = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", classes])
        graph = helper.make_graph(self._nodes, "network", [x], [logits], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    def _weight(self, array: Any) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self._weights)}"))
        return self._weights[-1].name


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._feeds = ({"x": batch} for batch in batches)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def channels_first(batch: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(batch, -1, 1))


def quantized(model: onnx.ModelProto, batches: Iterable[np.ndarray], folder: Path) -> Path:
    """Static QDQ, per channel, with uint8 activations: its fastest form on x86."""
    onnx.save(model, folder / "float.onnx")
    quantization.quant_pre_process(
        folder / "float.onnx", folder / "ready.onnx", skip_symbolic_shape=True
    )
    quantization.quantize_static(
        folder / "ready.onnx",
        folder / "int8.onnx",
        _Reader(batches),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return folder / "int8.onnx"


def session(file: Path, threads: int, disabled: Iterable[str] = ()) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would take cores from the peer whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        file, options, ["CPUExecutionProvider"], disabled_optimizers=set(disabled)
    )
