"""A `Report` as HTML with inline SVG. It runs no script and loads nothing."""

import html
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from jqnn._text import byte_size, percent, printable, shortened

if TYPE_CHECKING:
    from jqnn.analysis.report import LayerReport, Report

COLUMNS = {
    "#": "The layer's place in the order of running.",
    "alone dB": "SQNR from rounding this layer's input and weights, with all else in floats.",
    "accumulated dB": "SQNR of the layer's output inside the quantized model.",
    "clipped in": "The share of the layer's float inputs that lie outside the range of its codes.",
    "clipped out": "The same for its outputs.",
    "bits w/in": "The bits of its weights and of its input.",
    "bytes": "Its weight and bias, as saved.",
}

# Text takes the colour of the page around it, and these show on both light and dark.
_BLUE, _ORANGE, _GREEN, _PURPLE, _GREY = "#2f81d8", "#d9730d", "#1f9e78", "#a66bd4", "#8a8f98"
_ROW, _TOP, _LETTER, _LONGEST_NAME = 20, 64, 7.3, 34
_SQNR_WIDTH, _BAR_WIDTH, _GAP = 330, 130, 44
_STYLE = """
.jqnn-report{font:14px/1.45 system-ui,sans-serif;max-width:1020px}
.jqnn-report h2{font-size:16px;margin:24px 0 8px}
.jqnn-report .figures{display:flex;flex-wrap:wrap;gap:8px 40px}
.jqnn-report .figures b{display:block;font-size:24px}
.jqnn-report .wide{overflow-x:auto}
.jqnn-report svg{min-width:640px;max-width:100%;height:auto}
.jqnn-report table{border-collapse:collapse;table-layout:auto;font-variant-numeric:tabular-nums}
.jqnn-report th,.jqnn-report td{padding:3px 12px;text-align:right;white-space:nowrap;
border-bottom:1px solid #8884}
.jqnn-report .name{text-align:left;white-space:normal;overflow-wrap:anywhere;min-width:14em}
.jqnn-report td.name{font-family:ui-monospace,monospace;font-size:13px}
.jqnn-report .notes{opacity:.8;font-size:13px}
"""


def cells(layer: "LayerReport") -> tuple[str, ...]:
    """The text under each of `COLUMNS`."""
    shares = (layer.input_clipped, layer.output_clipped)
    widths = (layer.weight_bits, layer.input_bits)
    bits = "/".join(str(width or "-") for width in widths) if any(widths) else "float"
    return (
        *(str(layer.index), f"{layer.sqnr_alone_db:.1f}", f"{layer.sqnr_accumulated_db:.1f}"),
        *("-" if share is None else percent(share) for share in shares),
        *(bits, f"{layer.packed_nbytes:,}"),
    )


def page(report: "Report") -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        "<title>Quantization report</title>\n"
        "<style>:root{color-scheme:light dark}body{max-width:1020px;margin:24px auto;"
        "padding:0 16px}h1{font:600 20px system-ui,sans-serif}</style></head>\n"
        f"<body><h1>Quantization report</h1>\n{fragment(report)}\n</body></html>\n"
    )


def fragment(report: "Report") -> str:
    """The page's content, with styles that touch nothing else in a notebook."""
    figures = {
        "output SQNR": f"{report.sqnr_db:.1f} dB",
        "same top-1 as float": None if report.agreement is None else percent(report.agreement),
        "as saved": byte_size(report.packed_nbytes),
        "layers": f"{len(report.layers):,}",
        "examples": f"{report.examples:,}",
    }
    shown = (f"<div><b>{_safe(text)}</b> {name}</div>" for name, text in figures.items() if text)
    parts = [f"<style>{_STYLE}</style>", f'<div class="figures">{"".join(shown)}</div>']
    if report.layers:
        notes = (f"<b>{name}</b>: {_safe(meaning)}" for name, meaning in COLUMNS.items())
        parts += [
            f'<h2>Layers, worst first</h2><div class="wide">{_table(report.layers)}</div>',
            f'<p class="notes">{"<br>".join(notes)}</p>',
            f'<h2>In the order of running</h2><div class="wide">{_plots(report.layers)}</div>',
        ]
    # Notebooks would typeset what stands between two dollar signs in a name.
    classes = "jqnn-report tex2jax_ignore mathjax_ignore"
    return "\n".join([f'<div class="{classes}">', *parts, "</div>"])


def _safe(text: str) -> str:
    return html.escape(printable(text))


def _table(layers: Sequence["LayerReport"]) -> str:
    def row(tag: str, name: str, texts: Sequence[str]) -> str:
        others = "".join(f"<{tag}>{_safe(text)}</{tag}>" for text in texts)
        return f'<tr><{tag} class="name">{_safe(name)}</{tag}>{others}</tr>\n'

    head = row("th", "layer", list(COLUMNS))
    body = "".join(row("td", layer.name, cells(layer)) for layer in layers)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _plots(worst_first: Sequence["LayerReport"]) -> str:
    """Three plots side by side, with a row for each layer."""
    layers = sorted(worst_first, key=lambda layer: layer.index)
    names = [shortened(printable(layer.name), _LONGEST_NAME) for layer in layers]
    left = round(_LETTER * max(map(len, names))) + 36
    second = left + _SQNR_WIDTH + _GAP + 12
    third = second + _BAR_WIDTH + _GAP
    width, height = third + _BAR_WIDTH + _GAP, _TOP + _ROW * len(layers)

    marks = []
    for row, (layer, name) in enumerate(zip(layers, names, strict=True)):
        facts = (f"{column} {text}" for column, text in zip(COLUMNS, cells(layer), strict=True))
        # Squeezed if need be, since letters of some scripts are twice as wide.
        fit = (
            ""
            if name.isascii()
            else f' textLength="{_LETTER * len(name):.0f}" lengthAdjust="spacingAndGlyphs"'
        )
        is_worst = layer is worst_first[0] and layer.sqnr_alone_db < math.inf
        style = (
            f'font-family="ui-monospace,monospace" font-weight="{700 if is_worst else 400}"{fit}'
        )
        marks.append(
            f"<g><title>{_safe(layer.name)}: {_safe(', '.join(facts))}</title>"
            f'<rect y="{_TOP + _ROW * row}" width="{width}" height="{_ROW}" fill="{_GREY}" '
            f'opacity="{0 if row % 2 else 0.12}"/>{_text(4, _middle(row) + 4, name, style)}</g>'
        )
    clipped = {
        "in": (_GREEN, [100 * (layer.input_clipped or 0) for layer in layers]),
        "out": (_PURPLE, [100 * (layer.output_clipped or 0) for layer in layers]),
    }
    sizes = [layer.packed_nbytes for layer in layers]
    unit, per = ("MB", 1e6) if max(sizes) >= 1e6 else ("kB", 1e3)
    plots = (
        *_sqnr_plot(layers, left),
        *_bar_plot("Clipped, %", clipped, second),
        *_bar_plot(f"Size, {unit}", {"": (_GREY, [size / per for size in sizes])}, third),
    )
    return "\n".join(
        [
            f'<svg viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img" '
            'aria-label="The SQNR, share clipped and size of each layer" '
            'fill="currentColor" font-size="12">',
            *(*marks, '<g pointer-events="none">', *plots, "</g></svg>"),
        ]
    )


def _sqnr_plot(layers: Sequence["LayerReport"], left: int) -> Iterator[str]:
    series = {
        "accumulated": (_ORANGE, [layer.sqnr_accumulated_db for layer in layers]),
        "alone": (_BLUE, [layer.sqnr_alone_db for layer in layers]),
    }
    values = [value for _, own in series.values() for value in own]
    finite = list(filter(math.isfinite, values)) or [0.0, 50.0]
    ticks = _ticks(min(finite) - 1, max(finite) + 1, 7)
    place = _scale(ticks, left, _SQNR_WIDTH)
    yield from _frame("SQNR, dB (higher is better)", dict(reversed(series.items())), ticks, place)
    # What no axis can hold gets a place beside it.
    beside = {math.inf: left + _SQNR_WIDTH + 26, -math.inf: left - 22}
    for value, x in beside.items():
        if value in values:
            yield _text(x, _TOP - 8, "∞" if value > 0 else "−∞", 'text-anchor="middle"')

    colour, accumulated = series["accumulated"]
    line = " ".join(
        f"{place(v):.1f},{_middle(row)}" for row, v in enumerate(accumulated) if math.isfinite(v)
    )
    yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    # The first is the larger, so that it shows where the two are equal.
    for radius, (colour, own) in zip((5, 3.5), series.values(), strict=True):
        for row, value in enumerate(own):
            centre = f'cx="{beside.get(value) or place(value):.1f}" cy="{_middle(row)}"'
            yield f'<circle {centre} r="{radius}" fill="{colour}"/>'


def _bar_plot(title: str, series: dict[str, tuple[str, list[float]]], left: int) -> Iterator[str]:
    # The axis reaches at least 0.1, so that nothing negligible gets a long bar.
    ticks = _ticks(0, max(0.1, *(value for _, own in series.values() for value in own)), 3)
    place, thickness = _scale(ticks, left, _BAR_WIDTH), 12 // len(series)
    yield from _frame(title, series, ticks, place)
    for offset, (colour, own) in enumerate(series.values()):
        for row, value in enumerate(own):
            if value > 0:
                yield (
                    f'<rect x="{left}" y="{_middle(row) - 6 + offset * thickness}" fill="{colour}" '
                    f'width="{max(place(value) - left, 1):.1f}" height="{thickness}"/>'
                )


def _frame(
    title: str,
    series: dict[str, tuple[str, list[float]]],
    ticks: Sequence[float],
    place: Callable[[float], float],
) -> Iterator[str]:
    """A plot's title, legend and grid."""
    x = place(ticks[0])
    yield _text(x, 14, title, 'font-weight="600"')
    for name, (colour, _) in series.items():
        if name:
            yield f'<circle cx="{x + 4:.1f}" cy="29" r="4" fill="{colour}"/>'
            yield _text(x + 13, 33, name)
            x += 30 + _LETTER * len(name)
    rows = max(len(own) for _, own in series.values())
    for tick in ticks:
        yield f'<path d="M{place(tick):.1f} {_TOP}v{_ROW * rows}" stroke="{_GREY}" opacity=".4"/>'
        yield _text(place(tick), _TOP - 8, f"{tick:g}", 'text-anchor="middle" font-size="11"')


def _ticks(low: float, high: float, most_steps: int) -> list[float]:
    """Round numbers that span the range."""
    least = (high - low) / most_steps
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: Sequence[float], left: int, width: int) -> Callable[[float], float]:
    return lambda value: left + width * (value - ticks[0]) / (ticks[-1] - ticks[0])


def _middle(row: int) -> int:
    return _TOP + _ROW * row + _ROW // 2


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{_safe(text)}</text>'
