"""Running a model's nodes on arrays that are being traced."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn import _limits as limits
from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.arrays import usable
from jqnn.interop.faults import Faults, holds_int64_in_32_bits, require_small_factor
from jqnn.interop.operators import Refusal, at_node
from jqnn.interop.tflite_in.model import Tensor, TFLiteNode
from jqnn.interop.tflite_in.step import Step, has_open_sizes, on_host
from jqnn.interop.tflite_in.table import OPERATORS

_GROWING = ("ADD", "ADD_N", "SUB", "MUL", "SUM", "REDUCE_PROD", "CUMSUM", "CAST")
_BIASES = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2, "TRANSPOSE_CONV": 3}


def refusals(node: TFLiteNode) -> Iterator[Refusal]:
    if node.operator not in OPERATORS:
        yield Refusal(node.operator, node.name)
        return
    typed = dict(zip(("input_type", "weight_type"), node.inputs, strict=False))
    typed |= dict(zip(("output_type",), node.outputs, strict=False))
    settings = {**node.options, **{key: tensor.type for key, tensor in typed.items() if tensor}}
    tensors = (tensor for tensor in (*node.operands, *node.outputs) if tensor is not _bias(node))
    lacks = (*map(why_unsupported, tensors), getattr(_bias(node), "unsupported", ""))
    if node.variables and node.operator != "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield Refusal(node.operator, node.name, "a variable tensor")
    elif node.unknown:
        yield Refusal(node.operator, node.name, node.unknown)
    elif reason := next(filter(None, lacks), "") or OPERATORS[node.operator].why_not(settings):
        yield Refusal(node.operator, node.name, reason)


def _bias(node: TFLiteNode) -> Tensor | None:
    """The constant bias of a layer of int16 codes, which may use all of int64."""
    place = _BIASES.get(node.operator, len(node.inputs))
    if place >= len(node.inputs) or [y.type for y in node.outputs] != ["int16"]:
        return None
    bias = node.inputs[place]
    return bias if bias is not None and bias.data is not None else None


def why_unsupported(tensor: Tensor) -> str:
    data = tensor.data
    if tensor.type == "int64" and data is not None and np.any(data.astype(usable("int64")) != data):
        return "int64 constants that need JAX's 64-bit mode"
    return tensor.unsupported


def evaluate(
    nodes: Sequence[TFLiteNode],
    inputs: Mapping[Tensor, Any],
    results: Sequence[Tensor],
    inexact: list[TFLiteNode],
    faults: Faults,
) -> list[Any]:
    known = dict(inputs)

    def value(tensor: Tensor) -> Any:
        if tensor in known:
            return known[tensor]
        if tensor.is_variable:  # as the runtime resets it
            limits.require_shape(tensor.shape)
            zero = tensor.zero_point if tensor.type == "int8" and tensor.is_quantized else 0
            return jnp.full(tensor.shape, zero, usable(tensor.dtype.name))
        if tensor.data is None:
            raise ValueError(f"the file seems corrupted: nothing gives {tensor.name!r} a value")
        return tensor.data.astype(usable(tensor.dtype.name), copy=False)

    for node in nodes:
        with at_node(node.name, node.operator), np.errstate(all="ignore"):
            given = [x and (x.data if x is _bias(node) else value(x)) for x in node.inputs]
            step = Step(node, given, inexact, faults)
            values = _run(step)
            if node.operator in _GROWING and step.out.type == "int64" and holds_int64_in_32_bits():
                _note_overflow(step)
            if _is_foldable(step) and not all(map(on_host, values)):
                limits.require_memory("its result", sum(y.size * y.dtype.itemsize for y in values))
                with jax.ensure_compile_time_eval():
                    values = list(map(np.asarray, _run(step)))
            known.update(zip(node.outputs, values, strict=True))
            known.update(step.updates)
    return list(map(value, results))


def _note_overflow(step: Step) -> None:
    operator = step.node.operator
    is_widening = operator == "CAST" and step.tensor(0).type not in ("float32", "uint32")
    if is_widening or (step.is_constant and any(map(has_open_sizes, step.given))):
        return
    if operator == "MUL" and not step.is_constant:
        for factor in filter(on_host, step.values):
            require_small_factor(factor)
    node = dataclasses.replace(step.node, outputs=(dataclasses.replace(step.out, type="float32"),))
    count = len(step.given) if operator in ("ADD", "ADD_N", "SUB", "MUL") else 1
    reals = [*(x.astype(np.float32) for x in step.values[:count]), *step.given[count:]]
    step.faults.note_overflow(_run(dataclasses.replace(step, node=node, given=reals))[0])


def _is_foldable(step: Step) -> bool:
    if step.node.operator == "DEQUANTIZE":  # weights stay the codes that they are in the file
        return False
    return step.is_constant and not any(map(has_open_sizes, step.given))


def _run(step: Step) -> list[Any]:
    result = OPERATORS[step.node.operator].run(step)
    values = result if isinstance(result, list) else [result]
    return [_checked(step, *pair) for pair in zip(values, step.node.outputs, strict=True)]


def _checked(step: Step, y: Any, tensor: Tensor) -> Any:
    dtype = usable(tensor.dtype.name)
    if isinstance(y, QTensor):
        y = y.values
    elif not isinstance(y, jax.Array):
        y = np.asarray(y)
        if has_open_sizes(y) and any(map(jax.export.is_symbolic_dim, y.flat)):
            return y
        y = y.astype(dtype, copy=False)
    limits.require_shape(y.shape)
    step.require_plausible(y.shape, tensor)
    if y.dtype != dtype:
        raise ValueError(f"it gives {y.dtype}, but {tensor.name!r} is {tensor.type}")
    return y
