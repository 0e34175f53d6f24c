"""A function of weights, compiled for a CPU once for all models of one structure.

XLA knows a packed weight only by its address, which other weights may have later. So an executable
that packs is never shared: each model loads its own, and always passes it the same arrays.
"""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jqnn.graph.jaxpr.prepacking import CONSTANT_ATTRIBUTE, Caching, Dependence, SplitJaxpr

OPTIONS = (("xla_cpu_prefer_vector_width", 512),)
_MOST_OWNERS = 16  # each executable takes hundreds of memory maps, and Linux gives 65,000
_LONGEST_JOINED, _LINE = 2048, 16  # in int32


@dataclasses.dataclass(eq=False)
class Instance:
    """An executable with one model's arrays. `run` is None once it has been released."""

    run: Callable[..., list[Array]] | None
    nbytes: int
    calls: int = 0
    is_displaced: bool = False  # by another model

    def release(self) -> None:
        self.run, self.nbytes = None, 0


class _Source(NamedTuple):
    place: int  # among the weights, and then the values derived from them
    is_flat: bool


class Compiled:
    """The compiled form of a jaxpr whose first `weights` inputs are the same at every call.

    It holds neither the arrays nor the jaxpr.

    Attributes:
        nbytes: The memory that each instance keeps beside the weights.
    """

    def __init__(self, jaxpr: Any, weights: int, donated: Sequence[int], caching: Caching) -> None:
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
        kinds = [Dependence.HELD] * weights + [Dependence.VARYING] * (len(types) - weights)
        # A copy, since a cache keeps this object for as long as the original lives.
        self._split = split = SplitJaxpr(jaxpr.replace(jaxpr=jaxpr.jaxpr.replace()), kinds, caching)
        self._reads = [place for place in range(weights) if split.reads[place]]
        self._sources: list[_Source] = []
        self._deriving = jax.jit(lambda *held: self._derived(held)).trace(*types[:weights])
        self._sources += [_Source(place, False) for place in self._reads]
        self._held, self._inputs = [*types[:weights], *self._deriving.out_info], types[weights:]
        self._donated, self._weights = donated, weights
        self._shared: Any = None
        self._image: Any = None
        self._owners = weakref.WeakKeyDictionary[Instance, None]()  # the oldest first
        # `jax.clear_caches` frees the jaxpr, and should free its executables too.
        weakref.finalize(jaxpr, _release, self._owners)
        derived = sum(y.size * y.dtype.itemsize for y in self._deriving.out_info)
        self.nbytes = split.packed_bytes + derived

    def instance(self, weights: Sequence[Array]) -> Instance | None:
        """The function of the other inputs, or None if XLA's program is not safe to run."""
        if (executable := self._shared or self._loaded() or self._compiled()) is None:
            return None
        held = [*weights, *(self._derive(*weights) if self._deriving.out_info else ())]
        arguments = [_flat(held[at]) if is_flat else held[at] for at, is_flat in self._sources]
        run = functools.partial(executable, *_with_small_joined(arguments, _concatenated))
        instance = Instance(run, self.nbytes)
        if self._shared is None and len(self._owners) >= _MOST_OWNERS:
            idlest = min(self._owners, key=lambda owner: owner.calls)
            idlest.is_displaced = True
            idlest.release()
            del self._owners[idlest]
        self._owners[instance] = None
        return instance

    def _derived(self, weights: Sequence[Array]) -> list[Array]:
        """Each new value once. A weight that is packed as it lies needs no copy here."""
        places, new = {id(x): place for place, x in enumerate(weights)}, list[Array]()
        for value, is_packed in self._split.derive(lambda place, _: weights[place]):
            if id(value) not in places:
                places[id(value)] = len(weights) + len(new)
                new.append(value)
            self._sources.append(_Source(places[id(value)], is_packed))
        return new

    @functools.cached_property
    def _derive(self) -> Any:
        return self._deriving.lower().compile(dict(OPTIONS))

    def _loaded(self) -> Any:
        if self._image is None:
            return None
        code, takes, gives = self._image
        return deserialize_and_load(code, takes, gives, execution_devices=jax.devices()[:1])

    def _compiled(self) -> Any:
        split, pairs = self._split, ((self._held[at], flat) for at, flat in self._sources)
        types = [jax.ShapeDtypeStruct((t.size,) if flat else t.shape, t.dtype) for t, flat in pairs]
        joined = _with_small_joined(
            types, lambda own: jax.ShapeDtypeStruct((sum(map(_room, own)),), own[0].dtype)
        )

        def model(*arguments: Array) -> list[Array]:  # a new function gives a new executable
            fixed = _with_small_apart(arguments[: len(joined)], types)
            read = dict(zip(self._reads, fixed[split.count :], strict=True))
            weights = map(read.get, range(self._weights))
            return split.run(fixed[: split.count], *weights, *arguments[len(joined) :])

        function = jax.jit(model, donate_argnums=[len(joined) + at for at in self._donated])
        executable = function.lower(*joined, *self._inputs).compile(dict(OPTIONS))
        if not split.packed_bytes:
            self._shared = executable
        elif only_weights_are_constant(executable.as_text() or ""):
            image = serialize(executable)
            # One from JAX's persistent cache loses its machine code here. It can come again.
            is_cached = jax.config.jax_compilation_cache_dir and b"\x7fELF" not in image[0]  # type: ignore[attr-defined]
            self._image = None if is_cached else image
        else:
            return None
        return executable


def _release(owners: Iterable[Instance]) -> None:
    for owner in list(owners):
        owner.release()


def only_weights_are_constant(text: str) -> bool:
    """Whether XLA left the attribute only on rearranged weights, and on no computed result."""
    lines = (line for line in text.splitlines() if f"{CONSTANT_ATTRIBUTE}=" in line)
    return all(re.search(r" (bitcast|reshape|copy|transpose)\(%[\w.-]+\)", line) for line in lines)


def _flat(x: Array) -> Array:
    """The same memory as a vector, which stays valid even if `x` is donated or deleted."""
    return jax.device_put(np.asarray(x).reshape(-1), may_alias=True)


def _is_small(x: Any) -> bool:
    """A scalar, or the integers that an epilogue has for each channel."""
    if not x.shape:
        return x.dtype in (jnp.float32, jnp.int32, jnp.int8, jnp.uint8, jnp.bool)
    return x.dtype == jnp.int32 and len(x.shape) == 1 and x.size <= _LONGEST_JOINED


def _room(x: Any) -> int:
    """Each vector starts on a cache line."""
    return x.size + -x.size % _LINE if x.shape else 1


def _concatenated(arrays: Sequence[Array]) -> Array:
    flat = (np.pad(np.asarray(x).ravel(), (0, _room(x) - x.size)) for x in arrays)
    return jax.device_put(np.concatenate(list(flat)))


def _with_small_joined(arguments: Sequence[Any], join: Callable[[list[Any]], Any]) -> list[Any]:
    """Join small arguments of one type into a vector, since each argument slows a call."""
    small: dict[Any, list[Any]] = {}
    for x in filter(_is_small, arguments):
        small.setdefault((x.dtype, x.ndim), []).append(x)
    return [*(x for x in arguments if not _is_small(x)), *map(join, small.values())]


def _with_small_apart(joined: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    arrays, starts = iter(joined), {(own.dtype, own.ndim): 0 for own in filter(_is_small, types)}
    vectors = dict(zip(starts, joined[len(joined) - len(starts) :], strict=True))

    def part(own: Any) -> Array:
        start = starts[kind := (own.dtype, own.ndim)]
        starts[kind] += _room(own)
        return lax.slice(vectors[kind], [start], [start + own.size]).reshape(own.shape)

    return [part(own) if _is_small(own) else next(arrays) for own in types]
