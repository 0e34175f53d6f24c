"""`to_onnx`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqnn._util import PathLike, lookup, warn, writable_file
from jqnn.core.formats import format_of
from jqnn.interop.onnx_out.protos import Nodes
from jqnn.interop.onnx_out.rounding import ROUND_AS_ONNX
from jqnn.interop.onnx_out.rules import layers
from jqnn.interop.onnx_out.walk import Walk
from jqnn.interop.symbolic import without_guesses
from jqnn.interop.writing.names import port_names
from jqnn.interop.writing.result import OnnxExport
from jqnn.model.qmodel import Program, QModel, parts, require_qmodel
from jqnn.ops.products.float_io import InputFormat


def to_onnx(
    qmodel: QModel,
    path: PathLike,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weight_dtype: str = "auto",
    external_data: bool | None = None,
    exact: bool = True,
) -> OnnxExport:
    """Write the model in QDQ form, with its open sizes, and say what will run in float.

    Args:
        qmodel: The model. The file takes and returns its arrays, in their layouts and types.
        path: The file to write. Nothing is written if any op has no ONNX form.
        input_names: One for each array that it takes. By default they are those of the file that
            it was imported from, or else come from its arguments' structure.
        output_names: The same for the arrays that it returns.
        weight_dtype: How the layers' codes are stored. On x86, "int8" is the faster, but without
            VNNI its sums can saturate; those of "uint8" never do. "auto" follows `exact`.
        external_data: Whether the weights go beside it, to `path` + ".data". By default they do
            if one file cannot hold them, at 2 GB.
        exact: Whether the file gives the model's results in a default session on any CPU. With
            False it uses ONNX Runtime's quickest kernels, which saturate or round otherwise.
    """
    (program, constants), file = parts(require_qmodel(qmodel)), writable_file(path)
    lookup("weight_dtype", weight_dtype, dict.fromkeys(("auto", "int8", "uint8")))
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, got {exact!r}")
    inputs, outputs = port_names(qmodel, input_names, output_names)

    def written(program: Program) -> tuple[Nodes, Walk, Any]:
        nodes = Nodes(reserved=(*inputs, *outputs))
        walk = Walk(program, constants, nodes, inputs, weight_dtype, exact)
        return nodes, walk, walk.run()

    try:
        nodes, walk, (given, found) = written(program)
    except ValueError as error:
        if not program.signature.guessed:
            raise
        nodes, walk, (given, found) = written(program := without_guesses(program))
        types = ", ".join(map(str, program.signature.types))
        warn(f"the file takes only {types}. With an open length, {' '.join(str(error).split())}")
    for y, name in zip(found, outputs, strict=True):
        nodes.expose(str(y.source), name)
    sides = [
        [(name, x.shape, x.dtype) for name, x in zip(names, tensors, strict=True)]
        for names, tensors in ((inputs, given), (outputs, found))
    ]
    nbytes = sum(f.stat().st_size for f in nodes.save(file, sides[0], sides[1], external_data))
    _warn_of_differences(program, walk, exact)
    floats = tuple(walk.float_ops.values()), tuple(walk.float_layers)
    return OnnxExport(Path(path), nbytes, inputs, outputs, *floats)


def _warn_of_differences(program: Program, walk: Walk, exact: bool) -> None:
    coded = {
        node: InputFormat(*c) for node in program.graph.walk() if (c := node.options.get("codes"))
    }
    on_integers = [node for node, given in coded.items() if format_of(given.dtype).is_integer]
    lost = [
        name
        for name, node in walk.float_layers.items()
        if node.op in layers.RULES or node in on_integers
    ]
    if lost:
        reasons = {step.reason: None for step in walk.float_ops.values() if step.name in lost}
        warn(
            f"ONNX Runtime will run these integer layers in float: {', '.join(lost)}. "
            f"Reasons: {'; '.join(reasons)}"
        )
    used = {node.options.get("numerics", "onnx") for node in program.graph.walk()}
    used |= {given.numerics for given in coded.values()}
    if not exact and (others := sorted(used.difference(ROUND_AS_ONNX))):
        warn(
            f"the model rounds as {' and '.join(map(repr, others))}, but with exact=False the file "
            "rounds as ONNX does, so each op's results can be a step apart"
        )
