"""Loading the model that the command's MODEL argument names."""

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jqnn._util import existing_file, first_line, lookup, suggest
from jqnn.cli import model_files
from jqnn.cli.options import refuse
from jqnn.core.packed import PackedQTensor
from jqnn.interop.loading import names_model_file
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel


def pick(found: QModel | EntryPoints, file: Path, entry: str | None) -> QModel:
    """The one model of an opened file, or the entry point that `--entry` names."""
    if isinstance(found, QModel):
        refuse(f"picks an entry point, but {str(file)!r} has none", entry=entry)
        return found
    if entry is None and len(found) > 1:
        raise ValueError(f"{str(file)!r} has the entry points {list(found)}: pick one with --entry")
    return lookup("--entry", next(iter(found)) if entry is None else entry, found)


def is_saved(name: str) -> bool:
    """Whether it names a file that holds a graph. The zoo builds the model of a GGUF file."""
    if not names_model_file(name):
        return False
    from jqnn.zoo.reading.gguf.file import names_gguf

    return not names_gguf(Path(name))


def load_float_model(name: str, dequantize: bool) -> tuple[Any, Any]:
    """`load_model`, for a command that quantizes the model or compares with it."""
    model, variables = load_model(name, dequantize)
    is_packed = PackedQTensor.__instancecheck__
    if _is_for_zoo(name) and any(map(is_packed, jax.tree.leaves(model, is_packed))):
        raise ValueError(
            f"{name!r} is already quantized. Start from the original model, or give --dequantize "
            "to turn these weights back into floats"
        )
    return model, variables


def _is_for_zoo(name: str) -> bool:
    return not is_saved(name) and (":" not in name or os.path.exists(os.path.expanduser(name)))


def load_model(name: str, dequantize: bool = False) -> tuple[Any, Any]:
    """Load the model and its variables from a file, a folder, the hub or `module:factory`."""
    if _is_for_zoo(name):
        from jqnn import zoo
        from jqnn.zoo.reading.files import UnknownModelError

        try:
            return zoo.load(name, dequantize=dequantize), None
        except UnknownModelError as error:
            raise ValueError(f"MODEL is no file and no module:factory, and {error}") from error
    why = f"is for a hub model, a folder or a GGUF file, unlike {name!r}"
    refuse(why, dequantize=dequantize or None)
    if is_saved(name):
        if isinstance(found := model_files.read(name), EntryPoints):
            raise ValueError(f"{name!r} is already quantized, into the entry points {list(found)}")
        return found, None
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
