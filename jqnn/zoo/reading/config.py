"""The values of a JSON file, with errors that name the file, the key and the value."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, NoReturn

import msgspec

Size = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Config:
    """A key whose value is null counts as absent."""

    def __init__(self, where: str, values: Mapping[str, Any]) -> None:
        self.where, self.values, self._read = where, values, set[str]()

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The value as a `kind`. Without a default, the key must be there."""
        self._read.add(key)
        if self.values.get(key) is None:
            if default is ...:
                raise ValueError(f"{self.where} has no {key}")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            self.refuse(key, f"which is not valid: {error}")

    def options(self, kind: Any, **keys: str) -> dict[str, Any]:
        """The values of those keys that are there, under our names for them."""
        found = {ours: self.get(key, kind, None) for ours, key in keys.items()}
        return {ours: value for ours, value in found.items() if value is not None}

    def choice(self, key: str, known: Collection[str], default: Any = ...) -> str:
        if (name := self.get(key, str, default)) not in known:
            self.refuse(key, f"but the zoo has only {', '.join(known)}")
        return name

    def section(self, key: str) -> "Config":
        return Config(f"{key} in {self.where}", self.get(key, dict[str, Any], {}))

    def under(self, **defaults: Any) -> "Config":
        """With these for the keys that it lacks. A null stays null."""
        return Config(self.where, {**defaults, **self.values})

    def require(self, **fixed: Any) -> None:
        """Each key must be absent, or have the one value that the zoo's model is built for."""
        for key, value in fixed.items():
            if self.get(key, Any, value) != value:
                wanted = "without it" if value is None else f"for {value!r}"
                self.refuse(key, f"but the zoo's model is built {wanted}")

    def require_no_others(self, *harmless: str) -> None:
        """For a section in which every key has an effect, unless it is known to have none."""
        self.require(**dict.fromkeys(sorted(self.values.keys() - self._read - set(harmless))))

    def refuse(self, key: str, why: str) -> NoReturn:
        raise ValueError(f"{self.where} has {key}={self.values.get(key)!r}, {why}")
