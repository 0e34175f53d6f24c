"""A model's own CPU executables: which calls use one, and how much memory they keep."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jqnn._util import warn
from jqnn.graph.jaxpr.prepacking import Caching
from jqnn.model.compiled import Compiled, Instance

LIMIT = 96 * 2**20  # bytes, for all that a model keeps beside its parameters

Function = Callable[..., Any]  # takes the weights first, and is hashable

_TRACING_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")
_SETTINGS_FOR_JIT = (
    "jax_disable_jit",
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_default_device",
    "jax_check_tracer_leaks",
)

# JAX gives one jaxpr for a function at one set of shapes and settings, until it clears its caches.
_compiled: weakref.WeakKeyDictionary[Any, dict[Any, Compiled]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_NEW: Any = object()


@jax.jit(static_argnums=0)
def _apply(function: Function, weights: Any, *args: Any) -> Any:
    return function(weights, *args)


class Executables:
    """Runs functions of one set of weights, with a prepacked copy for each shape up to `limit`."""

    def __init__(self, weights: Any, limit: int) -> None:
        self._leaves, self._limit = jax.tree.leaves(weights), limit
        self._weights, self._calls = weights, dict[Hashable, tuple[Instance, Any] | None]()

    @property
    def nbytes(self) -> int:
        return sum(found[0].nbytes for found in list(self._calls.values()) if found)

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
        for _ in range(2):  # start it, and then run it unless it has been released already
            if (found := self._calls.get(key, _NEW)) is None:
                break
            if found is not _NEW and (run := found[0].run):
                found[0].calls += 1
                return found[1].unflatten(run(*inputs))
            with _lock:
                if self._calls.get(key, _NEW) is found:
                    # A displaced model would soon be displaced again, so it does not prepack.
                    choices = list(Caching)[found is not _NEW and found[0].is_displaced :]
                    self._calls[key] = self._start(function, args, donated, choices)
        return None

    def _start(
        self, function: Function, args: Sequence[Any], donated: int | None, choices: list[Caching]
    ) -> tuple[Instance, Any] | None:
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        traced = _apply.trace(function, self._weights, *args)
        if traced.jaxpr.effects:
            return None
        owners = [place for place, own in enumerate(args) for _ in jax.tree.leaves(own)]
        given = tuple(at for at, owner in enumerate(owners) if owner == donated)
        try:
            instance = self._instance(traced.jaxpr, given, choices)
        except Exception as error:  # it rests on parts of JAX and XLA that may change
            warn(f"the model runs without prepacked weights, since preparing them raised {error!r}")
            return None
        return None if instance is None else (instance, jax.tree.structure(traced.out_info))

    def _instance(
        self, jaxpr: Any, donated: tuple[int, ...], choices: list[Caching]
    ) -> Instance | None:
        known = _compiled.setdefault(jaxpr, {})
        for caching in choices:
            if (donated, caching) not in known:
                known[donated, caching] = Compiled(jaxpr, len(self._leaves), donated, caching)
            compiled = known[donated, caching]
            fits = self.nbytes + compiled.nbytes <= self._limit
            if fits and (instance := compiled.instance(self._leaves)):
                return instance
        return None

    def __reduce__(self) -> Any:
        """A copy has other arrays, so it starts without executables."""
        return Executables, (self._weights, self._limit)


def _is_tracing() -> bool:
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def is_at_hand(x: Any) -> bool:
    """Whether `x` is a concrete JAX array on the default device, and that is a CPU."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    device, *others = jax.devices()
    if isinstance(x.sharding, jax.sharding.NamedSharding) or (others and x.committed):
        return False  # the results would have to follow it
    return device.platform == "cpu" and x.sharding.device_set == {device}
