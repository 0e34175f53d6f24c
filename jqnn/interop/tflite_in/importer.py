"""`from_tflite`: read the file, and trace each signature with as many open sizes as it allows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jqnn._text import counted
from jqnn._util import PathLike, first_line, suggest, warn
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.arrays import usable
from jqnn.interop.building import BATCH, Function, build, build_for_any_batch
from jqnn.interop.faults import Faults
from jqnn.interop.operators import Refusal, require_supported
from jqnn.interop.ports import Port, described
from jqnn.interop.tflite_in import interpreter
from jqnn.interop.tflite_in.model import Model, Tensor, TFLiteNode
from jqnn.interop.tflite_in.reading import chosen, read_all
from jqnn.interop.tflite_in.step import traced
from jqnn.interop.tflite_in.table import OPERATORS
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel, parts

_SIZE = "size"


def from_tflite(
    path: PathLike,
    *,
    outputs: Sequence[str] | None = None,
    float_io: bool = False,
    signature: str | None = None,
    states: bool = False,
) -> Any:
    """Import a TFLite file as a `QModel`.

    The model returns the same integers as LiteRT's reference kernels. It takes the file's inputs by
    position, by their tensors' names or by their names in the signature, in the file's types and
    layout. A file for one example takes any batch size. Other dynamic sizes stay open where they
    can, and otherwise keep the file's values, with a warning. It needs the extra `tflite`, but not
    TensorFlow.

    Args:
        path: The `.tflite` file.
        outputs: The names of tensors to return, as a tuple, in place of the file's outputs.
            Operators that they do not depend on are dropped, and need not be supported. A tensor
            whose name is empty or repeated is called "name#index".
        float_io: Whether the model takes and returns floats where the file has codes.
        signature: The key of the one signature to import.
        states: Whether the model takes each LSTM's output state and cell after its inputs, and
            returns their new values after its outputs. Otherwise every call starts from zero
            states.

    Returns:
        A `QModel` that returns one array, or a tuple in the file's order. A file with several
        signatures gives `EntryPoints`, unless `signature` picks one. The entries "inputs" and
        "outputs" of a model's `metadata` are JSON lists. They hold each tensor's "name", its "key"
        in the signature, and for codes its "scale" and "zero_point".

    Raises:
        ValueError: If the file is damaged, or uses operators that jqnn does not support. The
            message lists them all, with their nodes.
    """
    found = read_all(path)
    qmodel: QModel | EntryPoints
    options: dict[str, Any] = {"outputs": outputs, "float_io": float_io, "states": states}
    keys = [key for key in found if key is not None]
    if signature is not None or len(keys) < 2:
        qmodel, messages = _imported(path, chosen(found, signature), **options)
    elif outputs is not None:
        raise ValueError(f"outputs needs signature=, since {str(path)!r} has the signatures {keys}")
    else:
        imports = {key: _imported(path, found[key], **options) for key in keys}
        qmodel = EntryPoints({key: each for key, (each, _) in imports.items()})
        messages = [message for _, each in imports.values() for message in each]
    for message in dict.fromkeys(messages):
        warn(f"{str(path)!r} {message}")
    return qmodel


def _imported(
    path: PathLike, model: Model, *, outputs: Sequence[str] | None, float_io: bool, states: bool
) -> tuple[QModel, list[str]]:
    """The model, and what to warn of."""
    results = model.outputs if outputs is None else _named(model, outputs)
    if states:
        variables = dict.fromkeys(x for node in model.nodes_for(results) for x in node.variables)
        model = dataclasses.replace(model, inputs=(*model.inputs, *variables))
        results += tuple(variables)
    nodes, inexact = model.nodes_for(results), list[TFLiteNode]()
    require_supported(repr(str(path)), _refusals(model, nodes, results))

    def is_converted(tensor: Tensor) -> bool:
        return float_io and tensor.is_quantized

    def run(*arrays: Any) -> Any:
        inputs = {
            tensor: quantize(x, tensor.qparams, numerics="litert").values
            if is_converted(tensor)
            else x
            for tensor, x in zip(model.inputs, arrays, strict=True)
        }
        values = interpreter.evaluate(nodes, inputs, results, inexact, faults := Faults())
        ys = [
            dequantize(QTensor(y, tensor.qparams))
            if is_converted(tensor)
            else traced(y, tensor.dtype)
            for tensor, y in zip(results, values, strict=True)
        ]
        ys = list(map(faults.applied, ys))
        if model.takes_one_example:  # a scalar needs an axis for the examples
            ys = list(map(jnp.atleast_1d, ys))
        return ys[0] if outputs is None and len(ys) == 1 else tuple(ys)

    def ports(tensors: Sequence[Tensor], keys: Mapping[str, Tensor]) -> Iterator[Port]:
        names = {tensor: key for key, tensor in keys.items()}
        for tensor in tensors:
            has_codes = tensor.is_quantized and not float_io
            yield Port.of(tensor.name, tensor.qparams if has_codes else None, names.get(tensor))

    args = tuple(
        jax.ShapeDtypeStruct(t.shape, usable("float32" if is_converted(t) else t.dtype.name))
        for t in model.inputs
    )
    metadata = described(ports(model.inputs, model.input_keys), ports(results, model.output_keys))
    qmodel, why_fixed = _most_open(run, args, model, metadata)
    return _finished(qmodel, model), list(_warnings(model, inexact, why_fixed))


def _finished(qmodel: QModel, model: Model) -> QModel:
    """The model, which also takes its inputs by the names that its signature gives them."""
    (program, constants), keys = parts(qmodel), model.input_keys
    aliases = [(key, at) for key in keys for at, x in enumerate(model.inputs) if keys[key] is x]
    parameters = program.signature.parameters._replace(aliases=tuple(aliases))
    signature = dataclasses.replace(program.signature, parameters=parameters)
    return QModel(dataclasses.replace(program, signature=signature), constants)


def _most_open(
    run: Function, args: tuple[Any, ...], model: Model, metadata: Mapping[str, str]
) -> tuple[QModel, str]:
    """The model, and the reason if it has to keep the file's values for dynamic sizes."""
    cause, builder = "", build_for_any_batch if model.takes_one_example else build
    # The file does not say which sizes go together, as those of tokens and their mask do.
    for shapes in dict.fromkeys(_open_shapes(model, are_tied) for are_tied in (False, True)):
        if any(_SIZE in shape or BATCH in shape for shape in shapes):
            try:
                return builder(run, args, shapes, metadata=metadata), ""
            except Exception as error:  # a fault of the model itself is raised again below
                cause = first_line(error).removeprefix("NodeError: ")
    return build_for_any_batch(run, args, metadata=metadata), cause


def _open_shapes(model: Model, are_tied: bool) -> tuple[str, ...]:
    def size(index: int, tensor: Tensor, axis: int) -> str:
        if (axis == 0 and model.holds_one_example(tensor)) or axis not in tensor.open_axes:
            return str(tensor.shape[axis])
        name = BATCH if axis == 0 and tensor.shape[0] == 1 else f"{_SIZE}{axis}"
        return name if are_tied or index == 0 else f"{name}_of_input{index}"

    return tuple(
        ", ".join(size(index, tensor, axis) for axis in range(len(tensor.shape)))
        for index, tensor in enumerate(model.inputs)
    )


def _named(model: Model, names: Sequence[str]) -> tuple[Tensor, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"outputs must be a list of tensor names, got {names!r}")
    if not names:
        raise ValueError(f"outputs={names!r} must name at least one tensor")
    tensors = {**model.output_keys, **{tensor.name: tensor for tensor in model.tensors}}
    for name in names:
        if name not in tensors:
            # A layer's name is only the start of its tensor's.
            fuller = [whole for whole in tensors if whole.startswith(f"{name};")]
            hint = suggest(name, fuller or tensors)
            raise ValueError(f"outputs has {name!r}, which is not a tensor of the model. {hint}")
    return tuple(tensors[name] for name in names)


def _refusals(
    model: Model, nodes: Sequence[TFLiteNode], results: Sequence[Tensor]
) -> Iterator[Refusal]:
    for node in nodes:
        yield from interpreter.refusals(node)
    seen = {tensor for node in nodes for tensor in (*node.operands, *node.outputs)}
    for tensor in (*model.inputs, *results):
        if tensor not in seen and (reason := interpreter.why_unsupported(tensor)):
            yield Refusal("an input or output", tensor.name, reason)
    for name in model.other_subgraphs:
        yield Refusal("more than one subgraph", name)


def _warnings(model: Model, inexact: Sequence[TFLiteNode], why_fixed: str) -> Iterator[str]:
    if model.repaired:
        yield (
            f"gives {counted(len(model.repaired), 'one-dimensional tensor')} a quantized_dimension "
            f"other than 0, as in {model.repaired[0]!r}. jqnn reads 0; LiteRT refuses the file"
        )
    if why_fixed:
        shapes = ", ".join(str(tensor.shape) for tensor in model.inputs)
        yield f"has dynamic sizes, but the model keeps them as in {shapes}. Otherwise: {why_fixed}"
    for operator in dict.fromkeys(node.operator for node in inexact):
        names = dict.fromkeys(repr(node.name) for node in inexact if node.operator == operator)
        note = OPERATORS[operator].note
        yield f"has {operator} at {', '.join(names)}, which can differ from LiteRT's. {note}"
