"""`--baselines`: finds published results with the protocol and the number of steps of each experiment.

`scores/published.toml` has their credits and protocols, and `scores/published.csv` their returns.
"""

import functools
import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from cleanrl_utils import config, scores
from cleanrl_utils.envs import ids
from cleanrl_utils.report import tables

TOLERANCE = 0.02  # of the steps, since runs are rounded to whole rollouts


@dataclass(eq=False)
class Source:
    results: pd.DataFrame  # agent, split, game, steps, returns (one for each run, or only their mean) and spread
    suite: str
    name: str
    credit: str
    protocol: dict[str, Any]
    is_evaluation: bool = False  # its returns are of evaluations, and not of training


@dataclass
class Match:
    source: Source
    steps: int
    runs: pd.DataFrame  # the user's
    published: pd.DataFrame  # a row for each published run and step up to `steps`, on the user's games


@functools.cache
def sources() -> list[Source]:
    folder = Path(scores.__file__).parent
    results = pd.read_csv(folder / "published.csv", converters={"returns": lambda text: [*map(float, text.split())]})
    described = tomllib.loads((folder / "published.toml").read_text())
    return [Source(results[results.source == key], **facts) for key, facts in described.items()]


def window(suite: str, steps: int) -> int:
    """How many steps a published training score covers, for a run of about `steps`."""
    return 250_000 if suite == "Atari" else min(max(round(steps, -6) // 10, 100_000), 1_000_000)


def match(runs: pd.DataFrame, notes: list[str]) -> list[Match]:
    """`notes` gains a line for each experiment that has no match, with the flags that would give one."""
    runs = runs.assign(published_game=runs.game.str.replace("_", ""))
    chosen: dict[tuple[Source, int], list[str]] = {}
    for name, own in runs.groupby("experiment", sort=False):
        options = [
            (source, int(steps))
            for source in sources()
            if own.published_game.isin(source.results.game).any()
            for steps in source.results.steps.unique()
        ]
        if not options:
            notes.append(f"No baseline: none is known for the environments of {name}")
            continue
        source, steps = min(options, key=functools.partial(distance, own.iloc[0]))
        if own.model.any():
            notes.append(f"No baseline: {name} began with --load-model, and published runs from scratch")
        elif flags := advice(own, source, steps):
            notes.append(f"No baseline: {name} would match {source.name}'s runs with {flags}")
        else:
            chosen.setdefault((source, steps), []).append(name)

    matches = []
    for (source, steps), names in chosen.items():
        own = runs[runs.experiment.isin(names)]
        games = own[["published_game", "game", "suite", "minimum", "maximum"]].drop_duplicates()
        published = source.results[source.results.steps <= steps].rename(columns={"game": "published_game"})
        published = published.merge(games).explode("returns")
        published = published.assign(experiment=published.agent + " (published)", value=published.returns.astype(float))
        if absent := sorted(set(own.game) - set(published.game)):
            notes.append(f"No baseline: {source.name} has no figures for {', '.join(absent)}")
        matches.append(Match(source, steps, own, published))
    return matches


def distance(run: pd.Series, option: tuple[Source, int]) -> tuple[bool, bool, float]:
    """The kind of protocol matters most, and then the steps."""
    source, steps = option
    return (
        bool(source.protocol.get("num_levels")) != bool(run.protocol.get("num_levels")),
        bool(run.protocol.get("sticky_actions")) and not source.protocol.get("sticky_actions"),
        abs(math.log(steps / max(1, run.steps))),
    )


def advice(runs: pd.DataFrame, source: Source, steps: int) -> str:
    """The flags that the runs would need in order to match, or nothing if they do."""
    flags = {
        name: value
        for name, value in source.protocol.items()
        if any((run.args | run.protocol).get(name) != value for run in runs.itertuples())
    }
    if flags.pop("sticky_actions", None):
        flags = {"env_id": f"ALE/{ids.AtariGame(runs.game.iloc[0], 0).name}-v5"} | flags
    if source.is_evaluation and runs.evaluation.isna().any():
        flags["save_model"] = True
    if ((runs.steps - steps).abs() <= TOLERANCE * steps).all():
        return config.command_line([], flags)
    return config.command_line([], flags | {"total_timesteps": steps}) + "; the run must end within 2% of those steps"


def curves(match: Match) -> list[pd.DataFrame]:
    """The mean published curve of each agent, game and split. A lone final evaluation does not belong among these."""
    if match.source.is_evaluation and match.source.results.steps.nunique() == 1:
        return []
    return [
        points.groupby("steps")[["value"]].mean().assign(experiment=name, game=game, split=split)
        for (name, game, split), points in match.published.groupby(["experiment", "game", "split"], sort=False)
    ]


def normalized_curves(match: Match, kind: str) -> list[pd.DataFrame]:
    """The aggregate curve of each agent and split, if it would cover exactly the games of every experiment."""
    runs, published = match.runs.dropna(subset="minimum"), match.published.dropna(subset="minimum")
    if match.source.is_evaluation or (runs.groupby("experiment").game.nunique() != published.game.nunique()).any():
        return []
    if set(runs.game) != set(published.game) or (kind == "IQM" and published.index.is_unique):  # only means are known
        return []
    lines = []
    for (name, split), points in published.groupby(["experiment", "split"], sort=False):
        values = {steps: aggregate(kind, own) for steps, own in points.groupby("steps")}
        lines.append(pd.DataFrame({"value": values}).assign(experiment=name, split=split))
    return lines


def aggregate(kind: str, returns: pd.DataFrame) -> float:
    normalized = returns.assign(value=(returns.value - returns.minimum) / (returns.maximum - returns.minimum))
    return tables.AGGREGATES[kind](list(tables.by_game(normalized, "value").values()))


def final_scores(match: Match) -> dict[str, tuple[str, pd.DataFrame]]:
    """For each published split: a title, and the user's scores followed by the published ones."""
    counts = " or ".join(map(str, sorted({args.get("eval_episodes", 0) for args in match.runs.args})))
    titles = {
        "training": f"Training episodes that ended in the last {window(match.source.suite, match.steps):,} steps",
        "held_out": "Held-out levels, in the final evaluation",
        "evaluation": f"Final evaluation of {counts} episodes",
    }
    runs = match.runs[match.runs.game.isin(match.published.game)]
    runs = runs.assign(training=runs.training_as_published, source="")
    final = match.published[match.published.steps == match.steps].assign(source=match.source.credit)
    return {
        split: (
            titles[split],
            pd.concat([runs.assign(value=runs[split]), published], ignore_index=True).dropna(subset="value"),
        )
        for split, published in final.groupby("split", sort=False)
    }


def comparison(match: Match, returns: pd.DataFrame) -> pd.DataFrame:
    """A row for each game, then the normalised aggregates over the games that every column has."""
    table = tables.spread(returns, "value")
    published = list(match.published.experiment.unique())
    table[published] = table[published].replace(r" \(n=1\)", "", regex=True)  # a single value is a published mean
    for row in returns.dropna(subset="spread").itertuples():
        table.loc[row.game, row.experiment] = f"{row.value:.0f} {row.spread}"
    common = returns[returns.game.isin(table.index[table.all(axis=1)])].dropna(subset="minimum")
    if count := common.game.nunique():
        for kind in tables.AGGREGATES if match.source.is_evaluation else ("Mean", "Median"):
            cells = {name: f"{aggregate(kind, own):.3f}" for name, own in common.groupby("experiment")}
            table.loc[f"{kind} normalised score, {count} {'games' if count > 1 else 'game'}"] = cells
    return table
