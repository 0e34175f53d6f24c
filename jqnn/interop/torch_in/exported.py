"""What `torch.export` notes in a graph: each node's module, and the sizes that the inputs take."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax import export

from jqnn.frontend.trace import BATCH
from jqnn.graph.dims import resolve
from jqnn.graph.jaxpr import plain
from jqnn.graph.signature import solve
from jqnn.interop.operators import Refusal
from jqnn.interop.torch_in.steps import leaves, mapped
from jqnn.interop.torch_in.tensors import pytorch

GUARDS = "_guards_fn"  # the submodule that checks the sizes of the inputs


def is_exported(module: Any) -> bool:
    if not isinstance(module, pytorch().fx.GraphModule) or not hasattr(module, "_in_spec"):
        return False
    return all("val" in node.meta for node in module.graph.find_nodes(op="placeholder"))


def unwrapped(program: Any, examples: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """An `ExportedProgram` as a module, with its own examples unless others are given."""
    module = program.module()
    module.validate_inputs = False  # so that it takes by position what it was given by name
    args, kwargs = program.example_inputs or ((), {})
    return module, examples or (*args, *kwargs.values())


def require_evaluation(refusals: Iterable[Refusal]) -> None:
    """`eval()` does nothing for an exported module, whose graph holds its mode."""
    for operator, node, setting in refusals:
        if setting in ("train=True", "training=True"):
            raise ValueError(
                f"the module's {node!r} ({operator}) is in training mode: call torchao's "
                "move_exported_model_to_eval on the converted module"
            )


def module_paths(module: Any) -> dict[str, str]:
    """For the name of each node, the path of the innermost module that it came from."""
    nodes = module.graph.nodes if is_exported(module) else ()
    stacks = {node.name: node.meta.get("nn_module_stack") for node in nodes}
    return {
        name: list(stack.values())[-1][0]
        for name, stack in stacks.items()
        if stack and name != GUARDS
    }


def argument_names(module: Any) -> list[str]:
    """Those of an exported module that takes only plain tensors."""
    arguments = _arguments(module) if is_exported(module) else ()
    is_flat = all(isinstance(x, pytorch().fx.Node) for x in arguments)
    return [node.target for node in arguments] if is_flat else []


def has_fixed_sizes(module: Any) -> bool:
    return is_exported(module) and all(
        isinstance(size, int) for node in leaves(_arguments(module)) for size in _shape(node)
    )


def declared_sizes(module: Any, joins: bool) -> tuple[list[str], tuple[str, ...]]:
    """The shape of each input tensor in the notation of `jax.export`, and the bounds on it.

    If it `joins`, inputs whose example had the same size on an axis always do. `Dim.AUTO` misses
    that where one input only indexes the other, as an attention mask is indexed.
    """
    nodes = jax.tree.leaves(_arguments(module))
    shapes = list(map(_shape, nodes))
    spans = {
        str(symbol): size.node.shape_env.var_to_range[symbol]
        for size in leaves(shapes)
        if not isinstance(size, int)
        for symbol in sorted(size.node.expr.free_symbols, key=str)
    }
    names = {symbol: f"size{place}" for place, symbol in enumerate(spans)}
    names |= {str(size): BATCH for size in shapes[0][:1] if str(size) in spans}
    first: dict[tuple[int, int], str] = {}
    for axis, size in (place for shape in shapes for place in enumerate(shape) if joins):
        if str(size) in names:
            names[str(size)] = first.setdefault((axis, size.node.hint), names[str(size)])
    texts = [
        re.sub(r"\w+", lambda word: names.get(word[0], word[0]), ", ".join(map(str, shape)))
        for shape in shapes
    ]
    symbolic = [plain(export.symbolic_shape(text)) for text in texts]
    hints = [tuple(n if isinstance(n, int) else n.node.hint for n in shape) for shape in shapes]
    example, bounds = solve(symbolic, hints), []

    def passes(sizes: dict[str, int]) -> bool:
        pairs = zip(nodes, symbolic, strict=True)
        return _passes_guards(module, {node: resolve(shape, sizes) for node, shape in pairs})

    for symbol, span in spans.items():
        # PyTorch reasons as if no size were 0 or 1, but takes 1 too. Its guards may ask for more
        # than the range does, as in `height // 2 != 1`.
        name, least = names[symbol], int(span.lower) if span.lower > 2 else 1
        lowest = example[name]
        while lowest > least and passes(example | {name: lowest - 1}):
            lowest -= 1
        bounds += [f"{name} >= {lowest}"] * (lowest > 1)
        bounds += [f"{name} <= {span.upper}"] * bool(span.upper.is_Integer)
    return texts, tuple(dict.fromkeys(bounds))


def _passes_guards(module: Any, shapes: Mapping[Any, tuple[int, ...]]) -> bool:
    inputs = (
        pytorch().empty(shapes[node], device="meta") if node in shapes else node.meta["val"]
        for node in module.graph.find_nodes(op="placeholder")
    )
    try:
        getattr(module, GUARDS, lambda *_: None)(*inputs)
    except AssertionError:
        return False
    return True


def _arguments(module: Any) -> Any:
    """The placeholders of tensors, arranged as the module takes them by position."""
    args, kwargs = module._in_spec.unflatten(module.graph.find_nodes(op="placeholder"))
    return mapped(
        lambda node: node if isinstance(node.meta["val"], pytorch().Tensor) else None,
        (*args, *kwargs.values()),
    )


def _shape(node: Any) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)
