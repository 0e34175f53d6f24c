"""`to_tflite`: check the arguments, write each signature, and warn of what will differ."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import jax
import numpy as np
from jax.typing import DTypeLike

from jqnn._util import PathLike, first_line, lookup, replacing, warn, writable_file
from jqnn.core import checks
from jqnn.graph.dims import Dim, Sizes, for_jax, names_in, resolve, symbols
from jqnn.graph.signature import Signature
from jqnn.interop.symbolic import with_sizes
from jqnn.interop.tflite_out.flatbuffer import Subgraph, serialized
from jqnn.interop.tflite_out.walk import Sides, TFLiteWalk
from jqnn.interop.writing.names import port_names
from jqnn.interop.writing.result import TFLiteExport
from jqnn.interop.writing.walk import UnsupportedOps
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import Program, QModel, parts, require_qmodel
from jqnn.ops.products.float_io import InputFormat

_SIGNATURE = "serving_default"  # the name that LiteRT's own converters give a model's only one
_PORT_TYPES = {name: np.dtype(name) for name in ("float32", "int8", "uint8", "int16")}


def to_tflite(
    qmodel: QModel | EntryPoints,
    path: PathLike,
    *,
    input_dtype: DTypeLike = "float32",
    output_dtype: DTypeLike = "float32",
    sizes: Mapping[str, int] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> TFLiteExport:
    """Write a quantized model as a TFLite file, for LiteRT and TFLite Micro.

    Quantize the model with the preset "litert", or with a recipe that has `numerics: litert` and
    `target: litert`. LiteRT's reference kernels then return jqnn's integers. For other recipes, a
    warning says where codes can differ and which integer layers will run in float.

    The file uses builtin operators only, and packs weights of up to 4 bits two to a byte. Its
    signature is called "serving_default". It needs the extra `tflite`, but not TensorFlow.

    Args:
        qmodel: The model to write. Each of several entry points becomes a signature of its own
            name, and they share their weights.
        path: The file to write. An existing file is replaced only once the new one is complete.
        input_dtype: "float32", or "int8", "uint8" or "int16" for a file that takes codes in place
            of floats. The model must quantize such an input before it computes on it. Integer
            inputs, such as tokens, keep their type.
        output_dtype: The same choice for the outputs. Between int8 and uint8 only the zero point
            changes. Between 8 and 16 bits, the file rounds once more.
        sizes: Values for open sizes by name, such as `{"batch": 1}`. Other sizes stay open where
            LiteRT's operators allow it, and are otherwise fixed, with a warning.
        input_names: A name for each input array, in the order of `jax.tree.leaves`. By default an
            imported model keeps its own names, a dict gives its keys, and any other input is called
            "input", or "input_0", "input_1" and so on.
        output_names: A name for each output array, with defaults of the same kind.
        metadata: Strings to store in the file, by name.

    Returns:
        A `TFLiteExport` with the file's size, its names and the ops that will run in float.

    Raises:
        ValueError: If the model has ops that TFLite cannot express. The message lists them all, and
            no file is written.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jqnn
        >>> x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda x: x @ w, [x], "litert")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     exported = jqnn.interop.to_tflite(qmodel, f"{folder}/model.tflite")
        >>> exported.input_names, exported.float_ops
        (('input',), ())
    """
    models = qmodel if isinstance(qmodel, EntryPoints) else {_SIGNATURE: require_qmodel(qmodel)}
    dtypes = _port_type("input_dtype", input_dtype), _port_type("output_dtype", output_dtype)
    asked, notes = _checked_sizes(sizes, models), _checked_metadata(metadata)
    writable_file(path)
    subgraphs, walks = list[Subgraph](), list[TFLiteWalk]()
    for name, model in models.items():
        try:
            names = port_names(model, input_names, output_names)
            subgraph, walk = _subgraph(model, name, names, dtypes, asked)
        except ValueError as error:
            if len(models) > 1:
                error.args = (f"entry point {name!r}: {error}",)
            raise
        subgraphs.append(subgraph)
        walks.append(walk)
    try:
        content = serialized(subgraphs, notes)
    except flatbuffers.builder.BuilderSizeError:
        raise ValueError("the model needs more than the 2 GB that a TFLite file holds") from None
    with replacing(path) as stream:
        stream.write(content)
    _warn_of_differences([parts(model)[0] for model in models.values()], walks)
    prefix = {name: f"{name}:" * (len(models) > 1) for name in models}
    inputs = tuple(prefix[graph.signature] + x.name for graph in subgraphs for x in graph.inputs)
    outputs = tuple(prefix[graph.signature] + y.name for graph in subgraphs for y in graph.outputs)
    steps = tuple(step for walk in walks for step in walk.float_ops.values())
    layers = tuple(
        dict.fromkeys(
            name for walk in walks for name, node in walk.float_layers.items() if node.layer
        )
    )
    return TFLiteExport(Path(path), len(content), inputs, outputs, steps, layers)


def _subgraph(
    model: QModel, name: str, names: Sides[Sequence[str]], dtypes: Sides[np.dtype], asked: Sizes
) -> tuple[Subgraph, TFLiteWalk]:
    """One model's subgraph, with as few sizes fixed as LiteRT's operators allow."""
    program, constants = parts(model)
    example, failures = _example(program.signature, asked), list[ValueError]()
    for fixed in _sizes_to_fix(program.signature, example, asked):
        own = with_sizes(program, {size: example[size] for size in fixed})
        walk = TFLiteWalk(own, constants, example)
        try:
            subgraph = walk.run(name, names, dtypes)
        except ValueError as error:
            failures.append(error)
            continue
        if unasked := {size: example[size] for size in sorted(fixed - asked.keys())}:
            types = ", ".join(map(str, own.signature.types))
            why = "LiteRT cannot check the model's constraints"
            why = _cause(failures[-1]) if failures else why
            warn(f"the file takes only {types}. To choose, pass sizes={unasked}. The cause: {why}")
        return subgraph, walk
    raise failures[-1]


def _cause(error: ValueError) -> str:
    return "; ".join(error.lines) if isinstance(error, UnsupportedOps) else first_line(error)


def _batch_sizes(signature: Signature) -> set[str]:
    leading = (each.shape[0] for each in signature.types if each.shape)
    return {size.text for size in leading if isinstance(size, Dim) and size.text in size.names}


def _example(signature: Signature, asked: Sizes) -> dict[str, int]:
    """The sizes that the file starts with: one example, if the model takes that."""
    given = {name: asked.get(name, size) for name, size in signature.example}
    single = given | dict.fromkeys(_batch_sizes(signature) - asked.keys(), 1)
    if all(bound.evaluate(single) for bound in signature.constraints):
        return single
    signature.sizes([resolve(each.shape, given) for each in signature.types])  # it checks them
    return given


def _sizes_to_fix(signature: Signature, example: Sizes, asked: Sizes) -> Iterator[frozenset[str]]:
    """The sizes to fix at each attempt: those that must be, then all but the batch, then all."""
    least = (
        names_in(tuple(filter(_can_fail, signature.constraints))) | asked.keys()
    ) & example.keys()
    tries = least, least | (example.keys() - _batch_sizes(signature)), example.keys()
    yield from dict.fromkeys(map(frozenset, tries))


def _can_fail(constraint: Dim) -> bool:
    """Whether some sizes break it. None breaks `144*batch != 0`, from a test for empty arrays."""
    try:
        return not Dim(for_jax(constraint.text)).evaluate(symbols(constraint))
    except jax.errors.InconclusiveDimensionOperation:
        return True


def _port_type(argument: str, dtype: Any) -> np.dtype:
    is_type = isinstance(dtype, type | np.dtype)
    return lookup(argument, np.dtype(dtype).name if is_type else dtype, _PORT_TYPES)


def _checked_sizes(sizes: Any, models: Mapping[str, QModel]) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"sizes must map the names of sizes to numbers, got {checks.brief(sizes)}")
    known = {name: n for model in models.values() for name, n in parts(model)[0].signature.example}
    for name, size in (sizes or {}).items():
        lookup("a key of sizes", name, known)
        if checks.integer(f"sizes[{name!r}]", size) < 1:
            raise ValueError(f"sizes[{name!r}] must be at least 1, got {size}")
    return {name: int(size) for name, size in (sizes or {}).items()}


def _checked_metadata(metadata: Any) -> Mapping[str, str]:
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError(f"metadata must map strings to strings, got {checks.brief(metadata)}")
    return metadata


def _warn_of_differences(programs: Sequence[Program], walks: Sequence[TFLiteWalk]) -> None:
    """One warning for all that keeps LiteRT from computing the same integers."""
    nodes = [node for program in programs for node in program.graph.walk()]
    used = {node.options["numerics"] for node in nodes if "numerics" in node.options}
    used |= {InputFormat(*c).numerics for node in nodes if (c := node.options.get("codes"))}
    lost = [
        name
        for walk in walks
        for name, node in walk.float_layers.items()
        if node.layer and (node.op.startswith("q.") or node.options.get("codes"))
    ]
    found = [f"{place}: {why}" for walk in walks for place, why in walk.differences.items()]
    if others := sorted({name.removesuffix("-qdq") for name in used} - {"litert"}):
        found.insert(
            0, f"the model rounds as {' and '.join(map(repr, others))}, and LiteRT otherwise"
        )
    found = [f"Codes can be a step from jqnn's: {'; '.join(found)}."] if found else []
    if lost:
        found.append(f"LiteRT will run these integer layers in float: {', '.join(lost)}.")
    if found and others:
        found.append(
            "The recipe 'litert' makes a model for LiteRT's integer kernels, and so does any "
            "recipe with numerics: litert and target: litert, which may have 4-bit weights."
        )
    if found:
        warn(" ".join(found).removesuffix("."))
