"""The models and rows that the benchmarks of language models share."""

import argparse
import resource
import sys
import time
from pathlib import Path
from typing import Any

import jqnn
from jqnn import zoo

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
PRESETS = (
    "w8a8-dynamic",
    "w8",
    "fp8",
    "w4",
    "w4-accurate",
    "w4a8-dynamic",
    "w4a8-dynamic-accurate",
)
QWIX = ("qwix-w8a8", "qwix-w8a8-head", "qwix-w4")
ROWS = ("float", *PRESETS, *QWIX)


def text_parser(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("wikitext", type=Path, help="holds wiki.test.raw and wiki.valid.tokens")
    made.add_argument("--models", nargs="+", choices=MODELS, default=models)
    made.add_argument("--window", type=int, default=1024)
    made.add_argument("--calibration-windows", type=int, default=8)
    return made


def parser(description: str | None) -> argparse.ArgumentParser:
    made = text_parser(description, ["gpt2", "smollm2"])
    made.add_argument("--rows", nargs="+", default=ROWS, help=f"YAML recipes, or of {ROWS}")
    made.add_argument("--keep", type=Path, help="save models here, and reuse those already here")
    return made


def calibration(model: Any, options: argparse.Namespace) -> Any:
    text = options.wikitext / "wiki.valid.tokens"
    return model.tokenizer.windows(text, options.window, options.calibration_windows)


def saved(name: str, model: Any, row: str, options: argparse.Namespace, scratch: Path) -> Path:
    """The file of a row's quantized model."""
    count, length = options.calibration_windows, options.window
    file = (options.keep or scratch) / f"{name}-{Path(row).stem}-{count}x{length}.jqnn"
    if not file.exists():
        windows, start = calibration(model, options), time.perf_counter()
        entries = zoo.quantize(model, windows, row)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        cost = f"{seconds:.0f} s, with {peak.ru_maxrss / 1e6:.1f} GB the process's peak so far"
        print(f"{name}, {row}: quantized in {cost}", file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        jqnn.save(entries, file)
    return file
