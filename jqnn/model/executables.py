"""The compiled programs that one model owns on a CPU, with its weights prepacked.

XLA knows a packed weight only by its address, which other weights may have later. So a program
that packs is never shared: each model loads its own instance, and always passes it the same arrays.
"""

import re
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import SingleDeviceSharding

from jqnn.graph.jaxpr.folding import MARK, Derived, Folding, Kind

LIMIT = 2**27  # bytes, for all of a model's copies of its weights
OPTIONS: Mapping[str, Any] = {"xla_cpu_prefer_vector_width": 512}

Function = Callable[..., Any]  # takes the weights first, and is hashable


class _Source(NamedTuple):
    """Where an argument of a program comes from."""

    index: int  # among the weights, and then the derived values
    is_flat: bool


class _Program:
    """One function at one set of shapes, compiled once for all models of a structure."""

    def __init__(self, jaxpr: Any, weights: int, donated: tuple[int, ...], packs: bool) -> None:
        self._weights, self._donated = weights, donated
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
        kinds = [Kind.HELD if place < weights else Kind.VARYING for place in range(len(types))]
        folding, self._sources = Folding(jaxpr, kinds, packs), list[_Source]()
        self._derive = jax.jit(lambda *held: self._derived(folding, held)).trace(*types[:weights])
        made = self._derive.out_info
        self.nbytes = folding.packed_bytes + sum(y.size * y.dtype.itemsize for y in made)
        self._packs, self._folding = folding.packed_bytes > 0, folding
        self._reads = [place for place in range(weights) if folding.reads[place]]
        self._sources += [_Source(place, False) for place in self._reads]
        held = [*types[:weights], *made]
        self._types = [
            jax.ShapeDtypeStruct((held[at].size,) if is_flat else held[at].shape, held[at].dtype)
            for at, is_flat in self._sources
        ] + types[weights:]
        self._shared: Any = None
        self._image: Any = None

    def _derived(self, folding: Folding, weights: Sequence[Array]) -> list[Array]:
        """Each new value once. A weight that is packed as it lies needs no copy here."""
        found: list[Derived] = folding.derive(lambda place, _: weights[place])
        places, new = {id(x): place for place, x in enumerate(weights)}, []
        for value, is_packed in found:
            if id(value) not in places:
                places[id(value)] = len(weights) + len(new)
                new.append(value)
            self._sources.append(_Source(places[id(value)], is_packed))
        return new

    def instance(self, weights: Sequence[Array]) -> Callable[..., list[Array]] | None:
        """The program with one model's arrays, or None if it is not safe to run."""
        if (compiled := self._compiled()) is None:
            return None
        held = list(weights)
        if self._derive.out_info:
            if isinstance(self._derive, jax.stages.Traced):
                self._derive = self._derive.lower().compile(dict(OPTIONS))
            held += self._derive(*weights)
        arguments = [_flat(held[at]) if is_flat else held[at] for at, is_flat in self._sources]
        return lambda *inputs: compiled(*arguments, *inputs)

    def _compiled(self) -> Any:
        if self._shared is not None:
            return self._shared
        if self._image is not None:
            return deserialize_and_load(*self._image, execution_devices=jax.devices()[:1])
        folding, count, first = self._folding, self._folding.count, len(self._sources)
        reads, weights = self._reads, self._weights

        def model(*arguments: Array) -> list[Array]:  # a new function, so a new executable
            read = dict(zip(reads, arguments[count:first], strict=True))
            return folding.run(arguments[:count], *map(read.get, range(weights)), *arguments[first:])

        donated = [first + place for place in self._donated]
        compiled = jax.jit(model, donate_argnums=donated).lower(*self._types).compile(dict(OPTIONS))
        if not self._packs:
            self._shared = compiled
        elif not marks_only_weights(compiled.as_text()):
            return None
        else:
            image = serialize(compiled)
            # What came from JAX's persistent cache loses its code here. It can come from there again.
            is_whole = not jax.config.jax_compilation_cache_dir or b"\x7fELF" in image[0]  # type: ignore[attr-defined]
            self._image = image if is_whole else None
        return compiled


def marks_only_weights(text: str) -> bool:
    """Whether XLA left the mark on reshapes alone. On a result it would freeze a changing value."""
    lines = (line for line in text.splitlines() if f"{MARK}=" in line)
    return all(re.search(r" (bitcast|reshape|copy|transpose)\(%[\w.-]+\)", line) for line in lines)


def _flat(x: Array) -> Array:
    """The same memory as a vector, which stays valid even if `x` is donated or deleted."""
    return jax.device_put(np.asarray(x).reshape(-1), may_alias=True)


@jax.jit(static_argnums=0)
def _apply(function: Function, weights: Any, *args: Any) -> Any:
    return function(weights, *args)


# JAX gives the same jaxpr for the same function, shapes and settings, until it clears its caches.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, _Program]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class Executables:
    """Calls functions of one set of weights. Shapes get copies of them while `limit` lasts."""

    def __init__(self, weights: Any, limit: int) -> None:
        self._leaves, self._structure = jax.tree.flatten(weights)
        self._limit, self._calls = limit, dict[Hashable, Any]()
        self._sharding = SingleDeviceSharding(jax.devices()[0])
        self._suits = jax.default_backend() == "cpu" and all(map(self._is_here, self._leaves))
        self.nbytes = 0

    def call(self, function: Function, *args: Any, donated: int | None = None) -> Any:
        """`function(weights, *args)`, or None where the call has to go through `jax.jit`.

        Args:
            donated: The index of an argument whose memory the results may take.
        """
        inputs, structure, config = *jax.tree.flatten(args), jax.config
        if not self._suits or not all(isinstance(x, np.ndarray) or self._is_here(x) for x in inputs):
            return None
        settings = tuple(getattr(config, f"jax_{name}") for name in _SETTINGS)
        if any(settings[2:]) or not jax.sharding.get_abstract_mesh().empty:
            return None
        key = function, structure, donated, settings, *((x.shape, x.dtype) for x in inputs)
        if key not in self._calls:
            with _lock, jax.ensure_compile_time_eval() if False else _nothing():
                if key not in self._calls:
                    self._calls[key] = self._start(function, args, donated)
        if (found := self._calls[key]) is None:
            return None
        return found[1].unflatten(found[0](*inputs))

    def _start(self, function: Function, args: Sequence[Any], donated: int | None) -> Any:
        traced = _apply.trace(function, self._structure.unflatten(self._leaves), *args)
        if traced.jaxpr.effects:
            return None
        owners = [place for place, own in enumerate(args) for _ in jax.tree.leaves(own)]
        given = tuple(at for at, owner in enumerate(owners) if owner == donated)
        known = _programs.setdefault(traced.jaxpr, {})
        for packs in (True, False):
            if (given, packs) not in known:
                known[given, packs] = _Program(traced.jaxpr, len(self._leaves), given, packs)
            program = known[given, packs]
            if packs and self.nbytes + program.nbytes > self._limit:
                continue
            if instance := program.instance(self._leaves):
                self.nbytes += program.nbytes
                return instance, jax.tree.structure(traced.out_info)
        raise AssertionError("a program that packs nothing is always safe")

    def _is_here(self, x: Any) -> bool:
        is_array = isinstance(x, Array) and not isinstance(x, jax.core.Tracer)
        return is_array and x.sharding == self._sharding


_SETTINGS = ("enable_x64", "default_matmul_precision", "disable_jit", "debug_nans", "debug_infs", "default_device")
from contextlib import nullcontext as _nothing
