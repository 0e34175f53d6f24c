"""What the command's MODEL and --data arguments name."""

import dataclasses
import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jqnn._util import existing_file, first_line, lookup, suggest
from jqnn.data.examples import Examples, holds_pictures, open_examples
from jqnn.data.pictures import Preprocessing
from jqnn.graph.entries import EntryPoints
from jqnn.graph.qmodel import QModel, parts
from jqnn.interop.opening import names_model_file, open_model
from jqnn.interop.ports import ports

_PREPROCESSING = "preprocessing"


def file_of(name: str) -> Path:
    """The file that a MODEL argument reads, if it reads one."""
    return Path(name if names_model_file(name) else name.rpartition(":")[0])


def pick(found: QModel | EntryPoints, file: Path, entry: str | None) -> QModel:
    """The one model of an opened file, or the entry point that `--entry` names."""
    if isinstance(found, QModel):
        if entry is not None:
            raise ValueError(f"--entry {entry} picks an entry point, but {str(file)!r} has none")
        return found
    if entry is None and len(found) > 1:
        raise ValueError(f"{str(file)!r} has the entry points {list(found)}: pick one with --entry")
    return lookup("--entry", entry or next(iter(found)), found)


def load_model(name: str) -> tuple[Any, Any]:
    """The model and its variables, from a file, the zoo or `module:factory`."""
    if names_model_file(name):
        return open_model(name), None
    if ":" not in name:
        from jqnn import zoo

        if name not in zoo.names():
            raise ValueError(
                f"the model {name!r} is neither module:factory nor in the zoo "
                f"({', '.join(zoo.names())}). {suggest(name, zoo.names())}"
            )
        return zoo.load(name), None
    source, _, attribute = name.rpartition(":")
    members = _members(source)
    if attribute not in members:
        public = (member for member in members if not member.startswith("_"))
        raise ValueError(f"{source!r} has no {attribute!r}. {suggest(attribute, public)}")
    try:
        inspect.signature(members[attribute]).bind()
    except TypeError:
        raise TypeError(
            f"{name!r} must be a function that takes nothing and returns the model"
        ) from None
    made = _users_code(f"{name}()", members[attribute])
    return made if isinstance(made, tuple) and len(made) == 2 else (made, None)


def _members(source: str) -> dict[str, Any]:
    if source.endswith(".py"):
        file = existing_file(source, "the model's file")
        sys.path.insert(0, str(file.resolve().parent))
        return _users_code(f"running {source!r}", lambda: runpy.run_path(str(file)))
    sys.path.insert(0, os.getcwd())
    return vars(_users_code(f"importing {source!r}", lambda: importlib.import_module(source)))


def _users_code(what: str, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:
        raise ValueError(f"{what} failed: {first_line(error)}") from error


def picture_changes(size: int | None, mean: str | None, std: str | None) -> dict[str, Any]:
    """The fields of `Preprocessing` that the options set."""
    changes: dict[str, Any] = {} if size is None else {"size": size}
    for name, text in (("mean", mean), ("std", std)):
        try:
            changes |= {} if text is None else {name: tuple(map(float, text.split(",")))}
        except ValueError:
            raise ValueError(f"--{name} {text!r} must be numbers with commas between") from None
    return changes


def examples_for_model(
    model: Any,
    data: Path,
    keys: Sequence[str],
    changes: Mapping[str, Any],
    saved: QModel | None = None,
) -> tuple[Examples, dict[str, str]]:
    """The examples, and the metadata with which `jqnn run` prepares pictures the same way.

    If the model has been quantized and `saved`, pictures are prepared as they were then.
    """
    is_file = isinstance(model, QModel)
    own = _preprocessing_of(model) if is_file else getattr(model, _PREPROCESSING, None)
    preprocess = (saved and _preprocessing_of(saved)) or own or Preprocessing()
    if not isinstance(preprocess, Preprocessing):
        if changes:
            raise ValueError(
                "--image-size, --mean and --std cannot change the model's own preprocessing"
            )
        return open_examples(data, preprocess, keys), {}
    preprocess = _changed(preprocess, changes)
    metadata = dict(model.metadata) if is_file else {}
    if own is not None or holds_pictures(data):
        metadata[_PREPROCESSING] = msgspec.json.encode(preprocess).decode()
    return open_examples(data, preprocess, keys, _input_names(model) if is_file else ()), metadata


def examples_for_saved(
    qmodel: QModel, data: Path, keys: Sequence[str], changes: Mapping[str, Any]
) -> Examples:
    def preprocess(picture: Path) -> Any:
        if (known := _preprocessing_of(qmodel)) is None:
            raise ValueError(
                "the model does not say how pictures become its input: "
                "give --data as a .npy or .npz file"
            )
        return _changed(known, changes)(picture)

    if changes and not holds_pictures(data):
        raise ValueError(f"--image-size, --mean and --std are for pictures, unlike {str(data)!r}")
    return open_examples(data, preprocess, keys, _input_names(qmodel))


def _input_names(qmodel: QModel) -> list[str]:
    return [port.name for port in ports(qmodel, "inputs")]


def _changed(preprocess: Preprocessing, changes: Mapping[str, Any]) -> Preprocessing:
    """One number for the mean or the deviation serves every channel."""
    fields = {"mean": preprocess.mean, "std": preprocess.std, **changes}
    for name in ("mean", "std"):
        fields[name] *= len(preprocess.mean) if len(fields[name]) == 1 else 1
    return dataclasses.replace(preprocess, **fields)


def _preprocessing_of(qmodel: QModel) -> Preprocessing | None:
    """What it was saved with or, for an imported model, what its one input looks like."""
    if (text := qmodel.metadata.get(_PREPROCESSING)) is not None:
        return msgspec.json.decode(text, type=Preprocessing)
    types = parts(qmodel)[0].signature.types
    if not ports(qmodel, "inputs") or len(types) != 1 or len(types[0].shape) != 4:
        return None
    (_, *sizes), dtype = types[0]
    is_first = sizes[-1] not in (1, 3)
    channels = sizes.pop(0 if is_first else -1)
    if channels not in (1, 3) or (dtype.kind != "f" and dtype.itemsize > 1):
        return None
    size: Any = tuple(sizes) if all(isinstance(side, int) for side in sizes) else None
    zeros, ones = ((value,) * (3 if channels == 3 else 1) for value in (0.0, 1.0))
    name = "float32" if dtype.kind == "f" else dtype.name
    return Preprocessing(size, mean=zeros, std=ones, channels_first=is_first, dtype=name)
