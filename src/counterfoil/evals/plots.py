"""Two kinds of plot, as SVG text that needs no script."""

from collections.abc import Mapping, Sequence
from html import escape

from counterfoil.core.statistics import Rate

_WIDTH, _LEFT, _RIGHT = 720, 170, 60
_COLOURS = ("#14795c", "#b3541e")
_FONT = 'font-family="system-ui, sans-serif" font-size="13"'


def _svg(title: str, height: int, parts: Sequence[str]) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" {_FONT}>'
    return f'{head}<title>{escape(title)}</title><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'


def _text(x: float, y: float, words: str, anchor: str = "start", fill: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}">{escape(words)}</text>'


def bars(title: str, rates: Mapping[str, Rate]) -> str:
    def x(value: float) -> float:
        return _LEFT + value * (_WIDTH - _LEFT - _RIGHT)

    parts = []
    for at, (name, rate) in enumerate(rates.items()):
        y = 20 + 30 * at
        parts += [
            _text(_LEFT - 10, y + 4, name[:24], "end"),
            f'<path d="M{x(0)} {y}H{x(1)}" stroke="#eceae3" stroke-width="18"/>',
            f'<path d="M{x(0)} {y}H{x(rate.value):.1f}" stroke="#7fc4ad" stroke-width="18"/>',
            f'<path d="M{x(rate.low):.1f} {y - 5}v10m0 -5H{x(rate.high):.1f}m0 -5v10" stroke="#222" fill="none"/>',
            _text(x(1) + 8, y + 4, f"{rate.value:.1%}"),
        ]
    return _svg(title, 10 + 30 * len(rates), parts)


def lines(title: str, across: str, series: Mapping[str, Sequence[float]], *, unit: str = "%") -> str:
    """Draw a line chart. The horizontal axis begins at 1, and the vertical axis at 0."""
    count, top = max(map(len, series.values())), 1 if unit == "%" else max(map(max, series.values())) or 1

    def place(at: float, value: float) -> tuple[float, float]:
        return 70 + at / max(count - 1, 1) * (_WIDTH - 100), 260 - value / top * 220

    parts = [_text(_WIDTH / 2, 302, across, "middle")]
    for value in (top * it / 4 for it in range(5)):
        y, label = place(0, value)[1], f"{value:.0%}" if unit == "%" else f"{value:.3g} {unit}"
        parts += [f'<path d="M70 {y:.1f}H{_WIDTH - 30}" stroke="#e0ded5"/>', _text(62, y + 4, label, "end")]
    parts += (_text(place(at, 0)[0], 280, str(at + 1), "middle") for at in range(0, count, max(count // 10, 1)))
    for index, ((name, values), colour) in enumerate(zip(series.items(), _COLOURS, strict=False)):
        points = " ".join("{:.1f},{:.1f}".format(*place(at, value)) for at, value in enumerate(values))
        style = f'fill="none" stroke="{colour}" stroke-width="3" stroke-linecap="round"'
        parts += [
            f'<polyline points="{points.split()[0]} {points}" {style}/>',
            _text(70 + 160 * index, 20, name, fill=colour),
        ]
    return _svg(title, 312, parts)
