"""Reading YAML into typed settings, with errors that say where the mistake is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import msgspec.inspect as types
import yaml

from jqnn import _limits as limits
from jqnn._util import lookup, suggest
from jqnn.core.checks import brief

T = TypeVar("T")


class _Loader(yaml.SafeLoader):
    """A safe loader that also refuses repeated keys, and content beyond jqnn's limits."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self._depth, self._count, self._sizes = 0, 0, dict[int, tuple[int, int]]()
        self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts an alias as all that it stands for, since a few lines can stand for billions."""
        count, deepest, self._deepest = self._count, self._deepest, self._depth
        limits.NESTING.require("it", self._depth)
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._sizes[id(node)] = self._count - count + 1, self._deepest - self._depth
        elif id(node) not in self._sizes:
            raise ValueError("an alias stands for a part that holds it")
        size, height = self._sizes[id(node)]
        self._count, self._deepest = count + size, max(deepest, self._depth + height)
        limits.RECIPE_VALUES.require("it", self._count)
        limits.NESTING.require("it", self._deepest)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value!r} is given twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> Any:
    """Parse a YAML file. PyYAML detects UTF-8 and UTF-16 by itself."""
    name = repr(str(file))
    limits.RECIPE_BYTES.require(name, file.stat().st_size)
    try:
        with file.open("rb") as stream:
            return yaml.load(stream, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as from `!!bool x`
        raise ValueError(f"cannot read {name} as YAML: {error}") from None


def convert(content: Any, cls: type[T], source: str) -> T:
    """Convert `content` to the struct `cls`. Errors start with `source`."""
    try:
        return msgspec.convert(_checked(content, types.type_info(cls), ""), cls)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{source}: {error}".replace("$.", "")) from None


def _checked(content: Any, expected: types.Type, path: str) -> Any:
    """Accept any letter case, and raise clearer errors than msgspec would."""
    match expected:
        case types.Metadata(extra={"read": read}):
            return read(content, path)
        case types.StructType(fields=fields):
            return _fields(content, {field.name: field.type for field in fields}, path)
        case types.VarTupleType(item_type=item_type):
            if not isinstance(content, list | tuple | None):
                raise ValueError(f"{path} must be a list, got {brief(content)}")
            return [
                _checked(item, item_type, f"{path}[{i}]") for i, item in enumerate(content or ())
            ]
        case types.LiteralType(values=choices):
            name = content.lower() if isinstance(content, str) else content
            return lookup(path, name, {str(choice): choice for choice in choices})
        case types.UnionType(types=(numbers, words)):
            is_word = isinstance(content, str) and content.isalpha()
            return _checked(content, words if is_word else numbers, path)
        case types.BoolType():
            word = str(content).lower()
            if word not in ("true", "false"):
                raise ValueError(f"{path} must be true or false, got {brief(content)}")
            return word == "true"
        case types.IntType():
            return whole_number(content, path)
        case types.FloatType():
            return _number(content, path, "a number")
        case types.StrType() if type(content) is not str:
            raise ValueError(f"{path} must be text in quotes, got {brief(content)}")
    return content


def _fields(content: Any, known: Mapping[str, types.Type], path: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise ValueError(
            f"{path or 'it'} must have the keys {', '.join(known)}, got {brief(content)}"
        )
    found, prefix = {}, f"{path}." if path else ""
    for key, item in content.items():
        if (name := str(key).lower()) not in known:
            inner = known.get("default")
            is_inner = name in (field.name for field in getattr(inner, "fields", ()))
            hint = "It goes under 'default' or in a rule." if is_inner else suggest(key, known)
            raise ValueError(f"unknown key {prefix + str(key)!r}. {hint}")
        if name in found:
            raise ValueError(f"{prefix + name!r} is given twice")
        found[name] = _checked(item, known[name], prefix + name)
    return found


def whole_number(content: Any, path: str) -> int:
    if type(content) is int:
        return content
    if not (number := _number(content, path, "a whole number")).is_integer():
        raise ValueError(f"{path} must be a whole number, got {brief(content)}")
    return int(number)


def _number(content: Any, path: str, kind: str) -> float:
    try:  # YAML 1.1 reads 1e-3 as text
        return float("" if isinstance(content, bool) else content)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{path} must be {kind}, got {brief(content)}") from None
