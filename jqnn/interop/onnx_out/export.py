"""`to_onnx`: check the arguments, write the graph, and warn of what will differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqnn._util import PathLike, lookup, warn, writable_file
from jqnn.core.formats import format_of
from jqnn.interop.onnx_out.protos import Nodes
from jqnn.interop.onnx_out.rounding import ROUND_AS_ONNX
from jqnn.interop.onnx_out.rules import layers
from jqnn.interop.onnx_out.walk import OnnxWalk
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
    """Write a quantized model as an ONNX file.

    The file takes and returns the model's arrays in their own layouts and types. Open sizes, such
    as the batch size, stay open, and a run fails on sizes that the model would refuse. The file
    uses opset 21 and standard operators only. It needs the extra `onnx`.

    By default, integer ops return jqnn's integers in a default session of ONNX Runtime. Float ops
    agree up to float rounding. A warning names any integer layer that will run in float.

    If an open length that never varied in calibration cannot be written, the file takes only the
    length that was seen, with a warning.

    Args:
        qmodel: The model to write.
        path: The file to write. An existing file is replaced only once the new one is complete.
        input_names: A name for each input array, in the order of `jax.tree.leaves`. By default an
            imported model keeps its own names, a dict gives its keys, and any other input is called
            "input", or "input_0", "input_1" and so on.
        output_names: A name for each output array, with defaults of the same kind.
        weight_dtype: The type that stores 8-bit weights: "auto", "int8" or "uint8". On x86, int8 is
            faster, but its sums can saturate on a CPU without VNNI. "auto" picks int8 for a layer
            whose codes lie within ±64, where they cannot saturate, and otherwise uint8. With
            `exact=False` it keeps int8, except in convolutions of up to 4 input channels.
        external_data: Whether the weights go to a second file, `path` + ".data". By default they do
            only if they pass ONNX's limit of 2 GB.
        exact: Whether the file must return the model's results. With False, it uses ONNX Runtime's
            fastest kernels and no look-up tables. Sums may then saturate, weight-only layers round
            their inputs to int8, another runtime's `numerics` becomes ONNX's, transposed
            convolutions and those with a fused activation or per-channel zero points may run in
            float, maxima and sorts may skip NaN, and `erfc` and the sigmoid lose relative accuracy
            near 0.

    Returns:
        An `OnnxExport` with the file's size, its names and the ops that will run in float.

    Raises:
        ValueError: If the model has ops that ONNX cannot express. The message lists them all, and
            no file is written.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jqnn
        >>> x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda x: x @ w, [x], "w8a8")
        >>> import onnxruntime
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     exported = jqnn.interop.to_onnx(qmodel, f"{folder}/model.onnx")
        ...     session = onnxruntime.InferenceSession(exported.path)
        >>> exported.input_names
        ('input',)
        >>> session.run(None, {"input": x[:3]})[0].shape
        (3, 8)
    """
    (program, constants), file = parts(require_qmodel(qmodel)), writable_file(path)
    lookup("weight_dtype", weight_dtype, dict.fromkeys(("auto", "int8", "uint8")))
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, got {exact!r}")
    if not isinstance(external_data, bool | None):
        raise TypeError(f"external_data must be True, False or None, got {external_data!r}")
    inputs, outputs = port_names(qmodel, input_names, output_names)

    def walked(program: Program) -> tuple[Nodes, OnnxWalk, Any]:
        nodes = Nodes(reserved=(*inputs, *outputs))
        walk = OnnxWalk(program, constants, nodes, inputs, weight_dtype, exact)
        return nodes, walk, walk.run()

    try:
        nodes, walk, (given, found) = walked(program)
    except ValueError as error:
        if not program.signature.guessed:
            raise
        nodes, walk, (given, found) = walked(program := without_guesses(program))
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


def _warn_of_differences(program: Program, walk: OnnxWalk, exact: bool) -> None:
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
            f"That costs speed and memory. Reasons: {'; '.join(reasons)}"
        )
    used = {node.options.get("numerics", "onnx") for node in program.graph.walk()}
    used |= {given.numerics for given in coded.values()}
    if not exact and (others := sorted(used.difference(ROUND_AS_ONNX))):
        warn(
            f"the model rounds as {' and '.join(map(repr, others))}, but with exact=False the file "
            "rounds as ONNX does, so each op's results can be a step apart"
        )
