"""The executables that one model owns on a CPU: which calls take one, and the memory they may use."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jqnn.model.compiled import Compiled

LIMIT = 2**27  # bytes, for all of a model's copies of its weights

Function = Callable[..., Any]  # takes the weights first, and is hashable

_TRACING_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")
_SETTINGS_FOR_JIT = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_default_device")

# JAX gives one jaxpr for a function at one set of shapes and settings, until it clears its caches.
_compiled: weakref.WeakKeyDictionary[Any, dict[Any, Compiled]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


@jax.jit(static_argnums=0)
def _apply(function: Function, weights: Any, *args: Any) -> Any:
    return function(weights, *args)


class Executables:
    """Calls functions of one set of weights. New shapes get copies of them while `limit` lasts."""

    def __init__(self, weights: Any, limit: int) -> None:
        self._leaves, self._structure = jax.tree.flatten(weights)
        self._limit, self._calls = limit, dict[Hashable, Any]()
        self.nbytes = 0

    def call(self, function: Function, *args: Any, donated: int | None = None) -> Any:
        """`function(weights, *args)`, or None where the call has to go through `jax.jit`.

        Args:
            donated: The index of an argument whose memory the results may take.
        """
        inputs, structure = jax.tree.flatten(args)
        if (
            not all(isinstance(x, np.ndarray | np.generic) or is_at_hand(x) for x in inputs)
            or any(getattr(jax.config, name) for name in _SETTINGS_FOR_JIT)
            or not jax.sharding.get_abstract_mesh().empty
            or _is_tracing()
        ):
            return None
        settings = (getattr(jax.config, name) for name in _TRACING_SETTINGS)
        key = function, structure, donated, *settings, *((x.shape, x.dtype) for x in inputs)
        if key not in self._calls:
            with _lock:
                if key not in self._calls:
                    self._calls[key] = self._start(function, args, donated)
        found = self._calls[key]
        return found and found[1].unflatten(found[0](*inputs))

    def _start(self, function: Function, args: Sequence[Any], donated: int | None) -> Any:
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        traced = _apply.trace(function, self._structure.unflatten(self._leaves), *args)
        if traced.jaxpr.effects:
            return None
        owners = [place for place, own in enumerate(args) for _ in jax.tree.leaves(own)]
        given = tuple(at for at, owner in enumerate(owners) if owner == donated)
        known = _compiled.setdefault(traced.jaxpr, {})
        for packs in (True, False):
            if (given, packs) not in known:
                known[given, packs] = Compiled(traced.jaxpr, len(self._leaves), given, packs)
            compiled = known[given, packs]
            is_allowed = not packs or self.nbytes + compiled.nbytes <= self._limit
            if is_allowed and (instance := compiled.instance(self._leaves)):
                self.nbytes += compiled.nbytes
                return instance, jax.tree.structure(traced.out_info)
        return None


def _is_tracing() -> bool:
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def is_at_hand(x: Any) -> bool:
    """Whether it is an array that cannot change, on the default device, which is a CPU."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    device, is_plain = jax.devices()[0], not isinstance(x.sharding, jax.sharding.NamedSharding)
    return device.platform == "cpu" and is_plain and x.sharding.device_set == {device}
