"""Print docs/reference/operators.md, from the importers' own tables."""

from collections import defaultdict
from collections.abc import Mapping

from jqnn.interop import onnx_in, tflite_in, torch_in
from jqnn.interop.operators import Operator

INTRODUCTION = """\
# Imported operators

These tables list the operators that each [importer](../guides/importing.md) supports. Where a
setting is listed, any other value is refused.

`python scripts/operator_tables.py > docs/reference/operators.md` writes this page.
"""
FORMATS = {
    "ONNX": (
        onnx_in.OPERATORS,
        "jqnn reads opset 7 and later, and refuses unknown attributes. `inputs` and `outputs` "
        "count a node's\ntensors. Types have ONNX's numbers.",
    ),
    "TFLite": (tflite_in.OPERATORS, "Custom operators are refused."),
    "PyTorch": (torch_in.OPERATORS, "Operators have the names of PyTorch's kernels."),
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
