"""What an exact ONNX file costs in ONNX Runtime, against the one that `exact=False` writes.

The models are eight 1024 x 1024 linear layers, and four 3 x 3 convolutions of 64 channels.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import _timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    _timing.pin(1)

    import _onnx_int8
    import jax
    import numpy as np
    import onnxruntime

    import jqnn
    import jqnn.interop

    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(np.float32)

    matrices = [normal(1024, 1024) / 24 for _ in range(8)]
    kernels = [normal(64, 64, 3, 3) / 17 for _ in range(4)]

    def linear(x: Any) -> Any:
        return functools.reduce(lambda x, w: jax.nn.relu(x @ w), matrices, x)

    def convolutions(x: Any) -> Any:
        for kernel in kernels:
            x = jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
        return x

    rows, pictures = [normal(1, 1024), normal(64, 1024)], [normal(1, 64, 28, 28)]
    cases: list[tuple[Any, Any, list[np.ndarray]]] = [
        *((linear, preset, rows) for preset in ("w8a8-dynamic", "w8", "w4")),
        *((convolutions, {"numerics": name}, pictures) for name in ("onnx", "torch-x86", "litert")),
    ]
    print(f"{_timing.processor()}, ONNX Runtime {onnxruntime.__version__}, {rounds} rounds\n")
    print("| Model | Recipe | Batch | The default, ms | `exact=False`, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    warnings.filterwarnings("ignore", "the model rounds as")
    for model, recipe, inputs in cases:
        qmodel = jqnn.quantize_model(model, inputs[-1:], recipe)
        with tempfile.TemporaryDirectory() as folder:
            files = {
                name: jqnn.interop.to_onnx(qmodel, Path(folder, name), exact=name == "exact").path
                for name in ("exact", "quick")
            }
            sessions = {name: _onnx_int8.session(file, 1) for name, file in files.items()}
        label = recipe if isinstance(recipe, str) else f"numerics: {recipe['numerics']}"
        for x in inputs:
            calls = {n: functools.partial(s.run, None, {"input": x}) for n, s in sessions.items()}
            exact, quick = _timing.median_ms(calls, rounds).values()
            cells = f"{len(x)} | {exact:.2f} | {quick:.2f} | {exact / quick:.1f}"
            print(f"| {model.__name__} | `{label}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
