"""Settings that name a built-in method, or hold a user's own object instead."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import msgspec

from jqnn._util import lookup
from jqnn.core.checks import brief

# What a rounding rule may ask for, from the least to the most.
READS = ("weights", "inputs", "outputs")
_OBSERVER = ("init", "update", "merge", "finish")


class Custom:
    """A hashable wrapper of a user's object in a recipe. Files hold only its name, as `<name>`.

    Args:
        method: The object.
        program: What the object computes, if jqnn compiles it. An object that has changed then
            misses the cache of compiled functions.
    """

    def __init__(self, method: Any, program: str | None = None) -> None:
        self.method, self._name = method, attribute(method, "__name__", type(method).__name__)
        self._key = method if _is_hashable(method) else id(method), program

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Custom) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<{self._name.strip('<>')}>"


def _is_hashable(method: Any) -> bool:
    try:
        return isinstance(method, Hashable) and isinstance(hash(method), int)
    except TypeError:  # a frozen dataclass that holds arrays
        return False


def attribute(method: Any, name: str, default: Any = None) -> Any:
    """Look up an attribute of `method`, or of the function that a `functools.partial` wraps."""
    if isinstance(method, functools.partial):
        default = attribute(method.func, name, default)
    return getattr(method, name, default)


def method_of(setting: Any, named: Mapping[str, Any]) -> Any:
    """The object that a setting stands for."""
    if isinstance(setting, str):
        return named[setting]
    return setting.method if isinstance(setting, Custom) else setting


def reader(
    names: tuple[str, ...],
    require: Callable[[str, Any], None],
    program_of: Callable[[Any], str] | None = None,
) -> Callable[[Any, str], Any]:
    """Make the reader of a setting that is one of `names`, or an object that `require` accepts."""

    def read(content: Any, path: str) -> Any:
        if isinstance(content, Custom):
            return content
        if isinstance(content, str) and content.startswith("<"):
            raise ValueError(
                f"{path}={content!r} stands for an object, which no file holds. "
                "Put the object in its place, in the recipe's to_dict()"
            )
        if isinstance(content, str | int | float | list | dict | None):
            name = content.lower() if isinstance(content, str) else content
            return lookup(path, name, {name: name for name in names})
        if isinstance(content, type):
            raise ValueError(f"{path} must be an object, got the class {content.__name__}: call it")
        require(path, content)
        return Custom(content, program_of(content) if program_of else None)

    return read


def require_observer(path: str, observer: Any) -> None:
    if missing := [name for name in _OBSERVER if not callable(getattr(observer, name, None))]:
        raise ValueError(
            f"{path} must be a name or an observer, but {brief(observer)} has no {missing[0]}()"
        )


def observer_program(observer: Any) -> str:
    """Return the StableHLO of an observer, which changes whenever its behaviour does."""
    ends = jax.jit(lambda x: observer.finish(observer.update(observer.init(), x)))
    return ends.lower(jax.ShapeDtypeStruct((2**16,), "float32")).as_text()


def require_function(path: str, function: Any) -> None:
    if not callable(function):
        raise ValueError(f"{path} must be a name or a function, got {brief(function)}")


def require_rounding(path: str, rule: Any) -> None:
    require_function(path, rule)
    lookup(f"{path}.reads", reads := attribute(rule, "reads", READS[1]), dict.fromkeys(READS))
    if attribute(rule, "tune") and reads != READS[-1]:
        raise ValueError(f"{path}.reads must be 'outputs' for a rule with tune(), got {reads!r}")


def plain(settings: Any) -> Any:
    """Convert settings to dicts, leaving the user's objects in place."""
    return msgspec.to_builtins(settings, builtin_types=[Custom])


def as_text(content: Any) -> str:
    """Encode a user's object by its name. This is an `enc_hook` for msgspec."""
    if not isinstance(content, Custom):
        raise NotImplementedError(f"cannot write {brief(content)}")
    return repr(content)


def objects_in(content: Any) -> list[Custom]:
    """Each object in `plain` settings once, in the order in which they first appear."""
    leaves = jax.tree.leaves(content)
    return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Custom)))
