"""How time and memory grow with ten times the batch or the layers, and ResNet-18's compile time.

Each figure comes from a fresh process on one pinned core. Memory is the growth of the peak over
what the process held before, so the libraries themselves do not flatter the ratio.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _timing
from _speed.networks import Conv, resnet18
from _speed.worker import peak_bytes, reset_peak
from _speed.workloads import Model

_UNIT, _BATCH, _LAYERS = Conv(64, 64, 3, 1, "relu"), 8, 8
WORKLOADS = {
    "base": Model((_BATCH, 56, 56, 64), (_UNIT,) * _LAYERS),
    "10 × the batch": Model((10 * _BATCH, 56, 56, 64), (_UNIT,) * _LAYERS),
    "10 × the layers": Model((_BATCH, 56, 56, 64), (_UNIT,) * 10 * _LAYERS),
    "ResNet-18": Model((1, 224, 224, 3), resnet18()),
}


def step(name: str, job: str, file: Path) -> dict[str, float]:
    import jax
    from _speed.on_jax import network, noise

    import jqnn

    def measured(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
        reset_peak()
        before, start = peak_bytes(), time.perf_counter()
        result = jax.block_until_ready(call())
        return result, {"seconds": time.perf_counter() - start, "bytes": peak_bytes() - before}

    x = noise(WORKLOADS[name].shape)
    if job == "quantize":
        model = network(WORKLOADS[name])
        qmodel, figures = measured(lambda: jqnn.quantize_model(model, [x], {"check": False}))
        jqnn.save(qmodel, file)
        return figures
    qmodel = jqnn.load(file)
    run = jax.jit(qmodel) if job == "jit" else qmodel
    figures = measured(lambda: run(x))[1]
    return figures | _timing.median_ms({"ms": lambda: run(x).block_until_ready()}, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    _timing.pin(1)
    if options.one:
        return print(json.dumps(step(*options.one[:2], Path(options.one[2]))))

    with tempfile.TemporaryDirectory() as folder:

        def fresh(name: str, job: str) -> dict[str, float]:
            command = [sys.executable, __file__, "--one", name, job, str(Path(folder, "m.jqnn"))]
            return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

        print(f"{_timing.processor()}\n")
        print("| Network | Quantizing, s | MB | First call, s | MB | Later calls, ms |")
        print("|---" * 6 + "|")
        for name in WORKLOADS:
            made, ran = fresh(name, "quantize"), fresh(name, "run")
            row = (
                made["seconds"],
                made["bytes"] / 1e6,
                ran["seconds"],
                ran["bytes"] / 1e6,
                ran["ms"],
            )
            print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in row)} |", flush=True)
        print(f"\nFirst call of jax.jit(qmodel): {fresh('ResNet-18', 'jit')['seconds']:.1f} s")


if __name__ == "__main__":
    main()
