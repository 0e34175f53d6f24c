"""The table and the chart."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from _speed.workloads import RATE, WORKLOADS, Language, Model, multiplications

_COLUMNS = ("float JAX", "Qwix", "ONNX Runtime", "PyTorch", "LiteRT", "jqnn, one by one")


class Result(NamedTuple):
    workload: str
    cores: int
    engine: str
    version: str
    seconds: float
    spread: float  # between the quartiles
    first_call: float
    peak: int


def _rows(results: list[Result]) -> Iterator[tuple[Result, dict[str, Result]]]:
    """Each of jqnn's results, with those of its peers."""
    for _, group in itertools.groupby(results, lambda r: (r.workload, r.cores)):
        found = list(group)
        peers = {r.engine: r for r in found if r.engine in _COLUMNS}
        yield from ((r, peers) for r in found if r.engine not in _COLUMNS)


def _name(own: Result) -> str:
    return own.workload + own.engine.removeprefix("jqnn")


def _time(result: Result) -> str:
    return f"{1000 * result.seconds:.3g} ±{result.spread / result.seconds / 2:.0%}"


def page(results: list[Result], processor: str, rounds: int) -> str:
    versions = ", ".join(dict.fromkeys(r.version for r in results))
    peers_head = " | ".join(_COLUMNS).replace("jqnn, one by one", "Separate calls")
    lines = [
        "# Speed",
        "",
        "`benchmarks/speed.py` wrote this page, by [this method](benchmarks.md#speed).",
        f"{processor}; {versions}.",
        "",
        "![jqnn's time over each peer's, for the models](speed.svg)",
        "",
        f"Times are in ms: the median of {rounds} rounds, ± half the range between the quartiles.",
        "**Bold** is jqnn's time over that peer's, so below 1 jqnn is ahead.",
        "",
        f"| Work | Cores | jqnn | {peers_head} | Matmul rate | First call, s | Peak, MB |",
        "|---" * (len(_COLUMNS) + 6) + "|",
    ]
    for own, peers in _rows(results):
        cells = [
            f"{_time(peers[name])} **{own.seconds / peers[name].seconds:.2f}**"
            if name in peers
            else ""
            for name in _COLUMNS
        ]
        quickest = min(r.seconds for r in results if (r.workload, r.cores) == (RATE, own.cores))
        rate, work = multiplications(WORKLOADS[RATE]) / quickest, WORKLOADS[own.workload]
        share = f"{count / own.seconds / rate:.0%}" if (count := multiplications(work)) else ""
        costs = [share, f"{own.first_call:.1f}", f"{own.peak / 1e6:.0f}"]
        lines.append(f"| {' | '.join([_name(own), str(own.cores), _time(own), *cells, *costs])} |")
    return "\n".join(lines) + "\n"


def draw(results: list[Result], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = [r for r in results if isinstance(WORKLOADS[r.workload], Model | Language)]
    counts = sorted({r.cores for r in results})
    figure = Figure(figsize=(3 + 3.2 * len(counts), 4.2), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for cores, panel in zip(counts, panels, strict=True):
        rows = list(_rows([r for r in models if r.cores == cores]))
        for name, marker in zip(_COLUMNS, "osD^v", strict=False):
            met = [(own, peers[name], y) for y, (own, peers) in enumerate(rows) if name in peers]
            ratios = [own.seconds / peer.seconds for own, peer, _ in met]
            panel.plot(ratios, [-y for *_, y in met], marker, label=name)
        panel.axvline(1, color="grey", linewidth=1)
        panel.set(xscale="log", title=f"{cores} core{'s' * (cores > 1)}")
        panel.set_yticks(range(0, -len(rows), -1), [_name(own) for own, _ in rows])
        panel.set_xticks(ticks := [0.03, 0.1, 0.3, 1, 3], map(str, ticks))
        panel.grid(axis="y", alpha=0.3)
    figure.supxlabel("jqnn's time over the peer's. Left of the line, jqnn is ahead.", size="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
