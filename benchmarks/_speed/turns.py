"""Starting the workers, and letting them take turns."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import _timing

from _speed.results import Result


class EngineError(Exception):
    """A worker has ended without an answer."""


class Engine:
    """A worker that has its files."""

    def __init__(self, name: str, workload: str, cores: int, options: argparse.Namespace) -> None:
        self.name, self.workload, self.cores = name, workload, cores
        self.version, self.start = None, None
        others = dict.fromkeys(("PyTorch", "LiteRT"), options.peers_python)
        python = (others | {"llama.cpp": options.llama_python}).get(name.split()[0], sys.executable)
        arguments = name, workload, options.data.resolve(), options.keep
        while not self.version:
            began = time.perf_counter()
            self._process = subprocess.Popen(
                [python, "-m", "_speed.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
                cwd=Path(__file__).parents[1],
                env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                preexec_fn=lambda: _timing.pin(cores),
            )
            self.version = self._answer()["version"]
            if not self.version:
                self.close()
                seconds = time.perf_counter() - began
                print(f"{workload}: {name} made a file in {seconds:.0f} s", file=sys.stderr)

    def ask(self) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError, ValueError):  # then it gives no answer either
            self._process.stdin.write("\n")
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        if self._process.stdout.closed or not (line := self._process.stdout.readline()):
            self.close()
            raise EngineError(f"{self.name} failed on {self.workload}")
        return json.loads(line)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def take_turns(engines: Sequence[Engine], rounds: int) -> list[Result]:
    for engine in engines:
        engine.start = engine.start or engine.ask()
    answers = [[engine.ask() for engine in engines] for _ in range(rounds)]

    def result(engine: Engine, own: Sequence[dict[str, Any]]) -> Result:
        low, median, high = statistics.quantiles([answer["seconds"] for answer in own])
        figures = {"seconds": median, "spread": high - low, "peak": own[-1]["peak"]}
        names = engine.workload, engine.cores, engine.name, engine.version
        return Result(*names, **figures, **engine.start)

    return list(map(result, engines, zip(*answers, strict=True)))
