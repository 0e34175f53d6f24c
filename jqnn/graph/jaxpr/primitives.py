"""Translating each of JAX's primitives to one or a few of the graph's ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import export, lax
from jax.extend import core

from jqnn.core import checks
from jqnn.core.primitives import whole_p
from jqnn.graph.builder import Builder
from jqnn.graph.dims import Dim
from jqnn.graph.ir import Node, Type
from jqnn.graph.ops.arrays import REDUCTIONS, SCANS, SCATTERS, SIMPLE_ELEMENTWISE
from jqnn.graph.ops.keys import generator_of
from jqnn.graph.ops.special import LINEAR_ALGEBRA, SPECIAL, TOTAL_ORDER
from jqnn.graph.run import FOREIGN

Params = Mapping[str, Any]
Call = tuple[str, dict[str, Any]]

_RENAMED = {
    "add_any": "add",
    "regularized_incomplete_beta": "betainc",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
_WITHOUT_OPTIONS = (*SIMPLE_ELEMENTWISE, *SPECIAL, *TOTAL_ORDER, "log2")
_HALF_PRODUCTS = {
    "BF16_BF16_F32": ["bfloat16", "bfloat16", "float32"],
    "F16_F16_F32": ["float16", "float16", "float32"],
}
_APPROXIMATE_TOP_K = (
    *("k", "reduction_dimension", "recall_target"),
    *("reduction_input_size_override", "aggregate_to_topk"),
)


class NeedsFixedShapes(Exception):
    """A primitive holds symbolic sizes where jqnn cannot replace them."""


def plain(value: Any) -> Any:
    """A shape or parameter as an option holds it."""
    if export.is_symbolic_dim(value):
        return Dim(str(value))
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def type_of(var: Any) -> Type:
    return Type(plain(getattr(var.aval, "shape", ())), getattr(var.aval, "dtype", None))


def has_half_floats(eqn: Any) -> bool:
    """A barrier on these makes them round, so it changes results."""
    return any(checks.is_float(var.aval) and var.aval.dtype.itemsize < 4 for var in eqn.invars)


def _dtype(eqn: Any) -> str:
    return str(eqn.outvars[0].aval.dtype)


def _contraction(eqn: Any) -> dict[str, Any] | None:
    precision = eqn.params["precision"]
    if isinstance(precision, lax.DotAlgorithmPreset):
        # Float32 sums of half floats need no name, and some CPU compilers refuse theirs.
        types = [str(var.aval.dtype) for var in (*eqn.invars[:2], *eqn.outvars)]
        precision = None if _HALF_PRODUCTS.get(precision.name) == types else precision.name
    elif isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        precision = tuple(side.name.lower() for side in precision)
    elif precision is not None:
        return None
    return {"dtype": _dtype(eqn), "precision": precision}


def _dot(eqn: Any, p: Params) -> Call | None:
    options = _contraction(eqn)
    return (options and ("dot", {**options, "axes": p["dimension_numbers"]})) or None


def _ragged_dot(eqn: Any, p: Params) -> Call | None:
    options, numbers = _contraction(eqn), p["ragged_dot_dimension_numbers"]
    if options is None or p["group_offset"] is not None:
        return None
    ragged = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    return "ragged_dot", {**options, "axes": (numbers.dot_dimension_numbers, *ragged)}


def _new_keys(op: str) -> Callable[[Any, Params], Call | None]:
    def rule(eqn: Any, p: Params) -> Call | None:
        generator = generator_of(eqn.outvars[0].aval.dtype)
        return None if generator is None else (op, {"generator": generator})

    return rule


def _random_bits(eqn: Any, p: Params) -> Call | None:
    options = {"shape": p["shape"], "dtype": _dtype(eqn)}
    return ("random_bits", options) if len(eqn.outvars) == 1 else None


def _pool(op: str) -> Callable[[Any, Params], Call | None]:
    def rule(eqn: Any, p: Params) -> Call | None:
        keys = ("window_dimensions", "window_strides", "padding", "window_dilation")
        is_dense = all(gap == 1 for gap in p["base_dilation"])
        return (op, {"pooling": [p[key] for key in keys]}) if is_dense else None

    return rule


def _gather(eqn: Any, p: Params) -> Call | None:
    options = {"axes": p["dimension_numbers"], "sizes": p["slice_sizes"]}
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return "gather_or_fill", {**options, "fill": np.asarray(p["fill_value"]).item()}
    return "gather", {**options, "mode": p["mode"].name.lower()}


def _scatter(name: str) -> Callable[[Any, Params], Call | None]:
    def rule(eqn: Any, p: Params) -> Call | None:
        if name == "scatter" and p["update_jaxpr"] is not None:
            return None
        mode = p["mode"].name.lower().replace("fill_or_drop", "drop")
        return name, {"axes": p["dimension_numbers"], "mode": mode}

    return rule


def _slice(eqn: Any, p: Params) -> Call:
    strides = p["strides"] or (1,) * len(p["start_indices"])
    return "slice", {
        "ranges": list(zip(p["start_indices"], p["limit_indices"], strides, strict=True))
    }


def _renaming(op: str, **sources: str) -> Callable[[Any, Params], Call]:
    """A rule whose options are the primitive's parameters under other names."""
    return lambda eqn, p: (op, {option: p[source] for option, source in sources.items()})


def _index_of(op: str) -> Callable[[Any, Params], Call]:
    return lambda eqn, p: (op, {"axis": p["axes"][0], "dtype": _dtype(eqn)})


_SINGLE: dict[str, Callable[[Any, Params], Call | None]] = {
    **{name: _renaming(name, axes="axes") for name in REDUCTIONS},
    **{name: _renaming(name, axis="axis", reverse="reverse") for name in SCANS},
    **{name: _scatter(name) for name in SCATTERS},
    **{name: _index_of(name) for name in ("argmax", "argmin")},
    **{f"reduce_window_{name}": _pool(f"{name}_pool") for name in ("max", "min", "sum")},
    **{name: _renaming(name, **{k: k for k in keys}) for name, keys in LINEAR_ALGEBRA.items()},
    **{name: _renaming(name) for name in ("conj", "random_unwrap", "random_fold_in")},
    **{name: _new_keys(name) for name in ("random_seed", "random_wrap")},
    "random_split": _renaming("random_split", shape="shape"),
    "random_bits": _random_bits,
    "random_gamma": _renaming("random_gamma", log_space="log_space"),
    "random_poisson": lambda eqn, p: ("random_poisson", {"dtype": _dtype(eqn)}),
    "fft": lambda eqn, p: (
        "fft",
        {"kind": lax.FftType(p["fft_type"]).name.lower(), "lengths": p["fft_lengths"]},
    ),
    "approx_top_k": lambda eqn, p: (
        "approx_top_k",
        {"largest": p["is_max_k"], "settings": [p[key] for key in _APPROXIMATE_TOP_K]},
    ),
    "ragged_dot_general": _ragged_dot,
    whole_p.name: lambda eqn, p: (p["op"].name, dict(p["op"].options)),
    "optimization_barrier": _renaming("barrier"),
    "dot_general": _dot,
    "gather": _gather,
    "slice": _slice,
    "select_n": _renaming("select"),
    "integer_pow": _renaming("integer_pow", power="y"),
    "transpose": _renaming("transpose", order="permutation"),
    "rev": _renaming("reverse", axes="dimensions"),
    "tile": _renaming("tile", repeats="reps"),
    "split": _renaming("split", sizes="sizes", axis="axis"),
    "concatenate": _renaming("concatenate", axis="dimension"),
    "pad": _renaming("pad", widths="padding_config"),
    "dynamic_slice": _renaming("dynamic_slice", sizes="slice_sizes"),
    "dynamic_update_slice": _renaming("dynamic_update_slice"),
    "sort": _renaming("sort", axis="dimension", keys="num_keys"),
    "top_k": _renaming("top_k", k="k", axis="axis"),
    "round": lambda eqn, p: ("round", {"to_even": bool(p["rounding_method"])}),
    "reduce_precision": lambda eqn, p: (
        "reduce_precision",
        {"bits": (p["exponent_bits"], p["mantissa_bits"])},
    ),
    "convert_element_type": lambda eqn, p: ("convert", {"dtype": _dtype(eqn)}),
    "bitcast_convert_type": lambda eqn, p: ("bitcast", {"dtype": _dtype(eqn)}),
    "dim_as_value": lambda eqn, p: ("size", {"size": p["dim"], "dtype": _dtype(eqn)}),
    "iota": lambda eqn, p: (
        "iota",
        {"shape": p["shape"], "axis": p["dimension"], "dtype": _dtype(eqn)},
    ),
}


def single_op(name: str, eqn: Any) -> Call | None:
    """The one op that does what the equation does, if there is one."""
    name = _RENAMED.get(name, name)
    if name in _WITHOUT_OPTIONS:
        return (name, {}) if all(value is None for value in eqn.params.values()) else None
    return _SINGLE[name](eqn, eqn.params) if name in _SINGLE else None


def _reshape(builder: Builder, eqn: Any, inputs: list[int]) -> list[int]:
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    return [
        builder.reshape(builder.transpose(inputs[0], order or ()), type_of(eqn.outvars[0]).shape)
    ]


def _broadcast(builder: Builder, eqn: Any, inputs: list[int]) -> list[int]:
    result, axes = type_of(eqn.outvars[0]), plain(eqn.params["broadcast_dimensions"])
    sizes = dict(zip(axes, builder.values.shape(inputs[0]), strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
    expanded = builder.reshape(builder.transpose(inputs[0], np.argsort(axes)), shape)
    if shape == result.shape:
        return [expanded]
    return [builder.emit("broadcast", [expanded], result, shape=result.shape)]


def _clamp(builder: Builder, eqn: Any, inputs: list[int]) -> list[int]:
    (low, x, high), result = inputs, type_of(eqn.outvars[0])
    return [builder.emit("min", [builder.emit("max", [x, low], result), high], result)]


def _stack(builder: Builder, eqn: Any, inputs: list[int]) -> list[int]:
    result, axis = type_of(eqn.outvars[0]), int(eqn.params["axis"])
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    parts = [builder.reshape(part, shape) for part in inputs]
    return [builder.emit("concatenate", parts, result, axis=axis)]


def _unstack(builder: Builder, eqn: Any, inputs: list[int]) -> list[int]:
    (shape, dtype), axis = type_of(eqn.invars[0]), int(eqn.params["axis"])
    parts = [builder.values.new((*shape[:axis], 1, *shape[axis + 1 :]), dtype) for _ in eqn.outvars]
    options = {"sizes": (1,) * len(parts), "axis": axis}
    builder.add(Node("split", tuple(inputs), tuple(parts), options, builder.scope))
    return [builder.reshape(part, type_of(eqn.outvars[0]).shape) for part in parts]


def _conv(builder: Builder, eqn: Any, inputs: list[int]) -> list[int] | None:
    """A channels-last convolution between transposes, which the layout pass then cancels."""
    p, options, result = eqn.params, _contraction(eqn), type_of(eqn.outvars[0])
    if options is None or p["batch_group_count"] != 1:
        return None
    lhs, rhs, out = p["dimension_numbers"]
    x = builder.transpose(inputs[0], (lhs[0], *lhs[2:], lhs[1]))
    w = builder.transpose(inputs[1], (*rhs[2:], rhs[1], rhs[0]))
    order = (out[0], *out[2:], out[1])
    keys = ("window_strides", "padding", "rhs_dilation", "lhs_dilation", "feature_group_count")
    result = result._replace(shape=tuple(result.shape[axis] for axis in order))
    y = builder.emit("conv", [x, w, None], result, geometry=plain([p[k] for k in keys]), **options)
    return [builder.transpose(y, np.argsort(order))]


COMPOUND: dict[str, Callable[[Builder, Any, list[int]], list[int] | None]] = {
    **dict.fromkeys(("reshape", "squeeze", "expand_dims"), _reshape),
    "broadcast_in_dim": _broadcast,
    "clamp": _clamp,
    "stack": _stack,
    "unstack": _unstack,
    "conv_general_dilated": _conv,
}


def foreign_op(eqn: Any, keeps_sizes: bool) -> Call:
    """Keep the primitive itself. Parameters that are shapes become options, to be resolved."""
    primitive, params = eqn.primitive, dict(eqn.params)
    if not keeps_sizes and any(map(_has_symbolic_shapes, core.jaxprs_in_params(params))):
        raise NeedsFixedShapes(f"the primitive {primitive.name!r} holds a function of those shapes")
    sized = [
        key for key, value in params.items() if not keeps_sizes and _holds_symbolic_size(value)
    ]

    def call(inputs: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        results = primitive.bind(*inputs, **{**params, **dict(zip(sized, sizes, strict=True))})
        return list(results) if primitive.multiple_results else [results]

    options = {"primitive": primitive.name, "call": call, "has_effects": bool(eqn.effects)}
    return FOREIGN, {**options, "params": [params[key] for key in sized]}


def _holds_symbolic_size(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_symbolic_size, value))
    if any(map(export.is_symbolic_dim, getattr(value, "shape", None) or ())):
        raise NeedsFixedShapes(f"a primitive's parameter holds the type {value}")
    return export.is_symbolic_dim(value)


def _has_symbolic_shapes(jaxpr: Any) -> bool:
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return any(isinstance(size, Dim) for var in variables for size in type_of(var).shape)
