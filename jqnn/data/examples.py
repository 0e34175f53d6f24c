"""Sets of examples on disk: a folder of pictures, or a NumPy file."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jqnn import _limits as limits
from jqnn._util import PathLike, first_line
from jqnn.core import checks
from jqnn.data.names import InputNames, are_named, matched
from jqnn.data.pictures import find_pictures, is_picture

Arrays = tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class Examples:
    """Examples that are read only when their batch is needed."""

    indices: Sequence[int]
    name: Callable[[int], str]
    read: Callable[[Sequence[int]], Arrays]  # one array for each argument of the model
    keys: Sequence[str] = ()  # the names of those arrays, if their file has any

    def __len__(self) -> int:
        return len(self.indices)

    def only(self, indices: Sequence[int]) -> Self:
        return dataclasses.replace(self, indices=indices)

    def groups(self, size: int, joins_last: bool = False) -> list[Sequence[int]]:
        """The examples of each batch. With `joins_last`, a lone last one joins those before it."""
        groups = [self.indices[start : start + size] for start in range(0, len(self), size)]
        if joins_last and len(groups) > 1 and len(groups[-1]) == 1 < size:
            return [*groups[:-2], [*groups[-2], *groups[-1]]]
        return groups


def holds_pictures(path: PathLike) -> bool:
    return Path(path).is_dir() or is_picture(Path(path))


def open_examples(
    path: PathLike,
    preprocess: Callable[[Path], Any],
    keys: Sequence[str] = (),
    names: Sequence[InputNames] = (),
) -> Examples:
    """The pictures or arrays at `path`. `keys` picks the model's arguments from a `.npz` file.

    By default they are matched to the `names` of its inputs.
    """
    source = Path(path)
    if not source.exists():
        raise FileNotFoundError(f"the data {str(path)!r} does not exist")
    if holds_pictures(source):
        if keys:
            raise ValueError(f"--key picks arrays of a .npz file, but {str(path)!r} holds pictures")
        return _from_pictures(find_pictures(source) if source.is_dir() else [source], preprocess)
    arrays, picked = _read_arrays(source, keys, names)
    examples = from_arrays(arrays, repr(str(path)))
    return dataclasses.replace(examples, keys=picked if are_named(picked) else ())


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


def _read_arrays(
    file: Path, keys: Sequence[str], names: Sequence[InputNames]
) -> tuple[list[np.ndarray], list[str]]:
    name = repr(str(file))
    with file.open("rb") as stream:
        if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError(f"{name} is not a folder of pictures, a .npy file or a .npz file")
    with _reading(name):
        content = np.load(file, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        if keys:
            raise ValueError(f"--key picks arrays of a .npz file, but {name} holds a single array")
        return [content], []

    def array(key: str) -> np.ndarray:
        with _reading(name):
            return np.asarray(content[key])

    with content:
        if not (held := list(content)):
            raise ValueError(f"{name} holds no arrays")
        with _reading(name):
            limits.require_memory("it", sum(part.file_size for part in content.zip.infolist()))
        picked = matched(name, held, keys, names, lambda key: _are_labels(array(key)))
        return list(map(array, picked)), picked


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {name}: {first_line(error)}") from error


def _are_labels(array: np.ndarray) -> bool:
    return array.ndim <= 1 or not checks.is_float(array)
