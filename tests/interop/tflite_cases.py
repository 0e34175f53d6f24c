"""Files that between them hold every operator."""

from tests.interop import (
    tflite_int16_cases,
    tflite_lstm_cases,
    tflite_numeric_cases,
    tflite_shape_cases,
    tflite_sparse_cases,
)
from tests.interop.tflite_draws import Draw

CASES = {
    f"{name}-{type}": (function, type)
    for module in (
        tflite_numeric_cases,
        tflite_shape_cases,
        tflite_int16_cases,
        tflite_lstm_cases,
        tflite_sparse_cases,
    )
    for name, function in vars(module).items()
    for type in getattr(function, "tensor_types", ())
}


def drawn(name, seed):
    function, type = CASES[name]
    function(file := Draw(type, seed))
    return file
