"""`integerize`: rewriting a function that simulates quantization so that it runs on integers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.graph import jaxpr
from jqnn.graph.builder import Values, on_device
from jqnn.graph.dims import Sizes, names_in
from jqnn.graph.ir import Graph
from jqnn.graph.passes import simplify_regions
from jqnn.graph.passes.regions import float_steps
from jqnn.graph.run import Runner
from jqnn.lowering import integerize as integer_pass
from jqnn.lowering.dry_run import DryRun
from jqnn.numerics import runtime

_NO_FORM = (
    "it has no integer form, or one of its operands does not come straight from codes. "
    "Quantize each operand, and the first carry of a loop"
)


def integerize(
    function: Callable[..., Any], *, strict: bool = False, numerics: str = "onnx"
) -> Callable[..., Any]:
    """Rewrite a function that simulates quantization so that it runs on integers.

    The float ops between a `dequantize` and the next `quantize`, or between two `fake_quantize`
    calls, become integer ops. Ops that move or order values return identical results, and each
    other op is within one quantization step. Gradients are those of `function`.

    Args:
        function: A function that calls `quantize`, `dequantize` or `fake_quantize`. It must not
            change its arguments. Arrays are traced, except concrete masks and single numbers.
        strict: Whether to raise a `ValueError` if an op between those calls has to stay float.
        numerics: The runtime whose rounding the new integer ops reproduce. A `quantize` of floats
            keeps its own `numerics`.

    Returns:
        A function with the same arguments and results. It traces `function` on every call, so wrap
        it in `jax.jit`.

    Examples:
        >>> import jax, jqnn
        >>> def two_largest(q):
        ...     return jqnn.quantize(jax.lax.top_k(jqnn.dequantize(q), 2)[0], q.qparams)
        >>> q = jqnn.QTensor([3, 9, -4], jqnn.QParams(2.0))
        >>> jqnn.integerize(two_largest, strict=True)(q).values.tolist()
        [9, 3]
    """
    if not callable(function):
        raise TypeError(f"function must be a function, got {checks.brief(function)}")
    runtime(numerics)

    @functools.wraps(function, updated=())
    def on_integers(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs), _is_fixed_qparams)
        arrays = {i: x for i, x in enumerate(leaves) if _is_data(x)}

        def flat(*given: Any) -> Any:
            filled = dict(enumerate(leaves)) | dict(zip(arrays, given, strict=True))
            args, kwargs = jax.tree.unflatten(structure, filled.values())
            results = function(*args, **kwargs)
            _require_unchanged(list(filled.values()), (args, kwargs))
            return results

        closed, results = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
        outputs = _run(closed, list(arrays.values()), bool(strict), numerics)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return on_integers


def _is_fixed_qparams(node: Any) -> bool:
    """Concrete parameters stay constants, so that equal ones are known to be equal."""
    return isinstance(node, QParams) and not checks.is_traced(node)


def _is_data(leaf: Any) -> bool:
    """A concrete number or mask may decide a shape, as `k` does, so it is not traced."""
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return checks.is_traced(leaf) or (is_array and leaf.size != 1 and leaf.dtype != bool)


def _require_unchanged(before: list[Any], arguments: Any) -> None:
    """`function` gets copies of any modules, so what it changes in them would be lost."""
    after = jax.tree.leaves_with_path(arguments, _is_fixed_qparams)
    for old, (path, new) in zip(before, after, strict=False):
        if old is not new:
            name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
            raise ValueError(
                f"the function changes its argument {name}. "
                "Switch the module to evaluation mode, or return the new state"
            )


def _run(closed: Any, arguments: list[Any], strict: bool, numerics: str) -> Sequence[Any]:
    values = Values()
    graph, captured, original = jaxpr.read_in_place(closed, values)
    inputs = [*captured, *map(jnp.asarray, arguments)]
    sizes = _symbolic_sizes(inputs)
    dry_run = DryRun(values, sizes)
    graph = simplify_regions(graph, values)
    graph = integer_pass.integerize(graph, values, dry_run, numerics, faithful=True)
    if strict:
        _require_integers(graph, values, dry_run)
    constants = on_device({v: values.constants[v] for v in graph.constants})

    @jax.custom_jvp
    def run(constants: Any, inputs: list[Any]) -> list[Any]:
        return Runner(constants, sizes).run(graph, *inputs)

    @run.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return run(*primals), jax.jvp(original, primals[1], tangents[1])[1]

    return run(constants, inputs)


def _symbolic_sizes(arrays: Sequence[Any]) -> Sizes:
    symbolic = (size for x in arrays for size in x.shape if export.is_symbolic_dim(size))
    return {
        name: export.symbolic_shape(name, scope=size.scope)[0]
        for size in symbolic
        for name in names_in(jaxpr.plain(size))
    }


def _require_integers(graph: Graph, values: Values, dry_run: DryRun) -> None:
    # Rearranging the real result of an integer op computes nothing.
    steps = [node for node in float_steps(graph, values) if node.op not in ("reshape", "transpose")]
    if steps:
        names = dict.fromkeys(
            inner.options.get("primitive", inner.op)
            for node in steps
            for inner in (node.options["body"].nodes if node.op == "map" else [node])
        )
        reasons = (dry_run.refusals.get(value) for node in steps for value in node.outputs)
        reason = next(filter(None, reasons), _NO_FORM)
        raise ValueError(
            f"strict=True, but {', '.join(names)} would stay float between dequantize and "
            f"quantize: {reason}"
        )
