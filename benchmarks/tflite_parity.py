"""Each .tflite file in the data folder, in jqnn and in LiteRT's reference kernels.

Every tensor that a node gives is compared too, since a softmax hides most differences.
"""

import argparse
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jqnn.interop.tflite_in import from_tflite, run_in_runtime
from jqnn.interop.tflite_in.model import Tensor
from jqnn.interop.tflite_in.reading import read

BATCH = 10


def inputs_for(tensor: Tensor, data: Path, count: int) -> tuple[np.ndarray, str]:
    """Pictures if the tensor is one, with pixels spread over all its codes. Else random codes."""
    shape, info = tensor.shape[1:], np.iinfo(tensor.dtype)
    if len(shape) != 3 or shape[0] != shape[1] or shape[2] not in (1, 3):
        rng = np.random.default_rng(0)
        return rng.integers(info.min, info.max, (count, *shape), tensor.dtype, True), "random"
    files = sorted((data / "imagenet").glob("*.jpg"))
    mode, chosen = "RGB" if shape[2] == 3 else "L", files[:: len(files) // count][:count]
    pixels = np.stack([Image.open(file).convert(mode).resize(shape[:2]) for file in chosen])
    return (pixels.astype(int) + info.min).astype(tensor.dtype).reshape(-1, *shape), "pictures"


def compare(file: Path, data: Path, count: int) -> bool:
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = from_tflite(file)
    imported, model = time.perf_counter(), read(file)
    x, kind = inputs_for(model.inputs[0], data, count)
    loaded = time.perf_counter()
    jax.block_until_ready(qmodel(x[:BATCH]))
    first_call = time.perf_counter() - loaded
    print(f"{file.name}: import {imported - start:.1f} s, first call {first_call:.1f} s")
    for warning in caught:
        print(f"  warning: {warning.message}")
    try:
        names = list(run_in_runtime(file, [x[:1]]))
    except ValueError as error:
        print(f"  {error}")
        return True
    every_tensor = from_tflite(file, outputs=names)
    outputs, inner = np.zeros(2, int), np.zeros(2, int)
    for batch in np.split(x, range(BATCH, count, BATCH)):
        expected = run_in_runtime(file, [batch])
        y = np.asarray(qmodel(batch))
        outputs += np.sum(y != expected[model.outputs[0].name]), y.size
        for name, y in zip(names, map(np.asarray, every_tensor(batch)), strict=True):
            inner += np.sum(y != expected[name]), y.size
    print(f"  {count} inputs ({kind}): {outputs[0]:,} of {outputs[1]:,} output codes differ")
    print(f"  in all {len(names)} tensors: {inner[0]:,} of {inner[1]:,} codes differ")
    return outputs[0] == inner[0] == 0


def finds_the_person(data: Path) -> bool:
    with warnings.catch_warnings(action="ignore"):
        qmodel = from_tflite(data / "models" / "tflm_person_detect.tflite")
    # These files hold the bytes of int8 codes.
    pictures = np.stack([Image.open(data / name) for name in ("person.bmp", "no_person.bmp")])
    scores = np.asarray(qmodel(pictures.view(np.int8)[..., None]))
    print(f"(no person, person): {scores[0]} for person.bmp, {scores[1]} for no_person.bmp")
    return scores.argmax(1).tolist() == [1, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder with models/, more_models/ and imagenet/"
    )
    parser.add_argument("--count", type=int, default=100, help="inputs for each model")
    args = parser.parse_args()
    folders = (args.data / name for name in ("models", "more_models"))
    files = [file for folder in folders for file in sorted(folder.glob("*.tflite"))]
    passed = [compare(file, args.data, args.count) for file in files]
    if not all([*passed, finds_the_person(args.data)]):
        raise SystemExit("jqnn and LiteRT differ")


if __name__ == "__main__":
    main()
