"""`verify`: compare an imported model with its file's own runtime."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jqnn._text import counted, percent, printable, table
from jqnn._util import PathLike
from jqnn.core import checks
from jqnn.core.compare import Comparison, compare
from jqnn.graph.dims import resolve
from jqnn.interop import files
from jqnn.interop.loading import format_of, open_any, open_model
from jqnn.interop.ports import ports
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel, parts

_EXAMPLES = 4
_FLOAT_NOISE = 1e-4  # of a tensor's largest value: runtimes add floats in different orders


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """The result of `verify`, which prints as a table.

    Differences are in quantization steps for codes, and in real values for floats.

    Attributes:
        runtime: The runtime and the kernels that ran the file.
        outputs: A `jqnn.Comparison` for each output, by name.
        layers: A `jqnn.Comparison` for each tensor that was compared, in the order of execution.
        first_difference: The name of the first tensor that differs, or None. Floats count as equal
            within 0.0001 of the tensor's largest value.
    """

    runtime: str
    outputs: dict[str, Comparison]
    layers: dict[str, Comparison]
    first_difference: str | None

    def __repr__(self) -> str:
        header = ("output", "max difference", "mean difference", "match ratio")
        rows = [(name, *_figures(each)) for name, each in self.outputs.items()]
        lines = [f"jqnn beside {self.runtime}", "", table(header, rows, header[1:]), ""]
        compared = f"{counted(len(self.layers), 'layer')} compared"
        if self.first_difference is None:
            is_exact = all(each.match_ratio == 1 for each in (self.layers | self.outputs).values())
            verdict = "all identical" if is_exact else "none differs by more than float rounding"
            return "\n".join([*lines, f"{compared}: {verdict}."])
        most, _, ratio = _figures((self.layers | self.outputs)[self.first_difference])
        name = printable(self.first_difference)
        return "\n".join(
            [
                *lines,
                f"{compared}. The first that differs is {name}: by up to {most}, {ratio} match.",
            ]
        )


def verify(path: PathLike, *inputs: ArrayLike, signature: str | None = None) -> Verification:
    """Run an ONNX or TFLite file in jqnn and in its own runtime, and compare every layer.

    Each side runs by itself, so one early difference spreads to the later layers. ONNX Runtime
    keeps its default fusions, with `session.x64quantprecision` set so that its sums do not
    saturate. LiteRT runs its reference kernels, because its default delegate rounds differently.
    ONNX files need the extra `onnx`, and TFLite files the extra `litert`.

    Args:
        path: The ONNX or TFLite file.
        *inputs: The model's inputs. By default they are a few seeded random examples.
        signature: The signature of a TFLite file to compare. By default all of them are compared,
            and if there are several, each tensor is named "key/name".

    Returns:
        A `Verification`, whose `first_difference` is None if the two agree.
    """
    if signature is None:
        return verify_imported(path, open_any(require_foreign(path)), inputs)
    if format_of(require_foreign(path)) != files.TFLITE:
        raise ValueError(f"signature={signature!r} needs a TFLite file, got {str(path)!r}")
    return verify_imported(path, open_model(path, signature=signature), inputs, signature)


def require_foreign(path: PathLike) -> PathLike:
    if format_of(path) == files.JQNN:
        raise ValueError(
            f"{str(path)!r} is not an ONNX or TFLite model, so it has no runtime to compare with. "
            "If jqnn saved it, export it first"
        )
    return path


def verify_imported(
    path: PathLike, model: QModel | EntryPoints, inputs: Any, signature: str | None = None
) -> Verification:
    """`signature` is the one that `model` was imported from, if it was picked."""
    if isinstance(model, QModel):
        return _compared(
            path, model, inputs, **({} if signature is None else {"signature": signature})
        )
    if len(inputs):
        raise ValueError(f"inputs need signature=, since {str(path)!r} has {list(model)}")
    each = {key: _compared(path, model[key], (), signature=key) for key in model}
    outputs, layers = (
        {f"{key}/{name}": x for key in each for name, x in getattr(each[key], side).items()}
        for side in ("outputs", "layers")
    )
    differing = (f"{k}/{v.first_difference}" for k, v in each.items() if v.first_difference)
    return Verification(next(iter(each.values())).runtime, outputs, layers, next(differing, None))


def _compared(path: PathLike, qmodel: QModel, inputs: Any, **options: str) -> Verification:
    if format_of(path) == files.ONNX:
        from jqnn.interop.onnx_in.runtime import run_in_runtime

        runtime = "ONNX Runtime (CPU kernels)"
    else:
        from jqnn.interop.tflite_in import run_in_runtime

        runtime = "LiteRT (reference kernels)"
    signature = parts(qmodel)[0].signature
    feeds = list(map(np.asarray, signature.leaves(tuple(inputs)) if inputs else _random(qmodel)))
    names = [port.name for port in ports(qmodel, "outputs")]
    found = dict(zip(names, jax.tree.leaves(qmodel(*feeds)), strict=True))
    expected = run_in_runtime(path, feeds, **options)
    if inner := [name for name, y in expected.items() if name not in found and y.ndim > 1]:
        found |= zip(inner, open_model(path, outputs=inner, **options)(*feeds), strict=True)

    compared, first = {}, None
    for name in (name for name in expected if name in found):
        reference, result = expected[name], np.asarray(found[name])
        if name in inner and reference.shape != result.shape:
            continue  # the runtime holds it in another layout
        compared[name] = compare(reference, result)
        finite = np.abs(reference[np.isfinite(reference)].astype(np.float64))
        noise = _FLOAT_NOISE * finite.max(initial=0) if checks.is_float(reference) else 0
        if first is None and not compared[name].max_abs_diff <= noise:
            first = name
    return Verification(runtime, {name: compared[name] for name in names}, compared, first)


def _random(qmodel: QModel) -> list[np.ndarray]:
    signature, rng = parts(qmodel)[0].signature, np.random.default_rng(0)
    sizes, feeds = dict(signature.example), []
    if not signature.constraints:
        leading = (str(size) for each in signature.types for size in each.shape[:1])
        sizes |= {name: _EXAMPLES for name in leading if name in sizes}
    for shape, dtype in ((resolve(each.shape, sizes), each.dtype) for each in signature.types):
        if dtype.kind in "iu" and dtype.itemsize <= 2:
            feeds.append(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))
        elif dtype.kind in "iub":  # 0 and 1 suit tokens, masks and segments alike
            feeds.append(rng.integers(0, 2, shape).astype(dtype))
        else:
            feeds.append(rng.normal(size=shape).astype(dtype))
    return feeds


def _figures(each: Comparison) -> tuple[str, str, str]:
    return f"{each.max_abs_diff:.4g}", f"{each.mean_abs_diff:.4g}", percent(each.match_ratio)
