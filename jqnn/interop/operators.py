"""The row type of the importers' operator tables, and the errors that they share."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jqnn._text import counted, printable
from jqnn._util import first_line

_MOST_NAMES = 20


@dataclasses.dataclass(frozen=True)
class Operator:
    run: Callable[..., Any]
    note: str = ""  # its limits, for the docs
    # The only values that some of its settings may have.
    allowed: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # settings that may have any value, and that `run` does not get

    def why_not(self, settings: Mapping[str, Any]) -> str:
        """The settings that it does not support, if there are any."""
        refused = (key for key in self.allowed if key in settings)
        return ", ".join(
            f"{key}={settings[key]!r}" for key in refused if settings[key] not in self.allowed[key]
        )


class Refusal(NamedTuple):
    operator: str
    node: str
    setting: str = ""  # empty if the operator is not supported at all


def require_supported(source: str, refusals: Iterable[Refusal]) -> None:
    """One error for all that a model needs and jqnn lacks."""
    nodes = defaultdict[str, list[str]](list)
    for operator, node, setting in refusals:
        nodes[f"{operator} with {setting}" if setting else operator].append(repr(node))
    lines = []
    for operator, names in nodes.items():
        more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
        lines.append(f"  {printable(operator)}, at {', '.join(names[:_MOST_NAMES])}{more}")
    if lines:
        heading = f"{source} uses {counted(len(lines), 'operator')} that jqnn does not support:"
        raise ValueError("\n".join([heading, ";\n".join(lines)]))


class NodeError(ValueError):
    """A node that cannot run as its file describes it."""


@contextlib.contextmanager
def at_node(name: str, operator: str) -> Iterator[None]:
    """Names the layers made inside, and says where any error comes from."""
    try:
        with jax.named_scope(name):
            yield
    except NodeError:
        raise
    except Exception as error:  # a file can hold any shapes and settings
        cause = first_line(error).removeprefix("ValueError: ")
        raise NodeError(f"cannot import node {name!r} ({printable(operator)}): {cause}") from error
