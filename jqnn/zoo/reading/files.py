"""A model's files, in a folder or on the Hugging Face hub."""

import difflib
import json
import os
import re
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

from jqnn._util import PathLike, extra, first_line, suggest
from jqnn.core import checks
from jqnn.zoo.reading.config import Config

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NOT_THERE = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class UnknownModelError(ValueError):
    """The name leads to no model."""


class Files:
    """A folder comes before a hub model of its name. `known` are the names to suggest."""

    def __init__(self, name: PathLike, known: Iterable[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a hub name or a folder, got {checks.brief(name)}")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        self.folder = path if self.name and path.is_dir() else None
        others = [] if self.name in known else known
        self._hint = suggest(name, difflib.get_close_matches(self.name, others, cutoff=0.5))
        if path.is_file():
            raise ValueError(
                f"name={self.name!r} is a file: give the folder of its config.json, or a .gguf. "
                "jqnn.load reads what jqnn.save wrote"
            )
        if not self.folder and not (isinstance(name, str) and HUB_NAME.fullmatch(name)):
            raise UnknownModelError(f"the folder {self.name!r} does not exist")

    def find(self, file: str) -> Path | None:
        if self.folder is None:
            return self._download(file)
        return self.folder / file if (self.folder / file).is_file() else None

    def path(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise ValueError(f"the model {self.name!r} has no {file}")
        return path

    def config(self, file: str) -> Config:
        where, content = f"the {file} of {self.name!r}", self.path(file).read_bytes()
        try:
            values = json.loads(content)  # msgspec refuses the Infinity that Python writes
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not JSON: {error}") from error
        if not isinstance(values, dict):
            raise ValueError(f"{where} must hold an object, got {checks.brief(values)}")
        return Config(where, values)

    def _download(self, file: str) -> Path | None:
        try:
            hub, errors = extra("huggingface_hub", "zoo"), extra("huggingface_hub.errors", "zoo")
        except ImportError as error:
            raise ImportError(f"{self.name!r} is no folder, so it is a hub name: {error}") from None
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # the client has many kinds of network error
            failure = error
        if isinstance(failure, errors.HFValidationError):
            raise UnknownModelError(f"{self.name!r} is no folder, and no name for the hub")
        # The client wraps some answers in an error of its own.
        responses = (getattr(each, "response", None) for each in (failure, failure.__cause__))
        statuses = [getattr(response, "status_code", None) for response in responses]
        is_gated = isinstance(failure, errors.GatedRepoError)
        is_absent = any(status in _NOT_THERE for status in statuses) and not is_gated
        if is_absent and file == "config.json":
            raise UnknownModelError(
                f"{self.name!r} is neither a folder nor a model with a config.json that the hub "
                f"lets you read. {self._hint}".strip()
            ) from failure
        # Offline, the cache remembers which files the model lacks.
        if is_absent or not isinstance(hub.try_to_load_from_cache(self.name, file), str | None):
            return None
        hint = self._hint if file == "config.json" else ""
        message = f"cannot download {file} of {self.name!r}: {first_line(failure)} {hint}"
        raise OSError(message.strip()) from failure
