"""Running code that was written for arrays on `View`s of quantized weights.

The code is traced with floats in their place. Calls, loops and custom derivatives that hold a view
are built again around the same interpreter, so they keep their meaning.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.views import View
from jqnn.graph.jaxpr.equations import (
    by_platform,
    constants,
    remat_keywords,
    run_alone,
    scan_counts,
    unclosed,
    variables,
    while_operands,
)
from jqnn.graph.jaxpr.view_rules import RULES, Results, reals


def is_view(x: Any) -> bool:
    return isinstance(x, View)


def on_views(function: Callable[..., Any], *args: Any, keeps_moved: bool = False) -> Any:
    """`function(*args)`, which sees an array for each view. Other leaves reach it as they are.

    A result stays a view if it is a whole weight or, with `keeps_moved`, any part of one.
    """
    leaves, structure = jax.tree.flatten(args, is_view)
    views = [leaf for leaf in leaves if is_view(leaf)]
    found: list[Any] = []

    def flat(*arrays: Array) -> list[Any]:
        results, nesting = jax.tree.flatten(
            function(*jax.tree.unflatten(structure, _filled(leaves, is_view, arrays)))
        )
        found[:] = results, nesting
        return list(filter(checks.is_traced, results))

    closed = jax.make_jaxpr(flat)(*map(_type_of, views))
    outputs = [
        x if keeps_moved or (is_view(x) and x.is_unmoved) else reals(x, var)
        for x, var in zip(_run(closed, *views), closed.jaxpr.outvars, strict=True)
    ]
    return found[1].unflatten(_filled(found[0], checks.is_traced, outputs))


def _type_of(view: View) -> jax.ShapeDtypeStruct:
    if view.is_unmoved:  # it has the sharding of its codes
        return jax.eval_shape(lambda q: dequantize(q, view.dtype), view.q)
    return jax.ShapeDtypeStruct(view.shape, view.dtype)


def _filled(items: Sequence[Any], is_open: Callable[[Any], bool], values: Any) -> list[Any]:
    given = iter(values)
    return [next(given) if is_open(item) else item for item in items]


def _run(closed: Any, *operands: Any) -> list[Any]:
    jaxpr = unclosed(closed)
    known = constants(closed) | dict(zip(jaxpr.invars, operands, strict=True))
    last_use = {var: eqn for eqn in jaxpr.eqns for var in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(jaxpr.outvars))

    def value(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        given, results = list(map(value, eqn.invars)), None
        plain, name = functools.partial(run_alone, jaxpr, eqn), eqn.primitive.name
        if any(map(is_view, given)):
            if name in _CUSTOM:
                results = _CUSTOM[name](eqn, plain, given)
            elif name in _CALLS:
                results = _CALLS[name](eqn, *given)
            elif name in RULES and all(v.aval.size != 0 for v in (*eqn.invars, *eqn.outvars)):
                results = RULES[name](eqn, *(x if is_view(x) else jnp.asarray(x) for x in given))
        if results is None:
            results = plain(*map(reals, given, eqn.invars))
        known.update(zip(eqn.outvars, results, strict=True))
        for var in variables(eqn.invars):
            if last_use[var] is eqn:
                del known[var]  # outside `jit`, that frees it
    return list(map(value, jaxpr.outvars))


def _in_floats(closed: Any, *operands: Any) -> list[Any]:
    return list(map(reals, _run(closed, *operands), unclosed(closed).outvars))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Operand:
    """Stands for the codes of an operand, in a view that a call gives back."""

    index: int


def _by_reference(closed: Any, *operands: Any) -> list[Any]:
    """Run a jaxpr, and return a reference in place of any codes that are an operand's."""
    places: dict[int, Any] = {id(x.q): _Operand(i) for i, x in enumerate(operands) if is_view(x)}
    return [
        dataclasses.replace(y, q=places.get(id(y.q), y.q)) if is_view(y) else y
        for y in _run(closed, *operands)
    ]


def _call(wrapped: Callable[..., Any], closed: Any, operands: Sequence[Any]) -> Results:
    return [
        dataclasses.replace(y, q=operands[y.q.index].q)
        if is_view(y) and isinstance(y.q, _Operand)
        else y
        for y in wrapped(closed, *operands)
    ]


_compiled = jax.jit(_by_reference, static_argnums=0)


def _remat(eqn: Any, *operands: Any) -> Results:
    p = eqn.params
    keywords = remat_keywords(p)
    if p["differentiated"] and keywords["prevent_cse"]:  # a backward pass has to compute anew
        arrays = lax.optimization_barrier([x for x in operands if not is_view(x)])
        operands = tuple(_filled(operands, lambda x: not is_view(x), arrays))

    def wrapped(closed: Any, *operands: Any) -> Any:
        body = functools.partial(_by_reference, closed)
        return jax.checkpoint(body, **keywords)(*operands)

    return _call(wrapped, p["jaxpr"], operands)


def _cond(eqn: Any, index: Array, *operands: Any) -> Results:
    branches = [functools.partial(_in_floats, each, *operands) for each in eqn.params["branches"]]
    if eqn.params.get("branches_platforms"):
        return lax.platform_dependent(**by_platform(eqn, branches))
    return lax.switch(index, branches)


def _is_same(a: Any, b: View) -> bool:
    """Whether `a` is the view `b`. A view only gains steps, so their indices need no check."""
    return is_view(a) and a.q is b.q and (a.steps, a.axes, a.dtype) == (b.steps, b.axes, b.dtype)


class _ChangedError(Exception):
    """A loop changes the weight at this place of its carry."""


def _carrying(loop: Callable[..., Any], carry: Sequence[Any], outvars: Sequence[Any]) -> Any:
    """`loop(arrays, whole, kept)`, where views stay out of the carry unless the loop changes them.

    `whole(arrays)` puts the views back, and `kept(results, body)` takes them out again.
    """

    def whole(arrays: Sequence[Any]) -> list[Any]:
        return _filled(carry, lambda x: not is_view(x), arrays)

    def kept(results: Sequence[Any], body: Any) -> list[Any]:
        for index, (old, new) in enumerate(zip(carry, results, strict=False)):
            if is_view(old) and not _is_same(new, old):
                raise _ChangedError(index)
        triples = zip(carry, results, body.jaxpr.outvars, strict=False)
        return [reals(new, var) for old, new, var in triples if not is_view(old)]

    try:
        return loop([x for x in carry if not is_view(x)], whole, kept)
    except _ChangedError as error:
        floats = list(carry)
        floats[error.args[0]] = reals(carry[error.args[0]], outvars[error.args[0]])
        return _carrying(loop, floats, outvars)


def _while(eqn: Any, *operands: Any) -> Results:
    p, (for_test, for_body, state) = eqn.params, while_operands(eqn, operands)
    test = functools.partial(_run, p["cond_jaxpr"], *for_test)
    body = functools.partial(_run, p["body_jaxpr"], *for_body)

    def loop(start: list[Any], whole: Callable, kept: Callable) -> list[Any]:
        def step(arrays: list[Any]) -> list[Any]:
            return kept(body(*whole(arrays)), p["body_jaxpr"])

        return whole(lax.while_loop(lambda arrays: test(*whole(arrays))[0], step, start))

    return _carrying(loop, state, eqn.outvars)


def _scan(eqn: Any, *operands: Any) -> Results:
    """A stacked weight stays whole, and each step reads its own part."""
    p, body = eqn.params, eqn.params["jaxpr"]
    count, carried = scan_counts(eqn)
    first = count + carried
    fixed, stacks = operands[:count], operands[first:]
    passed: dict[int, View] = {}  # the stacks that come out as they went in

    def loop(start: list[Any], whole: Callable, kept: Callable) -> list[Any]:
        def step(arrays: list[Any], given: tuple[Array, list[Any]]) -> Any:
            own = [
                x.take(0, given[0]).reshape(x.shape[1:]) if is_view(x) else part
                for x, part in zip(stacks, given[1], strict=True)
            ]
            results, ys = _run(body, *fixed, *whole(arrays), *own), []
            for index in range(carried, len(results)):
                pairs = zip(stacks, own, strict=True)
                same = [x for x, part in pairs if is_view(x) and _is_same(results[index], part)]
                passed.update(zip([index], same, strict=False))
                ys.append(None if same else reals(results[index], body.jaxpr.outvars[index]))
            return kept(results, body), ys

        passed.clear()
        steps = jnp.arange(p["length"], dtype=jnp.int32)
        arrays = [None if is_view(x) else x for x in stacks]
        end, ys = lax.scan(step, start, (steps, arrays), reverse=p["reverse"], unroll=p["unroll"])
        return [*whole(end), *(passed.get(index, y) for index, y in enumerate(ys, carried))]

    is_empty = p["length"] == 0
    return None if is_empty else _carrying(loop, operands[count:first], eqn.outvars)


def _custom_jvp(eqn: Any, plain: Callable[..., Any], operands: Sequence[Any]) -> Results:
    call = jax.custom_jvp(lambda *given: _in_floats(eqn.params["call_jaxpr"], *given))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        changing = {
            index: _real_tangent(primals[index], tangent)
            for index, tangent in enumerate(tangents)
            if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
        }

        def derivative(*given: Any) -> Any:
            def moved(own: dict[int, Any]) -> list[Any]:
                return plain(*(dict(enumerate(given)) | own).values())

            return jax.jvp(moved, ({index: given[index] for index in changing},), (changing,))

        return _as_reals(on_views(derivative, *primals))

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


def _real_tangent(x: Any, tangent: Any) -> Any:
    """The tangent of a view's values, from that of its scales."""
    if not is_view(x):
        return tangent

    def dense(leaf: Any, own: Any) -> Any:
        if not isinstance(own, SymbolicZero):
            return own
        is_float = checks.is_float(leaf)
        return jnp.zeros_like(leaf) if is_float else np.zeros(leaf.shape, jax.dtypes.float0)

    return jax.jvp(View.reals, (x,), (jax.tree.map(dense, x, tangent),))[1]


def _custom_vjp(eqn: Any, plain: Callable[..., Any], operands: Sequence[Any]) -> Results:
    call = jax.custom_vjp(lambda *given: _in_floats(eqn.params["call_jaxpr"], *given))

    def forward(*given: Any) -> Any:
        results, pull = on_views(functools.partial(jax.vjp, plain), *given, keeps_moved=True)
        return _as_reals(results), (pull, [x if is_view(x) else None for x in given])

    def backward(kept: Any, cotangents: Any) -> tuple[Any, ...]:
        # Unless a scale's gradient is asked for, `jit` drops the one of the weight's values.
        found = _as_reals(on_views(lambda pull: pull(cotangents), kept[0]))
        pairs = zip(kept[1], found, strict=True)
        return tuple(own if x is None else jax.vjp(View.reals, x)[1](own)[0] for x, own in pairs)

    call.defvjp(forward, backward)
    return call(*operands)


def _as_reals(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reals() if is_view(x) else x, tree, is_leaf=is_view)


_CALLS: dict[str, Callable[..., Results]] = {
    "jit": lambda eqn, *operands: _call(_compiled, eqn.params["jaxpr"], operands),
    "closed_call": lambda eqn, *operands: _run(eqn.params["call_jaxpr"], *operands),
    "remat2": _remat,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
_CUSTOM = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
