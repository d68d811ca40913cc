"""A line chart as inline SVG."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from graphshard.launcher.report.html import Html, tag

_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 30, 40
_MOST_POINTS = 400
_MOST_MARKERS = 40
COLOURS = ("#2a6fb0", "#d95f02", "#1b9e77", "#b03a8f", "#7570b3", "#a6761d", "#d62728", "#555555")
Series = tuple[Sequence[float], Sequence[float]]  # x, which are whole numbers, and y


def line_chart(title: str, x_name: str, *series: Series, colours: Sequence[str] = ()) -> Html:
    """An SVG chart with a line for each series. A long one is averaged in bins."""
    lines = [_binned(x, y) for x, y in series]
    every_x, every_y = np.concatenate([x for x, _ in series]), np.concatenate([y for _, y in lines])
    x_ticks, y_ticks = _ticks(every_x.min(), every_x.max(), 1), _ticks(every_y.min(), every_y.max(), 0)

    def across(values: np.ndarray) -> np.ndarray:
        return np.interp(values, x_ticks[[0, -1]], [_LEFT, _WIDTH - _RIGHT]).round(1)

    def down(values: np.ndarray) -> np.ndarray:
        return np.interp(values, y_ticks[[0, -1]], [_HEIGHT - _BOTTOM, _TOP]).round(1)

    shapes = [
        tag("text", title, x=_LEFT, y=16, font_weight="bold"),
        tag("text", x_name, x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"),
    ]
    for value, at in zip(y_ticks, down(y_ticks), strict=True):
        shapes.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=at, y2=at, stroke="#e3e7ec"))
        shapes.append(tag("text", f"{value:.6g}", x=_LEFT - 6, y=at + 4, text_anchor="end"))
    for value, at in zip(x_ticks, across(x_ticks), strict=True):
        shapes.append(tag("text", f"{value:,.0f}", x=at, y=_HEIGHT - _BOTTOM + 17, text_anchor="middle"))
    for (xs, ys), colour in zip(lines, colours or cycle(COLOURS), strict=False):
        points = list(zip(across(xs), down(ys), strict=True))
        path = " ".join(f"{a},{b}" for a, b in points)
        shapes.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=1.5))
        if len(points) <= _MOST_MARKERS:
            shapes += [tag("circle", cx=a, cy=b, r=2.5, fill=colour) for a, b in points]
    return tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img", aria_label=title)


def _binned(x: Sequence[float], y: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    starts = np.arange(0, len(x), -(-len(x) // _MOST_POINTS))
    xs, ys = (np.add.reduceat(np.array(values, float), starts) / np.diff([*starts, len(x)]) for values in (x, y))
    return xs, ys


def _ticks(low: float, high: float, least_step: float) -> np.ndarray:
    """Two or more round values that span `low` to `high`."""
    rough = max((high - low) / 5, least_step) or abs(high) / 10 or 1
    power = 10 ** np.floor(np.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = np.floor(low / step)
    return np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step
