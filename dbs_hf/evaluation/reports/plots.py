"""Line plots in which each method has a fixed style, and coinciding lines stay visible."""

import colorsys
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from dbs_hf.evaluation.reports.table import PlotPoint

_MARKERS, _LINE_STYLES = "osD^vPX", ("-", "--", "-.", ":")


def draw_line_plot(points: Sequence[PlotPoint], methods: Sequence[str], x_label: str, title: str) -> Figure:
    """Draw scores above, and differences from the baseline below. A method's index in `methods` sets its style."""
    panels = list(dict.fromkeys(point.panel for point in points))
    plotted = [method for method in methods if any(point.method == method for point in points)]
    ticks = sorted({point.x for point in points})  # drawn evenly spaced, since most grids are geometric
    figure = Figure(figsize=(max(4.2, 0.45 * len(plotted)) * len(panels) + 1.8, 6.4), layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots(2, len(panels), sharex=True, squeeze=False)
    for (upper, lower), panel in zip(axes.T, panels, strict=True):
        lower.axhline(0, color="black", linewidth=0.6)
        for index, method in enumerate(plotted):
            line = {ticks.index(x): row for name, x, key, row in points if (name, key) == (method, panel)}
            xs, style = sorted(line), _get_style(methods.index(method))
            values, gains, lows, highs = ([line[x][key] for x in xs] for key in ("value", "difference", "low", "high"))
            scale = 1 - (index + 1) / len(plotted)  # each line is thinner than those drawn under it
            sizes = {"linewidth": 1 + 2.5 * scale, "markersize": 4 + 8 * scale}
            upper.plot(xs, values, label=method, fillstyle="none", **sizes, **style)
            offset_xs = [x + (index - (len(plotted) - 1) / 2) * min(0.12, 0.7 / len(plotted)) for x in xs]
            lower.vlines(offset_xs, lows, highs, color=style["color"])
            lower.plot(offset_xs, gains, markersize=5, **style | {"linestyle": ""})
        upper.set(ylabel=panel)
        lower.set(xlabel=x_label, ylabel="minus beam search, 95% interval")
        lower.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
        upper.grid(alpha=0.3)
    figure.legend(*upper.get_legend_handles_labels(), loc="outside right center", handlelength=4)
    return figure


def _get_style(index: int) -> dict[str, Any]:
    """Use tab10, then dark colors whose hues are a golden angle apart and therefore never repeat."""
    color = colormaps["tab10"](index) if index < 10 else colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.9, 0.45)
    marker, line_style = _MARKERS[index % len(_MARKERS)], _LINE_STYLES[index % len(_LINE_STYLES)]
    return {"color": color, "marker": marker, "linestyle": line_style}
