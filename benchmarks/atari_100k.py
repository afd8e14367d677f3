"""Keeps our Atari-100k scores in docs/results/atari_100k.csv, and makes the manual's table and figure of them.

A row is never replaced, so that no run is repeated for its score.
"""

import argparse
import csv
import sys
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import rainbow_atari
from benchmarks import scripts
from cleanrl_utils import cli, config, scores
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.report import baselines, figures
from cleanrl_utils.report.tables import write_csv
from cleanrl_utils.storage import layout
from cleanrl_utils.system import markdown

RESULTS = scripts.ROOT / "docs" / "results" / "atari_100k.csv"
FIGURE = scripts.ROOT / "docs" / "media" / "atari_100k.png"
OURS, PAPER, DOPAMINE = "Ours", "DER's paper", "Dopamine's DER"
NINE_TENTHS = [5, 95]  # percentiles
Row = dict[str, Any]
Scores = dict[str, list[float]]  # by game, one for each run


def read(path: Path) -> list[Row]:
    """Scores become numbers again, since `write_csv` quotes text that starts with a minus sign."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [row | {"score": float(row["score"])} for row in csv.DictReader(lines)]


def row_of(folder: Path) -> Row:
    saved, summary = layout.read_config(folder), layout.read_summary(folder) or {}
    flags, commit = {"grey_first": True} | saved["args"], saved["git_commit"]
    recipe = vars(cli.parse(rainbow_atari.Args, scripts.recipes()["der"][1:]))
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
    finished = [row_of(summary.parent) for summary in sorted(study.glob(f"*/{layout.SUMMARY}"))]
    require(finished, f"there is no finished run in {study}")
    for row in finished:
        kept = rows.setdefault((row["game"], row["seed"]), row)
        outcome = "added" if kept is row else f"not added; the record already has {kept['score']}"
        print(f"{row['game']}, seed {row['seed']}: {row['score']} {outcome}", file=sys.stderr)
    path.parent.mkdir(exist_ok=True)
    write_csv(path, [rows[key] for key in sorted(rows)])
    path.write_text(path.read_text())  # with plain line ends


def agents(rows: list[Row]) -> dict[str, Scores]:
    """Ours and the published DER, on the games that ours has played."""
    ours: Scores = {}
    for row in rows:
        ours.setdefault(row["game"], []).append(row["score"])
    (results,) = (source.results for source in baselines.sources() if source.name == "Atari-100k")
    returns = results.set_index(["agent", "game"]).returns
    published = {PAPER: PAPER, DOPAMINE: "DER"}
    return {OURS: ours} | {name: {game: returns[key, game.lower()] for game in ours} for name, key in published.items()}


def normalized(agent: Scores) -> list[np.ndarray]:
    return [np.array([scores.normalized(score, game) for score in runs]) for game, runs in agent.items()]


def games_table(found: dict[str, Scores]) -> str:
    names = [OURS, PAPER, DOPAMINE]
    body = [
        [
            game,
            *(f"{np.mean(found[name][game]):,.1f}" for name in names),
            "{:,.1f} to {:,.1f}".format(*np.percentile(found[DOPAMINE][game], NINE_TENTHS)),
        ]
        for game in found[OURS]
    ]
    return markdown.table(["Game", *names, "Dopamine's 5th to 95th percentile"], body)


def draw(found: dict[str, Scores], path: Path) -> None:
    ours, paper = ([runs.mean() for runs in normalized(found[name])] for name in (OURS, PAPER))
    low, high = np.transpose([np.percentile(runs, NINE_TENTHS) for runs in normalized(found[DOPAMINE])])
    places = np.argsort(np.argsort(paper))
    with matplotlib.rc_context(figures.STYLE):
        sheet = Figure((6.5, 2.6), layout="constrained")
        axes = sheet.subplots()
        axes.vlines(places, low, high, color="0.8", linewidth=6, label=f"{DOPAMINE}: nine tenths of its runs")
        axes.plot(places, paper, "_", color="black", markersize=8, markeredgewidth=1, label=PAPER)
        axes.plot(places, ours, "o", color="tab:blue", markersize=4, label=OURS)
        axes.set_xticks(places, list(found[OURS]), rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yscale("symlog", linthresh=0.1)  # linear up to a tenth, since scores can be negative
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylabel("Score: random is 0, human 1")
        axes.grid(axis="y")
        sheet.legend(frameon=False, reverse=True, loc="outside upper center", ncols=3)
        sheet.savefig(path, dpi=200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path, help="add the finished runs of this OUT folder")
    if study := parser.parse_args().study:
        record(study, RESULTS)
        draw(agents(read(RESULTS)), FIGURE)
    print(games_table(agents(read(RESULTS))))


if __name__ == "__main__":
    cli.run(main)
