"""jqnn beside float JAX, Qwix, ONNX Runtime, PyTorch and LiteRT.

Each engine runs in its own process, on the same pinned cores, and they take turns in rounds.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import _timing
from _speed import results
from _speed.workloads import ENGINES, RATE, WORKLOADS

_IN_PEERS_PYTHON = ("PyTorch", "LiteRT")


def measure(
    workload: str, cores: int, options: argparse.Namespace, folder: Path
) -> list[results.Result]:
    def answer(engine: str) -> dict[str, Any]:
        if not (line := workers[engine].stdout.readline()):
            raise SystemExit(f"{engine} failed on {workload}. To leave it out, pass --engines")
        return json.loads(line)

    workers, starts = {}, {}
    with contextlib.ExitStack() as stack:
        for engine in (e for e in WORKLOADS[workload].engines if e in options.engines):
            python = options.peers_python if engine in _IN_PEERS_PYTHON else sys.executable
            process = subprocess.Popen(
                [python, "-m", "_speed.worker", engine, workload, options.data.resolve(), folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
                cwd=Path(__file__).parent,
                env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                preexec_fn=lambda: _timing.pin(cores),
            )
            workers[engine] = stack.enter_context(process)
            starts[engine] = answer(engine)
        rounds: dict[str, list[dict[str, Any]]] = {engine: [] for engine in workers}
        for _ in range(options.rounds):
            for engine, worker in workers.items():
                worker.stdin.write("\n")
                rounds[engine].append(answer(engine))

    def result(engine: str) -> results.Result:
        low, median, high = statistics.quantiles([r["seconds"] for r in rounds[engine]])
        figures = {"seconds": median, "spread": high - low, "peak": rounds[engine][-1]["peak"]}
        return results.Result(workload, cores, engine, **figures, **starts[engine])

    return list(map(result, workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", default=Path(), help="holds the MobileNetV2 files in models/"
    )
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of workloads' names")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--peers-python", default=sys.executable, help="has PyTorch and LiteRT")
    parser.add_argument("--write", type=Path, help="a folder for speed.md and speed.svg")
    parser.add_argument("--keep", type=Path, help="save results here, and reuse those already here")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error(f"a spread needs at least 2 rounds, got --rounds {options.rounds}")
    names = [name for name in WORKLOADS if name == RATE or any(p in name for p in options.only)]
    found: list[results.Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        for cores in options.cores:
            for name in names:
                if not (file := folder / f"{quote(name, safe='')}-{cores}.json").exists():
                    file.write_text(json.dumps(measure(name, cores, options, folder)))
                found += (own := [results.Result(*row) for row in json.loads(file.read_text())])
                times = ", ".join(f"{r.engine} {1000 * r.seconds:.3g}" for r in own)
                print(f"{name}, {cores} core(s), ms: {times}", file=sys.stderr)
    page = results.page(found, _timing.processor(), options.rounds)
    print(page)
    if options.write:
        (options.write / "speed.md").write_text(page)
        results.draw(found, options.write / "speed.svg")


if __name__ == "__main__":
    main()
