"""A model's open sizes as JAX's symbolic dimensions, for the exporters to trace it with."""

import dataclasses
import re
from typing import Any

import jax
from jax import export

from jqnn.graph import control
from jqnn.graph.dims import Dim, Sizes, for_jax, names_in, pinned, resolve
from jqnn.graph.ir import Node, Type
from jqnn.graph.signature import Signature
from jqnn.model.qmodel import Program


def symbolic_sizes(signature: Signature) -> dict[str, Any]:
    """Each named size, in one scope that holds the model's constraints."""
    names = sorted(names_in(tuple(each.shape for each in signature.types)))
    scope = export.SymbolicScope([for_jax(constraint.text) for constraint in signature.constraints])
    return {name: export.symbolic_shape(name, scope=scope)[0] for name in names}


def without_guesses(program: Program) -> Program:
    """With the first batch's size for each that was opened though it never varied."""
    own = program.signature
    return with_sizes(program, {name: size for name, size in own.example if name in own.guessed})


def with_sizes(program: Program, sizes: Sizes) -> Program:
    """With these sizes fixed."""
    own = program.signature
    if not sizes:
        return program

    def fixed(node: Node) -> Node:
        return node.replace(options={key: pinned(x, sizes) for key, x in node.options.items()})

    names = re.compile(rf"\b({'|'.join(map(re.escape, sizes))})\b")
    left = (bound.text for bound in own.constraints if bound.names - sizes.keys())
    signature = dataclasses.replace(
        own,
        types=tuple(Type(pinned(each.shape, sizes), each.dtype) for each in own.types),
        constraints=tuple(
            Dim(names.sub(lambda match: str(sizes[match[0]]), text)) for text in left
        ),
        example=tuple(pair for pair in own.example if pair[0] not in sizes),
        guessed=tuple(name for name in own.guessed if name not in sizes),
    )
    graph = control.map_nodes(program.graph, fixed)
    return dataclasses.replace(program, graph=graph, signature=signature)


def symbolic_inputs(signature: Signature, sizes: dict[str, Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(resolve(t.shape, sizes), t.dtype) for t in signature.types]
