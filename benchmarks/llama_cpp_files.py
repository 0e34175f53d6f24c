"""jqnn's GGUF files beside llama.cpp's own, all scored by llama-perplexity.

llama.cpp's importance matrix sees the windows that calibrate jqnn. llama-perplexity scores only the
second half of each window, so jqnn's own figure does too. llama.cpp's programs must be on the PATH.
"""

import functools
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from _language import MODELS, saved, text_parser

import jqnn
from jqnn import zoo

PEERS = {"gguf-q8": "Q8_0", "gguf-q4": "IQ4_NL"}


def run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def on_text(program: str, file: Path, text: Path, count: int, length: int, *rest: Any) -> str:
    sizes = "--ctx-size", length, "--batch-size", length, "--chunks", count
    return run(program, "--model", file, "--file", text, "--no-escape", *sizes, *rest)


def in_llama_cpp(file: Path, options: Any) -> float:
    text = options.wikitext / "wiki.test.raw"
    report = on_text("llama-perplexity", file, text, options.windows, options.test_window)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])


def in_jqnn(score: Any, windows: np.ndarray) -> float:
    first, losses = windows.shape[1] // 2, []
    for tokens in windows:
        chances = np.asarray(jax.nn.log_softmax(score(tokens[None])[0, first:-1]))
        losses.append(-chances[np.arange(len(chances)), tokens[first + 1 :]].mean(dtype=float))
    return math.exp(np.mean(losses))


def compare(name: str, options: Any, scratch: Path) -> None:
    model = zoo.load(MODELS[name])
    assert not model.tokenizer.adds_start, "llama-perplexity would change each window's first token"
    windows = model.tokenizer.windows(
        options.wikitext / "wiki.test.raw", options.test_window, options.windows
    )
    floats, file, matrix = (scratch / f"{stem}.gguf" for stem in ("float", "quantized", "matrix"))
    jqnn.interop.to_gguf(model, floats)
    exact = in_llama_cpp(floats, options)

    def row(label: str, file: Path, found: float, own: float | None = None) -> float:
        beside = " | " if own is None else f"{own:.3f} | {found / own - 1:+.2%}"
        cells = f"{file.stat().st_size:,} | {found:.3f} | {found / exact - 1:.2%} | {beside}"
        print(f"| {name} | {label} | {cells} |", flush=True)
        return found / exact - 1

    compiled = jax.jit(lambda model, tokens: model(tokens))
    row("float", floats, exact, in_jqnn(functools.partial(compiled, model), windows))
    text, count = options.wikitext / "wiki.valid.tokens", options.calibration_windows
    on_text("llama-imatrix", floats, text, count, options.window, "--no-ppl", "--output", matrix)
    for preset in options.presets:
        run("llama-quantize", "--imatrix", matrix, floats, file, PEERS[preset])
        theirs = row(f"llama.cpp, {PEERS[preset]}", file, in_llama_cpp(file, options))
        entries = jqnn.load(saved(name, model, preset, options, scratch))
        jqnn.interop.to_gguf(entries, file)
        own = in_jqnn(entries["score"], windows)
        ours = row(f"jqnn, `{preset}`", file, in_llama_cpp(file, options), own)
        if preset == "gguf-q4":
            print(f"{name}: at 4 bits, jqnn loses {ours / theirs:.2f} of what llama.cpp loses")


def main() -> None:
    parser = text_parser(__doc__, ["smollm2"])
    parser.add_argument("--windows", type=int, default=8, help="of the test text")
    parser.add_argument("--test-window", type=int, default=512, help="llama-perplexity's default")
    parser.add_argument("--presets", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--keep", type=Path, help="save models here, and reuse those already here")
    options = parser.parse_args()
    print("| Model | File | Bytes | Perplexity | Above float | In jqnn | llama.cpp above jqnn |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, options, Path(scratch))


if __name__ == "__main__":
    main()
