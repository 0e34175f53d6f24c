"""Assertions on what a function computes with."""

from collections.abc import Callable
from typing import Any

import jax

from jqnn.core import checks
from jqnn.core.formats import FORMATS, format_of, label
from jqnn.graph import jaxpr
from jqnn.graph.builder import Values
from jqnn.graph.passes.regions import float_steps


def assert_runs_on_integers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Assert that a function computes on integer codes, and does not simulate them in floats.

    Every convolution and matrix product must take integers, and no op may stand between a
    `dequantize` and a `quantize`. The inputs and outputs may be floats, and ops may rescale in
    float32 as runtimes do. The function is traced, not run.

    Args:
        function: The function or `QModel` to check.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: If the function computes in floats, or never uses integer codes.

    Examples:
        >>> import jqnn
        >>> q = jqnn.QTensor([[1, 2], [3, 4]], jqnn.QParams(0.5))
        >>> jqnn.testing.assert_runs_on_integers(jqnn.ops.linear, q, q)
    """
    closed, values = jax.make_jaxpr(lambda: function(*args, **kwargs))(), Values()
    steps = list(jaxpr.operations(closed))
    for name, operands in steps:
        if name in ("conv", "dot") and not all(map(checks.is_integer, operands)):
            raise AssertionError(
                f"the function runs a {name} on {' and '.join(map(str, operands))}"
            )
    graph = jaxpr.read_in_place(closed, values)[0]
    for node in (node for node in graph.walk() if "codes" in node.options):
        given = (node.options["codes"] or ["float32"])[0]
        if given == "float32" or not format_of(given).is_integer:
            raise AssertionError(f"the function runs a {node.base} on {label(given)} inputs")
    named = (node for node in graph.walk() if node.op in ("qparams", "pack", "unpack"))
    types = [each for _, operands in steps for each in operands if each.dtype is not None]
    held = {str(each.dtype) for each in (*types, *closed.out_avals)}
    for name in (*(node.options["dtype"] for node in named), *sorted(held & FORMATS.keys())):
        if not format_of(name).is_integer:
            raise AssertionError(
                f"the function works on {label(name)} codes, which are not integers"
            )
    if found := float_steps(graph, values):
        path = ", ".join(dict.fromkeys(node.options.get("primitive", node.op) for node in found))
        raise AssertionError(f"the function goes through floats between codes: {path}")
    if not any(checks.is_integer(each) and each.dtype.itemsize <= 2 for each in types):
        raise AssertionError("the function never works on codes of 8 or 16 bits")
