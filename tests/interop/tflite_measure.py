"""Comparing the files of `tflite_cases` with LiteRT, for more draws than the tests have time for.

python -m tests.interop.tflite_measure SEEDS [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import jqnn
from jqnn.interop.tflite_in import from_tflite, run_in_runtime
from tests.interop.tflite_cases import CASES, drawn


def pairs(file, folder):
    """Each node's result by name: from jqnn once it has saved the model, and from LiteRT."""
    path = file.write(folder / "model.tflite")
    expected = run_in_runtime(path, file.feeds)
    jqnn.save(from_tflite(path, outputs=list(expected)), folder / "model.jqnn")
    results = jqnn.load(folder / "model.jqnn")(*file.feeds)
    return {
        name: (np.asarray(y), expected[name]) for name, y in zip(expected, results, strict=True)
    }


def differences(results):
    """How many values of each result differ: integers at all, and floats by more than rounding."""
    counts = {}
    for name, (y, expected) in results.items():
        assert y.shape == expected.shape, name
        is_float = expected.dtype.kind == "f"
        is_same = np.isclose(y, expected, rtol=1e-5, atol=1e-5) if is_float else y == expected
        if not is_same.all():
            counts[name] = int(np.sum(~is_same))
    return counts


def main(seeds, *cases):
    with tempfile.TemporaryDirectory() as folder:
        for case in cases or CASES:
            runs = [pairs(drawn(case, seed), Path(folder)) for seed in range(int(seeds))]
            size = sum(y.size for results in runs for y, _ in results.values())
            found = {seed: d for seed, results in enumerate(runs) if (d := differences(results))}
            print(f"{case}: {size:,} values, {found or 'none differs'}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
