"""The results of `to_onnx` and `to_tflite`."""

import dataclasses
from pathlib import Path
from typing import ClassVar, NamedTuple

from jqnn._text import byte_size, printable, table


class FloatStep(NamedTuple):
    name: str  # of the layer, or else of the place in the model
    op: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Export:
    path: Path
    nbytes: int
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    float_ops: tuple[FloatStep, ...]
    float_layers: tuple[str, ...]

    _runtime: ClassVar[str]

    def __repr__(self) -> str:
        ports = f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"
        title = printable(f"{self.path}, {byte_size(self.nbytes)}: {ports}")
        if not self.float_ops:
            return f"{title}\n{self._runtime} will run all of it on integers."
        places: dict[tuple[str, str], list[str]] = {}
        for name, op, reason in self.float_ops:
            places.setdefault((op, reason), []).append(name)
        rows = [
            (names[0] + ", ..." * (len(set(names)) > 1), op, len(names), reason)
            for (op, reason), names in places.items()
        ]
        floats = table(("where", "op", "count", "reason"), rows)
        return f"{title}\n{self._runtime} will run these in float:\n{floats}"


class OnnxExport(Export):
    """The result of `to_onnx`, which prints as a table of the ops that will run in float.

    Attributes:
        path: The file that was written.
        nbytes: Its size in bytes, with any external data.
        input_names: The names of its inputs, in order.
        output_names: The names of its outputs, in order.
        float_ops: The ops that ONNX Runtime on x86 will run in float. Each has an `op`, a `reason`,
            and the `name` of its layer or of its place in the model.
        float_layers: The names of the layers among those ops.
    """

    _runtime = "ONNX Runtime"


class TFLiteExport(Export):
    """The result of `to_tflite`, which prints as a table of the ops that will run in float.

    Attributes:
        path: The file that was written.
        nbytes: Its size in bytes.
        input_names: The names of its inputs, in order. With several signatures, each is "key:name".
        output_names: The names of its outputs, in order.
        float_ops: The ops that LiteRT will run in float. Each has an `op`, a `reason`, and
            the `name` of its layer or of its place in the model.
        float_layers: The names of the layers among those ops.
    """

    _runtime = "LiteRT"
