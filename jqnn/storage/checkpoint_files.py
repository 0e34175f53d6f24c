"""Reading and writing safetensors files piece by piece.

The safetensors library maps a file, whose pages then count as the process's memory, and it writes
only tensors that are all in memory at once.
"""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import safetensors

from jqnn._util import PathLike, existing_file

OURS, CHECKSUM = "jqnn.", "jqnn.sha256"
_LENGTH, _CHUNK = 8, 2**24  # bytes: of the header's length, and copied at once
_METADATA, _INDEX = "__metadata__", "*.safetensors.index.json"
_TYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_TAGS = {name: tag for tag, name in _TYPES.items()}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def runs(self, firsts: Iterable[int], length: int) -> np.ndarray:
        """`length` neighbouring elements from each of `firsts` on."""
        places = [self.start + first * self.dtype.itemsize for first in firsts]
        found = np.empty((len(places), length * self.dtype.itemsize), np.uint8)
        # A buffer would read far more than each of many short runs.
        stream: Any = self.file.open("rb", buffering=0 if len(places) > 1 else -1)
        with stream:
            for place, run in zip(places, found, strict=True):
                stream.seek(place)
                if stream.readinto(run.data) != len(run):
                    raise OSError(f"{str(self.file)!r} was cut short while it was read")
        return found.view(self.dtype)

    def chunks(self) -> Iterator[np.ndarray]:
        size, most = math.prod(self.shape), _CHUNK // self.dtype.itemsize
        return (self.runs([at], min(most, size - at)) for at in range(0, size, most))

    def whole(self) -> np.ndarray:
        return self.runs([0], math.prod(self.shape)).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """A stored tensor as a matrix. Its rows run along the axes from `first` to before `end`."""

    tensor: Stored
    first: int
    end: int

    @property
    def shape(self) -> tuple[int, int]:
        depth = math.prod(self.tensor.shape[self.first : self.end])
        return math.prod(self.tensor.shape) // depth, depth

    def __getitem__(self, rows: slice) -> np.ndarray:
        depth, stride = self.shape[1], math.prod(self.tensor.shape[self.end :])
        at, parts = rows.start, []
        while at < rows.stop:
            outer, inner = divmod(at, stride)
            start = outer * depth * stride + inner
            if not inner and (count := (rows.stop - at) // stride):
                part = self.tensor.runs([start], count * depth * stride).reshape(count, depth, -1)
            else:
                firsts = range(start, start + depth * stride, stride)
                part = self.tensor.runs(firsts, min(stride - inner, rows.stop - at))[None]
            parts.append(part.swapaxes(1, 2).reshape(-1, depth))
            at += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def read_header(file: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors, in the order of their bytes, and its metadata."""
    try:
        with safetensors.safe_open(file, "numpy"):  # checks the header against the file's size
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{str(file)!r} is not a safetensors file, or is cut short ({error})"
        ) from error
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH), "little")
        header = msgspec.json.decode(stream.read(length))
    metadata, tensors = header.pop(_METADATA, None) or {}, {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _TYPES:
            raise ValueError(
                f"tensor {name!r} of {str(file)!r} has the type {entry['dtype']}, "
                f"which is not one of {', '.join(_TYPES)}"
            )
        start, dtype = _LENGTH + length + entry["data_offsets"][0], _TYPES[entry["dtype"]]
        tensors[name] = Stored(file, start, np.dtype(dtype), tuple(entry["shape"]))
    return tensors, metadata


def read_source(source: PathLike) -> tuple[dict[str, Stored], list[Path]]:
    """The tensors of a file, of an index's shards or of a folder of either, and all its files."""
    path = Path(source)
    if not path.is_dir():
        is_index = existing_file(path, "the source").suffix == ".json"
        return _indexed(path) if is_index else (_shards([path]), [path])
    if len(indices := sorted(path.glob(_INDEX))) > 1:
        names = ", ".join(index.name for index in indices)
        raise ValueError(f"the source {str(path)!r} has several indices. Give one of {names}")
    if indices:
        return _indexed(indices[0])
    # An earlier result may lie beside the shards.
    files = [f for f in sorted(path.glob("*.safetensors")) if not _is_ours(read_header(f)[1])]
    if not files:
        raise FileNotFoundError(f"the source {str(path)!r} holds no .safetensors checkpoint")
    return _shards(files), files


def _is_ours(metadata: dict[str, str]) -> bool:
    return any(key.startswith(OURS) for key in metadata)


def _indexed(index: Path) -> tuple[dict[str, Stored], list[Path]]:
    try:
        places = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except msgspec.DecodeError as error:
        raise ValueError(f"{str(index)!r} is not an index of shards: {error}") from error
    shards = sorted(set(places.values()))
    for shard in shards:
        if Path(shard).anchor or ".." in Path(shard).parts:
            raise ValueError(f"{str(index)!r} names the shard {shard!r}, outside its own folder")
    files = [existing_file(index.parent / shard, "the shard") for shard in shards]
    tensors = _shards(files)
    if missing := [name for name in places if name not in tensors]:
        raise ValueError(
            f"{str(index)!r} puts tensor {missing[0]!r} in {places[missing[0]]!r}, which lacks it"
        )
    return tensors, [index, *files]


def _shards(files: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        own, metadata = read_header(file)
        if _is_ours(metadata):
            raise ValueError(f"the source {str(file)!r} was written by jqnn: it is quantized")
        if twice := sorted(own.keys() & tensors.keys()):
            first = tensors[twice[0]].file
            raise ValueError(f"tensor {twice[0]!r} is in both {str(first)!r} and {str(file)!r}")
        tensors |= own
    return tensors


class StreamWriter:
    """Appends tensors to a stream, then fills in the header, for which it has left `room` bytes."""

    def __init__(self, stream: BinaryIO, room: int) -> None:
        self._stream, self._room, self._size = stream, -(-room // 8) * 8, 0
        self._entries: dict[str, Any] = {}
        self._digest = hashlib.sha256()
        stream.seek(_LENGTH + self._room)

    def add(self, name: str, like: Any, chunks: Iterable[np.ndarray]) -> None:
        """A tensor with the type and shape of `like`."""
        start = self._size
        for content in _hashed(self._digest, name, like, chunks):
            self._size += self._stream.write(content)
        tag, offsets = _TAGS[like.dtype.name], (start, self._size)
        self._entries[name] = {"dtype": tag, "shape": like.shape, "data_offsets": offsets}

    def finish(self, metadata: dict[str, str]) -> None:
        signed = {**metadata, CHECKSUM: _signed(self._digest, metadata)}
        header = msgspec.json.encode({_METADATA: signed, **self._entries})
        assert len(header) <= self._room
        self._stream.seek(0)
        self._stream.write(self._room.to_bytes(_LENGTH, "little") + header.ljust(self._room))


def is_intact(tensors: dict[str, Stored], metadata: dict[str, str]) -> bool:
    """Whether a `StreamWriter`'s file still matches its checksum."""
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        for _ in _hashed(digest, name, tensor, tensor.chunks()):
            pass
    return metadata.get(CHECKSUM) == _signed(digest, metadata)


def _hashed(digest: Any, name: str, like: Any, chunks: Iterable[np.ndarray]) -> Iterator[Any]:
    digest.update(f"\n{name} {like.dtype} {list(like.shape)}\n".encode())
    for chunk in chunks:
        digest.update(content := chunk.reshape(-1).view(np.uint8).data)
        yield content


def _signed(digest: Any, metadata: dict[str, str]) -> str:
    digest.update(msgspec.json.encode(sorted(i for i in metadata.items() if i[0] != CHECKSUM)))
    return str(digest.hexdigest())
