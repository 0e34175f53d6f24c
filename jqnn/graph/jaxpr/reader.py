"""Walking a jaxpr: wrappers, constants, control flow and jqnn's own primitives."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jqnn._util import digest, warn
from jqnn.core import checks
from jqnn.core.primitives import whole_p
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.builder import Builder, Values, on_host
from jqnn.graph.calls import OpCall, call_p
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.jaxpr.equations import constants, remat_keywords, run_alone, scan_counts, unclosed
from jqnn.graph.jaxpr.expansions import expansion
from jqnn.graph.jaxpr.primitives import (
    COMPOUND,
    Call,
    foreign_op,
    has_half_floats,
    plain,
    single_op,
    type_of,
)
from jqnn.graph.run import FOREIGN
from jqnn.numerics.platforms import PORTABLE

# Empty nodes that enclose the steps of a `jax.checkpoint`. The first has that function's keywords.
REMAT_START, REMAT_END = "remat_start", "remat_end"
# Primitives that return their input, but stay nodes where gradients are kept.
KEPT_COPIES = ("stop_gradient", "name", "sharding_constraint")

_REMATS = ("remat", "remat2", "checkpoint")
# Primitives that only wrap a jaxpr, with the parameter that holds it.
_WRAPPERS = {
    **dict.fromkeys(("jit", "pjit", *_REMATS), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}
# Primitives that return their inputs, and matter only to gradients, placement or the compiler.
_IDENTITIES = (
    *("copy", "stop_gradient", "name", "random_clone"),
    *("device_put", "sharding_constraint", "reshard", "mesh_cast"),
)
_OWN_GRADIENTS = (*KEPT_COPIES, "custom_linear_solve", "call_hi_primitive")
_PLATFORMS = frozenset({"cpu", "cuda", "rocm", "tpu"})
_CONTRACTIONS = {"conv_general_dilated": "conv", "dot_general": "dot"}


def read(
    closed: Any, weights: Sequence[int], values: Values, keeps_gradients: bool = False
) -> Graph:
    """The graph of a closed jaxpr whose first arguments are the constants `weights`.

    With `keeps_gradients`, a step that may have a gradient of its own stays one foreign node,
    whose option `computes` is the graph of its values, and boundary nodes enclose each `remat`.
    """
    reader = _Reader(values, {})
    reader.keeps_gradients = keeps_gradients
    if weights:  # or else the constants are the weights, and belong to their own layers
        closed = _with_shared_tables(closed)
    inputs = [reader.new(var) for var in closed.jaxpr.invars[len(weights) :]]
    return reader.builder.finish(inputs, reader.inline(closed, [*weights, *inputs], ""))


def _with_shared_tables(closed: Any) -> Any:
    """Equal constants become one, since each layer may make its own rotary table."""
    known: dict[Any, Any] = {}
    consts = [
        known.setdefault(digest(np.asarray(x)), x) if _is_table(x) else x for x in closed.consts
    ]
    return core.ClosedJaxpr(closed.jaxpr, consts)


def _is_table(x: Any) -> bool:
    is_array = isinstance(x, np.ndarray | jax.Array) and not checks.is_traced(x)
    return is_array and x.ndim > 1 and checks.is_float(x)


def read_in_place(closed: Any, values: Values) -> tuple[Graph, list[Any], Callable[..., Any]]:
    """A graph to run within the trace that made the jaxpr, and the tracers that it closes over.

    Those are the first inputs of the graph, and of the function that runs the jaxpr as it is.
    """
    consts, is_traced = list(closed.consts), list(map(checks.is_traced, closed.consts))
    reader = _Reader(values, {}, keeps_sizes=True)
    variables = itertools.compress(closed.jaxpr.constvars, is_traced)
    captured = {var: reader.new(var) for var in variables}
    inputs = [reader.new(var) for var in closed.jaxpr.invars]
    outputs = reader.inline(closed, inputs, "", captured)

    def original(*arrays: Any) -> Any:
        given = iter(arrays)
        filled = [next(given) if traced else c for c, traced in zip(consts, is_traced, strict=True)]
        return jax.core.eval_jaxpr(closed.jaxpr, filled, *given)

    graph = reader.builder.finish([*captured.values(), *inputs], outputs)
    return graph, list(itertools.compress(consts, is_traced)), original


def operations(jaxpr: Any) -> Iterator[tuple[str, list[Type]]]:
    """The name and operand types of every step, however deeply it is nested."""
    for eqn in unclosed(jaxpr).eqns:
        name = eqn.primitive.name
        yield _CONTRACTIONS.get(name, name), list(map(type_of, eqn.invars))
        for nested in core.jaxprs_in_params(eqn.params):
            yield from operations(nested)


def _is_kept(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name not in ("custom_jvp_call", "custom_vjp_call"):
        return name in _OWN_GRADIENTS
    if any(op in _CONTRACTIONS.values() for op, _ in operations(eqn.params[_WRAPPERS[name]])):
        warn(
            "a custom_jvp or custom_vjp of the model holds a convolution or matmul. Training has "
            "to reach into it, so it uses the function's own gradient in place of the custom one"
        )
        return False
    return True


def _expanded(name: str, eqn: Any) -> Any:
    """A jaxpr of plainer steps that stands for the equation, if there is one."""
    platforms = eqn.params.get("branches_platforms") if name == "cond" else None
    if platforms and platforms[-1] is None:
        named = {platform for each in platforms[:-1] for platform in each}
        is_plain = PORTABLE in named or not named & _PLATFORMS
        return eqn.params["branches"][-1] if is_plain else None
    if (function := expansion(name, eqn)) is None:
        return None
    types = (jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars)
    return jax.make_jaxpr(lambda *operands: function(*operands))(*types)


def _is_exact_division(choice: Any, body: Any) -> bool:
    """Whether a choice by platform is that of `exact.quotient`, which a GPU has to correct."""
    is_ours = any(PORTABLE in (own or ()) for own in choice.params["branches_platforms"])
    steps = [(eqn.primitive.name, list(eqn.invars)) for eqn in body.eqns]
    return is_ours and steps == [("div", list(body.invars))]


class _Reader:
    def __init__(
        self, values: Values, captured: dict[int, tuple[Any, int]], keeps_sizes: bool = False
    ) -> None:
        self.values, self.builder = values, Builder(values)
        self._captured = captured  # by identity, so that a weight used twice is one constant
        self._keeps_sizes = keeps_sizes  # whether the graph runs only at its traced sizes
        self._qparams: dict[Any, int] = {}
        self._packed: dict[int, int] = {}  # for packed bytes, their codes
        self.keeps_gradients = False

    def new(self, var: Any) -> int:
        return self.values.new(*type_of(var))

    def inline(
        self, jaxpr: Any, inputs: Sequence[int], scope: str, given: Mapping[Any, int] | None = None
    ) -> list[int]:
        consts, jaxpr = constants(jaxpr), unclosed(jaxpr)
        known = {**dict(zip(jaxpr.invars, inputs, strict=True)), **(given or {})}
        for var, content in consts.items():
            if var not in known:
                known[var] = self._constant(content, var)

        def value(var: Any) -> int:
            return self._constant(var.val, var) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            # Transformations wrap the names, as in "vmap(encoder)/dense".
            stack = re.sub(r"\w+\(|\)", "", str(eqn.source_info.name_stack))
            self.builder.scope = "/".join(filter(None, (scope, *stack.split("/"))))
            operands = [value(var) for var in eqn.invars]
            if self.keeps_gradients and _is_kept(eqn):
                results = self._kept(eqn, jaxpr, operands)
            elif self.keeps_gradients and eqn.primitive.name in _REMATS:
                self._add_boundary(REMAT_START, keywords=remat_keywords(eqn.params))
                results = self._equation(eqn, operands)
                self._add_boundary(REMAT_END)
            else:
                results = self._equation(eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
        return [value(var) for var in jaxpr.outvars]

    def subgraph(self, jaxpr: Any) -> Graph:
        reader = _Reader(self.values, self._captured, self._keeps_sizes)
        reader.keeps_gradients = self.keeps_gradients
        inputs = [reader.new(var) for var in unclosed(jaxpr).invars]
        return reader.builder.finish(inputs, reader.inline(jaxpr, inputs, self.builder.scope))

    def _constant(self, content: Any, var: Any) -> int:
        if isinstance(content, jax.core.Tracer):
            raise TypeError("the model holds traced values: call this outside jit, vmap and grad")
        if isinstance(content, jax.Ref):
            raise TypeError("the function closes over a jax.Ref: pass its value as an argument")
        key = id(content)
        if key not in self._captured or self.values.types[self._captured[key][1]] != type_of(var):
            is_key = jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended)
            array = content if is_key else np.asarray(content, var.aval.dtype)
            self._captured[key] = content, self.values.constant(on_host(array))
        return self._captured[key][1]

    def _equation(self, eqn: Any, inputs: list[int]) -> list[int]:
        name = eqn.primitive.name.replace("-", "_")
        if name in _WRAPPERS:
            return self.inline(eqn.params[_WRAPPERS[name]], inputs, self.builder.scope)
        if name in _IDENTITIES or (name == "optimization_barrier" and not has_half_floats(eqn)):
            return inputs
        if eqn.primitive is whole_p and (own := eqn.params["op"]).name != "rank":
            call = OpCall(own.name, own.operands, own.options)
            return [self._called(call, type_of(eqn.outvars[0]), inputs)]
        if eqn.primitive is call_p:
            return [self._called(eqn.params["call"], type_of(eqn.outvars[0]), inputs)]
        if (jaxpr := _expanded(name, eqn)) is not None:
            if name == "cond" and _is_exact_division(eqn, jaxpr.jaxpr):
                return self._node("div", inputs[1:], eqn, {"exact": True})
            return self.inline(jaxpr, inputs[name == "cond" :], self.builder.scope)
        if name == "custom_linear_solve":
            return self._solved(eqn, inputs)
        if name in COMPOUND and (results := COMPOUND[name](self.builder, eqn, inputs)):
            return results
        op, options = (
            self._control_flow(name, eqn)
            or single_op(name, eqn)
            or foreign_op(eqn, self._keeps_sizes)
        )
        return self._node(op, inputs, eqn, {key: plain(each) for key, each in options.items()})

    def _node(self, op: str, inputs: list[int], eqn: Any, options: dict[str, Any]) -> list[int]:
        outputs = [self.new(var) for var in eqn.outvars]
        self.builder.add(Node(op, tuple(inputs), tuple(outputs), options, self.builder.scope))
        return outputs

    def _solved(self, eqn: Any, inputs: list[int]) -> list[int]:
        """The solver stays one step, so that the matrix of an equation is not taken for a layer."""
        counts, body = eqn.params["const_lengths"], self.subgraph(eqn.params["jaxprs"].solve)
        first = counts.matvec + counts.vecmat
        own = [*inputs[first : first + counts.solve], *inputs[sum(counts) :]]
        return self._node("call", own, eqn, {"body": body})

    def _kept(self, eqn: Any, jaxpr: Any, inputs: list[int]) -> list[int]:
        reader = _Reader(self.values, self._captured)
        reader.builder.scope, own = self.builder.scope, [reader.new(var) for var in eqn.invars]
        body = reader.builder.finish(own, reader._equation(eqn, own))

        def call(given: Sequence[Any], _: Any) -> list[Any]:
            return run_alone(jaxpr, eqn, *given)

        options = {"primitive": eqn.primitive.name, "call": call, "params": (), "computes": body}
        return self._node(FOREIGN, inputs, eqn, options)

    def _add_boundary(self, name: str, **options: Any) -> None:
        options |= {"primitive": name, "has_effects": True, "computes": Graph((), (), ())}
        self.builder.add(Node(FOREIGN, (), (), options))

    def _called(self, call: OpCall, result: Type, leaves: list[int]) -> int:
        """One of the graph's own ops, whose operands a jaxpr holds as separate arrays."""
        operands = call.operands.unflatten(leaves)
        inputs, options = list(map(self._whole, operands)), dict(call.options)
        for key, option in options.items():
            if callable(option):
                options[key] = self.subgraph(jax.make_jaxpr(option)(np.float32(0)))
            else:
                options[key] = plain(option)
        codes = self._packed.get(leaves[0]) if call.op == "unpack" else None
        if codes is not None and self.values.types[codes] == result:
            return codes  # so that passes see one tensor, whatever its width
        y = self.builder.emit(call.op, inputs, result, **options)
        if call.op == "pack":
            self._packed[y] = leaves[0]
        return self.builder.emit("codes", [y], result) if isinstance(operands[-1], QParams) else y

    def _whole(self, operand: Any) -> int | None:
        """One value for a `QTensor` or `QParams` whose leaves are values."""
        if isinstance(operand, QTensor):
            (codes, qparams), spare = operand.tree_flatten()
            if spare is not None:
                format, (*leading, size) = qparams.format, self.values.shape(codes)
                like = Type((*leading, size * (8 // format.bits) - spare), format.codes)
                codes = self.builder.emit("unpack", [codes], like, dtype=format.name, spare=spare)
            return self.builder.emit(
                "qtensor", [codes, self._whole(qparams)], self.values.types[codes]
            )
        if not isinstance(operand, QParams):
            return operand
        leaves, (dtype, *static) = operand.tree_flatten()
        if (key := (*leaves, dtype, *static)) not in self._qparams:
            options = dict(zip(("axis", "block_size", "narrow", "rank"), static, strict=True))
            self._qparams[key] = self.builder.emit(
                "qparams", leaves, Type((), operand.format.codes), dtype=str(dtype), **options
            )
        return self._qparams[key]

    def _control_flow(self, name: str, eqn: Any) -> Call | None:
        p = eqn.params
        if name == "cond" and not p.get("branches_platforms"):
            return "switch", {"branches": tuple(map(self.subgraph, p["branches"]))}
        if name == "while":
            graphs = {
                "test": self.subgraph(p["cond_jaxpr"]),
                "body": self.subgraph(p["body_jaxpr"]),
            }
            return name, {
                **graphs,
                "test_fixed": p["cond_nconsts"],
                "body_fixed": p["body_nconsts"],
            }
        if name == "scan":
            body, (fixed, carried) = self.subgraph(p["jaxpr"]), scan_counts(eqn)
            counts = {"carried": carried, "fixed": fixed}
            return name, {"body": body, **counts, "length": p["length"], "reverse": p["reverse"]}
        return None
