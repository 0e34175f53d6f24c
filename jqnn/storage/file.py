"""Saving and loading: one safetensors file, whose metadata describes the graph."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from jqnn import _limits as limits
from jqnn._util import PathLike, PyTree, existing_file, first_line, replacing, warn
from jqnn.core import checks
from jqnn.graph import trees
from jqnn.graph.ir import Graph
from jqnn.graph.run import FOREIGN
from jqnn.graph.signature import Signature
from jqnn.model.entries import EntryPoints, places
from jqnn.model.qmodel import Program, QModel, parts, require_qmodel, with_check
from jqnn.spec.methods import as_text
from jqnn.storage import consistency, params
from jqnn.storage.description import ModelDescription, describe, rebuild
from jqnn.storage.tensors import Tensors, type_name

FORMAT_VERSION = 1
_VERSION, _MODEL, _CHECKSUM = "jqnn.version", "jqnn.model", "jqnn.sha256"
_ENTRY_POINTS, _TREE = "jqnn.entry_points", "jqnn.tree"


def save(
    qmodel: QModel | EntryPoints | PyTree,
    path: PathLike,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a quantized model, or a pytree with `QTensor`s, to one safetensors file.

    The file holds the model's graph as well as its parameters, but no sharding. If saving fails, an
    existing file at `path` is left unchanged.

    Args:
        qmodel: A `QModel`, `EntryPoints`, or a pytree such as `quantize_params` returns.
        path: The file to write, by convention with the suffix `.jqnn`.
        metadata: Strings of your own to add to a model's `metadata`. A pytree takes none.

    Raises:
        ValueError: If the model has a step that a file cannot hold, such as a host callback.

    Examples:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> import jqnn
        >>> w, x = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda x: x @ w, [x], "w8a8")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.jqnn")
        ...     jqnn.save(qmodel, path, metadata={"dataset": "noise"})
        ...     jqnn.load(path).metadata["dataset"]
        'noise'
    """
    if not isinstance(qmodel, QModel | EntryPoints):
        if not params.is_tree(qmodel):
            require_qmodel(qmodel, "a QModel or a tree with QTensors")
        if metadata:
            raise ValueError("metadata= is for models. A tree can hold strings as leaves instead")
        return _write(path, _TREE, params.describe(qmodel, leaves := Tensors()), leaves)
    texts = {**qmodel.metadata, **(metadata or {})}
    if not all(isinstance(text, str) for pair in texts.items() for text in pair):
        raise TypeError(f"metadata must map strings to strings, got {checks.brief(metadata)}")
    tensors = Tensors()

    def described(model: QModel, stored: Mapping[int, int]) -> ModelDescription:
        program, constants = parts(model)
        require_savable(program.graph, program.signature, constants)
        _warn_of_classes(program.signature)
        program = dataclasses.replace(program, metadata=tuple(texts.items()))
        description = describe(program, constants, stored, tensors)
        return msgspec.structs.replace(description, check=model._check)

    content: Any
    if isinstance(qmodel, QModel):
        key, content = _MODEL, described(qmodel, {})
    else:
        key = _ENTRY_POINTS
        content = {name: described(qmodel[name], own) for name, own in places(qmodel).items()}
    return _write(path, key, content, tensors)


def _write(path: PathLike, key: str, content: Any, tensors: Tensors) -> None:
    text = msgspec.json.encode(content, enc_hook=as_text).decode()
    header = {_VERSION: str(FORMAT_VERSION), key: text, _CHECKSUM: _checksum(text, tensors)}
    with replacing(path) as stream:
        stream.write(safetensors.numpy.save(tensors, header))


def load(path: PathLike, *, like: PyTree = None) -> QModel | EntryPoints | PyTree:
    """Read a model or a pytree that `save` wrote.

    Loading needs none of the model's code, and runs no code from the file. If the original model
    returned a class of its own, the loaded one returns a dict of its fields that can also be read
    by attribute and by position: `out["logits"]`, `out.logits` or `out[0]`. The class's methods and
    static fields are not saved.

    Args:
        path: The file to read.
        like: For a saved pytree, one with the same paths, whose container classes the result takes.
            The float model or its shapes will do. Without it, a class of your own loads as a dict.

    Returns:
        The `QModel`, `EntryPoints` or pytree that was saved.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, has a later format version, or exceeds a size limit.

    Examples:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> import jqnn
        >>> w, x = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda x: x @ w, [x], "w8a8")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.jqnn")
        ...     jqnn.save(qmodel, path)
        ...     loaded = jqnn.load(path)
        >>> np.array_equal(loaded(x), qmodel(x))
        True
    """
    key, text, tensors = _read(path)
    if key != _TREE and like is not None:
        raise ValueError(f"like= is for trees, but {str(path)!r} holds a model")

    def rebuilt(description: ModelDescription) -> QModel:
        program, constants = rebuild(description, tensors)
        _require_types(program, tensors)
        qmodel = with_check(QModel(program, constants), description.check)
        qmodel.summary()  # traces every node, so a graph that does not fit its tensors fails now
        return qmodel

    with loading(path):
        if key == _TREE:
            content = msgspec.json.decode(text, type=params.Tree)
            _require_described(tensors, [content])
            tree = params.rebuild(content, tensors)
            return tree if like is None else params.arranged(tree, like)
        if key == _MODEL:
            description = msgspec.json.decode(text, type=ModelDescription)
            _require_described(tensors, [description])
            return rebuilt(description)
        entries = msgspec.json.decode(text, type=dict[str, ModelDescription])
        _require_described(tensors, entries.values())
        return EntryPoints({name: rebuilt(each) for name, each in entries.items()})


@contextlib.contextmanager
def loading(path: PathLike) -> Iterator[None]:
    """Turn any error into a `ValueError` that names the file, which can hold anything."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = first_line(error).removeprefix("ValueError: ")
        if isinstance(error, RecursionError):
            cause = "its description is nested too deeply"
        raise ValueError(f"cannot load {str(path)!r}: {cause}") from error


def require_version(path: PathLike, found: str | None, known: int, kind: str) -> None:
    name = repr(str(path))
    if found is None:
        raise ValueError(f"{name} is a safetensors file, but not {kind}")
    if found != str(known):
        raise ValueError(
            f"{name} has format version {found!r}, but this jqnn reads version {known}. "
            "Upgrade jqnn"
        )


def _read(path: PathLike) -> tuple[str, str, Tensors]:
    name, source = repr(str(path)), existing_file(path, "the model file")
    limits.require_memory(name, source.stat().st_size)
    try:
        with safetensors.safe_open(source, "numpy") as file:
            header = file.metadata() or {}
            require_version(path, header.get(_VERSION), FORMAT_VERSION, "a model that jqnn saved")
            with loading(path):
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is not a jqnn model, or is cut short ({error})") from error
    key = next((key for key in (_ENTRY_POINTS, _TREE) if key in header), _MODEL)
    text = header.get(key, "")
    if header.get(_CHECKSUM) != _checksum(text, tensors):
        raise ValueError(f"{name} is damaged: its content does not match its checksum")
    return key, text, tensors


def _require_described(
    tensors: Tensors, descriptions: Iterable[ModelDescription | params.Tree]
) -> None:
    named = {
        name
        for each in descriptions
        for value, constant in each.constants.items()
        for name in constant.tensor_names(getattr(each, "stored", {}).get(value, value))
    }
    for name in sorted(named - tensors.keys()):
        raise ValueError(f"its description needs the tensor {name!r}, which it lacks")
    for name in sorted(tensors.keys() - named):
        raise ValueError(f"its description has no place for its tensor {name!r}")


def _checksum(text: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def require_savable(graph: Graph, signature: Signature, constants: Mapping[int, Any]) -> None:
    foreign = {node.options["primitive"] for node in graph.walk() if node.op == FOREIGN}
    if "cond" in foreign:  # every other conditional has become a `switch`
        raise ValueError(
            "cannot save a model that chooses its code by platform, as lax.platform_dependent and "
            "the convolutions of jqnn.ops do. Write a float convolution for quantize_model to "
            "quantize, or use a layer of jqnn.nnx or jqnn.linen"
        )
    if foreign:
        raise ValueError(
            f"cannot save a model that uses {', '.join(map(repr, sorted(foreign)))}: the file "
            "format has no op for that. Apply that step outside the function that you quantize"
        )
    consistency.require_within_limits(graph)
    for held in (*signature.types, *jax.tree.leaves(constants)):
        type_name(held.dtype)


def _warn_of_classes(signature: Signature) -> None:
    if custom := trees.custom_types(signature.arguments):
        names = ", ".join(sorted({cls.__name__ for cls in custom}))
        warn(f"a file cannot hold the class {names}: the loaded model takes a dict of its fields")


def _require_types(program: Program, tensors: Tensors) -> None:
    dtypes = [t.dtype for t in program.signature.types] + [x.dtype for x in tensors.values()]
    if np.float64 in dtypes and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError("the model computes in float64, which needs JAX_ENABLE_X64=1")
