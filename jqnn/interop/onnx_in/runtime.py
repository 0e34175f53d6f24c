"""Running a file in ONNX Runtime itself, to compare with.

Asking the runtime for a tensor changes which ops it fuses. So the file is optimized as it is, and
the tensors are then taken from the optimized model.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from jqnn._util import PathLike, extra, first_line, warn
from jqnn.interop.onnx_in.reading import OnnxGraph, OnnxNode, read_graph, read_model

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
# Where each operator that ONNX Runtime fuses takes the scale of its result, if not fourth.
_SCALE_PLACES = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7, "QLinearWhere": 7} | (
    dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)
)


class KernelResult(NamedTuple):
    values: np.ndarray
    kernel: str  # the runtime's operator that gave them


def run_in_runtime(path: PathLike, feeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs, and the codes on the way (or the floats, if there are none), in order."""
    return {name: seen.values for name, seen in observe(path, feeds).items()}


def exact_session(model: Any, **settings: Any) -> Any:
    """A default session, but that its sums do not saturate on a CPU without VNNI."""
    runtime = extra("onnxruntime", "onnx")

    def session(moves_weights: str) -> Any:
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.x64quantprecision", moves_weights)
        for name, value in settings.items():
            setattr(options, name, value)
        return runtime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantSharing"]
        )

    errors = runtime.capi.onnxruntime_pybind11_state
    try:
        return session("1")
    except errors.NotImplemented:
        return session("0")  # int8 inputs have no kernel for uint8 weights, and need none
    except errors.Fail:
        default = session("0")
    warn("ONNX Runtime's exact sums fail on this file, so its own may saturate without VNNI")
    return default


def observe(path: PathLike, feeds: Sequence[np.ndarray]) -> dict[str, KernelResult]:
    graph, levels = read_graph(path), extra("onnxruntime", "onnx").GraphOptimizationLevel
    model, by_scale = _with_own_parameters(path, graph)
    try:
        with tempfile.TemporaryDirectory() as folder:
            # The last level only changes layouts.
            file, level = str(Path(folder, "optimized.onnx")), levels.ORT_ENABLE_EXTENDED
            exact_session(
                model.SerializeToString(),
                optimized_model_filepath=file,
                graph_optimization_level=level,
            )
            model = onnx.load(file)
        wanted = _counterparts(graph, model, by_scale)
        names = list(dict.fromkeys(own for own, _ in wanted.values()))
        given = {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in given)
        session = exact_session(
            model.SerializeToString(), graph_optimization_level=levels.ORT_DISABLE_ALL
        )
        runs = [session.run(names, feed) for feed in _runs(graph, feeds)]
    except Exception as error:  # the runtime has an exception class for each of its error codes
        raise ValueError(f"ONNX Runtime cannot run {str(path)!r}: {first_line(error)}") from error

    found = {
        name: parts[0] if len(parts) == 1 else np.concatenate(np.atleast_1d(*parts))
        for name, parts in zip(names, zip(*runs, strict=True), strict=True)
    }
    signed = {node.outputs[0] for node in graph.nodes if _gives_int8(node, graph)}
    observed = {}
    for name, (own, kernel) in wanted.items():
        is_moved = name in signed and found[own].dtype == np.uint8
        observed[name] = KernelResult(
            (found[own] ^ 128).view(np.int8) if is_moved else found[own], kernel
        )
    codes = {n for n, (y, _) in observed.items() if y.dtype.kind in "iu" and y.itemsize < 4}
    shown = codes.union(graph.outputs) if codes else observed
    return {name: seen for name, seen in observed.items() if name in shown}


def _gives_int8(node: OnnxNode, graph: OnnxGraph) -> bool:
    zero = graph.constants.get((*node.inputs, "", "", "")[2])
    return node.op.endswith("QuantizeLinear") and zero is not None and zero.dtype == np.int8


def _with_own_parameters(
    path: PathLike, graph: OnnxGraph
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model, where each conversion has its own parameters, and what each scale rounds to.

    Fusing renames tensors but keeps their scales, which thus tell them apart. The runtime's exact
    sums also fail on weights that share a zero point.
    """
    model, by_scale = read_model(path), {}
    del model.graph.initializer[:]
    held = dict(graph.constants)
    for index, node in enumerate(model.graph.node):
        for place in range(1, len(node.input)) if node.op_type in _CONVERSIONS else ():
            if node.input[place] in graph.constants:
                name = f"{node.input[place]} {place} of node {index}"
                held[name], node.input[place] = held[node.input[place]], name
        if node.op_type == "QuantizeLinear" and node.input[1] not in graph.names:
            by_scale[node.input[1]] = node.output[0]
    model.graph.initializer.extend(map(numpy_helper.from_array, held.values(), held))
    # Before version 4 every weight has to be an input too, and the new ones are not.
    model.ir_version = max(model.ir_version, 4)
    for each in [each for each in model.graph.input if each.name in held]:
        model.graph.input.remove(each)
    return model, by_scale


def _counterparts(
    graph: OnnxGraph, optimized: onnx.ModelProto, by_scale: dict[str, str]
) -> dict[str, tuple[str, str]]:
    """For each tensor that outlived optimizing, in order, its new name and its kernel."""
    found = {name: (name, "") for name in graph.outputs}
    scales = [(*n.input, *[""] * 8)[_SCALE_PLACES.get(n.op_type, 3)] for n in optimized.graph.node]
    for node in optimized.graph.node:
        found |= {name: (name, node.op_type) for name in node.output if name}
    for node, scale in zip(optimized.graph.node, scales, strict=True):
        # A quantizer that the runtime copied across a move now rounds another tensor too.
        if scale in by_scale and scales.count(scale) == 1:
            found.setdefault(by_scale[scale], (node.output[0], node.op_type))
    varying = {each.name for each in graph.inputs}
    for each in graph.nodes:
        varying.update(each.outputs if varying & each.reads and each.op != "Shape" else ())
    made = [name for each in graph.nodes for name in each.outputs if name in varying]
    return {name: found[name] for name in (*made, *graph.outputs) if name in found}


def _runs(graph: OnnxGraph, feeds: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
    """One for each example if the file takes only one, and else one for all."""
    pairs = zip(graph.inputs, feeds, strict=True)
    arrays = {each: np.asarray(feed, each.dtype) for each, feed in pairs}
    split = [each for each, x in arrays.items() if (each.shape or ())[:1] == (1,) and len(x) > 1]
    return [
        {each.name: x[index : index + 1] if each in split else x for each, x in arrays.items()}
        for index in range(len(arrays[split[0]]) if split else 1)
    ]
