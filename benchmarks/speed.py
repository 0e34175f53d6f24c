"""jqnn beside float JAX, Qwix, ONNX Runtime, PyTorch, LiteRT and llama.cpp.

Each engine runs in its own process, on the same pinned cores, and they take turns in rounds.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import _timing
from _speed import results
from _speed.results import Result
from _speed.turns import Engine, EngineError, take_turns
from _speed.workloads import (
    ENGINES,
    PRESETS,
    SAME_BITS,
    TEXT_FILE,
    WORKLOADS,
    Language,
    Model,
)

_FLOAT = "float JAX"


def measured(
    workload: str,
    cores: int,
    engines: Sequence[str],
    options: argparse.Namespace,
    started: Callable[[str], Engine] | None = None,
) -> list[Result]:
    """The engines' results from one set of turns. `started` gives the last, if it is shared."""
    key = zlib.crc32(repr((list(engines), options.rounds, _timing.processor())).encode())
    file = options.keep / "times" / f"{quote(workload, safe=' ,')}-{cores}-{key:x}.json"
    if options.retime or not file.exists():
        with contextlib.ExitStack() as stack:
            own = engines[:-1] if started else engines
            running = [stack.enter_context(Engine(e, workload, cores, options)) for e in own]
            running += [started(engines[-1])] if started else []
            file.write_text(json.dumps(take_turns(running, options.rounds)))
    found = [Result(*row) for row in json.loads(file.read_text())]
    times = "; ".join(f"{r.engine} {1000 * r.seconds:.3g}" for r in found)
    print(f"{workload}, {cores} core(s), ms: {times}", file=sys.stderr)
    return found


def of_presets(workload: str, options: argparse.Namespace) -> Iterator[list[Result]]:
    """Each takes turns with float JAX alone, since all at once would need too much memory."""
    cores = min(options.cores)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def shared(engine: str) -> Engine:
            return stack.enter_context(Engine(engine, workload, cores, options))

        for preset in options.presets:
            try:
                yield measured(workload, cores, (f"jqnn, {preset}", _FLOAT), options, shared)
            except EngineError as error:
                print(error, file=sys.stderr)
                yield []


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="?", default=Path(), help="see docs/concepts/benchmarks.md")
    add("--cores", type=int, nargs="+", default=[1, 2], help="presets and layers take the fewest")
    add("--rounds", type=int, default=15)
    add("--only", nargs="+", default=[""], help="parts of workloads' names")
    add("--engines", nargs="*", choices=ENGINES, default=list(ENGINES), help="none: only presets")
    add("--without", nargs="+", choices=ENGINES, default=[], metavar="ENGINE")
    add("--presets", nargs="+", choices=("all", *PRESETS), default=[], help="to time beside float")
    add("--presets-for", nargs="+", default=[""], help="parts of the names of workloads for those")
    add("--peers-python", default=sys.executable, help="has PyTorch and LiteRT")
    add("--llama-python", default=sys.executable, help="has llama-cpp-python and gguf")
    add("--write", type=Path, help="a folder for speed.md and speed.svg")
    add("--keep", type=Path, help="save models and times here, and reuse those already here")
    add("--retime", action="store_true", help="reuse the kept models, but not the times")
    add("--prepare", action="store_true", help="only make the models to keep")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error(f"a spread needs at least 2 rounds, got --rounds {options.rounds}")
    if not 1 <= min(options.cores) <= max(options.cores) <= (most := len(os.sched_getaffinity(0))):
        parser.error(f"--cores must be from 1 to {most} here, got {options.cores}")
    if options.prepare and not options.keep:
        parser.error("--prepare needs --keep")
    for part in (*options.only, *options.presets_for):
        if not any(part in name for name in WORKLOADS):
            parser.error(f"{part!r} is part of none of {list(WORKLOADS)}")
    options.presets = PRESETS if "all" in options.presets else options.presets
    return options


def run(options: argparse.Namespace) -> None:
    names = [name for name in WORKLOADS if any(p in name for p in options.only)]
    texts = [name for name in names if isinstance(WORKLOADS[name], Language)]
    if texts and not (text := options.data / TEXT_FILE).exists():
        print(f"Leaving out {texts}, which calibrate on the missing {text}", file=sys.stderr)
        names = [name for name in names if name not in texts]
    models = [name for name in names if isinstance(WORKLOADS[name], Model | Language)]
    chosen = {*options.engines, *(SAME_BITS if "jqnn" in options.engines else ())}
    chosen -= set(options.without)
    engines = {name: [e for e in WORKLOADS[name].engines if e in chosen] for name in names}
    for_presets = [name for name in models if any(part in name for part in options.presets_for)]
    if options.prepare:
        for name in models:
            wanted = options.presets if name in for_presets else ()
            for engine in (*engines[name], *(f"jqnn, {preset}" for preset in wanted)):
                Engine(engine, name, max(options.cores), options).close()
        return
    found = [
        result
        for name in filter(engines.get, names)
        for cores in (options.cores if name in models else [min(options.cores)])
        for result in measured(name, cores, engines[name], options)
    ]
    found.sort(key=lambda result: result.cores)
    presets = {
        (name, preset): pair
        for name in for_presets
        for preset, pair in zip(options.presets, of_presets(name, options), strict=True)
    }
    print(page := results.page(found, presets, _timing.processor(), options.rounds))
    if options.write:
        (options.write / "speed.md").write_text(page)
        if any(result.workload in models for result in found):
            results.draw(found, _timing.processor(), options.write / "speed.svg")
    if failed := [key for key, pair in presets.items() if not pair]:
        raise SystemExit(f"these presets failed: {failed}")


def main() -> None:
    options = parsed()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = (options.keep or Path(scratch)).resolve()
        (options.keep / "times").mkdir(parents=True, exist_ok=True)
        try:
            run(options)
        except EngineError as error:
            raise SystemExit(f"{error}. To leave it out, pass --without") from None


if __name__ == "__main__":
    main()
