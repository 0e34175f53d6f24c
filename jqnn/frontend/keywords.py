"""Matching a batch, the mode flags and the random keys to a model's parameters."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jqnn._util import suggest
from jqnn.graph.containers import KeywordArgs
from jqnn.graph.signature import Convention

Flags = Mapping[str, Sequence[Any]]  # the value in evaluation, and in training

_USUAL_FLAGS: Flags = MappingProxyType(
    {
        **dict.fromkeys(("train", "training", "is_training"), (False, True)),
        **dict.fromkeys(("deterministic", "use_running_average", "inference"), (True, False)),
    }
)
_KEY_NAME = re.compile(r"(\w+_)?(key|rng)")


class Keywords:
    """The parameters of `function`, and which of them are flags for training or evaluation.

    `flags` adds to the usual ones, and may also name the model's `attributes`. The first `skipped`
    parameters take the weights, so no batch fills them.
    """

    def __init__(
        self, function: Any, flags: Flags, attributes: Collection[str] = (), skipped: int = 0
    ) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            found = []
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in found)
        ordered = [p for p in found if p.kind < p.VAR_POSITIONAL][skipped:]
        self._ordered = ["" if p.kind is p.POSITIONAL_ONLY else p.name for p in ordered]
        self._parameters = {p.name: p for p in ordered if p.kind is p.POSITIONAL_OR_KEYWORD}
        self._parameters |= {p.name: p for p in found if p.kind is p.KEYWORD_ONLY}
        self.flags, known = {**_USUAL_FLAGS, **flags}, {*attributes, *self._parameters}
        unknown = [name for name in flags if name not in known]
        if unknown and not self._takes_any:
            raise ValueError(
                f"flags names {unknown[0]!r}, which is no argument or attribute of the model. "
                f"{suggest(unknown[0], known)}"
            )
        self.passed = [name for name in self.flags if name in self._parameters or name in unknown]

    def in_mode(self, train: bool, key: Any, **others: Any) -> dict[str, Any]:
        """The flags and the random numbers. `others` are random numbers by name."""
        keys = {name: key for name in self._parameters if _KEY_NAME.fullmatch(name)} | others
        return {name: self.flags[name][train] for name in self.passed} | {
            n: k for n, k in keys.items() if n in self._parameters and (train or self._needs(n))
        }

    def for_evaluation(self) -> dict[str, Any]:
        """Only the flags that have no default."""
        return {name: self.flags[name][False] for name in self.passed if self._needs(name)}

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], settings: Mapping[str, Any]
    ) -> Any:
        """Call it with a batch's arguments, and with those of the `settings` that they leave."""
        named = dict(args[0]) if args and isinstance(args[0], KeywordArgs) else {}
        # By position as far as they go, since wrappers such as `vmap` treat keywords otherwise.
        given = [] if named else list(args)
        while len(given) < len(self._ordered) and self._ordered[len(given)] in named:
            given.append(named.pop(self._ordered[len(given)]))
        left = {n: value for n, value in settings.items() if n not in self._ordered[: len(given)]}
        return function(*given, **left | named)

    def named(self, batch: Mapping[Any, Any]) -> KeywordArgs | None:
        """A dict as the arguments of a call, if its keys name parameters that the model has."""
        others = [key for key in batch if key not in self._parameters]
        if others and not (self._takes_any and all(isinstance(key, str) for key in others)):
            return None
        return KeywordArgs(
            {key: batch[key] for key in (*self._parameters, *others) if key in batch}
        )

    def described(self, settings: Mapping[str, Any]) -> Convention:
        values = {name: p.default for name, p in self._parameters.items()} | dict(settings)
        plain = ((name, v) for name, v in values.items() if v is None or isinstance(v, bool))
        return Convention(tuple(self._ordered), tuple(plain))

    def _needs(self, name: str) -> bool:
        return self._parameters[name].default is inspect.Parameter.empty
