"""The metadata and the tensors of a GGUF file, or of the parts of a split one.

`gguf.GGUFReader` trusts every length that a damaged file states, and makes several arrays for
each token. So the header is read here, and the package is used only for its table of types.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jqnn import _limits as limits
from jqnn._util import extra
from jqnn.storage.checkpoint_files import Stored
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.files import Files

_MAGIC, _VERSIONS, _ALIGNMENT, _MOST_AXES = b"GGUF", (2, 3), 32, 4
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by their types' numbers
_STRING, _ARRAY = 8, 9
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


class GGUFTensor(NamedTuple):
    kind: str  # the name of its type, such as "Q4_K"
    shape: tuple[int, ...]  # with the rows first
    data: Stored  # bytes, as `(rows, blocks, bytes)`


def read_model(files: Files, file: str, name: str) -> tuple[Config, dict[str, GGUFTensor]]:
    """`name` is what errors call the model."""
    stem, _, count = named.groups() if (named := PART.fullmatch(file)) else ("", "", "1")
    names = [f"{stem}-{n + 1:05}-of-{count}.gguf" for n in range(int(count))] if named else []
    paths = [files.path(each) for each in names or [file]]
    limits.require_memory(f"the model {name!r}", sum(path.stat().st_size for path in paths))
    headers = [_header(path, str(path) if named else name) for path in paths]
    config, tensors = Config(repr(name), headers[0][0]), dict[str, GGUFTensor]()
    if (config.get("split.count", int, 0) or 1) != len(paths):
        config.refuse("split.count", "but its name does not lead to so many parts")
    for _, own in headers:
        if twice := tensors.keys() & own.keys():
            raise ValueError(f"the parts of {name!r} hold {min(twice)} twice")
        tensors |= own
    return config, tensors


def names_gguf(path: Path) -> bool:
    """Whether its suffix or its first bytes are those of a GGUF file."""
    return path.suffix.lower() == ".gguf" or (path.is_file() and _has_magic(path))


def _has_magic(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def holds_codes(path: Path) -> bool:
    """Whether it is a sound file with a quantized tensor."""
    try:
        tensors = _header(path, str(path))[1].values()
    except ValueError:
        return False
    return any(tensor.kind not in ("F32", "F16", "BF16") for tensor in tensors)


def _header(path: Path, name: str) -> tuple[dict[str, Any], dict[str, GGUFTensor]]:
    if not _has_magic(path):
        raise ValueError(f"{name!r} is not a GGUF file: it does not start with {_MAGIC!r}")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            return _parsed(_Cursor(content), path)
        except ValueError as error:
            raise ValueError(f"cannot read {name!r}: {error}") from error


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.at, self.size = content, len(_MAGIC), len(content)

    def take(self, length: int) -> bytes:
        if length > self.size - self.at:
            raise ValueError(
                f"it is cut short or damaged: {length} bytes from {self.at} are missing"
            )
        limits.GGUF_HEADER_BYTES.require("its header", self.at + length)
        self.at += length
        return self._content[self.at - length : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        limits.NESTING.require("its metadata", depth)
        kind, count = self.number("I"), self.number("Q")
        if kind not in _NUMBERS:
            return [self.value(kind, depth + 1) for _ in range(count)]
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()


def _parsed(cursor: _Cursor, path: Path) -> tuple[dict[str, Any], dict[str, GGUFTensor]]:
    gguf = extra("gguf", "gguf")
    if (version := cursor.number("I")) not in _VERSIONS:
        found = f"has the version {version}" if version & 0xFFFF else "is big-endian"
        raise ValueError(f"it {found}, but jqnn reads little-endian files of versions 2 and 3")
    tensor_count, key_count, values = cursor.number("Q"), cursor.number("Q"), dict[str, Any]()
    for _ in range(key_count):
        if (key := cursor.text()) in values:
            raise ValueError(f"it has the key {key!r} twice")
        values[key] = cursor.value(cursor.number("I"))
    listed = []
    for _ in range(tensor_count):
        name, rank = cursor.text(), cursor.number("I")
        if not 1 <= rank <= _MOST_AXES:
            raise ValueError(f"its tensor {name!r} has {rank} axes")
        sizes = tuple(cursor.number("Q") for _ in range(rank))
        listed.append((name, sizes[::-1], cursor.number("I"), cursor.number("Q")))
    alignment = values.get("general.alignment", _ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment={alignment!r} is no power of two")
    start, end, tensors = cursor.at + -cursor.at % alignment, 0, dict[str, GGUFTensor]()
    for name, shape, number, offset in sorted(listed, key=lambda each: each[3]):
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"its tensor {name!r} has the unknown type {number}")
        kind, (block, size) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
        limits.require_shape(shape)
        if 0 in shape or shape[-1] % block:
            raise ValueError(f"its tensor {name!r} of shape {shape} is no whole blocks of {kind}")
        # Tensors that shared bytes could take any amount of memory.
        if name in tensors or offset < end or offset % alignment:
            raise ValueError(f"its tensor {name!r} is there twice, or overlaps, or is not aligned")
        layout = (math.prod(shape[:-1]), shape[-1] // block, size)
        if start + (end := offset + math.prod(layout)) > cursor.size:
            raise ValueError(f"it is cut short: its tensor {name!r} ends at byte {start + end}")
        tensors[name] = GGUFTensor(
            kind, shape, Stored(path, start + offset, np.dtype("uint8"), layout)
        )
    return values, tensors
