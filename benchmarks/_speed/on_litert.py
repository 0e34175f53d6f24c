"""A TFLite file in LiteRT, with its default XNNPACK kernels."""

import importlib.metadata
from collections.abc import Callable

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from _speed.worker import Ready, Setting
from _speed.workloads import TFLITE_FILE, Model


def build(workload: Model, setting: Setting) -> Ready:
    pictures = np.random.default_rng(0).integers(0, 256, workload.shape, np.uint8)

    def start() -> Callable[[], object]:
        interpreter = Interpreter(str(setting.data / TFLITE_FILE), num_threads=setting.threads)
        interpreter.allocate_tensors()
        (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

        def call() -> np.ndarray:
            interpreter.set_tensor(given["index"], pictures)
            interpreter.invoke()
            return interpreter.get_tensor(result["index"])

        return call

    return Ready(f"LiteRT {importlib.metadata.version('ai-edge-litert')}", start)
