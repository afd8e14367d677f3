"""Figures at their size in print: styles that tell experiments apart, legends that fit, and panels of curves."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, MaxNLocator

from cleanrl_utils.report._runs import Curve

_POINTS = 7
LINE_HEIGHT = 1.25 * _POINTS / 72  # inches
STYLE: Any = {
    **{"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "savefig.bbox": None},
    **dict.fromkeys(["font.size", "axes.titlesize", "figure.labelsize"], _POINTS),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], _POINTS - 1),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"], 2),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width", "grid.linewidth"], 0.5),
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.titlepad": 3, "grid.alpha": 0.3},
    **{"lines.linewidth": 1, "lines.markersize": 3, "lines.markeredgewidth": 0.6},
}
_COLOURS = [*(f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan"))]
_COLOURS += ["navy", "gold", "darkmagenta", "darkslategray"]
_MARKERS = "os^vDP<>Xp*h"  # one fewer than the colours, so that no pair repeats before the 157th
Style = dict[str, Any]
HELD_OUT: Style = {"linestyle": (0, (3, 1.5)), "markerfacecolor": "white"}
UNFINISHED: Style = {"linestyle": (0, (1, 1)), "linewidth": 0.8, "marker": "x", "markevery": [-1], "markersize": 4}


class Line(NamedTuple):
    curve: Curve
    style: Style


def style_of(experiment: int) -> Style:
    return {"color": _COLOURS[experiment % len(_COLOURS)], "marker": _MARKERS[experiment % len(_MARKERS)]}


def published_style(agent: int) -> Style:
    grey = str(0.15 * (agent % 5))
    return style_of(agent) | {"color": grey, "linewidth": 0.5, "markevery": 1, "zorder": 1.9}


def inches(text: str) -> float:
    font = FontProperties(size=_POINTS)
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.split("\n")) / 72


def wrapped(text: str, width: float) -> str:
    text = " ".join(text.split())
    letters = len(text)
    while letters > 4 and inches(filled := textwrap.fill(text, letters)) > width:
        letters = min(letters - 1, math.ceil(letters * width / inches(filled)) + 1)
    return textwrap.fill(text, max(letters, 4))


@contextmanager
def measuring() -> Iterator[None]:
    """Inside, text has the size that it will have in a figure."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the report says so once
        yield


@contextmanager
def figure(path: Path, width: float, legend: Sequence[tuple[str, Style]] = ()) -> Iterator[Figure]:
    """Set the height that the panels need; that of the legend is added. It is then saved as PNG and PDF."""
    with measuring():
        sheet = Figure((width, 1), layout="constrained")
        sheet.get_layout_engine().set(w_pad=0.03, h_pad=0.03, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
        yield sheet
        if legend:
            _add_legend(sheet, legend)
        save(sheet, path)


def _add_legend(sheet: Figure, entries: Sequence[tuple[str, Style]]) -> None:
    width, beside = sheet.get_figwidth() - 0.15, 0.42  # a column's room for the line and the gap
    names = [wrapped(name, width - beside) for name, _ in entries]
    columns = max(1, min(len(names), int(width / (max(map(inches, names)) + beside))))
    handles = [Line2D([], [], **{key: style[key] for key in style.keys() - {"markevery"}}) for _, style in entries]
    legend = sheet.legend(
        handles,
        ["name"] * len(names),
        loc="outside upper center",
        ncols=columns,
        frameon=False,
        columnspacing=1,
        labelspacing=0.3,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # a name that began with an underscore would have been dropped
    below = sheet.get_figheight()
    sheet.set_figheight(below + legend.get_window_extent().height / sheet.dpi + 0.1)
    for text in sheet.texts:
        if text.get_rotation():  # the label of y belongs beside the panels
            text.set_y(below / 2 / sheet.get_figheight())


def save(sheet: Figure, path: Path) -> None:
    sheet.savefig(f"{path}.pdf", metadata={"CreationDate": None})
    sheet.set_layout_engine("none")  # laying out is most of the work, and is done
    sheet.savefig(f"{path}.png", dpi=200)


def draw(axes: Axes, lines: Sequence[Line], in_steps: bool, ticks: int) -> None:
    for number, (curve, style) in enumerate(lines):
        if points := len(curve.x):
            every = max(1, points // 3)  # staggered, so that the markers of close curves do not hide each other
            marks: Style = {"markevery": (number * every // len(lines), every), "markersize": 2 if ticks < 4 else 3}
            axes.plot(curve.x, curve.y, **marks | style)
            if curve.band is not None and points > 1:
                axes.fill_between(curve.x, *curve.band, color=style["color"], alpha=0.15, linewidth=0)
            elif curve.band is not None:
                axes.vlines(curve.x, *curve.band, color=style["color"], alpha=0.4)
    axes.grid(True)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(ticks + 1, steps=[1, 2, 5, 10]))
    if in_steps:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    low, high = axes.get_ylim()
    if high - low >= 2000 or 0 < max(-low, high) < 0.01:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def panels(sheet: Figure, lines: dict[str, list[Line]], x_label: str, y_label: str) -> None:
    """A panel for each title."""
    width, count = sheet.get_figwidth(), len(lines)
    most = int(width / 0.8 if count > 16 else width)
    columns = min(most, count if count <= 3 else math.ceil(math.sqrt(count)))
    rows, panel = math.ceil(count / columns), (width - 0.2) / columns
    height = min(2.1, max(0.72, 0.8 * panel))
    sheet.set_figheight(rows * height + 0.2)
    grid = sheet.add_gridspec(rows, columns)
    for place, (title, own) in zip(itertools.product(range(rows), range(columns)), lines.items(), strict=False):
        axes = sheet.add_subplot(grid[place])
        axes.set_title(wrapped(title.replace("_", " "), panel), fontsize=_POINTS - (count > 16))
        draw(axes, own, x_label == "Steps", ticks=max(2, min(6, int(panel * 2))))
        if not x_label.startswith("Normalised"):
            axes.set_xlim(left=0)
    sheet.supxlabel(x_label)
    sheet.supylabel(wrapped(y_label, rows * height))


def intervals(
    sheet: Figure, names: list[str], values: dict[str, list[tuple[Any, Any, Any]]], styles: list[Style], x_label: str
) -> list[Axes]:
    """A panel for each title, with a row of value, low and high for each name."""
    row = max(0.15, LINE_HEIGHT * max(name.count("\n") + 1.4 for name in names))
    sheet.set_figheight(0.55 + LINE_HEIGHT * x_label.count("\n") + row * len(names))
    found = list(sheet.subplots(1, len(values), sharey=True, squeeze=False)[0])
    for axes, (title, estimates) in zip(found, values.items(), strict=True):
        for y, ((value, low, high), style) in enumerate(zip(estimates, styles, strict=True)):
            if low is not None:
                axes.plot([low, high], [y, y], color=style["color"], linewidth=6, alpha=0.35, solid_capstyle="butt")
            axes.plot(value, y, markersize=4, **style)
        axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.tick_params("y", length=0, labelsize=_POINTS)
        axes.grid(True, axis="x")
        axes.xaxis.set_major_locator(MaxNLocator(max(2, int(sheet.get_figwidth() / len(values) * 1.7)), min_n_ticks=2))
    sheet.supxlabel(x_label)
    return found
