"""Reading a jaxpr into a graph. No other package knows JAX's primitives or their parameters."""

from jqnn.graph.jaxpr.lifting import on_views
from jqnn.graph.jaxpr.primitives import plain
from jqnn.graph.jaxpr.reader import (
    KEPT_COPIES,
    REMAT_END,
    REMAT_START,
    operations,
    read,
    read_in_place,
)

__all__ = [
    "KEPT_COPIES",
    "REMAT_END",
    "REMAT_START",
    "on_views",
    "operations",
    "plain",
    "read",
    "read_in_place",
]
