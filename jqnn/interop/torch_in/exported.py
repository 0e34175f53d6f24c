"""What `torch.export` notes in a graph: each node's module, and the sizes that the inputs take."""

import re
from collections.abc import Iterable
from typing import Any

import jax

from jqnn.frontend.trace import BATCH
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


def declared_sizes(module: Any) -> tuple[list[str], tuple[str, ...]]:
    """The shape of each input tensor in the notation of `jax.export`, and the bounds on it."""
    shapes = [node.meta["val"].shape for node in jax.tree.leaves(_arguments(module))]
    symbols = {
        symbol: size.node.shape_env
        for size in leaves(list(map(tuple, shapes)))
        if not isinstance(size, int)
        for symbol in sorted(size.node.expr.free_symbols, key=str)
    }
    leading = {str(shape[0]) for shape in shapes if shape}
    names = {
        str(symbol): BATCH if place == 0 and str(symbol) in leading else f"size{place}"
        for place, symbol in enumerate(symbols)
    }
    bounds = []
    for symbol, environment in symbols.items():
        span = environment.var_to_range[symbol]
        # PyTorch reasons as if no size were 0 or 1, but takes those too.
        lowest = _lowest_accepted(module, symbol, int(span.lower) if span.lower > 2 else 1)
        bounds += [f"{names[str(symbol)]} >= {lowest}"] * (lowest > 1)
        bounds += [f"{names[str(symbol)]} <= {span.upper}"] * bool(span.upper.is_Integer)
    texts = (", ".join(map(str, shape)) for shape in shapes)
    return [re.sub(r"[a-z]\w*", lambda name: names[name[0]], text) for text in texts], tuple(bounds)


def _lowest_accepted(module: Any, symbol: Any, start: int) -> int:
    """The export's guards may ask for more than its range does, as in `height // 2 != 1`."""
    torch, guards = pytorch(), getattr(module, GUARDS, lambda *_: None)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]

    def at(size: Any, value: int) -> int:
        if isinstance(size, int) or symbol not in size.node.expr.free_symbols:
            return size if isinstance(size, int) else size.node.hint
        return int(size.node.expr.subs(symbol, value))

    # Downwards from the example, which the guards accept.
    sizes = (n for x in inputs for n in x.shape if not isinstance(n, int))
    example = next(n.node.expr - n.node.hint for n in sizes if symbol in n.node.expr.free_symbols)
    highest = int(-example.subs(symbol, 0) / example.coeff(symbol))
    for value in range(highest - 1, start - 1, -1):
        try:
            guards(*(torch.empty([at(n, value) for n in x.shape], device="meta") for x in inputs))
        except AssertionError:
            return value + 1
    return start


def _arguments(module: Any) -> Any:
    """The placeholders, arranged as the module takes them by position."""
    args, kwargs = module._in_spec.unflatten(module.graph.find_nodes(op="placeholder"))
    return mapped(lambda node: node, (*args, *kwargs.values()))
