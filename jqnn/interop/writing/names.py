"""The names of a file's inputs and outputs."""

from collections.abc import Sequence
from typing import Any

from jqnn.graph import trees
from jqnn.interop.ports import ports
from jqnn.model.qmodel import QModel, parts


def port_names(
    qmodel: QModel, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those given, or else an imported model's own, or else names from the arrays' places."""
    signature = parts(qmodel)[0].signature
    arguments, results = map(trees.skeleton, (signature.arguments, signature.results))
    arguments = arguments[0] if len(arguments) == 1 else arguments
    inputs = _names("input", input_names, arguments, qmodel, taken=())
    return inputs, _names("output", output_names, results, qmodel, taken=inputs)


def _names(
    side: str, given: Sequence[str] | None, tree: Any, qmodel: QModel, taken: Sequence[str]
) -> tuple[str, ...]:
    paths = [path.replace("/", "_") for path in trees.leaf_names(tree)]

    def are_usable(names: Sequence[Any]) -> bool:
        is_text = all(isinstance(name, str) and name for name in names)
        return is_text and len(names) == len(set(names).difference(taken)) == len(paths)

    if given is not None:
        names = (given,) if isinstance(given, str) else tuple(given)
        if not are_usable(names):
            raise ValueError(
                f"{side}_names={given!r} must give each of the model's {len(paths)} {side}s "
                "a name that no other input or output has"
            )
        return names
    choices: tuple[Sequence[str], ...] = (
        [port.name for port in ports(qmodel, f"{side}s")],
        [f"{side}_{path}" if path[:1].isdigit() else path or side for path in paths],
        [f"{side}_{path}" for path in paths],
    )
    numbered = [f"{max(taken, key=len, default='')}{side}_{i}" for i in range(len(paths))]
    return tuple(next((names for names in choices if are_usable(names)), numbered))
