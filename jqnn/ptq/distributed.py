"""Calibrating on several devices, and in several processes that `jax.distributed` has joined."""

from collections.abc import Callable
from typing import Any, Self

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils

from jqnn._util import first_line
from jqnn.core import checks

_ARRAY = 0  # its type in MessagePack


class Peers:
    """The processes that calibrate together. Within its context, they all fail if one does.

    All take part in the same rounds of `share`. A process that fails sends its error in the next
    round, and the others raise it. Leaving the context is the last round.
    """

    def __init__(self, is_distributed: bool = False) -> None:
        if not isinstance(is_distributed, bool):
            raise TypeError(f"distributed must be True or False, got {is_distributed!r}")
        self.count = jax.process_count() if is_distributed else 1
        self.index = jax.process_index() if is_distributed else 0
        self._is_broken = False

    def __enter__(self) -> Self:
        self.share(None)  # Connecting has a time limit, which unequal work could use up later.
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if error is None:
            self.share(None)
        elif isinstance(error, Exception) and self.count > 1 and not self._is_broken:
            self._round((first_line(error), None))

    def share(self, content: Any) -> list[Any]:
        """Every process's `content`, in order: arrays and plain data, with tuples as lists."""
        if self.count == 1:
            return [content]
        failures, contents = zip(*self._round((None, content)), strict=True)
        for index, failure in enumerate(failures):
            if failure is not None:
                self._is_broken = True
                raise RuntimeError(f"calibration failed in process {index}: {failure}")
        return list(contents)

    def _round(self, message: Any) -> list[Any]:
        own = np.frombuffer(msgspec.msgpack.encode(message, enc_hook=_packed), np.uint8)
        self._is_broken = True  # if the connection fails, nothing more can be said
        sizes = _from_all(np.array([own.size], np.int64).view(np.uint8)).view(np.int64).ravel()
        messages = _from_all(np.pad(own, (0, int(sizes.max()) - own.size)))
        self._is_broken = False
        return [
            msgspec.msgpack.decode(each[:size].data, ext_hook=_unpacked)
            for each, size in zip(messages, sizes, strict=True)
        ]


class Shards:
    """An `inputs=` function that keeps this process's part of each batch, and notes its devices."""

    def __init__(self, inputs: Callable[[Any], Any] | None, peers: Peers) -> None:
        self._inputs, self._peers = inputs, peers
        self.devices: tuple[Any, ...] = ()  # over which the last batch was split, if it was

    def __call__(self, batch: Any) -> Any:
        batch, self.devices = self._inputs(batch) if self._inputs else batch, ()
        split = [x for x in jax.tree.leaves(batch) if _is_split(x)]
        if not split:
            return batch
        self.devices = tuple(sorted(split[0].sharding.addressable_devices, key=lambda d: d.id))
        return jax.tree.map(lambda x: self._own(x) if _is_split(x) else x, batch)

    def _own(self, x: jax.Array) -> Any:
        if x.is_fully_addressable:
            return x
        if self._peers.count == 1:
            raise ValueError(
                f"a batch holds {checks.brief(x)}, which is sharded over several processes. "
                "Call quantize_model with distributed=True in each of them"
            )
        shards = {str(shard.index): shard for shard in x.addressable_shards}.values()
        examples = np.arange(len(x))
        own = np.unique(np.concatenate([examples[shard.index[0]] for shard in shards]))
        part = np.empty((len(own), *x.shape[1:]), x.dtype)
        if sum(shard.data.size for shard in shards) < part.size:
            raise ValueError(
                f"a batch holds {checks.brief(x)} with examples that no one process has whole "
                f"({x.sharding}). Across processes, shard only its first axis"
            )
        for shard in shards:
            rows, *others = shard.index
            part[(np.searchsorted(own, examples[rows]), *others)] = np.asarray(shard.data)
        return part


def _is_split(x: Any) -> bool:
    return isinstance(x, jax.Array) and not checks.is_traced(x) and not x.is_fully_replicated


def _from_all(own: np.ndarray) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(own), order="C")


def _packed(leaf: Any) -> msgspec.msgpack.Ext:
    array = np.asarray(leaf)
    fields = array.dtype.name, array.shape, array.tobytes()
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(fields))


def _unpacked(_: int, data: memoryview) -> np.ndarray:
    dtype, shape, content = msgspec.msgpack.decode(data)
    return np.frombuffer(content, dtype).reshape(shape)
