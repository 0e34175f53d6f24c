"""Runs the cases on the real runtimes, and writes down their results.

    python -m tests.oracles.record FILE [DRAWS]

Needs the `oracles` extra. One draw, written to tests/oracles/golden.npz, gives the stored vectors.
"""

import sys

import numpy as np

from tests.oracles.cases import all_cases


def main(file, draws="1"):
    from tests.oracles import litert, onnx_runtime, pytorch

    runtimes = {"onnx": onnx_runtime, "litert": litert}
    results = {
        f"{draw}/{case}": runtimes.get(case.numerics, pytorch).run(case)
        for draw in range(int(draws))
        for case in all_cases(draw)
    }
    np.savez_compressed(file, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
