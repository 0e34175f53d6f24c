"""The tables and the chart."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from _speed.workloads import SAME_BITS, WORKLOADS, Language, Model

_COLUMNS = (
    "float JAX",
    "Qwix",
    "ONNX Runtime",
    "PyTorch",
    "LiteRT",
    "llama.cpp",
    "jqnn, one by one",
)


class Result(NamedTuple):
    workload: str
    cores: int
    engine: str
    version: str
    seconds: float
    spread: float  # between the quartiles
    first_call: float
    peak: int


# For a workload and a preset, its result and float's beside it, or nothing if it failed.
Presets = Mapping[tuple[str, str], Sequence[Result]]


def _rows(results: list[Result]) -> Iterator[tuple[Result, dict[str, Result]]]:
    """Each of jqnn's results, with those of its peers."""
    for _, group in itertools.groupby(results, lambda r: (r.workload, r.cores)):
        found = {r.engine: r for r in group}
        for engine, own in found.items():
            if engine.startswith("jqnn") and engine not in _COLUMNS:
                peers = ((c, SAME_BITS.get(engine) if c == "llama.cpp" else c) for c in _COLUMNS)
                yield own, {column: found[name] for column, name in peers if name in found}


def _name(own: Result) -> str:
    return own.workload + own.engine.removeprefix("jqnn")


def _is_model(result: Result) -> bool:
    return isinstance(WORKLOADS[result.workload], Model | Language)


def _table(rows: Sequence[Mapping[str, str]], order: Sequence[str]) -> str:
    """A table of those columns that some row has."""
    head = [name for name in order if any(name in row for row in rows)]
    lines = [head, ["---"] * len(head), *([row.get(name, "") for name in head] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def page(results: list[Result], presets: Presets, processor: str, rounds: int) -> str:
    every = list(itertools.chain(results, *presets.values()))
    versions = ", ".join(dict.fromkeys(r.version for r in every))
    spreads = [r.spread / r.seconds / 2 for r in every]
    models = {
        cores: [r for r in results if r.cores == cores and _is_model(r)]
        for cores in sorted({r.cores for r in results})
    }
    sections = (
        *(
            (f"Models on {_cores(cores)}", "", _beside_peers(own, has_costs=cores == min(models)))
            for cores, own in models.items()
        ),
        (
            "Presets",
            "Each figure is the preset's time over that of float JAX, which took turns with it.\n"
            "A dash stands for a figure that the first table has.",
            _of_presets(presets, results),
        ),
        (
            "Single ops",
            "Each op runs from codes to codes, and gets its weights as arguments.",
            _beside_peers([r for r in results if not _is_model(r)]),
        ),
    )
    parts = [
        "# Speed",
        "This page compares jqnn's speed on a CPU with that of other engines.\n"
        "`benchmarks/speed.py` writes it, by [this method](benchmarks.md#speed).\n"
        f"The CPU is {processor}.\nThe engines are {versions}.",
        f"Times are in milliseconds, and each is the median of {rounds} rounds.\n"
        "The number in brackets is jqnn's time over that engine's, so below 1 jqnn is faster.\n"
        f"Half the range between a time's quartiles is typically {statistics.median(spreads):.0%} "
        f"of it, and at most {max(spreads):.0%}.",
        *["![jqnn's time over each engine's, for the models](speed.svg)"] * any(models.values()),
        *(
            part
            for title, text, table in sections
            if table
            for part in (f"## {title}", text, table)
        ),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _cores(count: int) -> str:
    return f"{count} core{'s' * (count > 1)}"


def _of_presets(presets: Presets, results: list[Result]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for (workload, name), pair in presets.items():
        engine = "jqnn" if name == WORKLOADS[workload].recipe else None
        shown = any(
            r.workload == workload and r.engine in (engine, f"jqnn, {name}") for r in results
        )
        ratio = f"{pair[0].seconds / pair[1].seconds:.2f}" if pair else "fails"
        rows.setdefault(name, {"Preset": f"`{name}`"})[workload] = "–" if shown else ratio
    return _table(list(rows.values()), ("Preset", *WORKLOADS))


def _beside_peers(results: list[Result], has_costs: bool = False) -> str:
    rows = []
    for own, peers in _rows(results):
        row = {"Work": _name(own), "jqnn": f"{1000 * own.seconds:.3g}"}
        for name, peer in peers.items():
            row[name] = f"{1000 * peer.seconds:.3g} ({own.seconds / peer.seconds:.2f})"
        if has_costs:
            row |= {"First call, s": f"{own.first_call:.1f}", "Peak, MB": f"{own.peak / 1e6:.0f}"}
        rows.append(row)
    return _table(rows, ("Work", "jqnn", *_COLUMNS, "First call, s", "Peak, MB"))


def draw(results: list[Result], processor: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = list(filter(_is_model, results))
    counts = sorted({r.cores for r in results})
    figure = Figure(figsize=(3 + 3.2 * len(counts), 5.4), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for cores, panel in zip(counts, panels, strict=True):
        rows = list(_rows([r for r in models if r.cores == cores]))
        for name, marker in zip(_COLUMNS, "osD^vP", strict=False):
            met = [(own, peers[name], y) for y, (own, peers) in enumerate(rows) if name in peers]
            ratios = [own.seconds / peer.seconds for own, peer, _ in met]
            panel.plot(ratios, [-y for *_, y in met], marker, label=name)
        panel.axvline(1, color="grey", linewidth=1)
        panel.set(xscale="log", title=_cores(cores))
        panel.set_yticks(range(0, -len(rows), -1), [_name(own) for own, _ in rows])
        panel.set_xticks(ticks := [0.03, 0.1, 0.3, 1, 3], map(str, ticks))
        panel.grid(axis="y", alpha=0.3)
    caption = f"jqnn's time over the peer's. Left of the line, jqnn is ahead.\n{processor}"
    figure.supxlabel(caption, size="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
