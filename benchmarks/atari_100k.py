"""Keeps our Atari-100k scores in docs/results/atari_100k.csv, and prints the manual's table of them.

A row is never replaced, so that no run is repeated for its score.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np

import rainbow_atari
from benchmarks import scripts
from cleanrl_utils import cli, config, scores
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.report import _baselines
from cleanrl_utils.report.tables import AGGREGATES, write_csv
from cleanrl_utils.storage import _layout
from cleanrl_utils.system import markdown

RESULTS = scripts.ROOT / "docs" / "results" / "atari_100k.csv"
Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    """Scores become numbers again, since `write_csv` quotes text that starts with a minus sign."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [row | {"score": float(row["score"])} for row in csv.DictReader(lines)]


def row_of(folder: Path) -> Row:
    saved, summary = _layout.read_config(folder), _layout.read_summary(folder) or {}
    flags, commit = {"grey_first": True} | saved["args"], saved["git_commit"]
    recipe = vars(cli.parse(rainbow_atari.Args, scripts.der_flags()))
    fixed = [*config.learning_flags(recipe, ["env_id", "seed"]), "eval_episodes", "eval_epsilon"]
    others = [config.flag(name) for name in fixed if flags.get(name) != recipe[name]]
    require(not others, f"{folder} departs from the recipe in {', '.join(others)}")
    require(saved["script"] == "rainbow_atari.py", f"{folder} was trained by {saved['script']}")
    require(summary.get("evaluation"), f"{folder} has no evaluation; it needs --save-model")
    game = atari_game(flags["env_id"])
    require(not game.sticky_actions, f"{folder} has sticky actions")
    require(commit and not commit.endswith("-dirty"), f"{folder} was not trained from a clean commit")
    score, minutes = round(summary["evaluation"]["mean_return"], 2), round(summary["wall_time"] / 60, 1)
    return dict(recipe="der", game=game.name, seed=str(flags["seed"]), score=score, minutes=minutes, commit=commit[:7])


def record(study: Path, path: Path) -> None:
    rows = {(row["game"], row["seed"]): row for row in read(path)}
    for summary in sorted(study.glob(f"*/{_layout.SUMMARY}")):
        row = row_of(summary.parent)
        rows.setdefault((row["game"], row["seed"]), row)
    require(rows, f"there is no finished run in {study}")
    path.parent.mkdir(exist_ok=True)
    write_csv(path, [rows[key] for key in sorted(rows)])
    path.write_text(path.read_text())  # with plain line ends


def table(rows: list[Row]) -> str:
    ours: dict[str, list[float]] = {}
    for row in rows:
        ours.setdefault(row["game"], []).append(row["score"])
    (source,) = (source for source in _baselines.sources() if source.is_evaluation)
    paper, dopamine = (
        {game: source.points(name, game.lower())[100_000] for game in ours} for name in ("DER's paper", "DER")
    )
    body = [
        [
            game,
            *(f"{np.mean(column[game]):,.1f}" for column in (ours, paper, dopamine)),
            "{:,.1f} to {:,.1f}".format(*np.percentile(dopamine[game], [5, 95])),
        ]
        for game in ours
    ]
    for kind, aggregate in AGGREGATES.items():
        normalized = (
            [[scores.normalized(score, game) for score in column[game]] for game in ours]
            for column in (ours, paper, dopamine)
        )
        body.append([f"{kind}, {len(ours)} games", *(f"{aggregate(column):.3f}" for column in normalized), ""])
    return markdown.table(["Game", "Ours", "The paper", "Dopamine", "Nine tenths of Dopamine runs"], body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path, help="add the finished runs of this OUT folder")
    if study := parser.parse_args().study:
        record(study, RESULTS)
    print(table(read(RESULTS)))


if __name__ == "__main__":
    cli.run(main)
