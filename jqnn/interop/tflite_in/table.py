"""The builtin operators that jqnn imports.

`allowed` names a node's options as the schema does. It also has `input_type`, `weight_type` and
`output_type`, which are the types of its first two inputs and of its first output.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from jqnn.interop.faults import OUT_OF_RANGE
from jqnn.interop.operators import Operator
from jqnn.interop.tflite_in.operators import (
    activations,
    arithmetic,
    indexing,
    layers,
    lstm,
    reductions,
    resizing,
    shapes,
    softmaxes,
)
from jqnn.interop.tflite_in.step import CLAMPS

_FLOAT = ("float32",)
_PLAIN = (*_FLOAT, "int32", "int64")
_INT8 = (*_FLOAT, "int8")
_CODES = (*_INT8, "uint8")
_SIGNED = (*_INT8, "int16")
_ALL_CODES = (*_CODES, "int16")
_NUMBERS = (*_ALL_CODES, "int32", "int64")
_WEIGHTS = (*_CODES, "int4")
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")

_FUSED: dict[str, Any] = {"fused_activation_function": tuple(CLAMPS)}
_UNFUSED: dict[str, Any] = {"fused_activation_function": ("NONE",)}
_WINDOW: dict[str, Any] = {**_FUSED, "padding": ("SAME", "VALID")}

_HYBRID = "With float inputs and integer weights, the input is rounded to int8 as the model runs."
_OVERFLOW = "A quotient of codes under half a step is 0 in jqnn, where LiteRT's shift can overflow."
_STATES = "Its weights are int8 and its cell is int16. Each call starts from zero states."
_NEGATIVE = "A negative input makes that example's outputs invalid."


def _on(
    types: tuple[str, ...], run: Callable[..., Any], note: str = "", **allowed: tuple[Any, ...]
) -> Operator:
    """An operator whose result has one of these types."""
    return Operator(run, note, {"output_type": types, **allowed})


def _plain(name: str, types: tuple[str, ...] = _FLOAT) -> Operator:
    return _on(types, partial(arithmetic.plain, name))


def _layer(run: Callable[..., Any], *weights: str, **allowed: tuple[Any, ...]) -> Operator:
    return _on(_ALL_CODES, run, _HYBRID, weight_type=(*_WEIGHTS, *weights), **allowed)


_LAYERS = {
    "CONV_2D": _layer(layers.conv, **_WINDOW),
    "DEPTHWISE_CONV_2D": _layer(layers.depthwise_conv, **_WINDOW),
    "TRANSPOSE_CONV": _layer(layers.transpose_conv, **_WINDOW),
    "FULLY_CONNECTED": _layer(
        layers.fully_connected, "int16", weights_format=("DEFAULT",), **_FUSED
    ),
    "BATCH_MATMUL": _on((*_SIGNED, "int32"), layers.batch_matmul, _HYBRID, weight_type=_SIGNED),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _on(
        ("int8",),
        lstm.unidirectional,
        _STATES,
        input_type=("int8",),
        diagonal_recurrent_tensors=(False,),
    ),
}

_REDUCTIONS = {
    "AVERAGE_POOL_2D": _on(_ALL_CODES, reductions.average_pool, **_WINDOW),
    "MAX_POOL_2D": _on(_ALL_CODES, reductions.max_pool, **_WINDOW),
    "L2_POOL_2D": _on(_FLOAT, reductions.l2_pool, **_WINDOW),
    "MEAN": _on(_ALL_CODES, reductions.mean),
    "SUM": _on(_NUMBERS, reductions.total),
    "REDUCE_PROD": _on(_PLAIN, partial(reductions.reduce, "prod")),
    "REDUCE_MAX": Operator(partial(reductions.reduce, "max")),
    "REDUCE_MIN": Operator(partial(reductions.reduce, "min")),
    "REDUCE_ANY": Operator(partial(reductions.reduce, "any")),
    "REDUCE_ALL": Operator(partial(reductions.reduce, "all")),
    "ARG_MAX": Operator(partial(reductions.index_of, "argmax")),
    "ARG_MIN": Operator(partial(reductions.index_of, "argmin")),
    "TOPK_V2": Operator(reductions.top_k),
    "CUMSUM": _on(_PLAIN, reductions.cumsum),
    "SOFTMAX": _on(_ALL_CODES, softmaxes.softmax),
    "LOG_SOFTMAX": _on(_CODES, softmaxes.log_softmax),
    "L2_NORMALIZATION": _on(_CODES, reductions.l2_normalization, **_UNFUSED),
}

_ARITHMETIC = {
    "ADD": _on(_NUMBERS, partial(arithmetic.combine, "add", "add"), **_FUSED),
    "SUB": _on(_NUMBERS, partial(arithmetic.combine, "sub", "subtract"), **_FUSED),
    "MUL": _on(_NUMBERS, partial(arithmetic.combine, "mul", "multiply"), **_FUSED),
    "DIV": _on((*_ALL_CODES, "int32"), arithmetic.divide, _OVERFLOW, **_FUSED),
    "ADD_N": _on(_PLAIN, arithmetic.add_n),
    "SQUARED_DIFFERENCE": _on((*_INT8, "int32"), arithmetic.squared_difference),
    "PRELU": _on(_ALL_CODES, arithmetic.prelu),
    "MAXIMUM": Operator(partial(arithmetic.plain, "maximum")),
    "MINIMUM": Operator(partial(arithmetic.plain, "minimum")),
    "POW": _plain("power", (*_FLOAT, "int32")),
    "FLOOR_DIV": _on(_PLAIN, partial(arithmetic.floored, "floor_divide")),
    "FLOOR_MOD": _on(_PLAIN, partial(arithmetic.floored, "mod")),
    "ATAN2": _plain("arctan2"),
    **{op: Operator(partial(arithmetic.compare, op.lower())) for op in _COMPARISONS},
    **{op: _plain(op.lower(), ("bool",)) for op in ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")},
    "SELECT": Operator(arithmetic.select),
    "SELECT_V2": Operator(partial(arithmetic.plain, "where")),
}

_ACTIVATIONS = {
    "RELU": _on(_ALL_CODES, partial(activations.clamp, 0.0, math.inf)),
    "RELU6": _on(_ALL_CODES, partial(activations.clamp, 0.0, 6.0)),
    "RELU_N1_TO_1": _on(_CODES, partial(activations.clamp, -1.0, 1.0)),
    "RELU_0_TO_1": _on(_CODES, partial(activations.clamp, 0.0, 1.0)),
    "LEAKY_RELU": _on(_ALL_CODES, activations.leaky_relu),
    "HARD_SWISH": _on(_CODES, activations.hard_swish),
    "LOGISTIC": _on(_ALL_CODES, activations.logistic),
    "TANH": _on(_ALL_CODES, activations.tanh),
    "GELU": _on(_ALL_CODES, activations.gelu),
    "ELU": _on(_INT8, activations.elu),
    "EXP": _on(_SIGNED, activations.exp),
    "LOG": _on(_SIGNED, activations.log),
    "SQRT": _on(_SIGNED, activations.sqrt, _NEGATIVE),
    "RSQRT": _on(_SIGNED, activations.rsqrt, _NEGATIVE),
    "ABS": _on((*_SIGNED, "int32"), activations.absolute),
    "NEG": _plain("negative", _PLAIN),
    "SIGN": _plain("sign", _PLAIN),
    **{op: _plain(op.lower()) for op in ("SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND")},
    "QUANTIZE": _on(
        ("int8", "uint8", "int16", "int32"), activations.quantize, input_type=(*_ALL_CODES, "int32")
    ),
    "DEQUANTIZE": _on(
        _FLOAT, activations.dequantize, input_type=("int4", "int8", "uint8", "int16", "float16")
    ),
    "DENSIFY": Operator(lambda step: step[0]),
    "CAST": Operator(activations.cast),
}

_MOVES = {
    "RESHAPE": Operator(shapes.reshape),
    "SQUEEZE": Operator(shapes.squeeze),
    "EXPAND_DIMS": Operator(shapes.expand_dims),
    "TRANSPOSE": Operator(partial(shapes.along_axes, "transpose")),
    "REVERSE_V2": Operator(partial(shapes.along_axes, "flip")),
    "TILE": Operator(partial(shapes.repeated, "tile")),
    "BROADCAST_TO": Operator(partial(shapes.repeated, "broadcast_to")),
    "CONCATENATION": Operator(shapes.concatenation, allowed=_UNFUSED),
    "PACK": Operator(shapes.pack),
    "UNPACK": Operator(shapes.unpack),
    "SPLIT": Operator(shapes.split),
    "SPLIT_V": Operator(shapes.split_v),
    "PAD": Operator(shapes.pad),
    "PADV2": Operator(shapes.pad),
    "MIRROR_PAD": Operator(shapes.mirror_pad, allowed={"mode": ("REFLECT", "SYMMETRIC")}),
    "DEPTH_TO_SPACE": Operator(shapes.depth_to_space),
    "SPACE_TO_DEPTH": Operator(shapes.space_to_depth),
    "SPACE_TO_BATCH_ND": Operator(shapes.space_to_batch),
    "BATCH_TO_SPACE_ND": Operator(shapes.batch_to_space),
    "RESIZE_BILINEAR": _on(_ALL_CODES, resizing.bilinear),
    "RESIZE_NEAREST_NEIGHBOR": Operator(resizing.nearest),
}

_INDEXING = {
    "SLICE": Operator(indexing.slice_of, OUT_OF_RANGE),
    "STRIDED_SLICE": Operator(indexing.strided_slice, "Its bounds must not depend on the data."),
    "DYNAMIC_UPDATE_SLICE": Operator(indexing.dynamic_update_slice),
    "GATHER": Operator(indexing.gather, OUT_OF_RANGE),
    "GATHER_ND": Operator(indexing.gather_nd, OUT_OF_RANGE),
    "EMBEDDING_LOOKUP": Operator(indexing.embedding_lookup, OUT_OF_RANGE),
    "ONE_HOT": Operator(indexing.one_hot),
    "SHAPE": Operator(indexing.shape),
    "RANK": Operator(indexing.rank),
    "BROADCAST_ARGS": Operator(indexing.broadcast_args),
    "FILL": Operator(indexing.fill),
    "ZEROS_LIKE": _on(_PLAIN, indexing.zeros_like),
    "RANGE": Operator(indexing.arange, "Its bounds must not depend on the data."),
}

OPERATORS: Mapping[str, Operator] = MappingProxyType(
    _LAYERS | _REDUCTIONS | _ARITHMETIC | _ACTIVATIONS | _MOVES | _INDEXING
)
