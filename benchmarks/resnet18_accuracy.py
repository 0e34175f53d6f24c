"""ResNet-18 under each preset: accuracy, file size, and the time that quantizing takes.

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with one .jpg for each class")
    parser.add_argument("recipes", nargs="*", default=["w8a8", "w8a8-accurate", "w4a8"])
    options = parser.parse_args()
    model, files = jqnn.zoo.load("timm/resnet18.a1_in1k"), sorted(options.pictures.glob("*.jpg"))
    classes = np.arange(len(files))
    held_out = classes[classes % 8 != 0]

    def batches(indices: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(indices), 25):
            yield np.stack([model.preprocessing(files[i]) for i in indices[start : start + 25]])

    apply = nnx.jit(lambda model, x: model(x))
    expected = np.concatenate([apply(model, x) for x in batches(held_out)])
    print("| Recipe | Top-1 | Same top-1 as float | Logit SQNR, dB | File, MB | Seconds |")
    print("|---|---|---|---|---|---|")
    print(f"| float | {np.mean(expected.argmax(1) == held_out):.1%} | | | | |")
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


if __name__ == "__main__":
    main()
