"""Counting the multiply-adds of a jaxpr, at any depth."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import core

from jqnn.core import checks
from jqnn.graph.jaxpr.equations import unclosed

# Textbook counts for a matrix, in units of its size times its shorter side.
_FACTORIZATIONS = {
    "cholesky": 1 / 6,
    "lu": 1 / 3,
    **dict.fromkeys(("qr", "geqrf", "geqp3", "householder_product", "tridiagonal"), 2 / 3),
    "hessenberg": 5 / 3,
    "eigh": 4,
    "svd": 10,
    **dict.fromkeys(("eig", "schur"), 12),
}


def products(jaxpr: Any) -> Iterator[tuple[int, bool]]:
    """The multiply-adds of each product at any depth, and whether it is one of integers."""
    eqns = unclosed(jaxpr).eqns
    multiplied = {eqn.outvars[0] for eqn in eqns if _multiplies_two(eqn)}
    for eqn in eqns:
        name, operands = eqn.primitive.name, [var.aval for var in eqn.invars]
        if name in _FACTORIZATIONS:
            yield (
                round(_FACTORIZATIONS[name] * operands[0].size * min(operands[0].shape[-2:])),
                False,
            )
        elif name in _COUNTS:
            work = _COUNTS[name](eqn.params, operands, eqn.outvars[0].aval)
            yield work, all(map(checks.is_integer, operands[:2]))
        elif name == "reduce_sum" and any(eqn.invars[0] is var for var in multiplied):
            yield operands[0].size, checks.is_integer(operands[0])
        else:
            times, bodies = _bodies(name, eqn.params)
            yield from ((times * n, is_integer) for b in bodies for n, is_integer in products(b))


def _multiplies_two(eqn: Any) -> bool:
    is_product = eqn.primitive.name == "mul" and eqn.invars[0] is not eqn.invars[1]
    return is_product and all(var.aval.size > 1 for var in eqn.invars)


def _bodies(name: str, p: Any) -> tuple[int, list[Any]]:
    """The jaxprs that a step runs, and how often."""
    if name == "custom_linear_solve":  # the others serve its gradient
        return 1, [p["jaxprs"].solve]
    if name == "cond" and p.get("branches_platforms"):
        return 1, [p["branches"][-1]]
    times = p["length"] if name == "scan" else 1
    if name == "pallas_call":
        times = math.prod(size for size in p["grid_mapping"].grid if isinstance(size, int))
    if name == "shard_map":
        times = p["mesh"].size
    return times, list(core.jaxprs_in_params(p))


def _conv(p: Any, operands: Any, result: Any) -> int:
    kernel = operands[1]
    depth = kernel.size // max(kernel.shape[p["dimension_numbers"].rhs_spec[0]], 1)
    return result.size * depth // math.prod(p["lhs_dilation"])


def _dot(numbers: Any, operands: Any, result: Any) -> int:
    return result.size * math.prod(operands[0].shape[axis] for axis in numbers[0][0])


def _ragged_dot(p: Any, operands: Any, result: Any) -> int:
    """Each row meets one group. Groups along a contracted axis share that axis out."""
    numbers = p["ragged_dot_dimension_numbers"]
    is_contracted = numbers.lhs_ragged_dimensions[0] in numbers.dot_dimension_numbers[0][0]
    groups = operands[2].shape[-1] if is_contracted else 1
    return _dot(numbers.dot_dimension_numbers, operands, result) // max(groups, 1)


def _fft(p: Any, operands: Any, result: Any) -> int:
    size = min(operands[0].size, result.size)  # that of the complex side
    return round(2 * size * math.log2(max(math.prod(p["fft_lengths"]), 1)))


_COUNTS: dict[str, Callable[[Any, Any, Any], int]] = {
    "conv_general_dilated": _conv,
    "dot_general": lambda p, *types: _dot(p["dimension_numbers"], *types),
    "ragged_dot_general": _ragged_dot,
    "fft": _fft,
    "triangular_solve": lambda p, operands, result: result.size * (operands[0].shape[-1] + 1) // 2,
    "tridiagonal_solve": lambda p, operands, result: 5 * result.size,
}
