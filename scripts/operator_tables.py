"""Print docs/reference/operators.md, from the importers' own tables."""

from collections import defaultdict
from collections.abc import Mapping

from jqnn.interop import onnx_in, tflite_in, torch_in
from jqnn.interop.operators import Operator

INTRODUCTION = """\
# Operators

What each [importer](../guides/importing.md) takes. Operators with the same limits share a row, and any other
value of a listed setting is refused.

`python scripts/operator_tables.py > docs/reference/operators.md` writes this page from the importers' tables.
"""
FORMATS = {
    "ONNX": (
        onnx_in.OPERATORS,
        "Opset 7 and later. `inputs` and `outputs` count those that a node uses, and types have "
        "ONNX's numbers. An attribute that jqnn does not know is refused.",
    ),
    "TFLite": (tflite_in.OPERATORS, "Builtin operators. Custom ones are refused."),
    "PyTorch": (torch_in.OPERATORS, "By the name of the kernel that a module or function calls."),
}


def limits(operator: Operator) -> str:
    note = operator.note[:1].upper() + operator.note[1:].removesuffix(".")
    settings = (f"`{key}`: {', '.join(map(str, only))}" for key, only in operator.allowed.items())
    return "<br>".join(filter(None, (note, *settings)))


def table(operators: Mapping[str, Operator]) -> str:
    rows = defaultdict[str, list[str]](list)
    for name in sorted(operators, key=str.lower):
        rows[limits(operators[name])].append(f"`{name}`")
    lines = (f"| {', '.join(names)} | {text or 'None'} |" for text, names in rows.items())
    return "\n".join(["| Operators | Limits |", "|---|---|", *lines])


def page() -> str:
    parts = (f"## {name}\n\n{text}\n\n{table(rows)}\n" for name, (rows, text) in FORMATS.items())
    return "\n".join([INTRODUCTION, *parts])


if __name__ == "__main__":
    print(page(), end="")
