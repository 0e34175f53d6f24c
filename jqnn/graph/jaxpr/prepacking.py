"""Splitting a jaxpr into what depends only on its weights, and what every call has to compute.

Kernels put a barrier around each value that deserves a loop of its own. If such a value depends
only on weights, it is computed once and passed in. So is the weight of each product, with an
attribute that lets XLA keep its packed form.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jqnn.core.primitives import body_of, whole_p
from jqnn.graph.jaxpr.equations import (
    by_platform,
    constants,
    run_alone,
    scan_counts,
    unclosed,
    variables,
    while_operands,
)
from jqnn.kernels.devices import PREPACKED

CONSTANT_ATTRIBUTE = "is_constant"  # XLA keeps the packed form of an operand that has it
_BARRIER = "optimization_barrier"
_PRODUCTS = ("dot_general", "conv_general_dilated")
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_FEWEST_PACKED = 2**12  # weights. XLA may run smaller products in loops of its own.


class Dependence(enum.Enum):
    """What a value of the jaxpr depends on."""

    VARYING = enum.auto()  # it depends on the call's inputs
    COMPUTED = enum.auto()  # from weights, but too cheap or too large to keep
    HELD = enum.auto()  # a weight or a derived value, perhaps reshaped


class Caching(enum.Enum):
    """What is kept between calls, from the quickest to the leanest."""

    WEIGHTS = math.inf  # derived values of any size, and packed weights
    VECTORS = 2**16  # derived values of at most so many bytes
    NOTHING = 0


class Derived(NamedTuple):
    value: Array
    is_packed: bool  # `run` then takes it flat, and must get the same content at every call


class _Body(NamedTuple):
    split: "SplitJaxpr"
    operands: Sequence[Any]  # the caller's variables for its first inputs


Scope = Callable[[int, bool], Array]  # an input, or with True the array of which it is a view


class SplitJaxpr:
    """A jaxpr in two parts: `derive` runs once on the weights, and `run` at every call.

    Attributes:
        reads: Whether `run` needs each input.
        count: How many values `derive` gives.
        packed_bytes: The size of the copies that XLA will keep.
    """

    count: int
    packed_bytes: int

    def __init__(
        self, closed: Any, kinds: Sequence[Dependence], caching: Caching, known: Any = None
    ) -> None:
        self._jaxpr = jaxpr = unclosed(closed)
        self._consts = constants(closed)
        self._caching, self._known = caching, {} if known is None else known
        self._kinds = dict(zip(jaxpr.invars, kinds, strict=True))
        self._stored: set[Any] = set()
        self._bodies: dict[Any, list[_Body]] = {}
        for eqn in jaxpr.eqns:
            self._classify(eqn)
        self._needed = set(variables(jaxpr.outvars))
        self._eqns = [eqn for eqn in reversed(jaxpr.eqns) if self._require(eqn)][::-1]
        kept = self._stored & self._needed
        self._kept = [var for eqn in jaxpr.eqns for var in eqn.outvars if var in kept]
        self._packed = [eqn.invars[1] for eqn in self._eqns if self._is_packed(eqn)]
        inner = [body.split for eqn in self._eqns for body in self._bodies.get(eqn, ())]
        self.reads = [var in self._needed for var in jaxpr.invars]
        self.count = len(self._kept) + len(self._packed) + sum(own.count for own in inner)
        self.packed_bytes = sum(map(_bytes, self._packed)) + sum(own.packed_bytes for own in inner)

    def derive(self, scope: Scope) -> list[Derived]:
        """Compute the values that `run` takes as its first argument."""
        places = {var: place for place, var in enumerate(self._jaxpr.invars)}
        producers = {var: eqn for eqn in self._jaxpr.eqns for var in eqn.outvars}
        known = dict(self._consts)

        def value(var: Any, as_held: bool = False) -> Array:
            if isinstance(var, core.Literal):
                return var.val
            if var in places:
                return scope(places[var], as_held)
            if as_held and self._kind(var) is Dependence.HELD and var not in self._stored:
                return value(_source(producers[var], var), True)
            if var not in known:
                eqn = producers[var]
                if eqn.primitive.name == _BARRIER:
                    known[var] = lax.optimization_barrier(value(_source(eqn, var)))
                else:
                    results = run_alone(self._jaxpr, eqn, *map(value, eqn.invars))
                    known.update(zip(eqn.outvars, results, strict=True))
            return known[var]

        found = [Derived(value(var), False) for var in self._kept]
        found += [Derived(value(var, True), True) for var in self._packed]
        for split, operands in (b for eqn in self._eqns for b in self._bodies.get(eqn, ())):
            found += split.derive(lambda at, as_held, own=operands: value(own[at], as_held))  # type: ignore[misc]
        return found

    def run(self, derived: Sequence[Array], *inputs: Any) -> list[Any]:
        """The jaxpr's results. An input that it does not read may be None."""
        given = iter(derived)
        known = self._consts | dict(zip(self._jaxpr.invars, inputs, strict=True))
        known |= {var: next(given) for var in self._kept}
        packed = iter([next(given) for _ in self._packed])

        def value(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else known.get(var)

        for eqn in self._eqns:
            operands = list(map(value, eqn.invars))
            if eqn.primitive.name == _BARRIER:
                tied = {var: value(_source(eqn, var)) for var in self._live(eqn)}
                is_idle = all(self._kind(var) is Dependence.HELD for var in tied)
                values = list(tied.values())
                known.update(
                    zip(tied, values if is_idle else lax.optimization_barrier(values), strict=True)
                )
                continue
            if self._is_packed(eqn):
                weight = next(packed).reshape(eqn.invars[1].aval.shape)
                operands[1] = set_xla_metadata(weight, **{CONSTANT_ATTRIBUTE: "true"})
            if bodies := self._bodies.get(eqn):
                calls = [body.split.bound(given) for body in bodies]
                results = _rebuilt(eqn, calls, operands)
            else:
                results = run_alone(self._jaxpr, eqn, *operands)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(value, self._jaxpr.outvars))

    def bound(self, derived: Any) -> Callable[..., list[Any]]:
        """`run`, bound to the next values of `derived`. A repeated layer is traced once."""
        own = [next(derived) for _ in range(self.count)]
        return lambda *inputs: self._traced(
            own, *(x if is_read else None for x, is_read in zip(inputs, self.reads, strict=True))
        )

    @functools.cached_property
    def _traced(self) -> Callable[..., list[Any]]:
        return jax.jit(lambda *operands: self.run(*operands))

    def _kind(self, var: Any) -> Dependence:
        is_literal = isinstance(var, core.Literal)
        return Dependence.COMPUTED if is_literal else self._kinds.get(var, Dependence.COMPUTED)

    def _classify(self, eqn: Any) -> None:
        name, kinds = eqn.primitive.name, list(map(self._kind, eqn.invars))
        if name == _BARRIER:
            for var, kind in zip(eqn.outvars, kinds, strict=True):
                is_computed = kind is Dependence.COMPUTED
                if is_computed and var.aval.size > 1 and _bytes(var) <= self._caching.value:
                    self._stored.add(var)
                self._kinds[var] = Dependence.HELD if var in self._stored else kind
        elif Dependence.VARYING in kinds:
            self._kinds |= dict.fromkeys(eqn.outvars, Dependence.VARYING)
            bodies = self._bodies_of(eqn) if set(kinds) != {Dependence.VARYING} else []
            if any(body.split.count for body in bodies):
                self._bodies[eqn] = bodies
        elif _is_reshape(eqn):
            self._kinds[eqn.outvars[0]] = kinds[0]

    def _bodies_of(self, eqn: Any) -> list[_Body]:
        name, p, operands = eqn.primitive.name, eqn.params, eqn.invars
        if name in _BODIES:
            return [self._body(p[_BODIES[name]], operands)]
        if eqn.primitive is whole_p:
            return [self._body(body_of([var.aval for var in operands], **p), operands)]
        if name == "cond" and p.get("branches_platforms"):
            forms = by_platform(eqn, p["branches"])
            if PREPACKED in forms and self._caching is Caching.WEIGHTS:
                body = self._body(forms[PREPACKED], operands[1:])
                if body.split.packed_bytes:
                    return [body]
            return [self._body(forms.get("cpu", forms.get("default")), operands[1:])]
        if name == "cond":
            return [self._body(branch, operands[1:]) for branch in p["branches"]]
        if name == "scan":
            return [self._body(p["jaxpr"], operands[: scan_counts(eqn)[0]])]
        if name == "while" and not p["cond_jaxpr"].jaxpr.outvars[0].aval.shape:
            for_test, for_body, _ = while_operands(eqn, operands)
            return [self._body(p["cond_jaxpr"], for_test), self._body(p["body_jaxpr"], for_body)]
        return []

    def _body(self, closed: Any, operands: Sequence[Any]) -> _Body:
        """What a loop carries or steps through comes after `operands`, and always varies."""
        others = len(unclosed(closed).invars) - len(operands)
        kinds = (*map(self._kind, operands), *[Dependence.VARYING] * others)
        if (key := (closed, kinds)) not in self._known:
            self._known[key] = SplitJaxpr(closed, kinds, self._caching, self._known)
        return _Body(self._known[key], operands)

    def _is_packed(self, eqn: Any) -> bool:
        if self._caching is not Caching.WEIGHTS or eqn.primitive.name not in _PRODUCTS:
            return False
        x, w = (self._kind(var) is Dependence.VARYING for var in eqn.invars)
        is_plain = eqn.params.get("feature_group_count", 1) == 1
        return x and not w and is_plain and eqn.invars[1].aval.size >= _FEWEST_PACKED

    def _live(self, eqn: Any) -> list[Any]:
        return [var for var in eqn.outvars if var in self._needed and var not in self._stored]

    def _require(self, eqn: Any) -> bool:
        """Whether `run` needs the equation. If so, it needs what that reads."""
        if not (live := self._live(eqn)):
            return False
        operands = eqn.invars
        if eqn.primitive.name == _BARRIER:
            operands = [_source(eqn, var) for var in live]
        elif self._is_packed(eqn):
            operands = operands[:1]
        elif bodies := self._bodies.get(eqn):
            pairs = (zip(body.operands, body.split.reads, strict=False) for body in bodies)
            operands = [var for own in pairs for var, is_read in own if is_read]
            operands += _own_operands(eqn)
        self._needed.update(variables(operands))
        return True


def _own_operands(eqn: Any) -> Sequence[Any]:
    """The operands that a branch or a loop reads, whatever its bodies do."""
    name, p = eqn.primitive.name, eqn.params
    if name == "scan":
        return eqn.invars[scan_counts(eqn)[0] :]
    if name == "while":
        return while_operands(eqn, eqn.invars)[-1]
    return eqn.invars[:1] if name == "cond" and not p.get("branches_platforms") else ()


def _rebuilt(eqn: Any, calls: Sequence[Callable[..., list[Any]]], operands: list[Any]) -> list[Any]:
    """The equation's results, with these functions for its bodies."""
    name, p = eqn.primitive.name, eqn.params
    if name == "cond":
        branches = [functools.partial(call, *operands[1:]) for call in calls]
        return branches[0]() if p.get("branches_platforms") else lax.switch(operands[0], branches)
    if name == "while":
        for_test, for_body, initial = while_operands(eqn, operands)
        return lax.while_loop(
            lambda state: calls[0](*for_test, *state)[0],
            lambda state: calls[1](*for_body, *state),
            list(initial),
        )
    if name == "scan":
        fixed, carried = scan_counts(eqn)

        def step(state: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = calls[0](*operands[:fixed], *state, *rows)
            return results[:carried], results[carried:]

        start, stacks = operands[fixed : fixed + carried], operands[fixed + carried :]
        end, rows = lax.scan(step, start, stacks, p["length"], p["reverse"], p["unroll"])
        return [*end, *rows]
    return calls[0](*operands)


def _is_reshape(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        return bool(eqn.invars[0].aval.size == eqn.outvars[0].aval.size)
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)


def _source(eqn: Any, var: Any) -> Any:
    """The operand that a barrier or a reshape passes on as `var`."""
    return eqn.invars[eqn.outvars.index(var)]


def _bytes(var: Any) -> int:
    return math.prod(var.aval.shape) * var.aval.dtype.itemsize
