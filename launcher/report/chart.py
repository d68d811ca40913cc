"""A line chart as inline SVG."""

from collections.abc import Sequence

import numpy as np

from graphshard.launcher.report.html import Html, tag

_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 30, 40
_MOST_POINTS = 400
_MOST_MARKERS = 40


def line_chart(title: str, x_name: str, x: Sequence[float], y: Sequence[float]) -> Html:
    """An SVG chart over the whole numbers `x`. A long series is averaged in bins."""
    starts = np.arange(0, len(x), -(-len(x) // _MOST_POINTS))
    xs, ys = (np.add.reduceat(np.array(values, float), starts) / np.diff([*starts, len(x)]) for values in (x, y))
    x_ticks, y_ticks = _ticks(min(x), max(x), least_step=1), _ticks(ys.min(), ys.max(), least_step=0)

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
    points = list(zip(across(xs), down(ys), strict=True))
    path = " ".join(f"{a},{b}" for a, b in points)
    shapes.append(tag("polyline", points=path, fill="none", stroke="#2a6fb0", stroke_width=1.5))
    if len(points) <= _MOST_MARKERS:
        shapes += [tag("circle", cx=a, cy=b, r=2.5, fill="#2a6fb0") for a, b in points]
    return tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img", aria_label=title)


def _ticks(low: float, high: float, least_step: float) -> np.ndarray:
    """Two or more round values that span `low` to `high`."""
    rough = max((high - low) / 5, least_step) or abs(high) / 10 or 1
    power = 10 ** np.floor(np.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = np.floor(low / step)
    return np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step
