"""A sweep of 64 settings against the same settings one by one, and searched against uniform widths.

The model is that of mnist_qat.py. Sweeps and searches see training digits only.
"""

import argparse
import time
from pathlib import Path

import _darknet
import numpy as np
from jax import Array

import jqnn

OVER = {
    "weights.bits": [2, 3, 4, 8],
    "activations.bits": [3, 4, 6, 8],
    "activations.clip": [0.4, 0.6, 0.8, 1.0],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="a .npz file with the MNIST test digits x and y")
    train, (x, y) = _darknet.digits(parser.parse_args().digits)
    model, batches, traces = _darknet.trained(train), [train[0][:500]], []

    def logits(outputs: Array, _: Array) -> Array:
        traces.append(None)  # this runs once for each compilation
        return outputs

    start = time.perf_counter()
    swept = jqnn.sweep(model, batches, over=OVER, metric=logits)
    middle = time.perf_counter()
    unchecked = (recipe.to_dict() | {"check": False} for recipe in swept.recipes.flat)
    alone = [
        jqnn.quantize_model(model, batches, r)(*batches).block_until_ready() for r in unchecked
    ]
    ratio = (time.perf_counter() - middle) / (middle - start)
    equal = sum(map(np.array_equal, alone, swept.metric.reshape(len(alone), *alone[0].shape)))
    print(
        f"{len(alone)} settings, {len(traces)} compilation. {equal} give the same logits as alone,"
    )
    print(f"which takes {ratio:.1f} times as long.\n", flush=True)

    print("| Weights | Bytes | Logit SQNR, dB | Accuracy |\n|---|---|---|---|")
    for bits in (3, 4):
        uniform = jqnn.quantize_model(model, batches, {"default": {"weights": {"bits": bits}}})
        recipe = jqnn.search_recipe(model, batches, max_bytes=uniform.packed_nbytes)
        searched = jqnn.quantize_model(model, batches, recipe)
        for name, qmodel in ((f"{bits} bits", uniform), ("searched", searched)):
            sqnr, right = jqnn.compare(model(x), qmodel(x)).sqnr_db, np.argmax(qmodel(x), 1) == y
            print(f"| {name} | {qmodel.packed_nbytes:,} | {sqnr:.1f} | {right.mean():.2%} |")


if __name__ == "__main__":
    main()
