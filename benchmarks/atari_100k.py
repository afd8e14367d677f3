"""Keeps our Atari-100k scores in docs/results/atari_100k.csv, and makes the manual's tables and figure of them.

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

from benchmarks import arithmetic, scripts
from cleanrl_utils import cli, config, scores
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.report import baselines, figures
from cleanrl_utils.report.tables import write_csv
from cleanrl_utils.scores import stats
from cleanrl_utils.storage import layout
from cleanrl_utils.system import markdown

RESULTS = scripts.ROOT / "docs" / "results" / "atari_100k.csv"
FIGURE = scripts.ROOT / "docs" / "media" / "atari_100k.png"
GAMES = [atari_game(env_id).name for env_id in scores.SUITES["atari-100k"]]
TUNING_GAMES = ["Assault", "Boxing", "Breakout", "Pong", "Qbert"]
OURS = {"bbf-laptop": "Our laptop BBF", "der": "Our DER"}  # by recipe
LAPTOP = OURS["bbf-laptop"]
PUBLISHED = {"DER": "DER", "DrQ(eps)": "DrQ(ε)", "SPR": "SPR", "BBF": "BBF"}
# Our scripts with each agent's layers, batches and updates, for counting its arithmetic.
SIZES = {
    LAPTOP: "bbf_atari.py --preset laptop",
    "DER": "rainbow_atari.py --train-frequency 1",
    "DrQ(ε)": "rainbow_atari.py --train-frequency 1 --no-noisy --no-distributional",
    "SPR": "bbf_atari.py --network nature --width 1 --hidden-size 512",
    "BBF": "bbf_atari.py",
}
Row = dict[str, Any]
Scores = dict[str, list[float]]  # by game, one for each run


def read(path: Path) -> list[Row]:
    """Scores become numbers again, since `write_csv` quotes text that starts with a minus sign."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [row | {"score": float(row["score"])} for row in csv.DictReader(lines)]


def row_of(folder: Path) -> Row:
    saved, summary = layout.read_config(folder), layout.read_summary(folder) or {}
    flags, commit = {"grey_first": True} | saved["args"], saved["git_commit"]
    require(flags["exp_name"] in OURS, f"{folder} is not of the recipes {', '.join(OURS)}")
    script, *words = scripts.recipes()[flags["exp_name"]]
    require(saved["script"] == script, f"{folder} was trained by {saved['script']}")
    recipe = vars(cli.parse(scripts.load(Path(script).stem).Args, words))
    fixed = [*config.learning_flags(recipe, ["env_id", "seed"]), "eval_episodes", "eval_epsilon"]
    others = [config.flag(name) for name in fixed if flags.get(name) != recipe[name]]
    require(not others, f"{folder} departs from the recipe in {', '.join(others)}")
    require(summary.get("evaluation"), f"{folder} has no evaluation; it needs --save-model")
    game = atari_game(flags["env_id"])
    require(not game.sticky_actions, f"{folder} has sticky actions")
    require(commit and not commit.endswith("-dirty"), f"{folder} was not trained from a clean commit")
    run = dict(recipe=flags["exp_name"], game=game.name, seed=str(flags["seed"]))
    score, minutes = round(summary["evaluation"]["mean_return"], 2), round(summary["wall_time"] / 60, 1)
    return run | dict(score=score, minutes=minutes, device=saved["device"].split()[0], commit=commit[:7])


def record(study: Path, path: Path) -> None:
    rows = {(row["recipe"], row["game"], row["seed"]): row for row in read(path)}
    finished = [row_of(summary.parent) for summary in sorted(study.glob(f"*/{layout.SUMMARY}"))]
    require(finished, f"there is no finished run in {study}")
    for row in finished:
        commits = sorted({one["commit"] for one in rows.values() if one["recipe"] == row["recipe"]})
        require(
            not commits or row["commit"] in commits,
            f"the record of {row['recipe']} is from {', '.join(commits)}; train from that commit, or remove its rows",
        )
        kept = rows.setdefault((row["recipe"], row["game"], row["seed"]), row)
        outcome = "added" if kept is row else f"not added; the record already has {kept['score']}"
        print(f"{row['game']}, seed {row['seed']}: {row['score']} {outcome}", file=sys.stderr)
    path.parent.mkdir(exist_ok=True)
    write_csv(path, [rows[key] for key in sorted(rows)])
    path.write_text(path.read_text())  # with plain line ends


def agents(rows: list[Row]) -> dict[str, Scores]:
    """Ours on the games that they have played, and the published agents on all."""
    found: dict[str, Scores] = {}
    for row in rows:
        found.setdefault(OURS[row["recipe"]], {}).setdefault(row["game"], []).append(row["score"])
    (results,) = (source.results for source in baselines.sources() if source.name == "Atari-100k")
    returns = results.set_index(["agent", "game"]).returns
    return found | {name: {game: returns[key, game.lower()] for game in GAMES} for key, name in PUBLISHED.items()}


def complete(found: dict[str, Scores]) -> dict[str, Scores]:
    """A part of the suite has no aggregate."""
    return {name: agent for name, agent in found.items() if agent.keys() >= set(GAMES)}


def normalized(agent: Scores, games: list[str]) -> list[np.ndarray]:
    return [np.array([scores.normalized(score, game) for score in agent[game]]) for game in games]


def one_seed_range(agent: Scores) -> np.ndarray | None:
    """The 5th and 95th percentile of the IQM, when one run is drawn for each game. None if it has only one."""
    games, rng = normalized(agent, GAMES), np.random.default_rng(0)
    draws = [rng.choice(runs, (10_000, 1)) for runs in games]
    return np.percentile(stats.iqm(draws), [5, 95]) if min(map(len, games)) > 1 else None


def aggregates_table(found: dict[str, Scores]) -> str:
    untuned, body = [game for game in GAMES if game not in TUNING_GAMES], []
    for name, agent in complete(found).items():
        games, spread = normalized(agent, GAMES), one_seed_range(agent)
        values = stats.iqm(games), stats.iqm(normalized(agent, untuned)), stats.median(games), stats.mean(games)
        one_seed = "" if spread is None else "{:.2f} to {:.2f}".format(*spread)
        body.append([name, str(min(map(len, games))), *(f"{value:.3f}" for value in values), one_seed])
    header = ["Agent", "Runs", "IQM", f"IQM of the {len(untuned)} untuned games", "Median", "Mean", "IQM of one seed"]
    return markdown.table(header, body)


def games_table(found: dict[str, Scores]) -> str:
    played = [game for game in GAMES if any(game in found.get(name, ()) for name in OURS.values())]
    body = [[game, *(f"{np.mean(one[game]):,.1f}" if game in one else "" for one in found.values())] for game in played]
    return markdown.table(["Game", *found], body)


def draw(found: dict[str, Scores], petaflops: dict[str, float], path: Path) -> None:
    with matplotlib.rc_context(figures.STYLE):
        sheet = Figure((4.5, 2.6), layout="constrained")
        axes = sheet.subplots()
        for name, agent in complete(found).items():
            place = petaflops[name], stats.iqm(normalized(agent, GAMES))
            if (spread := one_seed_range(agent)) is not None:
                axes.vlines(place[0], *spread, color="0.8", linewidth=4)
            axes.plot(*place, "o", color="tab:blue" if name in OURS.values() else "black", markersize=4)
            axes.annotate(name, place, (6, 0), textcoords="offset points", va="center")
        axes.set(xscale="log", xlabel="Arithmetic to train on one game, in PFLOP", ylabel="IQM: random is 0, human 1")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.1)
        axes.set_ylim(bottom=0)
        sheet.savefig(path, dpi=200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path, help="add the finished runs of this OUT folder")
    parser.add_argument("--draw", action="store_true", help="draw the figure, which takes a few minutes")
    args = parser.parse_args()
    if args.study:
        record(args.study, RESULTS)
    found = agents(read(RESULTS))
    if args.draw:
        draw(found, {name: 100_000 * arithmetic.per_step(SIZES[name]) / 1e15 for name in complete(found)}, FIGURE)
    print(aggregates_table(found), games_table(found), sep="\n\n")


if __name__ == "__main__":
    cli.run(main)
