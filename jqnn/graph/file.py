"""Saving and loading: one safetensors file, whose metadata describes the graph."""

import dataclasses
import hashlib
from collections.abc import Mapping

import jax
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from jqnn._util import PathLike, existing_file, first_line, replacing, warn
from jqnn.core import checks
from jqnn.graph import trees
from jqnn.graph.description import Description, Tensors, describe, rebuild
from jqnn.graph.qmodel import Program, QModel, parts
from jqnn.graph.run import FOREIGN

FORMAT_VERSION = 1
_VERSION, _MODEL, _CHECKSUM = "jqnn.version", "jqnn.model", "jqnn.sha256"


def save(qmodel: QModel, path: PathLike, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write a model to one file. If that fails, a file that was there stays whole.

    `metadata` is text of your own, which comes back as `qmodel.metadata`.
    """
    if not isinstance(qmodel, QModel):
        raise TypeError(f"qmodel must be a QModel, got {checks.brief(qmodel)}")
    program, constants = parts(qmodel)
    texts = {**qmodel.metadata, **(metadata or {})}
    if not all(isinstance(text, str) for pair in texts.items() for text in pair):
        raise TypeError(f"metadata must map strings to strings, got {checks.brief(metadata)}")
    _require_portable(program)
    description, tensors = describe(
        dataclasses.replace(program, metadata=tuple(texts.items())), constants
    )
    text = msgspec.json.encode(description).decode()
    header = {_VERSION: str(FORMAT_VERSION), _MODEL: text, _CHECKSUM: _checksum(text, tensors)}
    with replacing(path) as stream:
        stream.write(safetensors.numpy.save(tensors, header))


def load(path: PathLike) -> QModel:
    """Read a saved model. It needs none of the model's code, and runs none from the file."""
    text, tensors = _read(path)
    try:
        description = msgspec.json.decode(text, type=Description)
        program, constants = rebuild(description, tensors)
        _require_types(program, tensors)
        qmodel = QModel(program, constants)
        qmodel.summary()  # traces every node, so a graph that does not fit its tensors fails now
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot load {str(path)!r}: {first_line(error)}") from error
    return qmodel


def _read(path: PathLike) -> tuple[str, Tensors]:
    name = repr(str(path))
    try:
        with safetensors.safe_open(existing_file(path, "the model file"), "numpy") as file:
            header = file.metadata() or {}
            if _VERSION not in header:
                raise ValueError(f"{name} is a safetensors file, but not a model that jqnn saved")
            if header[_VERSION] != str(FORMAT_VERSION):
                raise ValueError(
                    f"{name} has format version {header[_VERSION]!r}, but this jqnn reads version "
                    f"{FORMAT_VERSION}. Upgrade jqnn"
                )
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is not a jqnn model, or is cut short ({error})") from error
    text = header.get(_MODEL, "")
    if header.get(_CHECKSUM) != _checksum(text, tensors):
        raise ValueError(f"{name} is damaged: its content does not match its checksum")
    return text, tensors


def _checksum(text: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _require_portable(program: Program) -> None:
    foreign = {node.options["primitive"] for node in program.graph.walk() if node.op == FOREIGN}
    if foreign:
        raise ValueError(
            f"cannot save a model that uses {', '.join(map(repr, sorted(foreign)))}: the file "
            "format has no op for that. Apply that step outside the function that you quantize"
        )
    signature = program.signature
    custom = trees.custom_types(signature.arguments) + trees.custom_types(signature.results)
    if custom:
        names = ", ".join(sorted({cls.__name__ for cls in custom}))
        warn(f"a file cannot hold the class {names}: the loaded model has a dict of its fields")


def _require_types(program: Program, tensors: Tensors) -> None:
    dtypes = [t.dtype for t in program.signature.types] + [x.dtype for x in tensors.values()]
    if np.float64 in dtypes and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError("the model computes in float64, which needs JAX_ENABLE_X64=1")
