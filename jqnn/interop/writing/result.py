"""What a writer says about the file that it wrote."""

import dataclasses
from collections import Counter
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
    nbytes: int  # with any external data
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    float_ops: tuple[FloatStep, ...]
    float_layers: tuple[str, ...]  # the layers among them, by name

    _runtime: ClassVar[str]

    def __repr__(self) -> str:
        ports = f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"
        title = printable(f"{self.path}, {byte_size(self.nbytes)}: {ports}")
        if not self.float_ops:
            return f"{title}\n{self._runtime} will run all of it on integers."
        rows = [(name, op, n, reason) for (name, op, reason), n in Counter(self.float_ops).items()]
        floats = table(("where", "op", "count", "reason"), rows)
        return f"{title}\n{self._runtime} will run these in float:\n{floats}"


class OnnxExport(Export):
    """The file, its inputs and outputs, and what ONNX Runtime on x86 will run in float."""

    _runtime = "ONNX Runtime"


class TFLiteExport(Export):
    """The file, its inputs and outputs, and what LiteRT will run in float."""

    _runtime = "LiteRT"
