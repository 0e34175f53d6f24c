"""Reading the command's --data as a model's inputs."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jqnn.cli.model_files import ARRAYS, PREPROCESSING
from jqnn.data.examples import Examples, holds_pictures, open_examples
from jqnn.data.names import InputNames
from jqnn.data.pictures import Preprocessing
from jqnn.frontend.models import is_module
from jqnn.graph import trees
from jqnn.interop.ports import ports
from jqnn.model.qmodel import QModel, parts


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
    variables: Any,
    data: Path,
    keys: Sequence[str],
    changes: Mapping[str, Any],
    saved: QModel | None = None,
) -> tuple[Examples, dict[str, str]]:
    """The examples, and the metadata with which `jqnn run` reads its data the same way.

    If the model has been quantized and `saved`, the data is read as it was then.
    """
    _require_pictures(data, changes)
    if getattr(model, "tokenizer", ...) is None and data.suffix.lower() == ".txt":
        raise ValueError(
            f"the model has no tokenizer.json to read {str(data)!r} with: "
            "give --data as a .npy or .npz file of tokens"
        )
    is_file = isinstance(model, QModel)
    metadata = dict(model.metadata) if is_file else {}
    own = _preprocessing_of(model) if is_file else getattr(model, "preprocessing", None)
    preprocess = (saved and _preprocessing_of(saved)) or own or Preprocessing()
    if isinstance(preprocess, Preprocessing):
        preprocess = _changed(preprocess, changes)
        if own is not None or holds_pictures(data):
            metadata[PREPROCESSING] = msgspec.json.encode(preprocess).decode()
    elif changes:
        raise ValueError(
            "--image-size, --mean and --std cannot change the model's own preprocessing"
        )
    names = _input_names(model) if is_file else _parameters(model, variables)
    examples = open_examples(data, preprocess, keys, (_input_names(saved) if saved else []) + names)
    count = len(examples.read(examples.indices[:1]))
    # The data's own names come first, so they decide where the two disagree.
    known = [tuple(examples.keys), *(tuple(each.names[:count]) for each in names)]
    if usable := [each for each in dict.fromkeys(known) if len(each) == count and all(each)]:
        metadata[ARRAYS] = msgspec.json.encode(usable).decode()
    return examples, metadata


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

    _require_pictures(data, changes)
    return open_examples(data, preprocess, keys, _input_names(qmodel))


def _require_pictures(data: Path, changes: Mapping[str, Any]) -> None:
    if changes and data.exists() and not holds_pictures(data):
        raise ValueError(f"--image-size, --mean and --std are for pictures, unlike {str(data)!r}")


def _input_names(qmodel: QModel) -> list[InputNames]:
    """The inputs' names: from calibration, from an imported file, and from the model's keys."""
    try:
        known = msgspec.json.decode(qmodel.metadata.get(ARRAYS, "[]"), type=list[list[str]])
    except msgspec.DecodeError:  # the user's own text under that key
        known = []
    known.append([port.name for port in ports(qmodel, "inputs")])
    signature = parts(qmodel)[0].signature
    paths = trees.leaf_names(trees.skeleton(signature.arguments))
    keys = [path.rpartition("/")[2] for path in paths]
    keys = keys if len(set(keys)) == len(keys) else [path.partition("/")[2] for path in paths]
    keys = ["" if key.isdecimal() else key for key in keys]
    found = [InputNames(names) for names in known if len(names) == len(paths)]
    if any(keys):
        return [*found, InputNames(keys, is_binding=all(keys))]
    own = signature.parameters.ordered[: len(paths)]
    is_flat = len(own) == len(paths) and all(path.isdecimal() for path in paths)
    return [*found, InputNames(own, is_binding=False)] if is_flat else found


def _parameters(model: Any, variables: Any) -> list[InputNames]:
    """The names of the arguments that a factory's model takes by position."""
    is_linen = is_module(model, "flax.linen")
    try:
        parameters = list(
            inspect.signature(model.__call__ if is_linen else model).parameters.values()
        )
    except (TypeError, ValueError):  # it has no signature, or is no function
        return []
    own = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    if own and own[0].kind is not own[0].VAR_POSITIONAL and variables is not None and not is_linen:
        del own[0]
    names = ["" if p.kind is p.VAR_POSITIONAL else p.name for p in own]
    optional = sum(p.default is not p.empty or p.kind is p.VAR_POSITIONAL for p in own)
    return [InputNames(names, optional, is_binding=False)]


def _changed(preprocess: Preprocessing, changes: Mapping[str, Any]) -> Preprocessing:
    """Apply the options. A single mean or deviation is used for every channel."""
    fields = {"mean": preprocess.mean, "std": preprocess.std, **changes}
    for name in ("mean", "std"):
        fields[name] *= len(preprocess.mean) if len(fields[name]) == 1 else 1
    return dataclasses.replace(preprocess, **fields)


def _preprocessing_of(qmodel: QModel) -> Preprocessing | None:
    """The saved preprocessing or, for an imported model, one inferred from its only input."""
    if (text := qmodel.metadata.get(PREPROCESSING)) is not None:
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
