"""Which value each of a run's tensors holds, given that ops can write in place."""

from collections import defaultdict
from typing import Any

import numpy as np

from jqnn.interop.torch_in.steps import Value


class Memory:
    def __init__(self) -> None:
        # The tensor is kept so that its id is not reused. The number counts the earlier writes.
        self._held: dict[int, tuple[Any, Value, int]] = {}
        self._writes = defaultdict[int, list[Any]](list)  # by storage, for each that it has seen
        self._foreign: set[int] = set()

    def value(self, tensor: Any) -> Value | None:
        return self._held[id(tensor)][1] if id(tensor) in self._held else None

    def hold(self, tensor: Any, value: Value, is_foreign: bool = False) -> None:
        self._held[id(tensor)] = tensor, value, len(self._writes[_storage(tensor)])
        if is_foreign:
            self._foreign.add(_storage(tensor))

    def write(self, tensor: Any) -> None:
        self._writes[_storage(tensor)].append(tensor)

    def is_foreign(self, tensor: Any) -> bool:
        """Whether its memory was there before the run, as a module's buffers are."""
        return _storage(tensor) in self._foreign

    def is_own(self, tensor: Any) -> bool:
        """Whether its memory is that of an input, or of a tensor that the run made."""
        return _storage(tensor) in self._writes and not self.is_foreign(tensor)

    def is_stale(self, tensor: Any) -> bool:
        """Whether it has been changed through another view since it got its value."""
        later = self._writes[_storage(tensor)][self._held[id(tensor)][2] :]
        return any(_overlap(tensor, other) for other in later)


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata


def _overlap(a: Any, b: Any) -> bool:
    space = np.empty(a.untyped_storage().nbytes(), np.uint8)

    def placed(t: Any) -> np.ndarray:
        width = t.element_size()
        strides = [width * stride for stride in t.stride()]
        return np.ndarray(t.shape, f"V{width}", space.data, width * t.storage_offset(), strides)

    return bool(np.shares_memory(placed(a), placed(b)))
