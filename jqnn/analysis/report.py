"""`report`: which layers of a quantized model lose the accuracy."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jqnn._text import byte_size, counted, percent, printable, shortened, table
from jqnn._util import PathLike, PyTree, replacing
from jqnn.analysis import report_page
from jqnn.analysis.report_meter import Meter, Tally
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
from jqnn.ptq.handwritten import as_written

_LONGEST_NAME = 60


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer against its float original. What does not apply to floats is None."""

    name: str
    op: str
    index: int  # in the order in which the layers run
    sqnr_alone_db: float  # from rounding its input and its weights, with all else in floats
    sqnr_accumulated_db: float  # of its output inside the quantized model
    input_clipped: float | None  # the share of the float model's values that no code reaches
    output_clipped: float | None
    weight_bits: int | None
    input_bits: int | None
    packed_nbytes: int  # of its weight and bias, as saved


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `report`. It prints as a table, and shows with plots in a notebook."""

    layers: tuple[LayerReport, ...]  # the lowest `sqnr_alone_db` first
    sqnr_db: float  # of the model's worst output, without masks and large offsets
    agreement: float | None  # the share of equal top-1 choices; None if the outputs are not scores
    examples: int
    packed_nbytes: int  # of the whole model, as saved

    def save_html(self, path: PathLike) -> None:
        """Write the table and the plots as one page that needs no other file and runs no script."""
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
    """Compare each layer of `qmodel` with `model`, in one pass over `batches`.

    A layer's SQNR *alone* counts the rounding of its input and its weights, which is what its
    settings in a recipe decide. The rounding of its output follows from the next layers' settings,
    so only the *accumulated* SQNR has it.

    Args:
        model: The float model, as it was passed to `quantize_model`. A trainable model of jqnn's
            Flax layers stands for the same model without any rounding.
        qmodel: What `quantize_model` made of it, or `load` read, or `jqnn.nnx.to_integer` gave.
        batches: Inputs as for `quantize_model`; best, others than those that calibrated it.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: Picks the model's arguments from each item, for example to drop labels.
    """
    if isinstance(model, QModel) and not isinstance(qmodel, QModel):
        raise TypeError(f"model must be the float model, got {model!r}. qmodel comes second")
    given = arguments(batches, inputs)
    if is_module(qmodel, "flax.nnx"):
        given = iter(kept := list(given))
        qmodel = as_written(Tracer(traceable(qmodel), None, ()), kept)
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
            meter = meter or Meter(pairing.paired(), qmodel)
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
