"""Reading YAML into typed settings, with errors that say where the mistake is."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect as types
import yaml

from jqnn._util import lookup, suggest

T = TypeVar("T")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value!r} is given twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> Any:
    """The content of a file in UTF-8 or UTF-16."""
    try:
        return yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(
            r"found character '\\t'.*", "YAML takes spaces, not tabs", str(error.problem)
        )
        raise ValueError(f"{str(file)!r}{line} is not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"{str(file)!r} is not text in UTF-8 or UTF-16") from None


def convert(content: Any, cls: type[T], source: str) -> T:
    """`content` as the struct `cls`."""
    try:
        return msgspec.convert(_checked(content, types.type_info(cls), ""), cls)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{source}: {error}".replace("$.", "")) from None


def _checked(content: Any, expected: types.Type, path: str) -> Any:
    """Check what msgspec would refuse without the value or a suggestion."""
    match expected:
        case types.StructType(fields=fields):
            known = {field.name: field.type for field in fields}
            if not isinstance(content, Mapping):
                raise ValueError(
                    f"{path or 'it'} must have the keys {', '.join(known)}, got {content!r}"
                )
            prefix = f"{path}." if path else ""
            for key in content.keys() - known.keys():
                raise ValueError(f"unknown key {prefix + str(key)!r}. {suggest(key, known)}")
            return {key: _checked(item, known[key], prefix + key) for key, item in content.items()}
        case types.VarTupleType(item_type=item_type):
            if not isinstance(content, list | tuple | None):
                raise ValueError(f"{path} must be a list, got {content!r}")
            return [
                _checked(item, item_type, f"{path}[{i}]") for i, item in enumerate(content or ())
            ]
        case types.LiteralType(values=choices):
            return lookup(path, content, {str(choice): choice for choice in choices})
        case types.BoolType() if type(content) is not bool:
            raise ValueError(f"{path} must be true or false, got {content!r}")
        case types.IntType() if type(content) is not int:
            raise ValueError(f"{path} must be a whole number, got {content!r}")
        case types.FloatType():
            try:  # YAML 1.1 reads 1e-3 as text
                return float(content if type(content) is not bool else "")
            except (TypeError, ValueError):
                raise ValueError(f"{path} must be a number, got {content!r}") from None
        case types.StrType() if type(content) is not str:
            raise ValueError(f"{path} must be text in quotes, got {content!r}")
    return content
