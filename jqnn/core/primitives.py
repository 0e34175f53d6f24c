"""Calls that stay whole in a jaxpr, so that `integerize` can tell what they mean.

Each is one primitive. Its shape, lowering and derivative all come from its body.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

whole_p = Primitive("jqnn")
whole_p.multiple_results = True


@dataclasses.dataclass(frozen=True, repr=False)
class Body:
    """`body(*operands, **options)`, which gives a list of arrays.

    The body must treat leading axes that it does not know as a batch: either of all the arrays
    or, if `broadcasts`, of the first alone.
    """

    name: str
    body: Callable[..., Sequence[Array]]
    operands: PyTreeDef
    options: tuple[tuple[str, Any], ...]
    broadcasts: bool

    def __repr__(self) -> str:
        return self.name


def as_primitive(
    name: str,
    body: Callable[..., Sequence[Array]],
    *operands: Any,
    broadcasts: bool,
    **options: Any,
) -> list[Array]:
    arrays, structure = jax.tree.flatten(operands)
    return whole_p.bind(*arrays, op=Body(name, body, structure, tuple(options.items()), broadcasts))


@jax.jit(static_argnames="op")
def _run(*arrays: Array, op: Body) -> list[Array]:
    return list(op.body(*op.operands.unflatten(arrays), **dict(op.options)))


def _types(*arrays: Any, op: Body) -> list[Any]:
    return list(_run.trace(*arrays, op=op).jaxpr.out_avals)


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], *, op: Body) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    op = dataclasses.replace(op, broadcasts=op.broadcasts and all(a is None for a in axes[1:]))
    count = 1 if op.broadcasts else len(arrays)
    leading = (batching.bdim_at_front(arrays[i], axes[i], size) for i in range(count))
    results = whole_p.bind(*leading, *arrays[count:], op=op)
    return results, [0] * len(results)


def _derivative(arrays: Sequence[Array], tangents: Sequence[Any], *, op: Body) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(*moved: Array) -> list[Array]:
        return _run(
            *(dict(enumerate(arrays)) | dict(zip(moving, moved, strict=True))).values(), op=op
        )

    return jax.jvp(run, [arrays[i] for i in moving], [tangents[i] for i in moving])


whole_p.def_impl(_run)
whole_p.def_abstract_eval(_types)
mlir.register_lowering(whole_p, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[whole_p] = _batched
ad.primitive_jvps[whole_p] = _derivative
