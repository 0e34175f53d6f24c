"""Repeating recorded runs in JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import float_linear
from jqnn.interop.faults import Faults, holds_int64_in_32_bits, require_small_factor
from jqnn.interop.integer import IntegerOps
from jqnn.interop.operators import at_node
from jqnn.interop.torch_in.exported import GUARDS
from jqnn.interop.torch_in.operators import decomposed, floats, shapes, spatial
from jqnn.interop.torch_in.packed import unpack
from jqnn.interop.torch_in.sizes import SIZE_USE, Formulas
from jqnn.interop.torch_in.steps import OpContext, Recorded, Result, Run, Value, leaves
from jqnn.interop.torch_in.table import OPERATORS
from jqnn.interop.torch_in.tensors import from_any, pytorch

_OTHER_STEPS = "the code takes other steps at other sizes"
_HALVES = ("float16", "bfloat16")
# PyTorch computes half floats in float32, and rounds each operator's result. Weights stay small.
_WIDENING = {*floats.OPERATORS, *spatial.OPERATORS}.difference(
    f"aten::{name}" for name in ("linear", "convolution", "embedding", "cat", "stack", "_to_copy")
)
_PRODUCTS = ("aten::mm", "aten::matmul")
# Operators whose integers can grow.
_GROWING = tuple(
    f"aten::{name}"
    for name in (
        *("add", "sub", "rsub", "mul", "square", "pow", "sum", "cumsum"),
        *("mm", "bmm", "matmul", "addmm", "baddbmm", "einsum"),
    )
)


def replay(runs: Sequence[Run], numerics: str, formulas: Formulas, inputs: Sequence[Any]) -> Any:
    """What the module computes. The runs differ in their sizes, where `inputs` leave those open."""
    # PyTorch promotes freely. Each result then gets the type that it had there.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return _Interpreter(runs, IntegerOps(numerics), formulas).run(inputs)


def have_same_constants(a: Run, b: Run) -> bool:
    return a.constants.keys() == b.constants.keys() and all(
        t is b.constants[value] or pytorch().equal(t, b.constants[value])
        for value, t in a.constants.items()
    )


class _Interpreter:
    def __init__(self, runs: Sequence[Run], ops: IntegerOps, formulas: Formulas) -> None:
        self._runs, self._ops, self._formulas = runs, ops, formulas
        self._constants = dict(runs[0].constants)
        self._values: dict[Value, Any] = {}
        self._weights: set[Value] = set()  # dequantized constants, which are kept as codes
        self._unpacked: dict[int, Any] = {}
        self._faults = Faults()

    def run(self, inputs: Sequence[Any]) -> Any:
        for x, *results in zip(inputs, *(run.inputs for run in self._runs), strict=True):
            self._keep(x, results)
        for steps in zip(*(run.steps for run in self._runs), strict=False):
            with at_node(steps[0].node, steps[0].operator):
                self._step(steps)
        self._require_alike()
        return jax.tree.map(self._output, self._merged([run.outputs for run in self._runs]))

    def _require_alike(self) -> None:
        first, *others = self._runs
        if any(len(run.steps) != len(first.steps) or run.refusals for run in others):
            raise ValueError(_OTHER_STEPS)
        if not all(have_same_constants(first, run) for run in others):
            raise ValueError("the code makes a tensor of numbers that depend on the sizes")

    def _step(self, steps: Sequence[Recorded]) -> None:
        step = steps[0]
        if any((s.operator, len(s.results)) != (step.operator, len(step.results)) for s in steps):
            raise ValueError(_OTHER_STEPS)
        if step.operator.startswith(SIZE_USE):
            use, is_guard = step.operator.removeprefix(SIZE_USE), step.node.endswith(GUARDS)
            return self._formulas.check_use(use, [s.arguments for s in steps], is_guard)
        arguments = self._merged([s.arguments for s in steps])
        self._formulas.arguments.append(arguments)
        if all(map(self._is_fixed, leaves(arguments))):
            self._constants.update({r.value: r.content for r in step.results})
            is_moved = step.operator in shapes.MOVES and arguments[0] in self._weights
            if not is_moved and step.operator not in decomposed.DEQUANTIZERS:
                return None
            self._weights.update(r.value for r in step.results)
        if step.operator not in OPERATORS:
            raise ValueError("jqnn supports this operator only on constants")
        if step.operator == "aten::quantize_per_tensor" and not all(
            map(self._is_fixed, arguments[1:])
        ):
            raise ValueError("its scale or zero point is computed from the input")

        first = step.results[0] if step.results else None
        dtype, out = (_dtype(first, step), first.qparams) if first else (None, None)
        call, run = (
            OpContext(self._ops, step.layout, dtype, out, self._faults),
            OPERATORS[step.operator].run,
        )
        is_conversion = step.operator in decomposed.CONVERSIONS
        operands = jax.tree.map(self._known if is_conversion else self._operand, arguments)
        if first and first.dtype in _HALVES and step.operator in _WIDENING:
            call, operands = _in_float32(call, operands, lambda x: x.dtype.name in _HALVES)
        if step.operator in _PRODUCTS and arguments[1] in self._weights and operands[1].ndim == 2:
            y = float_linear(operands[0], operands[1], None)  # a layer without a bias, in core ATen
        else:
            y = run(call, *operands)
        if first and first.dtype == "int64" and holds_int64_in_32_bits():
            self._note_overflow(step.operator, call, arguments, operands)
        outputs = y if isinstance(y, tuple | list) else [y]
        for output, *results in zip(outputs, *(s.results for s in steps), strict=True):
            if isinstance(output, jax.Array):
                output = output.astype(_dtype(results[0], step))
            if output is not None:
                self._keep(output, results)
        return None

    def _note_overflow(self, operator: str, call: OpContext, arguments: Any, operands: Any) -> None:
        if operator == "aten::mul":
            for factor in filter(self._is_fixed, arguments):
                require_small_factor(np.asarray(self._constants.get(factor, factor)))
        is_cast = operator == "aten::_to_copy" and checks.is_float(operands[0])
        if is_cast or operator in _GROWING:
            call, reals = _in_float32(call, operands, lambda _: True)
            if any(checks.is_traced(x) and x.dtype != bool for x in leaves(operands)):
                self._faults.note_overflow(OPERATORS[operator].run(call, *reals))

    def _keep(self, x: Any, results: Sequence[Result]) -> None:
        if any(len(result.shape) != x.ndim for result in results):
            raise ValueError(_OTHER_STEPS)
        for size, *history in zip(x.shape, *(result.shape for result in results), strict=True):
            self._formulas.learn(tuple(history), size)
        self._values[results[0].value] = x

    def _merged(self, trees: Sequence[Any]) -> Any:
        if len(set(map(jax.tree.structure, trees))) > 1:
            raise ValueError(_OTHER_STEPS)

        def merge(*values: Any) -> Any:
            if isinstance(values[0], pytorch().ScriptObject):
                self._formulas.find([hex(hash(value)) for value in values])
                return values[0]
            is_array = isinstance(values[0], np.ndarray)
            if is_array and all(np.array_equal(values[0], other) for other in values):
                return values[0]
            return self._formulas.find(values)

        return jax.tree.map(merge, *trees)

    def _is_fixed(self, x: Any) -> bool:
        return x in self._constants if isinstance(x, Value) else not jax.export.is_symbolic_dim(x)

    def _known(self, x: Any) -> Any:
        """`_operand`, but a constant stays NumPy, so that its values can be checked."""
        is_constant = isinstance(x, Value) and x in self._constants
        return from_any(self._constants[x]) if is_constant else self._operand(x)

    def _operand(self, x: Any) -> Any:
        if isinstance(x, pytorch().ScriptObject):
            if hash(x) not in self._unpacked:  # its address: a layer used twice has one weight
                self._unpacked[hash(x)] = unpack(x)
            return self._unpacked[hash(x)]
        if not isinstance(x, Value):
            return x
        if x not in self._values:
            if x not in self._constants:
                raise ValueError(
                    "it uses the indices of a max pool or the statistics of a norm, which jqnn "
                    "does not compute"
                )
            self._values[x] = jax.tree.map(jnp.asarray, from_any(self._constants[x]))
        return self._values[x]

    def _output(self, x: Any) -> Any:
        y = self._operand(x)
        if isinstance(y, QTensor | jax.Array):
            return self._faults.applied(y)
        if not isinstance(y, int | float) and not jax.export.is_symbolic_dim(y):
            raise TypeError(
                f"the module returns {checks.brief(y)}, but a QModel returns only tensors and "
                "numbers, in tuples, lists and dicts"
            )
        return jnp.asarray(y)


def _in_float32(
    call: OpContext, operands: Any, is_chosen: Callable[[Any], bool]
) -> tuple[OpContext, Any]:
    def converted(x: Any) -> Any:
        return x.astype(np.float32) if isinstance(x, jax.Array) and is_chosen(x) else x

    return dataclasses.replace(call, dtype=np.dtype(np.float32)), jax.tree.map(converted, operands)


def _dtype(result: Result, step: Recorded) -> Any:
    if result.dtype.startswith("q"):
        return None
    if result.dtype == "float64" and step.operator in decomposed.CHOOSERS:
        return np.dtype(np.float32)
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(result.dtype))
    if result.dtype == "float64" and dtype != np.float64:
        raise ValueError("it computes in float64, which needs JAX_ENABLE_X64=1")
    return dtype
