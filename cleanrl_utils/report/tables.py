"""The report's tables: rows of plain values for CSV, and their Markdown."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.report.study import Experiment
from cleanrl_utils.scores import stats
from cleanrl_utils.system import markdown

Row = dict[str, Any]
AGGREGATES = {"Mean": stats.mean, "Median": stats.median, "IQM": stats.iqm}


def run_rows(experiments: list[Experiment], score: str, last_steps: int | None) -> list[Row]:
    """A row per run. `score` says which of training, evaluation and held_out is normalised."""
    rows = []
    for experiment in experiments:
        for run in experiment.runs:
            seen, unseen = run.evaluation_score(), run.evaluation_score(held_out=True)
            scores = {"training": run.training_score(last_steps), "evaluation": seen, "held_out": unseen}
            chosen = scores[score]
            rows.append(
                {"experiment": experiment.name, "game": run.game, "seed": run.flags["seed"], **scores}
                | {"gap": None if seen is None or unseen is None else seen - unseen}
                | {"normalized": None if chosen is None else run.normalize(chosen)}
                | {"steps": run.summary["global_step"], "wall_time": run.summary["wall_time"], "run_dir": str(run.path)}
            )
    return rows


def by_game(rows: list[Row], experiment: str, column: str) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        if row["experiment"] == experiment and row[column] is not None:
            values[row["game"]].append(row[column])
    return dict(values)


def aggregate_rows(rows: list[Row], names: list[str]) -> list[Row]:
    found = []
    for name in names:
        if games := list(by_game(rows, name, "normalized").values()):
            for kind, aggregate in AGGREGATES.items():
                low, high = stats.interval(games, aggregate) or (None, None)
                counts = {"games": len(games), "runs": sum(map(len, games))}
                estimate = {"value": float(aggregate(games)), "low": low, "high": high}
                found.append({"experiment": name, "aggregate": kind, **estimate, **counts})
    return found


def score_table(rows: list[Row], names: list[str], column: str) -> str | None:
    """Games down, experiments across: the mean over seeds, their sample standard deviation and their number."""

    def cell(values: list[float]) -> str:
        deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
        return f"{np.mean(values):.2f}{deviation} (n={len(values)})" if values else ""

    columns = {name: games for name in names if (games := by_game(rows, name, column))}
    played = sorted({game for values in columns.values() for game in values})
    body = [[game, *(cell(values.get(game, [])) for values in columns.values())] for game in played]
    return markdown.table(["Game", *columns], body) if body else None


def aggregate_table(aggregates: list[Row]) -> str:
    body: dict[str, list[object]] = {}
    for row in aggregates:
        interval = "" if row["low"] is None else f" ({row['low']:.3f} to {row['high']:.3f})"
        cells = body.setdefault(row["experiment"], [row["experiment"], row["games"], row["runs"]])
        cells.append(f"{row['value']:.3f}{interval}")
    return markdown.table(["Experiment", "Games", "Runs", *AGGREGATES], body.values())


def write_csv(path: Path, rows: list[Row]) -> None:
    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *([inert(value) for value in row.values()] for row in rows)])
