"""Train a 3-D CNN on ModelNet10, quantize it, and compare accuracy and speed with float JAX."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _timing

_CALIBRATION_ROWS, _BATCH = 256, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="x_train, y_train, x_test and y_test; 30³ voxels")
    parser.add_argument("--weights", type=Path, help="keeps the trained weights for the next run")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.weights is not None and not options.weights.parent.is_dir():
        parser.error(f"the folder of --weights {str(options.weights)!r} does not exist")
    _timing.pin(options.cores)

    import _voxnet
    import jax
    import numpy as np

    import jqnn

    with np.load(options.data) as data:
        x_train, x_test = data["x_train"][..., None], data["x_test"][..., None].astype(np.float32)
        y_train, y_test = data["y_train"], data["y_test"]
    weights = jax.device_put(_voxnet.cached_weights(options.weights, x_train, y_train))

    # The rows are sorted by class.
    rows = np.random.default_rng(0).permutation(len(x_train))[:_CALIBRATION_ROWS]
    calibration = np.split(x_train[rows].astype(np.float32), _CALIBRATION_ROWS // _BATCH)
    qmodel = jqnn.quantize_model(_voxnet.with_weights(weights), calibration, "w8a8")

    def in_float(tuned: bool) -> Callable[[Any], Any]:
        return functools.partial(jax.jit(lambda w, x: _voxnet.with_weights(w, tuned)(x)), weights)

    models = {"float32 JAX": in_float(False), "float32 JAX, tuned": in_float(True), "jqnn": qmodel}
    batches = [x_test[start : start + _BATCH] for start in range(0, len(x_test), _BATCH)]
    scores = {name: np.concatenate([model(x) for x in batches]) for name, model in models.items()}
    exact, summary = scores["float32 JAX"], qmodel.summary()

    print(f"{summary.integer_share:.0%} of {summary.multiply_adds:,} multiply-adds are in integers")
    print(f"Calibrated on {len(rows)} training grids, tested on {len(x_test)} others\n")
    print("| Model | Accuracy % | Same top-1 as float % | Logit SQNR dB |")
    print("|---|---|---|---|")
    for name, own in scores.items():
        right, same = (100 * np.mean(own.argmax(-1) == y) for y in (y_test, exact.argmax(-1)))
        print(f"| {name} | {right:.2f} | {same:.2f} | {jqnn.compare(exact, own).sqnr_db:.1f} |")

    def finished(model: Callable[[Any], Any], x: Any) -> Callable[[], Any]:
        return lambda: jax.block_until_ready(model(x))

    print(f"\n{_timing.processor()}, {options.cores} pinned core(s), JAX {jax.__version__}")
    print(f"Median of {options.rounds} rounds\n")
    print("| Batch | Model | ms | jqnn is this many times as fast |")
    print("|---|---|---|---|")
    for batch in (1, _BATCH):
        x = jax.device_put(x_test[:batch])
        ms = _timing.median_ms({n: finished(m, x) for n, m in models.items()}, options.rounds)
        for name, own in ms.items():
            print(f"| {batch} | {name} | {own:.1f} | {own / ms['jqnn']:.2f} |")


if __name__ == "__main__":
    main()
