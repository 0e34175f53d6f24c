"""Real models after one call of `quantize_model`, beside ONNX Runtime's quantizers.

It needs the `onnx` extra, "transformers<5", and for Whisper the program espeak-ng.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import onnxruntime
from _tasks import TASKS, Task
from onnxruntime import quantization

import jqnn

_ONNX = ("onnx-float", "onnx-static", "onnx-dynamic")


def in_jqnn(task: Task, recipe: str, folder: Path) -> list[str]:
    jax.clear_caches()
    start = time.perf_counter()
    qmodel = jqnn.quantize_model(task.model, task.batches, recipe)
    seconds = time.perf_counter() - start
    jqnn.save(qmodel, file := folder / "model.jqnn")
    summary = qmodel.summary()
    work = [(own.multiply_adds, "int" in own.input_dtype) for own in summary.layers]
    work += [(own.multiply_adds, False) for own in summary.float_ops if "skip" in own.reason]
    share = sum(count for count, is_integer in work if is_integer) / sum(n for n, _ in work)
    size, repaired = file.stat().st_size / task.float_bytes, {r.layer for r in summary.repairs}
    costs = f"{size:.3f}", f"{share:.1%}", f"{len(repaired)} of {len(summary.layers)}"
    return [task.judge(jqnn.load(file)), *costs, f"{seconds:.0f}"]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: list[Any]) -> None:
        self._feeds = (dict(zip(names, batch, strict=True)) for batch in batches)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def in_onnx(task: Task, row: str, folder: Path) -> list[str]:
    """The float graph is jqnn's export with every layer skipped, prepared as the runtime asks."""
    task, ready, file = task.forward or task, folder / "ready.onnx", folder / "int8.onnx"
    names = [f"x{index}" for index in range(len(task.batches[0]))]
    if not ready.exists():
        recipe = {"default": {"skip": True}, "check": False}
        floats = jqnn.quantize_model(task.model, task.batches[:1], recipe)
        jqnn.interop.to_onnx(floats, folder / "float.onnx", input_names=names, exact=False)
        quantization.quant_pre_process(folder / "float.onnx", ready, skip_symbolic_shape=True)
    start = time.perf_counter()
    if row == "onnx-static":
        quantization.quantize_static(ready, file, _Reader(names, task.batches))
    elif row == "onnx-dynamic":
        quantization.quantize_dynamic(ready, file)
    seconds, file = time.perf_counter() - start, ready if row == "onnx-float" else file
    session = onnxruntime.InferenceSession(file)
    figures = task.judge(lambda *x: session.run(None, dict(zip(names, x, strict=True)))[0])
    return [figures, f"{file.stat().st_size / task.float_bytes:.3f}", "", "", f"{seconds:.0f}"]


def _with_old_keywords(clip: Callable[..., Any]) -> Callable[..., Any]:
    """T5 in transformers 4 calls `jnp.clip` as JAX no longer allows."""
    return lambda x, *ends, **named: clip(x, *ends, **{k[-3:]: v for k, v in named.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds imagenet/ and wikitext2/")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    rows = ["float", "auto", "w8a8", "w8a8-dynamic", *_ONNX]
    parser.add_argument("--rows", nargs="+", default=rows, help=f"recipes, or of {rows}")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | Row | Result | Of float's bytes | In integers | Repaired | Seconds |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in options.models:
        task = TASKS[name](options.data)
        with tempfile.TemporaryDirectory() as folder:
            for row in options.rows:
                measure = in_onnx if row in _ONNX else in_jqnn
                own = [task.judge(task.model)] if row == "float" else None
                cells = own or measure(task, row, Path(folder))
                print(f"| {name} | {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with mock.patch.object(jnp, "clip", _with_old_keywords(jnp.clip)):
        main()
