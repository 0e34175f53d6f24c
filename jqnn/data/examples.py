"""Sets of examples on disk: a folder of pictures, or a NumPy file."""

import dataclasses
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jqnn import _limits as limits
from jqnn._util import PathLike, first_line, lookup
from jqnn.core import checks
from jqnn.data.pictures import find_pictures, is_picture

Arrays = tuple[np.ndarray, ...]

_LABEL_NAME = re.compile(r"(\w+_)?(y|labels?|targets?|class(es)?)(_\w+)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Examples that are read only when their batch is due."""

    indices: Sequence[int]
    name: Callable[[int], str]
    read: Callable[[Sequence[int]], Arrays]  # one array for each argument of the model

    def __len__(self) -> int:
        return len(self.indices)

    def only(self, indices: Sequence[int]) -> Self:
        return dataclasses.replace(self, indices=indices)

    def batches(self, size: int) -> Iterator[Arrays]:
        for start in range(0, len(self), size):
            yield self.read(self.indices[start : start + size])


def holds_pictures(path: PathLike) -> bool:
    return Path(path).is_dir() or is_picture(Path(path))


def open_examples(
    path: PathLike,
    preprocess: Callable[[Path], Any],
    keys: Sequence[str] = (),
    names: Sequence[str] = (),
) -> Examples:
    """The pictures or arrays at `path`. `keys` picks the model's arguments from a `.npz` file.

    By default those are the `names` of its inputs, if the file has them all.
    """
    source = Path(path)
    if not source.exists():
        raise FileNotFoundError(f"the data {str(path)!r} does not exist")
    if keys and holds_pictures(source):
        raise ValueError(f"--key picks arrays of a .npz file, but {str(path)!r} holds pictures")
    if source.is_dir():
        return _from_pictures(find_pictures(source), preprocess)
    if is_picture(source):
        return _from_pictures([source], preprocess)
    return from_arrays(_read_arrays(source, keys, names), repr(str(path)))


def from_arrays(arrays: Sequence[np.ndarray], source: str) -> Examples:
    """Examples along the first axis of each array."""
    for array in arrays:
        if not (checks.is_float(array) or checks.is_integer(array) or array.dtype == bool):
            raise ValueError(f"{source} holds {array.dtype}, not numbers")
        if array.ndim == 0 or len(array) == 0:
            raise ValueError(f"{source} holds no examples: its array has shape {array.shape}")
    if len({len(array) for array in arrays}) > 1:
        shapes = [array.shape for array in arrays]
        raise ValueError(f"{source} holds arrays of different lengths, {shapes}. Pick with --key")

    def read(indices: Sequence[int]) -> Arrays:
        batch = tuple(np.asarray(x[list(indices)], x.dtype.newbyteorder("=")) for x in arrays)
        for x in batch:
            with np.errstate(over="ignore"):
                used = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
            if not (finite := np.isfinite(used).reshape(len(x), -1).all(1)).all():
                raise ValueError(
                    f"example {indices[int(finite.argmin())]} of {source} "
                    f"has NaN or infinity as {used.dtype}"
                )
        return batch

    return Examples(range(len(arrays[0])), str, read)


def _from_pictures(files: Sequence[Path], preprocess: Callable[[Path], Any]) -> Examples:
    expected = np.shape(preprocess(files[0]))

    def read(indices: Sequence[int]) -> Arrays:
        pictures = [np.asarray(preprocess(files[index])) for index in indices]
        for index, picture in zip(indices, pictures, strict=True):
            if picture.shape != expected:
                raise ValueError(
                    f"{str(files[index])!r} has shape {picture.shape}, but {str(files[0])!r} has "
                    f"{expected}. Resize the pictures, or give --image-size"
                )
        return (np.stack(pictures),)

    return Examples(range(len(files)), lambda index: str(files[index]), read)


def _read_arrays(file: Path, keys: Sequence[str], names: Sequence[str]) -> list[np.ndarray]:
    name = repr(str(file))
    with file.open("rb") as stream:
        if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError(f"{name} is not a folder of pictures, a .npy file or a .npz file")
    try:
        content = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            arrays = {"": content}
        else:
            with content:
                limits.require_memory("it", sum(part.file_size for part in content.zip.infolist()))
                keys = keys or (names if set(names) <= set(content) else ())
                arrays = {
                    key: np.asarray(content[key]) for key in content if key in keys or not keys
                }
                arrays |= {key: np.empty(0) for key in content if key not in arrays}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {name}: {first_line(error)}") from error
    if not arrays:
        raise ValueError(f"{name} holds no arrays")
    if keys and "" in arrays:
        raise ValueError(f"--key picks arrays of a .npz file, but {name} holds a single array")
    if keys:
        return [lookup("--key", key, arrays) for key in keys]
    inputs = [
        array
        for key, array in arrays.items()
        if not _LABEL_NAME.fullmatch(key) or not _are_labels(array)
    ]
    return inputs or list(arrays.values())


def _are_labels(array: np.ndarray) -> bool:
    return array.ndim <= 1 or not checks.is_float(array)
