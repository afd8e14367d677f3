"""Draws tables of estimates as figures at their size in print, in PNG to read and PDF to publish.

Every table has the columns `experiment`, `value`, `low` and `high`. The last two are NaN where there is no interval.
"""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

Style = dict[str, Any]
STYLE: Any = (
    sns.axes_style("whitegrid")
    | sns.plotting_context("paper", font_scale=0.73)  # 7 points, and 6.4 at the ticks
    | {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "savefig.bbox": None}
    | {"font.family": "DejaVu Sans", "figure.labelsize": 7, "axes.titlepad": 3}
    | {"xtick.major.pad": -2, "ytick.major.pad": -2, "axes.linewidth": 0.5, "grid.linewidth": 0.4}
    | {"lines.linewidth": 1, "lines.markersize": 2.5, "lines.markeredgewidth": 0.6}
)
LETTER, LINE = 0.062, 0.125  # the usual width and height of text, in inches
COLOURS = sns.color_palette("tab10") + sns.color_palette("dark", 3)
MARKERS = "os^vDP<>Xp*h"  # one fewer than the colours, so that no pair repeats before the 157th
SPLITS: dict[str, tuple[str, Style]] = {  # lines that are not solid, and what the legend calls them
    "held_out": ("Held-out levels, in evaluation", {"linestyle": (0, (3, 1.5)), "markerfacecolor": "white"}),
    "evaluation": ("Evaluation return", {"linestyle": (0, (3, 1.5))}),
    "unfinished": ("Unfinished run", {"linestyle": ":", "marker": "x", "markevery": [-1], "markersize": 4}),
}


def style(number: int, is_published: bool = False) -> Style:
    """The colour and marker of an experiment in every figure."""
    marker = MARKERS[number % len(MARKERS)]
    if is_published:
        return {"color": str(0.15 * (number % 5)), "marker": marker, "linewidth": 0.5, "markevery": 1}
    return {"color": COLOURS[number % len(COLOURS)], "marker": marker}


def wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches / LETTER))


@contextlib.contextmanager
def new_figure(path: Path, width: float, height: float, x_label: str) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the report says so once
        figure = Figure((width, height), layout="constrained")
        figure.supxlabel(wrap(x_label, width))
        yield figure
        save(figure, path)


def save(figure: Figure, path: Path) -> None:
    figure.savefig(f"{path}.pdf", metadata={"CreationDate": None})
    figure.set_layout_engine("none")  # the layout is most of the work, and is done
    figure.savefig(f"{path}.png", dpi=200)


def curves(table: pd.DataFrame, path: Path, width: float, looks: dict[str, Style], x_label: str, y_label: str) -> None:
    """A panel for each `panel` of the table, with a line along `x` for each `line`."""
    panels = table.groupby("panel")
    columns = min(int(width / 0.9), len(panels) if len(panels) <= 3 else math.ceil(len(panels) ** 0.5))
    rows, panel_width = math.ceil(len(panels) / columns), width / columns
    height = rows * min(2.1, 0.85 * panel_width) + 0.2
    with new_figure(path, width, height, x_label) as figure:
        grid = figure.add_gridspec(rows, columns)
        for place, (title, panel) in enumerate(panels):
            axes = figure.add_subplot(grid[place], title=wrap(title, max(panel_width, 1.1)))
            for number, (_, line) in enumerate(panel.groupby("line")):
                first = line.iloc[0]
                style = looks[first.experiment] | SPLITS.get(first.get("split"), ("", {}))[1]
                every = max(1, len(line) // 3)  # staggered, so that the markers of close lines do not hide each other
                style.setdefault("markevery", (number % every, every))
                axes.plot(line.x.values, line.value.values, **style)
                band = axes.fill_between if len(line) > 1 else axes.vlines
                band(line.x.values, line.low.values, line.high.values, color=style["color"], alpha=0.15)
            axes.set_xlim(left=min(0, panel.x.min()))
            axes.locator_params(nbins=min(6, int(2 * panel_width) + 1))
            for axis in (axes.xaxis, axes.yaxis):
                if max(map(abs, axis.get_view_interval())) >= 2000:
                    axis.set_major_formatter(EngFormatter(sep=""))

        entries = {name: style for name, style in looks.items() if name in table.experiment.values}
        for split, (name, style) in SPLITS.items():
            if split in set(table.get("split", ())):
                entries[name] = {"color": "gray", "marker": "o"} | style
        add_legend(figure, entries)
        figure.supylabel(wrap(y_label, height), y=height / 2 / figure.get_figheight())


def add_legend(figure: Figure, entries: dict[str, Style]) -> None:
    """Above the panels. The figure grows by its height."""
    width = figure.get_figwidth()
    names = [wrap(f" {name}", width - 0.6) for name in entries]  # Matplotlib would skip a name that starts with _
    columns = max(1, int(width / (LETTER * max(map(len, names)) + 0.35)))
    handles = [Line2D([], [], **style) for style in entries.values()]
    for handle in handles:
        handle.set_markevery(None)
    legend = figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False, columnspacing=1)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi + 0.1)


def intervals(
    table: pd.DataFrame, path: Path, width: float, looks: dict[str, Style], x_label: str, is_probability: bool = False
) -> None:
    """A panel for each `aggregate` of the table, with a row for each experiment."""
    names = [wrap(name, 0.35 * width) for name in table.experiment.unique()]
    row_height = LINE * max(name.count("\n") + 1.4 for name in names)
    panels = table.groupby("aggregate", sort=False)
    with new_figure(path, width, 0.65 + row_height * len(names), x_label) as figure:
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)
        for axes, (title, panel) in zip(grid.flat, panels, strict=True):
            for y, row in enumerate(panel.itertuples()):
                axes.hlines(y, row.low, row.high, color=looks[row.experiment]["color"], linewidth=6, alpha=0.35)
                axes.plot(row.value, y, markersize=4, **looks[row.experiment])
            axes.set(title=title, ylim=(len(names) - 0.5, -0.5), yticks=range(len(names)), yticklabels=names)
            axes.locator_params("x", nbins=max(2, int(1.3 * width / len(panels))))
            if is_probability:
                axes.axvline(0.5, color="gray", linewidth=0.7, linestyle="--")
                axes.set(xlim=(-0.03, 1.03), xticks=[0, 0.25, 0.5, 0.75, 1])
