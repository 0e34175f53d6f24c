"""Print docs/api.md, from the signatures and docstrings of all that is public."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import jqnn
from jqnn.spec.specs import Spec

INTRODUCTION = """\
# API reference

These names are public, as are [the command](command.md) and [the recipes' keys](recipes.md#keys).
Later releases keep them working. All else in the package may change. A class without a signature is
made by jqnn. `help(name)` has the details, and a default shown as `...` is Flax's.

`python scripts/public_api.py > docs/api.md` writes this page.
"""
MODULES = {
    "jqnn": "[Models](models.md), [tensors](ops.md), [sweeps](sweeps.md), [training](training.md), "
    "[adapters](adapters.md), [trees](params.md).",
    "jqnn.ops": "[Tensors and ops](ops.md#ops).",
    "jqnn.calibration": "[Observers](recipes.md#observers) and [your own methods](methods.md).",
    "jqnn.interop": "[Importing](interop.md) and [exporting](export.md).",
    "jqnn.testing": "[Assertions](ops.md#testing).",
    "jqnn.nnx": "[Flax layers](layers.md#nnx).",
    "jqnn.linen": "[Flax layers](layers.md#linen).",
    "jqnn.zoo": "[Pretrained models](zoo.md).",
}
MADE_BY_JQNN = {
    *("QModel", "QAT", "LoRA", "EntryPoints", "KVCache", "Recipe", "Comparison", "Layer"),
    *(
        "Report",
        "Summary",
        "Sweep",
        "OnnxExport",
        "TFLiteExport",
        "Verification",
        "Weight",
        "Block",
    ),
}
# For JAX, Flax and other parts of jqnn to call.
INTERNAL = {"tree_flatten", "tree_flatten_with_keys", "tree_unflatten", "set_view", "scope"}
INTERNAL_TO = {
    **{name: set(vars(Spec)) - set(Spec.__dataclass_fields__) for name in ("Weights", "Outputs")},
    "Recipe": {"default", "rules"},
    "Weight": {"spec", "moments", "peak", "fixed"},
    "Rescaling": {"inputs", "rows"},
    "GPT2": {"checked"},
    "Llama": {"checked"},
}
SET_IN_INIT = {
    "QAT": ("params", "state"),
    "LoRA": ("params", "state"),
    "Tokenizer": ("end",),
    **dict.fromkeys(("BERT", "GPT2", "Llama"), ("tokenizer", "context")),
    **dict.fromkeys(("MobileNet", "ResNet", "ViT"), ("preprocessing",)),
}


class Entry(NamedTuple):
    module: str
    name: str
    parameters: str  # in brackets, or empty for what is not called
    summary: str


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, type):
        return np.dtype(value).name
    if dataclasses.is_dataclass(value):
        return _Shown(f"{type(value).__name__}()")
    return _Shown("...") if callable(value) else value


def _own_parameters(function: Any) -> list[inspect.Parameter]:
    found = inspect.signature(function).parameters.values()
    is_linen = {"parent", "name"} <= {p.name for p in found}
    return [p for p in found if p.name not in ("self", *("parent", "name") * is_linen)]


def _parameters(function: Any) -> str:
    if not isinstance(function, type):
        found = _own_parameters(function)
    elif function.__init__ is object.__init__:
        found = _own_parameters(function) if issubclass(function, tuple | str) else []
    elif (found := _own_parameters(function.__init__)) and found[-1].name == "options":
        inherited = _own_parameters(function.__mro__[1].__init__)
        found = found[:-1] + [p for p in inherited if p.kind is p.KEYWORD_ONLY]
    plain = [p.replace(annotation=p.empty, default=_default(p.default)) for p in found]
    return str(inspect.Signature(plain)).replace("'", '"')


def _summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def _fields(cls: type) -> Iterator[str]:
    """With those of the records in them, as `layers.name`."""
    if dataclasses.is_dataclass(cls) and not inspect.get_annotations(cls):
        cls = cls.__mro__[1]  # it adds no field of its own
    for name, kind in inspect.get_annotations(cls, eval_str=True).items():
        if not name.startswith("_"):
            yield name
            for inner in typing.get_args(kind):
                is_record = dataclasses.is_dataclass(inner) or hasattr(inner, "_fields")
                if is_record and inner.__name__ not in (*jqnn.__all__, "Weight"):
                    yield from (f"{name}.{field}" for field in _fields(inner))


def _members(cls: type) -> Iterator[tuple[str, str, str]]:
    hidden = INTERNAL | INTERNAL_TO.get(cls.__name__, set())
    is_layer = cls.__module__.startswith(("jqnn.linen", "jqnn.nnx"))
    fields = (
        [] if is_layer else [name for name in _fields(cls) if name.partition(".")[0] not in hidden]
    )
    fields += SET_IN_INIT.get(cls.__name__, ())
    hidden |= getattr(cls, "__dataclass_fields__", {}).keys()
    yield from ((name, "", "") for name in fields)
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("jqnn")]
    for name in dict.fromkeys(name for owner in owners for name in list(vars(owner))):
        if name in hidden or name in fields or (name.startswith("_") and name != "__call__"):
            continue
        member = getattr(cls, name)
        if inspect.isroutine(member) and not isinstance(member, functools.cached_property):
            yield name, _parameters(member), _summary(member) if member.__doc__ else ""
        elif isinstance(member, property | functools.cached_property):
            yield name, "", ""


def entries() -> Iterator[Entry]:
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__, key=str.lower):
            if inspect.ismodule(thing := getattr(module, name)):
                continue
            parameters = "" if name in MADE_BY_JQNN else _parameters(thing)
            yield Entry(path, name, parameters, _summary(thing))
            for member, *rest in _members(thing) if isinstance(thing, type) else ():
                yield Entry(path, f"{name}.{member}", *rest)


def _item(own: Entry, members: list[Entry]) -> Iterator[str]:
    yield f"- `{own.name}{own.parameters}`<br>{own.summary}"
    names = [(member.name.partition(".")[2], member) for member in members]
    if attributes := [f"`{name}`" for name, member in names if not member.parameters]:
        yield f"  - {', '.join(attributes)}"
    for name, member in names:
        if member.parameters:
            yield f"  - `{name}{member.parameters}` {member.summary}".rstrip()


def page() -> str:
    lines = [INTRODUCTION.rstrip()]
    for module, found in itertools.groupby(entries(), lambda entry: entry.module):
        lines += ["", f"## `{module}`", "", MODULES[module], ""]
        for _, group in itertools.groupby(found, lambda entry: entry.name.partition(".")[0]):
            own, *members = group
            lines += _item(own, members)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
