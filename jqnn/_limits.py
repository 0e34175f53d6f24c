"""Limits on what a file may ask for, far above real use. See docs/reference/limits.md."""

import contextlib
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from jqnn._text import byte_size


class Limit(NamedTuple):
    most: int
    unit: str

    def require(self, what: str, amount: int) -> None:
        if amount > self.most:
            raise ValueError(f"{what} is past jqnn's limit of {self.most:,} {self.unit}")


RECIPE_BYTES = Limit(1_000_000, "bytes")
RECIPE_VALUES = Limit(200_000, "values, with aliases written out")
ONNX_BYTES = Limit(2**31, "bytes without external data")
GGUF_HEADER_BYTES = Limit(2**27, "bytes of metadata")
TOKENIZER_BYTES = Limit(2**29, "bytes once it is decompressed")
NODES = Limit(200_000, "nodes")
NESTING = Limit(32, "levels of nesting")
ELEMENTS = Limit(2**40, "elements in a tensor")


def require_shape(shape: Iterable[Any]) -> None:
    """A size that is open, or 0, counts as 1."""
    sizes = list(shape)
    count = math.prod(abs(size) for size in sizes if isinstance(size, int) and size)
    ELEMENTS.require(f"the shape {sizes}", count)


def require_memory(what: str, nbytes: int) -> None:
    """Refuse before allocating, since the system might end the process instead."""
    if nbytes > (most := _memory()):
        raise ValueError(
            f"{what} takes {byte_size(nbytes)}, past the {byte_size(most)} of memory that this "
            "process may use"
        )


def _memory() -> float:
    with contextlib.suppress(ImportError):  # Windows has no such module
        import resource

        cap = resource.getrlimit(resource.RLIMIT_AS)[0]
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return installed if cap == resource.RLIM_INFINITY else min(cap, installed)
    return math.inf
