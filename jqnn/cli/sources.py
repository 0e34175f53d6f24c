"""What the command's MODEL and --data arguments name."""

import dataclasses
import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jqnn._util import existing_file, first_line, suggest
from jqnn.data.examples import Examples, holds_pictures, open_examples
from jqnn.data.pictures import Preprocessing
from jqnn.graph.qmodel import QModel

_PREPROCESSING = "preprocessing"


def load_model(name: str) -> tuple[Any, Any]:
    """The model and its variables, from the zoo or from `module:factory`."""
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


def examples_for_model(
    model: Any, data: Path, keys: Sequence[str], image_size: int | None, saved: QModel | None = None
) -> tuple[Examples, dict[str, str]]:
    """The examples, and the metadata with which `jqnn run` prepares pictures the same way.

    If the model has been quantized and `saved`, pictures are prepared as they were then.
    """
    own = getattr(model, _PREPROCESSING, None)
    preprocess = (saved and _saved_preprocessing(saved)) or own or Preprocessing()
    if not isinstance(preprocess, Preprocessing):
        if image_size is not None:
            raise ValueError("--image-size cannot change the model's own preprocessing function")
        return open_examples(data, preprocess, keys), {}
    if image_size is not None:
        preprocess = dataclasses.replace(preprocess, size=image_size)
    is_known = own is not None or holds_pictures(data)
    metadata = {_PREPROCESSING: msgspec.json.encode(preprocess).decode()} if is_known else {}
    return open_examples(data, preprocess, keys), metadata


def examples_for_saved(qmodel: QModel, data: Path, keys: Sequence[str]) -> Examples:
    def preprocess(picture: Path) -> Any:
        if (remembered := _saved_preprocessing(qmodel)) is None:
            raise ValueError(
                "the saved model does not say how pictures become its input: "
                "give --data as a .npy or .npz file"
            )
        return remembered(picture)

    return open_examples(data, preprocess, keys)


def _saved_preprocessing(qmodel: QModel) -> Preprocessing | None:
    text = qmodel.metadata.get(_PREPROCESSING)
    return None if text is None else msgspec.json.decode(text, type=Preprocessing)
