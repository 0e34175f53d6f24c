"""Running a file in LiteRT itself, to compare with."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn._util import PathLike, extra
from jqnn.interop.tflite_in.model import Model, Tensor
from jqnn.interop.tflite_in.reading import read


def run_in_runtime(
    path: PathLike, feeds: Sequence[np.ndarray], signature: str | None = None
) -> dict[str, np.ndarray]:
    """Each node's outputs from LiteRT's reference kernels, by name, in the order in which they run.

    Examples run one at a time, each from fresh states, and their results are joined along axis 0.
    Nodes that only prepare constants, such as float16 weights, are left out.
    """
    litert = extra("ai_edge_litert.interpreter", "litert")
    model = read(path, signature)
    examples, places = _examples(model, feeds), {t: i for i, t in enumerate(model.tensors)}
    results: dict[Tensor, list[Any]] = {tensor: [] for tensor in _computed(model)}
    has_states, interpreter = any(tensor.is_variable for tensor in model.tensors), None
    try:
        for example in examples:
            if interpreter is None or has_states:
                interpreter = _interpreter(litert, path)
            _invoke(interpreter, model, dict(zip(model.inputs, example, strict=True)), places)
            for tensor, parts in results.items():
                # LiteRT cannot hand over a tensor without values.
                is_given = tensor.data is not None
                parts.append(
                    tensor.data if is_given else interpreter.get_tensor(places[tensor], model.index)
                )
    except (ValueError, RuntimeError) as error:
        # It repeats a complaint for every tensor, on one line.
        cause = textwrap.shorten(str(error), 200, placeholder=" ...")
        raise ValueError(f"LiteRT cannot run {str(path)!r}: {cause}") from error
    return {
        tensor.name: np.concatenate([np.atleast_1d(part) for part in parts])
        if model.takes_one_example
        else parts[0]
        for tensor, parts in results.items()
    }


def _interpreter(litert: Any, path: PathLike) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        return litert.Interpreter(
            model_path=str(path),
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )


def _invoke(
    interpreter: Any, model: Model, feeds: dict[Tensor, np.ndarray], places: dict[Tensor, int]
) -> None:
    if model.index:  # only its signature reaches a later subgraph
        named = {key: feeds[x] for key, x in model.input_keys.items() if x in feeds}
        interpreter.get_signature_runner(model.signature)(**named)
        return
    for tensor, x in feeds.items():
        if x.shape != tensor.shape:
            interpreter.resize_tensor_input(places[tensor], x.shape)
    interpreter.allocate_tensors()
    for tensor, x in feeds.items():
        interpreter.set_tensor(places[tensor], x)
    interpreter.invoke()


def _computed(model: Model) -> list[Tensor]:
    varying = dict.fromkeys(model.inputs)
    for node in model.nodes:
        if any(tensor in varying for tensor in node.operands):
            varying |= dict.fromkeys(node.outputs)
    return list(dict.fromkeys([*list(varying)[len(model.inputs) :], *model.outputs]))


def _examples(model: Model, feeds: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """The feeds of each run. One that has the file's own shape serves every example."""
    if len(feeds) != len(model.inputs):
        raise ValueError(f"the model has {len(model.inputs)} inputs, but feeds has {len(feeds)}")
    columns = []
    for tensor, feed in zip(model.inputs, map(np.asarray, feeds), strict=True):
        is_batch = model.holds_one_example(tensor) and feed.ndim > 0 and len(feed) > 0
        # Without 64-bit mode, the imported model takes int32 in place of int64.
        fits = feed.dtype == tensor.dtype or (tensor.type, feed.dtype) == ("int64", np.int32)
        if not fits or not tensor.can_take((1, *feed.shape[1:]) if is_batch else feed.shape):
            raise ValueError(
                f"the input {tensor.name!r} is {tensor.type}{list(tensor.shape)}, "
                f"but its feed is {feed.dtype}{list(feed.shape)}"
            )
        typed = feed.astype(tensor.dtype, copy=False)
        columns.append(list(typed[:, None]) if is_batch else [typed])
    count = max(map(len, columns), default=1)
    if any(len(column) not in (1, count) for column in columns):
        raise ValueError(f"the feeds hold different numbers of examples: {[*map(len, columns)]}")
    return [[column[index % len(column)] for column in columns] for index in range(count)]
