"""The memory and the values of GGUF files that `zoo.load` has read.

Make the files with llama-quantize. With --wikitext, llama-perplexity must be on the PATH.
"""

import argparse
import collections
import functools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np
from llama_cpp_files import in_jqnn, in_llama_cpp

import jqnn
from jqnn import zoo


def checksums(matrices: Iterable[np.ndarray]) -> collections.Counter[int]:
    """Of each row's bits. The file has some rows in another order than the model."""
    return collections.Counter(zlib.crc32(row) for x in matrices for row in x.astype("f", "C"))


def matrices_of(model: Any) -> Iterator[np.ndarray]:
    for path, x in jax.tree.leaves_with_path(model, lambda x: isinstance(x, jqnn.QTensor)):
        if x.ndim == 2:
            reals = np.asarray(jqnn.dequantize(x) if isinstance(x, jqnn.QTensor) else x)
            yield reals.T if "kernel" in jax.tree_util.keystr(path) else reals


def row(file: Path, options: Any) -> list[str]:
    model, size = zoo.load(file), file.stat().st_size
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    tensors = [each for each in gguf.GGUFReader(file).tensors if len(each.shape) == 2]
    expected = checksums(gguf.dequantize(each.data, each.tensor_type) for each in tensors)
    wrong = (expected - checksums(matrices_of(model))).total()
    kinds = ", ".join(sorted({each.tensor_type.name for each in tensors}))
    cells = [
        file.name,
        kinds,
        f"{size:,}",
        f"{held / size:.3f}",
        f"{wrong} of {expected.total():,}",
    ]
    if options.wikitext is None:
        return cells
    text = options.wikitext / "wiki.test.raw"
    windows = model.tokenizer.windows(text, options.window, options.windows)
    own = in_jqnn(functools.partial(jax.jit(lambda model, x: model(x)), model), windows)
    return [*cells, f"{own:.3f}", f"{in_llama_cpp(file, options):.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--wikitext", type=Path, help="the folder of wiki.test.raw")
    parser.add_argument("--window", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    heads = ["File", "Types", "Bytes", "Leaves / file", "Rows that differ from gguf's"]
    heads += ["Perplexity", "In llama.cpp"] * (options.wikitext is not None)
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for file in options.files:
        print(f"| {' | '.join(row(file, options))} |", flush=True)


if __name__ == "__main__":
    main()
