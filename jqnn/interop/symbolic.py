"""A model's open sizes as JAX's symbolic dimensions, for the exporters to trace it with."""

from typing import Any

import jax
from jax import export

from jqnn.core import checks
from jqnn.graph.dims import for_jax, names_in, resolve
from jqnn.graph.signature import Signature
from jqnn.model.qmodel import QModel


def require_qmodel(qmodel: Any) -> QModel:
    if not isinstance(qmodel, QModel):
        raise TypeError(
            f"qmodel must be a QModel, got {checks.brief(qmodel)}; see jqnn.quantize_model"
        )
    return qmodel


def symbolic_sizes(signature: Signature) -> dict[str, Any]:
    """Each named size, in one scope that holds the model's constraints."""
    names = sorted(names_in(tuple(each.shape for each in signature.types)))
    scope = export.SymbolicScope([for_jax(constraint.text) for constraint in signature.constraints])
    return {name: export.symbolic_shape(name, scope=scope)[0] for name in names}


def symbolic_inputs(signature: Signature, sizes: dict[str, Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(resolve(t.shape, sizes), t.dtype) for t in signature.types]
