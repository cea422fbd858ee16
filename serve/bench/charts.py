"""Line charts as SVG, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 760, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 170, 36, 50


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    labels: Sequence[str] = ()
    bold: bool = False


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    log: bool = False

    @classmethod
    def linear(cls, title: str, largest: float, least_step: float = 0) -> "Axis":
        rough = max(largest, 1e-9) / 7
        decade = 10.0 ** math.floor(math.log10(rough))
        step = max(least_step, next(m * decade for m in (1, 2, 5, 10) if m * decade >= rough))
        return cls(title, [n * step for n in range(max(math.ceil(largest / step), 1) + 1)])

    @classmethod
    def logarithmic(cls, title: str, values: Sequence[float]) -> "Axis":
        low, high = max(min(values), 0.01), max(*values, 0.01)
        ticks = [m * 10.0**e for e in range(-3, 10) for m in (1, 2, 5)]
        first = max((t for t in ticks if t < low), default=low)
        last = min((t for t in ticks if t > high), default=high)
        return cls(title, [t for t in ticks if first <= t <= last], log=True)

    def share(self, value: float) -> float:
        ends = (self.ticks[0], self.ticks[-1], max(value, self.ticks[0]))
        low, high, at = map(math.log, ends) if self.log else ends
        return (at - low) / (high - low)


def _text(x: float, y: float, content: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(content)}</text>'


def line_chart(
    title: str,
    x: Axis,
    y: Axis,
    lines: Sequence[Line],
    spans: Sequence[tuple[float, float, str]] = (),
) -> str:
    """`spans` are named stretches of the x axis. With them, lines are drawn without dots."""
    right, bottom = _WIDTH - (_RIGHT if len(lines) > 1 else 20), _HEIGHT - _BOTTOM

    def px(value: float) -> float:
        return _LEFT + x.share(value) * (right - _LEFT)

    def py(value: float) -> float:
        return bottom - y.share(value) * (bottom - _TOP)

    parts = [f"<title>{escape(title)}</title>", '<rect width="100%" height="100%" fill="#fff"/>']
    for index, (start, end, name) in enumerate(spans):
        box = f'x="{px(start):.1f}" y="{_TOP}" width="{px(end) - px(start):.1f}"'
        shade = ("#f8f9fa", "#e9ecef")[index % 2]
        parts.append(f'<rect {box} height="{bottom - _TOP}" fill="{shade}"/>')
        height = _TOP - 6 - 13 * (index % 2)
        parts.append(_text(px((start + end) / 2), height, name, more='font-size="11"'))
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {py(tick):.1f}H{right}" stroke="#dee2e6"/>')
        parts.append(_text(_LEFT - 8, py(tick) + 4, f"{tick:,g}", "end"))
    parts += (_text(px(tick), bottom + 18, f"{tick:,g}") for tick in x.ticks)
    parts.append(_text((_LEFT + right) / 2, _HEIGHT - 10, x.title))
    parts.append(_text(-(_TOP + bottom) / 2, 16, y.title, more='transform="rotate(-90)"'))

    for index, line in reversed(list(enumerate(lines))):  # the first line is drawn on top
        points = [(px(a), py(b)) for a, b in line.points]
        stroke = f'fill="none" stroke="{line.colour}" stroke-width="{3 if line.bold else 1.5}"'
        path = " ".join(f"{a:.1f},{b:.1f}" for a, b in points)
        parts.append(f'<polyline points="{path}" {stroke}/>')
        if not spans:
            dot = f'r="{4.5 if line.bold else 3}" fill="{line.colour}"'
            parts += (f'<circle cx="{a:.1f}" cy="{b:.1f}" {dot}/>' for a, b in points)
        for (a, b), label in zip(points, line.labels, strict=False):
            halo = f'fill="{line.colour}" stroke="#fff" stroke-width="4" paint-order="stroke"'
            near_axis = a < _LEFT + 70
            parts.append(_text(a + 4, b - 14, label, "start" if near_axis else "middle", halo))
        if len(lines) > 1:
            row = _TOP + 10 + 22 * index
            parts.append(f'<path d="M{right + 12} {row}h20" {stroke}/>')
            parts.append(_text(right + 38, row + 4, line.name, "start"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12" fill="#212529">{"".join(parts)}</svg>'
    )
