"""Which array of a `.npz` file goes to which input of a model."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jqnn._util import lookup, warn

_UNNAMED = re.compile(r"arr_\d+")  # as `numpy.savez` calls the arrays that it gets by position
_LABEL = re.compile(r"(\w+_)?(y|labels?|targets?|class(es)?)(_\w+)?", re.IGNORECASE)


class InputNames(NamedTuple):
    """One set of names for a model's inputs, in their order."""

    names: Sequence[str]
    optional: int = 0  # how many of the last ones may be left out
    is_binding: bool = True  # whether the arrays must have these names


def are_named(keys: Sequence[str]) -> bool:
    return not all(map(_UNNAMED.fullmatch, keys))


def matched(
    source: str,
    held: Sequence[str],
    keys: Sequence[str],
    known: Sequence[InputNames],
    could_be_labels: Callable[[str], bool],
) -> list[str]:
    """The arrays that are the model's arguments, in its order, out of those `held` in a file."""
    if keys:
        for key in keys:
            lookup("--key", key, dict.fromkeys(held))
        if (wrong := _misplaced(keys, known[:1])) is not None:
            warn(f"--key gives the arrays in the order {list(keys)}, but the model takes {wrong}")
        return list(keys)
    needed = {name for each in known for name in each.names[: len(each.names) - each.optional]}
    inputs = [k for k in held if k in needed or not (_LABEL.fullmatch(k) and could_be_labels(k))]
    inputs = inputs or list(held)
    for each in known:
        for names in (each.names, each.names[: len(inputs)]):
            if names and set(names) <= set(inputs):
                return list(names)
    if not are_named(inputs):
        return sorted(inputs, key=lambda key: int(key.removeprefix("arr_")))
    binding = (list(each.names) for each in known if each.is_binding)
    if len(inputs) > 1 and (taken := next(binding, None) or _misplaced(inputs, known)):
        raise ValueError(
            f"{source} holds the arrays {inputs}, but the model's inputs are {taken}. "
            "Name the arrays so, or give --key once for each input, in that order"
        )
    return inputs


def _misplaced(keys: Sequence[str], known: Sequence[InputNames]) -> list[str] | None:
    """The model's names, if one of `keys` is among them but stands in another place."""
    for names in (list(each.names) for each in known):
        if any(key in names and names.index(key) != place for place, key in enumerate(keys)):
            return names
    return None
