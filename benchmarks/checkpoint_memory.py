"""The time and peak memory of quantizing a synthetic float32 checkpoint to 4 bits.

A quarter of it is one matrix. Quantizing runs in a fresh process, and the files are removed.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTH = 4096


def write_checkpoint(file: Path, size: float) -> int:
    """About `size` bytes of normal weights, and how many weights that is."""
    shapes = {"large.weight": (round(size / 16 / WIDTH), WIDTH)}
    layers = math.ceil(size * 3 / 16 / WIDTH**2)
    shapes |= {f"layers.{index}.weight": (WIDTH, WIDTH) for index in range(layers)}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    text, random = json.dumps(header).encode(), np.random.default_rng(0)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for at in range(0, end // 4, 2**22):
            stream.write(random.standard_normal(min(2**22, end // 4 - at), np.float32).data)
    return end // 4


def quantize(source: str, destination: str, out_axis: str) -> None:
    import jqnn

    jqnn.quantize_checkpoint(source, destination, "w4", out_axis=int(out_axis))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.3, help="the checkpoint's size")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return quantize(*options.one)

    with tempfile.TemporaryDirectory() as folder:
        source, destination = Path(folder, "float.safetensors"), Path(folder, "w4.safetensors")
        count = write_checkpoint(source, options.gigabytes * 1e9)
        print("| Source GB | `out_axis` | Bits per weight | Seconds | Peak GB |")
        print("|---|---|---|---|---|")
        for axis in ("0", "-1"):
            command = [sys.executable, __file__, "--one", str(source), str(destination), axis]
            start = time.perf_counter()
            peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            seconds, bits = time.perf_counter() - start, 8 * destination.stat().st_size / count
            print(
                f"| {count * 4e-9:.2f} | {axis} | {bits:.2f} | {seconds:.0f} | {peak / 1e9:.2f} |"
            )


if __name__ == "__main__":
    main()
