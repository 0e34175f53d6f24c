"""The time and peak memory of quantizing ResNet-18, as the number of pictures grows.

Each row is a fresh process that reads the pictures, loads the model and quantizes it.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path


def quantize(folder: Path, count: int, batch_size: int) -> None:
    import numpy as np

    import jqnn
    import jqnn.zoo

    model = jqnn.zoo.load("timm/resnet18.a1_in1k")
    files = itertools.islice(itertools.cycle(sorted(folder.glob("*.jpg"))[::8]), count)
    groups = iter(lambda: list(itertools.islice(files, batch_size)), [])
    jqnn.quantize_model(
        model, (np.stack(list(map(model.preprocessing, g))) for g in groups), "w8a8"
    )
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder of .jpg files")
    parser.add_argument("--one", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return quantize(options.pictures, *options.one)

    print("| Pictures | Batch size | Seconds | Peak GB |\n|---|---|---|---|")
    for sizes in ((125, 25), (125, 125), (1000, 25)):
        command = [sys.executable, __file__, str(options.pictures), "--one", *map(str, sizes)]
        start = time.perf_counter()
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        print(f"| {sizes[0]} | {sizes[1]} | {time.perf_counter() - start:.0f} | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    main()
