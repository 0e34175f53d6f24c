"""The tables and the chart."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from _speed.workloads import RATE, SAME_BITS, WORKLOADS, Language, Model, multiplications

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


def _time(result: Result) -> str:
    return f"{1000 * result.seconds:.3g} ±{result.spread / result.seconds / 2:.0%}"


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *lines = (f"| {' | '.join(map(str, cells))} |" for cells in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *lines]) if lines else ""


def page(results: list[Result], presets: Presets, processor: str, rounds: int) -> str:
    every = itertools.chain(results, *presets.values())
    versions = ", ".join(dict.fromkeys(r.version for r in every))
    sections = (
        (
            "Beside other engines",
            f"Times are in ms: the median of {rounds} rounds, "
            "± half the range between the quartiles.\n"
            "**Bold** is jqnn's time over that peer's, so below 1 jqnn is ahead.\n"
            "llama.cpp runs Q8_0 beside 8-bit weights, and Q4_0 beside 4-bit weights.\n\n"
            "![jqnn's time over each peer's, for the models](speed.svg)",
            _beside_peers(results),
        ),
        (
            "Imported models",
            "The ratio is to the time of the same network quantized from Flax.",
            _imported(results),
        ),
        ("More cores", "Each figure is jqnn's rate over its rate on one core.", _scaling(results)),
        (
            "Presets",
            "Each figure is the preset's time over that of float JAX, which took turns with it.",
            _of_presets(presets),
        ),
    )
    parts = [
        "# Speed",
        "`benchmarks/speed.py` wrote this page, by [this method](benchmarks.md#speed).\n"
        f"It ran {versions}.",
        *(
            f"## {title}\n\nThe CPU is {processor}.\n{text}\n\n{table}"
            for title, text, table in sections
            if table
        ),
    ]
    return "\n\n".join(parts) + "\n"


def _imported(results: list[Result]) -> str:
    native = {(r.workload, r.cores): r.seconds for r in results if r.engine == "jqnn"}
    rows = (
        (_name(r), r.cores, f"{r.seconds / own:.2f}" if own else "", f"{r.first_call:.1f}")
        for r in results
        if r.engine.startswith("jqnn, from")
        for own in [native.get((r.workload, r.cores))]
    )
    return _table(("Work", "Cores", "Ratio", "Import and first result, s"), rows)


def _scaling(results: list[Result]) -> str:
    own = [r for r, _ in _rows(results) if isinstance(WORKLOADS[r.workload], Model | Language)]
    alone = {_name(r): r.seconds for r in own if r.cores == 1}
    rows = (
        (_name(r), r.cores, f"{alone[_name(r)] / r.seconds:.2f}")
        for r in own
        if r.cores > 1 and _name(r) in alone
    )
    return _table(("Work", "Cores", "Speed-up"), rows)


def _of_presets(presets: Presets) -> str:
    workloads, names = (dict.fromkeys(key[place] for key in presets) for place in (0, 1))

    def row(workload: str) -> list[object]:
        pairs = [presets[workload, name] for name in names]
        ratios = [f"{pair[0].seconds / pair[1].seconds:.2f}" if pair else "fails" for pair in pairs]
        return [workload, next((pair[0].cores for pair in pairs if pair), ""), *ratios]

    return _table(("Work", "Cores", *(f"`{name}`" for name in names)), map(row, workloads))


def _beside_peers(results: list[Result]) -> str:
    rows = []
    for own, peers in _rows(results):
        cells = [
            f"{_time(peers[name])} **{own.seconds / peers[name].seconds:.2f}**"
            if name in peers
            else ""
            for name in _COLUMNS
        ]
        times = [r.seconds for r in results if (r.workload, r.cores) == (RATE, own.cores)]
        share = ""
        if times and (count := multiplications(WORKLOADS[own.workload])):
            share = f"{count / own.seconds * min(times) / multiplications(WORKLOADS[RATE]):.0%}"
        costs = [share, f"{own.first_call:.1f}", f"{own.peak / 1e6:.0f}"]
        rows.append([_name(own), own.cores, _time(own), *cells, *costs])
    peers_head = (*_COLUMNS[:-1], "Separate calls")
    costs_head = ("Matmul rate", "First call, s", "Peak, MB")
    return _table(("Work", "Cores", "jqnn", *peers_head, *costs_head), rows)


def draw(results: list[Result], processor: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = [r for r in results if isinstance(WORKLOADS[r.workload], Model | Language)]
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
        panel.set(xscale="log", title=f"{cores} core{'s' * (cores > 1)}")
        panel.set_yticks(range(0, -len(rows), -1), [_name(own) for own, _ in rows])
        panel.set_xticks(ticks := [0.03, 0.1, 0.3, 1, 3], map(str, ticks))
        panel.grid(axis="y", alpha=0.3)
    caption = f"jqnn's time over the peer's. Left of the line, jqnn is ahead.\n{processor}"
    figure.supxlabel(caption, size="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
