"""The report's figures, as PNG to read and PDF to publish."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.report import _drawing, _runs, tables
from cleanrl_utils.report._baselines import Match
from cleanrl_utils.report._drawing import HELD_OUT, UNFINISHED, Line, Style
from cleanrl_utils.report._runs import WIDTH, Experiment, Result

BINS = _runs.BINS
STYLE = _drawing.STYLE


def curve(runs: list[Result], by_time: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bin centres, and each run's mean return in each bin. Gaps are bridged; NaN is beyond a run's episodes."""
    centres, rows = _runs.training(runs, by_time)
    return centres, rows[~np.isnan(rows).all(1)]


class _Panels:
    """Collects curves by panel, and a legend of just what was drawn."""

    def __init__(self, names: Sequence[str], x_name: str = "step") -> None:
        self._x_name = x_name
        self.lines: dict[str, list[Line]] = defaultdict(list)
        self._styles = {name: _drawing.style_of(number) for number, name in enumerate(names)}
        self._rows: list[tables.Row] = []
        self._keys: dict[str, Style] = {}

    def add(self, panel: str, name: str, curve: _runs.Curve | None, kind: Style | None = None, **labels: str) -> None:
        """`labels` are its columns in the figure's CSV. By default, they are the game and what kind of line it is."""
        if curve and len(curve.x):
            self.lines[panel].append(Line(curve, self._styles[name] | (kind or {})))
            labels = labels or {
                "game": panel,
                "split": "held_out" if kind is HELD_OUT else "unfinished" if kind else "training",
            }
            self._rows += tables._curve_rows(curve, self._x_name, experiment=name, **labels)
            if kind is HELD_OUT:
                self._keys["Training levels"] = {"color": "gray", "marker": "o"}
                self._keys["Held-out levels, in evaluation"] = {"color": "gray", "marker": "o"} | HELD_OUT
            elif kind is UNFINISHED:
                self._keys["Unfinished run"] = {"color": "gray"} | UNFINISHED

    def published(self, matches: Sequence[Match]) -> Iterator[tuple[Match, str, str, Style | None]]:
        """Each published curve that there may be, with its name and kind."""
        own = len(self._styles)
        for match in matches:
            for agent in () if match.source.is_evaluation else match.source.agents:  # curves are of training returns
                name = f"{agent} (published)"
                self._styles.setdefault(name, _drawing.published_style(len(self._styles) - own))
                yield from ((match, agent, name, kind) for kind in (None, HELD_OUT))

    def save(self, path: Path, width: float, x_label: str, y_label: str) -> None:
        """As PNG, PDF and, if there is any line, CSV."""
        drawn = {row["experiment"] for row in self._rows}
        legend = [(name, style) for name, style in self._styles.items() if name in drawn]
        if drawn:
            tables.write_csv(Path(f"{path}.csv"), self._rows)
        with _drawing.figure(path, width, [*legend, *self._keys.items()]) as sheet:
            _drawing.panels(sheet, dict(sorted(self.lines.items())), x_label, y_label)


def curves(
    experiments: list[Experiment],
    by_time: bool,
    path: Path,
    width: float = WIDTH,
    matches: Sequence[Match] = (),
    bins: int = BINS,
    band: str = "range",
) -> None:
    """A panel per game: the mean training return over seeds, in a band."""
    longest = max(run.summary["wall_time"] for one in experiments for run in (*one.runs, *one.unfinished))
    unit, seconds = ("Hours", 3600) if longest > 3 * 3600 else ("Minutes", 60) if longest > 180 else ("Seconds", 1)
    panels = _Panels([experiment.name for experiment in experiments], unit.lower() if by_time else "step")

    def add(name: str, runs: list[Result], kind: Style | None) -> None:
        x, rows = _runs.training(runs, by_time, bins)
        panels.lines.setdefault(runs[0].game, [])
        panels.add(runs[0].game, name, _runs.over_seeds(x / seconds if by_time else x, rows, band), kind)
        if (held_out := [run.held_out for run in runs if run.held_out]) and not by_time and runs[0].finished:
            panels.add(runs[0].game, name, _runs.over_seeds(*_runs.aligned(held_out), band), HELD_OUT)

    for experiment in experiments:
        for runs in experiment.games.values():
            add(experiment.name, runs, None)
        for run in experiment.unfinished:
            add(experiment.name, [run], UNFINISHED)
    for match, agent, name, kind in panels.published(matches):
        for game in match.games:
            panels.add(game, name, match.curve(agent, game, kind is HELD_OUT), kind)
    panels.save(path, width, f"{unit} of training" if by_time else "Steps", "Training return")


def _metric(experiments: list[Experiment], tag: str, path: Path, width: float, band: str) -> bool:
    """As `curves`, for a logged tag. False if there is nothing to draw."""
    panels = _Panels([experiment.name for experiment in experiments])
    for experiment in experiments:
        groups = [*experiment.games.values(), *([run] for run in experiment.unfinished)]
        for runs in groups:
            if series := [run.metrics[tag] for run in runs if tag in run.metrics]:
                kind = None if runs[0].finished else UNFINISHED
                panels.add(runs[0].game, experiment.name, _runs.over_seeds(*_runs.aligned(series), band), kind)
    if panels.lines:
        panels.save(path, width, "Steps", tag)
    return bool(panels.lines)


def _intervals(
    values: dict[str, dict[str, dict[str, Any]]], names: list[str], path: Path, width: float, x_label: str, mark: bool
) -> None:
    """`values` has a row of value, low and high by panel and name. Names too long for the axis go to a legend."""
    shown = list(next(iter(values.values())))
    styles = [_drawing.style_of(names.index(name)) for name in shown]
    with _drawing.measuring():
        labels = [_drawing.wrapped(name, width - 0.4 - max(0.8 * len(values), width / 2)) for name in shown]
        x_label = _drawing.wrapped(x_label, width - 0.2)
    legend = []
    if any(
        label.count("\n") > 1 or set(label.split()) != set(name.split())
        for label, name in zip(labels, shown, strict=True)
    ):
        labels = [str(names.index(name) + 1) for name in shown]
        legend = [(f"{label}: {name}", style) for label, name, style in zip(labels, shown, styles, strict=True)]
    estimates = {
        title: [(row["value"], row["low"], row["high"]) for row in rows.values()] for title, rows in values.items()
    }
    with _drawing.figure(path, width, legend) as sheet:
        for axes in _drawing.intervals(sheet, labels, estimates, styles, x_label):
            if mark:
                axes.axvline(0.5, color="gray", linewidth=0.7, linestyle="--")
                axes.set(xlim=(-0.03, 1.03), xticks=[0, 0.25, 0.5, 0.75, 1])


def aggregates(
    rows: list[dict[str, Any]], names: list[str], path: Path, width: float = WIDTH, label: str = "Normalised score"
) -> None:
    """A panel per aggregate: each experiment's value and interval. `names` fixes the colours."""
    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in rows:
        values[row["aggregate"]][row["experiment"]] = row
    _intervals(values, names, path, width, label, mark=False)


def _improvement(rows: list[dict[str, Any]], names: list[str], path: Path, width: float, score: str) -> None:
    """`rows` compare each experiment with the first that has played its games."""
    rivals, values = {row["over"] for row in rows}, {"": {row["experiment"]: row for row in rows}}
    rival = rows[0]["over"] if len(rivals) == 1 else "the first experiment on the same games"
    _intervals(values, names, path, width, f"Probability of a higher {score} than {rival}", mark=True)
