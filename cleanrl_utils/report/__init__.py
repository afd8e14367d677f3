"""Turns run folders into tables and figures: `python -m cleanrl_utils.report DIR... --out DIR`.

`study` reads the runs and pools them, `baselines` finds published results, `tables` computes and formats, and
`figures` draws. `Report`, below, says what goes into each section.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from cleanrl_utils.report import baselines, figures, study, tables
from cleanrl_utils.scores import stats
from cleanrl_utils.system import files, markdown

SCORES = {"training": "training return", "evaluation": "evaluation return", "held_out": "held-out return"}
BANDS = {
    "range": "from the lowest seed to the highest",
    "stderr": "of one standard error to each side",
    "interval": "of the 95% bootstrap interval",
}
INTERVAL = (
    "the 95% stratified bootstrap interval over seeds, if every environment has two or more (with few it is too narrow)"
)
SPREAD = "The mean over n seeds ± their standard deviation."
COLUMNS = "experiment game seed training evaluation held_out gap normalized steps wall_time run_dir eval_epsilon code"
MOST_DRAWN, BEST_DRAWN = 30, 12  # of more experiments than the first, figures show that many of the best
# Experiments may differ in this provenance and still be compared. The rest describes the environment.
AGENT_PROVENANCE = {"code", "imported code", "bf16", "extended_from", "pretraining", "onefile-rl"}


class Report:
    """Each section writes its CSV and figure, and adds to `markdown` and `latex`. `notes` gains what is left out."""

    def __init__(self, runs: pd.DataFrame, curves: pd.DataFrame, options: argparse.Namespace, notes: list[str]) -> None:
        self.options, self.notes, self.score_name = options, notes, SCORES[options.score]
        self.markdown: list[str] = []
        self.latex: list[str] = []
        self.labels = Counter[str]()
        self.most_points = max(options.bins, study.MOST_POINTS)

        kept = study.drop_repeats(runs, notes)
        self.runs = kept[kept.finished]  # only these have scores
        self.drawn = drawable(kept, options.score, notes)
        self.curves = self.drawn[["run_dir"]].merge(curves)
        self.matches = baselines.match(self.runs, notes) if options.baselines else []
        self.hidden = beyond_the_figures(self.drawn, options, notes)
        shown = kept.experiment[~kept.experiment.isin(self.hidden)].unique()
        self.looks = {name: figures.style(number) for number, name in enumerate(shown)}
        published = dict.fromkeys(name for match in self.matches for name in match.published.experiment)
        self.looks |= {name: figures.style(number, is_published=True) for number, name in enumerate(published)}

        # Captions repeat these notes, since a table travels to a paper without the rest of the report.
        by_experiment = self.runs.groupby("experiment", sort=False)
        self.settings = {name: table for name, own in by_experiment if (table := study.settings_by_game(own)).size}
        pooled = [
            f"Settings by environment: the runs of {name} differ in {', '.join(table)}"
            for name, table in self.settings.items()
        ]
        pooled += pooled_by_name(runs, kept)
        incomparable = not_comparable(self.runs, options.score)
        notes += uneven(self.runs) + pooled + incomparable
        self.pooled = "".join(f" {note}." for note in pooled)
        self.incomparable = "".join(f" {note}." for note in incomparable)

    def write(self) -> None:
        self.experiments()
        if len(self.runs):
            tables.write_csv(self.options.out / "scores.csv", self.runs[COLUMNS.split()])
            normalized = self.runs.dropna(subset="normalized")
            if len(normalized):
                self.aggregates(normalized)
                self.normalized_curves(normalized)
                self.profiles(normalized)
            self.improvement()
            self.final_scores()
            self.published_scores()
        self.curves_by_game()

    def shown(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table.experiment.isin(self.hidden)].copy()

    def add_table(self, label: str, caption: str, corner: str, table: pd.DataFrame) -> None:
        caption += self.pooled
        self.markdown += [markdown.escape(caption), markdown.table([corner, *table], table.itertuples())]
        for part, tabular in enumerate(tables.latex_tabulars(table, corner, self.options.width)):
            self.labels[label] += 1
            suffix = f"-{self.labels[label]}" if self.labels[label] > 1 else ""
            self.latex += [
                r"\begin{table}[htbp]",
                rf"\caption{{{'Continued. ' if part else ''}{tables.latex_escape(caption)}}}",
                rf"\label{{tab:{label.replace('_', '-')}{suffix}}}\smallskip",
                r"\centering\footnotesize\setlength{\tabcolsep}{2pt}",
                tabular + "\\end{table}\n",
            ]

    def add_curves(self, name: str, lines: list[pd.DataFrame], x_label: str, y_label: str, *text: str) -> None:
        """Each line is indexed by x, and names its `experiment` and its `panel` or `game`."""
        if lines := [line for line in lines if len(line)]:
            table = pd.concat(lines, keys=range(len(lines)), names=["line", "x"]).reset_index()
            x_name = {"Steps": "step", f"Normalised {self.score_name}": "threshold"}.get(x_label, x_label.lower())
            tables.write_csv(self.options.out / f"{name}.csv", table.drop(columns="line").rename(columns={"x": x_name}))
            table = self.shown(table)
            if "game" in table:
                table["panel"] = table.game
            figures.curves(table, self.options.out / name, self.options.width, self.looks, x_label, y_label)
            self.markdown += [*text, f"![{'Metric' if name.startswith('metric_') else y_label}]({name}.png)"]

    def experiments(self) -> None:
        rows = []
        for name, runs in self.drawn.groupby("experiment", sort=False):
            rows.append(
                [name, listed(runs.settings), listed(runs.protocol), listed(map(study.chosen_flags, runs.itertuples()))]
            )
            if signs := tables.beyond_pdflatex(name):
                self.notes.append(f"Fonts: pdfLaTeX, and perhaps the figures, lack {signs} of {name}; see --name")
        self.markdown.append(
            markdown.table(["Experiment", "Differs in", "Budget and protocol", "Flags that were set"], rows)
        )
        for name, table in self.settings.items():
            self.add_table(
                "settings", f"The settings of {name} that differ between environments.", "Environment", table
            )

    def aggregates(self, runs: pd.DataFrame) -> None:
        rows, cells = [], {}
        for name, own in runs.groupby("experiment", sort=False):
            games = list(tables.by_game(own, "normalized").values())
            cells[name] = {"Environments": str(len(games)), "Runs": str(len(own))}
            for kind, aggregate in tables.AGGREGATES.items():
                value = tables.estimate(games, aggregate)
                rows.append({"experiment": name, "aggregate": kind, **value, "games": len(games), "runs": len(own)})
                cells[name][kind] = tables.bracketed(**value)
        path = self.options.out / "aggregates"
        tables.write_csv(path.with_suffix(".csv"), rows)
        table = self.shown(pd.DataFrame(rows))
        values = table.pivot(index="aggregate", columns="experiment", values="value").loc[list(tables.AGGREGATES)]
        if runs.game.nunique() == 1:  # where the mean is the median, and with few seeds the IQM too
            table = table[table["aggregate"].isin(values.round(9).drop_duplicates().index)]
        figures.intervals(table, path, self.options.width, self.looks, f"Normalised {self.score_name}")
        caption = f"Aggregates of the {self.score_name}s: {'; '.join(runs.scale.unique())}. In brackets, {INTERVAL}."
        self.markdown += ["## Aggregates", "![Aggregates](aggregates.png)"]
        self.add_table("aggregates", caption + self.incomparable, "Experiment", pd.DataFrame(cells).T)

    def normalized_curves(self, runs: pd.DataFrame) -> None:
        """The aggregate over games, at the steps where every run has a value."""
        seen = "training" if self.options.score == "training" else "evaluation"
        points = self.curves.merge(runs[["run_dir", "experiment", "minimum", "maximum"]])
        points["value"] = (points.value - points.minimum) / (points.maximum - points.minimum)
        lines = []
        for suite, in_suite in runs.groupby("suite", sort=False):
            chosen = self.options.aggregate or ("median" if suite == "Atari" else "mean")
            kind = next(name for name in tables.AGGREGATES if name.lower() == chosen)
            labels = {"aggregate": kind, "panel": f"{kind} over {suite} games".replace("other games", "environments")}
            for (name, own), split in itertools.product(in_suite.groupby("experiment", sort=False), (seen, "held_out")):
                wanted = points[points.run_dir.isin(own.run_dir) & (points.curve == split)]
                curves = tables.aligned(wanted, self.most_points)
                if len(curves) and curves.shape[1] == len(own):
                    games = [curves[run_dirs].values for run_dirs in tables.by_game(own, "run_dir").values()]
                    line = tables.estimate(games, tables.AGGREGATES[kind], tables.CURVE_RESAMPLES)
                    lines.append(pd.DataFrame(line, curves.index).assign(experiment=name, split=split, **labels))
            for match in self.matches:
                if seen == "training" and match.source.suite == suite:
                    lines += [line.assign(**labels) for line in baselines.normalized_curves(match, kind)]
        text = f"Over the steps at which all the scored runs have a value. The band is {INTERVAL}."
        self.add_curves("normalized_curves", lines, "Steps", f"Normalised {SCORES[seen]}", "## Normalised curves", text)

    def profiles(self, runs: pd.DataFrame) -> None:
        lines = []
        for suite, in_suite in runs.groupby("suite", sort=False):
            every = in_suite.normalized
            low, high = min(0, every.min()), min(every.max(), max(2, every.quantile(0.9)))  # Atari's tail is long
            thresholds = np.linspace(low, high if high > low else low + 1, 101)
            for name, own in in_suite.groupby("experiment", sort=False):
                is_above = [game > thresholds[:, None] for game in tables.by_game(own, "normalized").values()]
                line = pd.DataFrame(tables.estimate(is_above, stats.mean, tables.CURVE_RESAMPLES), thresholds)
                lines.append(line.assign(experiment=name, panel=suite.replace("other", "")))
        text = "## Performance profiles", f"The share of runs above each score. The band is {INTERVAL}."
        self.add_curves("profiles", lines, f"Normalised {self.score_name}", "Share of runs above it", *text)

    def improvement(self) -> None:
        """Each experiment over each earlier one, on the games that both have played. It needs no reference scores."""
        experiments = self.runs.groupby("experiment", sort=False)
        scores = {name: tables.by_game(own, self.options.score) for name, own in experiments}
        rows = []
        for rival, name in itertools.combinations(scores, 2):
            if games := [game for game in scores[name] if game in scores[rival]]:
                pairs = [scores[one][game] for game in games for one in (name, rival)]
                value = tables.estimate(pairs, stats.improvement, tables.CURVE_RESAMPLES)
                rows.append({"experiment": name, "over": rival, **value, "games": len(games)})
        if not rows:
            return
        path = self.options.out / "improvement"
        tables.write_csv(path.with_suffix(".csv"), rows)
        first = pd.DataFrame(rows).drop_duplicates("experiment").assign(aggregate="")
        rival = first.over[0] if first.over.nunique() == 1 else "the first experiment on the same environments"
        label = f"Probability of a higher {self.score_name} than {rival}"
        figures.intervals(self.shown(first), path, self.options.width, self.looks, label, is_probability=True)
        self.markdown += ["## Probability of improvement", "![Probability of improvement](improvement.png)"]
        for rival, own in first.groupby("over", sort=False):
            caption = (
                f"The probability that a run has a higher {self.score_name} than one of {rival}, on an environment "
                f"that both have. A tie counts half. In brackets, {INTERVAL}.{self.incomparable}"
            )
            cells = [[str(row.games), tables.bracketed(row.value, row.low, row.high)] for row in own.itertuples()]
            self.add_table(
                "improvement",
                caption,
                "Experiment",
                pd.DataFrame(cells, own.experiment, ["Environments", "Probability"]),
            )

    def final_scores(self) -> None:
        window = f"{self.options.last_steps:,.0f} steps" if self.options.last_steps else "tenth of the steps"
        titles = {
            "training": f"Training episodes that ended in the last {window}",
            "evaluation": "Final evaluation",
            "held_out": "Final evaluation on held-out levels",
            "gap": "Train-test gap: the evaluation on training levels less that on held-out levels",
        }
        self.markdown.append("## Final scores")
        for column, title in titles.items():
            runs = self.runs if column == "training" else self.runs.assign(experiment=evaluated_as(self.runs))
            if runs[column].count():
                self.add_table(column, f"{title}. {SPREAD}", "Environment", tables.spread(runs, column))

    def published_scores(self) -> None:
        means: list[pd.DataFrame] = []
        for match in self.matches:
            for split, (title, scores) in baselines.final_scores(match).items():
                caption = f"{title}, at {match.steps:,} steps. {SPREAD} Published: {match.source.credit}."
                if not means:
                    self.markdown.append("## Beside published results")
                self.add_table(f"published-{split}", caption, "Environment", baselines.comparison(match, scores))
                mean = scores.groupby(["experiment", "game", "source"], sort=False).value.mean()
                means.append(mean.reset_index(name="mean").assign(split=split, steps=match.steps))
        if means:
            tables.write_csv(self.options.out / "baselines.csv", pd.concat(means))

    def curves_by_game(self) -> None:
        lines = self.lines("training") + self.lines("held_out")
        lines += [line for match in self.matches for line in baselines.curves(match)]
        text = f"The mean over seeds, in a band {BANDS[self.options.band]}. Returns are in {self.options.bins} bins."
        self.add_curves("curves_by_step", lines, "Steps", "Training return", "## Curves", text)
        longest = self.drawn.wall_time.max()
        unit, seconds = ("Hours", 3600) if longest > 3 * 3600 else ("Minutes", 60) if longest > 180 else ("Seconds", 1)
        lines = [line.set_axis(line.index / seconds) for line in self.lines("time")]
        self.add_curves("curves_by_time", lines, unit, "Training return")
        for tag in self.options.metric:
            title = f"### {markdown.escape(tag)}"
            self.add_curves(f"metric_{files.safe_name(tag)}", self.lines(f"metric {tag}"), "Steps", tag, title)

    def lines(self, curve: str) -> list[pd.DataFrame]:
        """The mean of that curve for each experiment and game, and each unfinished run's own."""
        runs = self.drawn[self.drawn.finished] if curve == "held_out" else self.drawn
        names = evaluated_as(runs) if curve.startswith("metric eval/") else runs.experiment
        points = self.curves[self.curves.curve == curve]
        lines = []
        for (name, game, unfinished), own in runs.groupby(
            [names, "game", runs.run_dir.mask(runs.finished, "")], sort=False
        ):
            curves = tables.aligned(points[points.run_dir.isin(own.run_dir)], self.most_points)
            if 0 < curves.shape[1] < len(own):
                self.notes.append(f"Not drawn: some {game} runs of {name} have no {curve} curve")
            split = "unfinished" if unfinished else "held_out" if curve == "held_out" else "training"
            self.looks.setdefault(name, figures.style(len(self.looks)))
            lines.append(tables.over_seeds(curves, self.options.band).assign(experiment=name, game=game, split=split))
        return lines


def drawable(runs: pd.DataFrame, score: str, notes: list[str]) -> pd.DataFrame:
    """The runs that shape the figures: not those that lack the chosen score, unless all of their experiment do."""
    is_scored = runs[score].notna()
    for run_dir in runs.run_dir[runs.finished & ~is_scored]:
        notes.append(f"Not in the aggregates: {run_dir} has no {score} score")
    for game in runs.game[is_scored & runs.minimum.isna()].unique():
        notes.append(f"Not in the aggregates: {game} has no reference score; see --reference-scores")
    is_drawn = is_scored | ~is_scored.groupby(runs.experiment).transform("any")
    for run in runs[~runs.finished].itertuples():
        others = runs[runs.experiment == run.experiment].sort_values("finished", ascending=False, kind="stable")
        changed = study.differences([run.protocol, others.protocol.iloc[0]])
        is_drawn[run.Index] = all(name.endswith("total_timesteps") for name in changed)  # it may be an extension
        if not is_drawn[run.Index]:
            notes.append(f"Not drawn: {run.run_dir} has another protocol than the rest of {run.experiment}")
    return runs[is_drawn]


def beyond_the_figures(runs: pd.DataFrame, options: argparse.Namespace, notes: list[str]) -> list[str]:
    """With too many experiments to draw, all but those in `--order` and those that rank best over the environments."""
    if runs.experiment.nunique() <= MOST_DRAWN:
        return []
    ranks = runs[options.score].groupby(runs.game).rank(pct=True).groupby(runs.experiment).mean()
    names = list(dict.fromkeys([*options.order, *ranks.sort_values(ascending=False, kind="stable").index]))
    count = max(BEST_DRAWN, len(options.order))
    notes.append(f"Not drawn: the figures show the best {count} of {len(names)} experiments, or those in --order")
    return names[count:]


def evaluated_as(runs: pd.DataFrame) -> pd.Series:
    """Names that split an experiment whose runs were evaluated in different ways."""
    names = runs.experiment
    for flag in study.EVALUATION_FLAGS:
        values = runs[flag].map(str)
        names = names.mask(values.groupby(runs.experiment).transform("nunique") > 1, names + f" {flag}=" + values)
    return names


def uneven(runs: pd.DataFrame) -> list[str]:
    notes = []
    for (name, game), own in runs.groupby(["experiment", "game"], sort=False):
        if absent := sorted(set(runs.seed[runs.experiment == name]) - set(own.seed)):
            notes.append(f"Uneven: {name} has no finished {game} run for seeds {', '.join(map(str, absent))}")
    return notes


def pooled_by_name(runs: pd.DataFrame, kept: pd.DataFrame) -> list[str]:
    notes = []
    for name, own in runs[runs.finished].groupby("experiment", sort=False):
        if mixed := study.differences(own.provenance):
            notes.append(f"Pooled by name: the runs of {name} differ in {', '.join(mixed)}")
            if repeats := len(own.index.difference(kept.index)):
                notes[-1] += f", and of those with one seed only the latest counts ({repeats} left out)"
    return notes


def not_comparable(runs: pd.DataFrame, score: str) -> list[str]:
    notes = []
    for suite, own in runs.groupby("suite", sort=False):
        differing = list(
            dict.fromkeys(key for _, one in own.groupby("game") for key in study.differences(one.protocol))
        )
        scored_games = {frozenset(one.game[one[score].notna()]) for _, one in own.groupby("experiment")}
        if len(scored_games) > 1:
            differing.append("environments")
        if score != "training":
            differing += [flag for flag in study.EVALUATION_FLAGS if own[flag].nunique() > 1]
        differing += [key for key in study.differences(own.provenance) if key not in AGENT_PROVENANCE]
        if differing and own.experiment.nunique() > 1:
            notes.append(
                f"Not comparable: the {suite} experiments differ in {', '.join(differing)}".replace(" other ", " ", 1)
            )
    return notes


def listed(rows: Iterable[dict[str, Any]]) -> str:
    """Such as `gamma 0.99, gae True`."""
    pairs = (f"{key} {value}" for row in rows for key, value in row.items() if pd.notna(value))
    return ", ".join(dict.fromkeys(pairs))
