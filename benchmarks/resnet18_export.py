"""ResNet-18 exported to ONNX: agreement with jqnn, time in ONNX Runtime, and the import back.

Every eighth picture calibrates, and the others are scored. A picture's class is its position.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _timing

_QUICK = "`exact=False`"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with one .jpg for each class")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    _timing.pin(options.cores)

    import _onnx_int8
    import _onnx_resnet
    import numpy as np
    import onnx
    import onnxruntime

    import jqnn
    import jqnn.interop
    import jqnn.zoo

    model, files = jqnn.zoo.load("timm/resnet18.a1_in1k"), sorted(options.pictures.glob("*.jpg"))
    classes = np.arange(len(files))
    held_out = classes[classes % 8 != 0]

    def batches(indices: np.ndarray) -> list[np.ndarray]:
        parts = np.split(indices, range(25, len(indices), 25))
        return [np.stack([model.preprocessing(files[i]) for i in part]) for part in parts]

    calibration, scored = batches(classes[::8]), batches(held_out)
    qmodel = jqnn.quantize_model(model, calibration, "w8a8")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(exported := jqnn.interop.to_onnx(qmodel, folder / "exported.onnx"))
        onnx.checker.check_model(exported.path, full_check=True)
        print("It passes onnx.checker with full_check.\n")
        quick = jqnn.interop.to_onnx(qmodel, folder / "quick.onnx", exact=False)
        runs = {
            "the default": _runner(exported.path, options.cores),
            _QUICK: _runner(quick.path, options.cores),
        }
        imported = jqnn.interop.from_onnx(exported.path)
        first = [_onnx_int8.channels_first(calibration[0])]
        file = _onnx_int8.quantized(_onnx_resnet.float_model(model), first, folder)
        own = _onnx_int8.session(file, options.cores)

    expected = np.concatenate([qmodel(x) for x in scored])
    print(f"| On {len(held_out)} pictures | Top-1 | Same top-1 as jqnn | Identical logits |")
    print("|---|---|---|---|")
    print(f"| jqnn | {np.mean(expected.argmax(1) == held_out):.1%} | | |")
    for name, run in {**runs, "imported back": imported}.items():
        found = np.concatenate([run(x) for x in scored])
        top, same = (np.mean(found.argmax(1) == y) for y in (held_out, expected.argmax(1)))
        print(f"| {name} | {top:.1%} | {same:.1%} | {np.mean(found == expected):.1%} |", flush=True)

    print(f"\n{_timing.processor()}, {options.cores} pinned core(s), {options.rounds} rounds")
    print(f"ONNX Runtime {onnxruntime.__version__}\n")
    print("| Batch | Model | Median ms | Against the quick file | Against its own int8 model |")
    print("|---|---|---|---|---|")
    for batch in (1, 16):
        x = scored[0][:batch]
        calls = {
            "its own int8": functools.partial(own.run, None, {"x": _onnx_int8.channels_first(x)}),
            **{name: functools.partial(run, x) for name, run in runs.items()},
        }
        ms = _timing.median_ms(calls, options.rounds)
        for name, time in ms.items():
            ratios = (f"{time / ms[other]:.2f}" for other in (_QUICK, "its own int8"))
            print(f"| {batch} | {name} | {time:.1f} | {' | '.join(ratios)} |")


def _runner(path: Path, threads: int) -> Callable[[Any], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would take cores from the peer whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"input": x})[0]


if __name__ == "__main__":
    main()
