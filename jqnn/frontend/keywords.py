"""The keyword arguments that tell a model its mode, and give it random numbers."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jqnn._util import suggest

Flags = Mapping[str, Sequence[Any]]  # the value in evaluation, and in training

_USUAL_FLAGS: Flags = MappingProxyType(
    {
        **dict.fromkeys(("train", "training", "is_training"), (False, True)),
        **dict.fromkeys(("deterministic", "use_running_average", "inference"), (True, False)),
    }
)
_KEY_NAME = re.compile(r"(\w+_)?(key|rng)")


class Keywords:
    """What `function` takes of the usual flags and `flags`. Those may also name `attributes`."""

    def __init__(self, function: Any, flags: Flags, attributes: Collection[str] = ()) -> None:
        try:
            self._parameters = dict(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            self._parameters = {}
        self.flags, known = {**_USUAL_FLAGS, **flags}, {*attributes, *self._parameters}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        unknown = [name for name in flags if name not in known]
        if unknown and not takes_any:
            raise ValueError(
                f"flags names {unknown[0]!r}, which is no argument or attribute of the model. "
                f"{suggest(unknown[0], known)}"
            )
        self.passed = [name for name in self.flags if name in self._parameters or name in unknown]

    def __call__(self, positional: int, train: bool, key: Any, **others: Any) -> dict[str, Any]:
        """For a call with so many positional arguments. `others` are random numbers by name."""
        keys = {name: key for name in self._parameters if _KEY_NAME.fullmatch(name)} | others
        given = {name: self.flags[name][train] for name in self.passed}
        given |= {
            n: k for n, k in keys.items() if n in self._parameters and (train or self._needs(n))
        }
        return self._unfilled(given, positional)

    def for_evaluation(self, positional: int) -> dict[str, Any]:
        """Only the flags that have no default."""
        given = {name: self.flags[name][False] for name in self.passed if self._needs(name)}
        return self._unfilled(given, positional)

    def _needs(self, name: str) -> bool:
        return self._parameters[name].default is inspect.Parameter.empty

    def _unfilled(self, given: dict[str, Any], positional: int) -> dict[str, Any]:
        first = list(self._parameters.values())[:positional]
        filled = [p.name for p in first if p.kind is p.POSITIONAL_OR_KEYWORD]
        return {name: value for name, value in given.items() if name not in filled}
