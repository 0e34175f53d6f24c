"""Picture models written as TFLite files: accuracy, agreement with LiteRT, and time in LiteRT.

Every eighth picture calibrates, and the others are scored. A picture's class is its position.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _timing

_MODELS = {
    "ResNet-18": "timm/resnet18.a1_in1k",
    "MobileNetV2": "timm/mobilenetv2_100.ra_in1k",
    "MobileNetV3-Small": "timm/mobilenetv3_small_100.lamb_in1k",
}
_COLUMNS = (
    *("Model", "Float top-1", "jqnn", "Default delegate", "16-bit layers", "File, MB", "Seconds"),
    *("Identical in the reference kernels", "Identical after an import"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with one .jpg for each class")
    parser.add_argument("--published", type=Path, help="a MobileNetV2 .tflite file to time too")
    parser.add_argument("--models", nargs="*", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--exact", type=int, default=25, help="pictures for the reference kernels")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    _timing.pin(options.cores)

    print(f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}")
    with tempfile.TemporaryDirectory() as folder:
        files: dict[str, Path] = {}
        for name in options.models:
            files |= _measure(name, options.pictures, options.exact, Path(folder))
        files |= {"the published MobileNetV2": options.published} if options.published else {}
        print(f"\n{_timing.processor()}, the default delegate, {options.rounds} rounds\n")
        print(f"| File | Median ms, 1 thread | {options.cores} threads |\n|---|---|---|")
        times = [
            _timing.median_ms(
                {name: _interpreter(file, "AUTO", threads).invoke for name, file in files.items()},
                options.rounds,
            )
            for threads in (1, options.cores)
        ]
    for name in files:
        print(f"| {name} | {times[0][name]:.2f} | {times[1][name]:.2f} |")


def _measure(name: str, pictures: Path, exact: int, folder: Path) -> dict[str, Path]:
    """Prints the model's row, and gives its files."""
    import numpy as np
    from flax import nnx

    import jqnn
    import jqnn.zoo

    model, files = jqnn.zoo.load(_MODELS[name]), sorted(pictures.glob("*.jpg"))
    classes = np.arange(len(files))
    held_out = classes[classes % 8 != 0]

    def batches(indices: np.ndarray) -> list[np.ndarray]:
        parts = np.split(indices, range(25, len(indices), 25))
        return [np.stack([model.preprocessing(files[i]) for i in part]) for part in parts]

    calibration, scored, start = batches(classes[::8]), batches(held_out), time.perf_counter()
    qmodel = jqnn.quantize_model(model, calibration, "litert", progress=False)
    seconds = time.perf_counter() - start
    written = jqnn.interop.to_tflite(qmodel, file := folder / f"{name}.tflite")
    on_codes = folder / f"{name}-uint8.tflite"
    jqnn.interop.to_tflite(qmodel, on_codes, input_dtype="uint8", output_dtype="uint8")

    def logits(run: Callable[[Any], Any]) -> np.ndarray:
        return np.concatenate([run(x) for x in scored])

    own, apply = logits(qmodel), nnx.jit(lambda model, x: model(x))
    found = logits(lambda x: apply(model, x)), own, logits(_runner(file, "AUTO"))
    wide = [each for each in qmodel.summary().layers if each.input_dtype == "int16"]
    reference = _runner(file, "BUILTIN_REF")(np.concatenate(scored)[:exact])
    cells = (
        name,
        *(f"{np.mean(y.argmax(1) == held_out):.1%}" for y in found),
        f"{len(wide)} of {len(qmodel.layers)}",
        f"{written.nbytes / 1e6:.2f}",
        f"{seconds:.0f}",
        f"{np.sum(reference == own[:exact]):,} of {reference.size:,}",
        f"{np.sum(logits(jqnn.interop.from_tflite(file)) == own):,} of {own.size:,}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return {name: file, f"{name}, uint8 in and out": on_codes}


def _interpreter(file: Path, kernels: str, threads: int) -> Any:
    from ai_edge_litert import interpreter as litert

    resolver = litert.OpResolverType[kernels]
    interpreter = litert.Interpreter(
        str(file), experimental_op_resolver_type=resolver, num_threads=threads
    )
    interpreter.allocate_tensors()
    return interpreter


def _runner(file: Path, kernels: str) -> Callable[[Any], Any]:
    import numpy as np

    run = _interpreter(file, kernels, 1).get_signature_runner()
    return lambda pictures: np.concatenate([run(input=x[None])["output"] for x in pictures])


if __name__ == "__main__":
    main()
