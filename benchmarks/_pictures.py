"""A picture model under each recipe: accuracy, file size, and the time that quantizing takes.

Every eighth picture calibrates, and the others are scored. A picture's class is its position.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import nnx

import jqnn
import jqnn.zoo


def main(name: str, recipes: list[str], batch_size: int) -> None:
    parser = argparse.ArgumentParser(description=f"{name}. {__doc__}")
    parser.add_argument("pictures", type=Path, help="a folder with one .jpg for each class")
    parser.add_argument("recipes", nargs="*", default=recipes)
    parser.add_argument("--first", type=int, help="use only so many of the pictures")
    options = parser.parse_args()
    model, files = jqnn.zoo.load(name), sorted(options.pictures.glob("*.jpg"))
    classes = np.arange(len(files))[: options.first]
    held_out = classes[classes % 8 != 0]

    def batches(indices: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            yield np.stack([model.preprocessing(files[index]) for index in batch])

    apply = nnx.jit(lambda model, x: model(x))
    expected = np.concatenate([apply(model, x) for x in batches(held_out)])
    print("| Recipe | Top-1 | Same top-1 as float | Logit SQNR, dB | File, MB | Seconds |")
    print("|---|---|---|---|---|---|")
    print(f"| float | {np.mean(expected.argmax(1) == held_out):.1%} | | | | |", flush=True)
    for recipe in options.recipes:
        start = time.perf_counter()
        qmodel = jqnn.quantize_model(model, batches(classes[::8]), recipe)
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            jqnn.save(qmodel, file := Path(folder, "model.jqnn"))
            qmodel, size = jqnn.load(file), file.stat().st_size
        found = np.concatenate([qmodel(x) for x in batches(held_out)])
        top, same = (np.mean(found.argmax(1) == y) for y in (held_out, expected.argmax(1)))
        sqnr = jqnn.compare(expected, found).sqnr_db
        costs = f"{size / 1e6:.2f} | {seconds:.0f}"
        print(f"| `{recipe}` | {top:.1%} | {same:.1%} | {sqnr:.1f} | {costs} |", flush=True)
