"""The report's figures, as PNG to read and PDF to publish."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from cleanrl_utils.report.study import Experiment, Result

BINS = 40
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def curve(runs: list[Result], by_time: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bin centres, and each run's mean return in each bin. Gaps are bridged; NaN is beyond a run's episodes."""
    end = min(run.summary["wall_time" if by_time else "global_step"] for run in runs)
    edges = np.linspace(0, end, BINS + 1)
    centres, rows = (edges[:-1] + edges[1:]) / 2, []
    for run in runs:
        x = run.seconds if by_time else run.steps
        counts, sums = np.histogram(x, edges)[0], np.histogram(x, edges, weights=run.returns)[0]
        if (seen := counts > 0).any():
            rows.append(np.interp(centres, centres[seen], sums[seen] / counts[seen], left=np.nan, right=np.nan))
    return centres, np.array(rows).reshape(-1, BINS)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path.with_suffix(".png"), dpi=130)
    figure.savefig(path.with_suffix(".pdf"))


def curves(experiments: list[Experiment], by_time: bool, path: Path) -> None:
    """A panel per game: the mean over seeds, in a band from the lowest seed to the highest."""
    games = list(dict.fromkeys(game for experiment in experiments for game in experiment.games))
    columns = min(len(games), max(3, math.ceil(math.sqrt(len(games)))))
    rows = math.ceil(len(games) / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure((max(6, 3.6 * columns), 2.8 * rows + 0.22 * len(experiments)), layout="constrained")
        for panel, game in enumerate(games, 1):
            axes = figure.add_subplot(rows, columns, panel, title=game, ylabel="Training return")
            axes.set_xlabel("Minutes of training" if by_time else "Steps")
            axes.grid(alpha=0.25)
            if not by_time:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for i, experiment in enumerate(experiments):
                if game in experiment.games:
                    x, seeds = curve(experiment.games[game], by_time)
                    if len(seeds):
                        x = x / 60 if by_time else x
                        axes.plot(x, seeds.mean(0), color=f"C{i}", marker=".", markersize=2)
                        axes.fill_between(x, seeds.min(0), seeds.max(0), color=f"C{i}", alpha=0.2, linewidth=0)
        handles = [Line2D([], [], color=f"C{i}") for i in range(len(experiments))]
        figure.legend(handles, [e.name for e in experiments], loc="outside lower center", frameon=False)
        _save(figure, path)


def aggregates(rows: list[dict[str, Any]], names: list[str], path: Path) -> None:
    """A panel per aggregate: each experiment's value and interval. `names` fixes the colours."""
    shown = list(dict.fromkeys(row["experiment"] for row in rows))
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 1.2 + 0.35 * len(shown)), layout="constrained")
        kinds = list(dict.fromkeys(row["aggregate"] for row in rows))
        panels = dict(zip(kinds, figure.subplots(1, len(kinds), sharey=True), strict=True))
        for row in rows:
            axes, y, colour = (
                panels[row["aggregate"]],
                shown.index(row["experiment"]),
                f"C{names.index(row['experiment'])}",
            )
            if row["low"] is not None:
                axes.plot(
                    [row["low"], row["high"]], [y, y], color=colour, linewidth=8, alpha=0.35, solid_capstyle="butt"
                )
            axes.plot(row["value"], y, "o", color=colour)
            axes.set(title=row["aggregate"], xlabel="Normalised score", ylim=(len(shown) - 0.5, -0.5))
            axes.set_yticks(range(len(shown)), shown)
            axes.locator_params(axis="x", nbins=4)
        _save(figure, path)
