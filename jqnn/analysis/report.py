"""`report`: which layers of a quantized model lose the accuracy."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jqnn._text import byte_size, counted, percent, printable, shortened, table
from jqnn._util import PathLike, PyTree, replacing
from jqnn.analysis import report_page
from jqnn.analysis.report_meter import ReportMeter, Tally
from jqnn.analysis.report_pairs import Pair, Pairing
from jqnn.core.formats import format_of
from jqnn.core.packing import packed_nbytes
from jqnn.core.qtensor import QTensor
from jqnn.frontend.batches import arguments
from jqnn.frontend.models import is_module, traceable
from jqnn.frontend.shapes import Tracer
from jqnn.graph import trees
from jqnn.graph.run import has_static_range
from jqnn.model.qmodel import QModel, parts, require_qmodel
from jqnn.ptq.handwritten import from_integer_layers

_LONGEST_NAME = 60


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer compared with its float original. `Report` describes the fields."""

    name: str
    op: str
    index: int
    sqnr_alone_db: float
    sqnr_accumulated_db: float
    input_clipped: float | None
    output_clipped: float | None
    weight_bits: int | None
    input_bits: int | None
    packed_nbytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `report`. It prints as a table, and shows with plots in a notebook.

    Each entry of `layers` has these fields:

    - `name`, `op` and `index`: the layer's name, its kind, and its place in the order of running.
    - `sqnr_alone_db`: the signal-to-quantization-noise ratio (SQNR) from rounding its input and
      its weights, given the float model's input. It is infinite for a float layer.
    - `sqnr_accumulated_db`: the SQNR of its output inside the quantized model.
    - `input_clipped` and `output_clipped`: the share of the float model's values that lie outside
      the range of the codes, or None for floats and dynamic ranges.
    - `weight_bits` and `input_bits`: the widths, or None for floats.
    - `packed_nbytes`: the size of its weight and bias in a file.

    A layer's output is compared after any activation that is fused into it. An operand of
    `relu(a + b)` counts only as far below 0 as changes the result.

    Attributes:
        layers: The layers, from the lowest `sqnr_alone_db`. A stack of layers in a scan has an
            entry for each step, such as "blocks/up@2".
        sqnr_db: The SQNR of the model's worst output, measured as `report` describes.
        agreement: The share of equal top-1 choices along the last axis of the first float output,
            or None if that is not a matrix of scores. A row with NaN never agrees, and one that is
            all masked or all equal is not counted.
        examples: How many examples the batches held.
        packed_nbytes: The size of the whole model's parameters in a file.
    """

    layers: tuple[LayerReport, ...]
    sqnr_db: float
    agreement: float | None
    examples: int
    packed_nbytes: int

    def save_html(self, path: PathLike) -> None:
        """Write the table and the plots as one page that needs no other file and runs no script.

        Args:
            path: The file to write.
        """
        with replacing(path) as stream:
            stream.write(report_page.page(self).encode())

    def _repr_html_(self) -> str:
        return report_page.fragment(self)

    def __repr__(self) -> str:
        header = ("layer", *report_page.COLUMNS)
        rows = [
            (shortened(printable(layer.name), _LONGEST_NAME), *report_page.cells(layer))
            for layer in self.layers
        ]
        same = "" if self.agreement is None else f", {percent(self.agreement)} same top-1"
        return (
            f"{table(header, rows, right=header[1:])}\n\n"
            f"{counted(len(rows), 'layer')}, worst first; {byte_size(self.packed_nbytes)}. "
            f"Output on {counted(self.examples, 'example')}: SQNR {self.sqnr_db:.1f} dB{same}."
        )


def report(
    model: Callable[..., Any],
    qmodel: QModel,
    batches: Iterable[Any],
    *,
    variables: PyTree = None,
    inputs: Callable[[Any], Any] | None = None,
) -> Report:
    """Compare each layer of a quantized model with the float model, to find where accuracy is lost.

    It reads the batches once and keeps only sums. Embedding tables, and layers in a branch or a
    while loop, are left out.

    The signal-to-quantization-noise ratio (SQNR) here, in summaries and in sweeps equals that of
    `compare` for ordinary values. It is lower where the plain ratio would hide damage:

    - Masks are left out, unless the quantized model loses them. They are infinities, and levels
      below -64 or above 8,192 that are ten times as large as all other values.
    - If some values are above 16 and four times as large as the rest, the rest is also measured
      alone.
    - An offset that is common to all values, a row or a column is signal only up to about twice
      the standard deviation of the rest. Rows are also measured without their means.
    - Columns of very different sizes, such as pixel boxes beside scores, are measured in groups,
      except in a layer whose output is codes.
    - Each float output is measured alone. Integer outputs count only if there are no others.

    The worst of these figures counts. It is `-inf` if the quantized model returns NaN.

    Args:
        model: The float model, as it was passed to `quantize_model`. A trainable model of jqnn's
            Flax layers stands for the same model without any rounding.
        qmodel: The quantized model, from `quantize_model`, `load` or `jqnn.nnx.to_integer`.
        batches: Inputs as for `quantize_model`, preferably not those that calibrated it.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.

    Returns:
        The figures of each layer and of the whole model.

    Raises:
        ValueError: If the models have different layers or unrelated weights, or the float model
            computes NaN. Weights that differ only as after further training give a warning.

    Examples:
        >>> import numpy as np, jqnn
        >>> rng = np.random.default_rng(0)
        >>> x, first, second = rng.normal(size=(3, 16, 16)).astype("float32")
        >>> weights = {"first": first, "second": second}
        >>> model = lambda w, x: x @ w["first"] @ w["second"]
        >>> recipe = {"rules": [{"match": "second", "weights": {"bits": 4}}]}
        >>> qmodel = jqnn.quantize_model(model, [x], recipe, variables=weights)
        >>> jqnn.report(model, qmodel, [x], variables=weights).layers[0].name
        'second'
    """
    if isinstance(model, QModel) and not isinstance(qmodel, QModel):
        raise TypeError(f"model must be the float model, got {model!r}. qmodel comes second")
    given = arguments(batches, inputs)
    if is_module(qmodel, "flax.nnx"):
        given = iter(kept := list(given))
        qmodel = from_integer_layers(Tracer(traceable(qmodel), None, ()), kept)
    results = trees.skeleton(parts(require_qmodel(qmodel))[0].signature.results)
    if any(map(_is_codes, jax.tree.leaves(results, _is_codes))):
        raise ValueError(
            "qmodel returns codes, and a report compares real values. End it with a Dequantize "
            "layer, or give its last layer outputs=None"
        )
    pairing, meter = Pairing(traceable(model, variables), qmodel), None
    for index, args in enumerate(given):
        if jax.tree.leaves(args)[0].shape[:1] != (0,):
            leaves = pairing.leaves(index, args)
            meter = meter or ReportMeter(pairing.paired(), qmodel)
            meter.add(index, leaves)
    if meter is None:
        raise ValueError("batches is empty: a report needs at least one batch of typical inputs")
    uses = (
        (pair, name, at, tallies[at])
        for pair, tallies in zip(meter.layers, meter.tallies, strict=True)
        for name, at in pair.exact.uses.items()
    )
    layers = [_layer(index, *each) for index, each in enumerate(uses)]
    return Report(
        tuple(sorted(layers, key=lambda layer: layer.sqnr_alone_db)),
        meter.fidelity.sqnr_db,
        meter.fidelity.agreement,
        meter.examples,
        qmodel.packed_nbytes,
    )


def _is_codes(y: Any) -> bool:
    return isinstance(y, QTensor)


def _layer(index: int, pair: Pair, name: str, at: tuple[int, ...], tally: Tally) -> LayerReport:
    def bits(qparams: Any) -> int | None:
        return None if qparams is None else int(qparams.bits.max())

    def share(has_range: Any, clipped: float, size: float) -> float | None:
        return float(clipped / max(size, 1)) if has_range else None

    codes, held = (
        pair.quantized.options.get("codes"),
        [x for x in (pair.weight, pair.bias) if x is not None],
    )
    return LayerReport(
        name=name,
        op=pair.exact.node.op,
        index=index,
        sqnr_alone_db=tally.errors.sqnr_db(0),
        sqnr_accumulated_db=tally.errors.sqnr_db(1),
        input_clipped=share(
            pair.input_qparams or has_static_range(pair.quantized), *tally.counts[:2]
        ),
        output_clipped=share(pair.output_qparams, *tally.counts[2:]),
        weight_bits=bits(getattr(held[0][at] if held and at else pair.weight, "qparams", None)),
        input_bits=bits(pair.input_qparams)
        if codes is None
        else codes[2] or format_of(codes[0]).bits,
        packed_nbytes=sum(map(packed_nbytes, held)) // len(pair.exact.uses),
    )
