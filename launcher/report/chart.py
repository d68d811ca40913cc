"""A line chart as inline SVG."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from graphshard.launcher.report.html import Html, tag

_WIDTH = 480
_HEIGHT = 230
# The margins around the plot
_LEFT = 58
_RIGHT = 16
_TOP = 30
_BOTTOM = 40

_MOST_POINTS = 400
_MOST_MARKERS = 40
COLOURS = ("#2a6fb0", "#d95f02", "#1b9e77", "#b03a8f", "#7570b3", "#a6761d", "#d62728", "#555555")
Series = tuple[Sequence[float], Sequence[float]]  # x and y


def line_chart(title: str, x_name: str, *series: Series, colours: Sequence[str] = (), least_x_step: float = 1) -> Html:
    """An SVG chart with a line for each series. A long one is averaged in bins. By default x are whole numbers."""
    lines = [_binned(x, y) for x, y in series]
    x_ticks = _ticks(np.concatenate([x for x, _ in series]), least_step=least_x_step)
    y_ticks = _ticks(np.concatenate([y for _, y in lines]), least_step=0)

    def x_pixels(values: np.ndarray) -> np.ndarray:
        return np.interp(values, x_ticks[[0, -1]], [_LEFT, _WIDTH - _RIGHT]).round(1)

    def y_pixels(values: np.ndarray) -> np.ndarray:
        return np.interp(values, y_ticks[[0, -1]], [_HEIGHT - _BOTTOM, _TOP]).round(1)

    shapes = [
        tag("text", title, x=_LEFT, y=16, font_weight="bold"),
        tag("text", x_name, x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"),
    ]
    for value, at in zip(y_ticks, y_pixels(y_ticks), strict=True):
        shapes.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=at, y2=at, stroke="#e3e7ec"))
        shapes.append(tag("text", f"{value:.6g}", x=_LEFT - 6, y=at + 4, text_anchor="end"))
    for value, at in zip(x_ticks, x_pixels(x_ticks), strict=True):
        shapes.append(tag("text", f"{value:,.12g}", x=at, y=_HEIGHT - _BOTTOM + 17, text_anchor="middle"))
    for (xs, ys), colour in zip(lines, colours or cycle(COLOURS), strict=False):
        points = list(zip(x_pixels(xs), y_pixels(ys), strict=True))
        path = " ".join(f"{x},{y}" for x, y in points)
        shapes.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=1.5))
        if len(points) <= _MOST_MARKERS:
            shapes += [tag("circle", cx=x, cy=y, r=2.5, fill=colour) for x, y in points]
    return tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img", aria_label=title)


def _binned(x: Sequence[float], y: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The means of runs of consecutive points, so that at most `_MOST_POINTS` remain."""
    starts = np.arange(0, len(x), math.ceil(len(x) / _MOST_POINTS))
    sizes = np.diff([*starts, len(x)])
    x_sums = np.add.reduceat(np.array(x, float), starts)
    y_sums = np.add.reduceat(np.array(y, float), starts)
    return x_sums / sizes, y_sums / sizes


def _ticks(values: np.ndarray, least_step: float) -> np.ndarray:
    """Two or more round numbers that span `values`."""
    low = values.min()
    high = values.max()
    rough = max((high - low) / 5, least_step) or abs(high) / 10 or 1
    power = 10 ** np.floor(np.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = np.floor(low / step)
    return np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step
