"""The report's tables: rows of plain values for CSV, and their Markdown."""

import csv
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.report import _runs
from cleanrl_utils.report._runs import Experiment
from cleanrl_utils.scores import stats

Row = dict[str, Any]
_Table = tuple[list[str], list[list[str]]]  # the header and the body
AGGREGATES = _runs.AGGREGATES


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
                | {
                    "eval_epsilon": run.flags.get("eval_epsilon"),
                    "code": run.code,
                }
            )
    return rows


def by_game(rows: list[Row], experiment: str, column: str) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        if row["experiment"] == experiment and row[column] is not None:
            values[row["game"]].append(row[column])
    return dict(values)


def _estimate(value: float, interval: Any) -> Row:
    low, high = (None, None) if interval is None else map(float, interval)
    return {"value": float(value), "low": low, "high": high}


def aggregate_rows(rows: list[Row], names: list[str]) -> list[Row]:
    found = []
    for name in names:
        if games := list(by_game(rows, name, "normalized").values()):
            for kind, aggregate in AGGREGATES.items():
                estimate = _estimate(aggregate(games), stats.interval(games, aggregate))
                counts = {"games": len(games), "runs": sum(map(len, games))}
                found.append({"experiment": name, "aggregate": kind, **estimate, **counts})
    return found


def _improvement_rows(rows: list[Row], names: list[str], score: str) -> list[Row]:
    """Each experiment over each earlier one, on the games that both have played. It needs no reference scores."""
    found, scores = [], {name: by_game(rows, name, score) for name in names}
    for rival, name in itertools.combinations(names, 2):
        if games := [game for game in scores[name] if game in scores[rival]]:
            estimate = stats._improvement(*([scores[one][game] for game in games] for one in (name, rival)))
            found.append({"experiment": name, "over": rival, **_estimate(*estimate), "games": len(games)})
    return found


def _curve_rows(curve: _runs.Curve, x_name: str, **labels: object) -> list[Row]:
    bands = [None] * len(curve.x) if curve.band is None else np.transpose(curve.band)
    return [
        {**labels, x_name: float(x), **_estimate(y, band)} for x, y, band in zip(curve.x, curve.y, bands, strict=True)
    ]


def _spread(values: list[float]) -> str:
    deviation = f" ± {np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
    return f"{np.mean(values):.2f}{deviation} (n={len(values)})" if values else ""


def _bracketed(row: Row) -> str:
    return f"{row['value']:.3f}" + ("" if row["low"] is None else f" ({row['low']:.3f} to {row['high']:.3f})")


def _score_cells(rows: list[Row], names: list[str], column: str) -> _Table:
    columns = {name: games for name in names if (games := by_game(rows, name, column))}
    played = sorted({game for values in columns.values() for game in values})
    return ["Game", *columns], [[game, *(_spread(one.get(game, [])) for one in columns.values())] for game in played]


def _aggregate_cells(aggregates: list[Row]) -> _Table:
    body: dict[str, list[str]] = {}
    for row in aggregates:
        cells = body.setdefault(row["experiment"], [row["experiment"], str(row["games"]), str(row["runs"])])
        cells.append(_bracketed(row))
    return ["Experiment", "Games", "Runs", *AGGREGATES], list(body.values())


def write_csv(path: Path, rows: list[Row]) -> None:
    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([list(rows[0]), *([inert(value) for value in row.values()] for row in rows)])
