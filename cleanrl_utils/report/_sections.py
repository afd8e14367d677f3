"""The parts of a report. Each writes its files, and adds to the Markdown and the LaTeX."""

import argparse
import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cleanrl_utils.envs import suites
from cleanrl_utils.report import _runs, figures, tables
from cleanrl_utils.report._baselines import Match
from cleanrl_utils.report._drawing import HELD_OUT
from cleanrl_utils.report.tables import Row
from cleanrl_utils.scores import stats
from cleanrl_utils.system import files, markdown

_INTERVAL = "the 95% stratified bootstrap interval over seeds, if every game has two or more"
SCORES = {"training": "training return", "evaluation": "evaluation return", "held_out": "held-out return"}
_SPREAD = "The mean over n seeds ± their standard deviation."
_THRESHOLDS = 101
PREAMBLE = r"% Each report writes this anew. For \input in a document that has \usepackage{booktabs,tabularx}."
_GAP = 4 / 72  # inches between columns
_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # these two would be taken for arguments of the line break before them
    "*": "{*}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "\u2212": "$-$",
} | {sign: "\\" + sign for sign in "&%$#_{}"}
_COMMANDS |= {  # pdfLaTeX has Greek in formulas only, and no commands for letters that look Latin
    letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_COMMANDS |= {letter: _COMMANDS[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΦΨΩ"}


class Sections:
    def __init__(
        self,
        experiments: list[_runs.Experiment],
        rows: list[Row],
        out: Path,
        options: argparse.Namespace,
        matches: Sequence[Match],
        pooled: Sequence[str],
        caveats: Sequence[str],
    ) -> None:
        self._pooled = "".join(f" {line}." for line in pooled)
        self._caveats = "".join(f" {caveat}." for caveat in caveats)  # in the captions, which travel to the paper
        self._experiments, self._rows, self._matches = experiments, rows, matches
        self._out, self._options = out, options
        self._names = [experiment.name for experiment in experiments]
        scored = {row["run_dir"] for row in rows if row[options.score] is not None}
        self._drawn = [_runs.scored(experiment, scored) for experiment in experiments]
        self._suites = _runs.by_suite(self._drawn)
        self._labels = Counter[str]()
        self._score = SCORES[options.score]
        self.markdown: list[str] = []
        self.latex: list[str] = []

    def _table(self, label: str, caption: str, header: list[str], body: list[list[str]]) -> None:
        caption += self._pooled
        self.markdown += [markdown.escape(caption), markdown.table(header, body)]
        for table in latex_tables(caption, header, body, self._options.width):
            self._labels[label] += 1
            key = f"{label}-{self._labels[label]}" if self._labels[label] > 1 else label
            self.latex.append(table.replace("}\\smallskip\n", f"}}\\label{{tab:{key.replace('_', '-')}}}\\smallskip\n"))

    def _csv(self, name: str, rows: list[Row]) -> None:
        if rows:
            tables.write_csv(self._out / f"{name}.csv", rows)

    def experiments(self) -> None:
        def listed(flags: dict[str, object]) -> str:
            return ", ".join(f"{name} {value}" for name, value in flags.items())

        body = [[e.name, listed(e.settings), listed((e.runs or e.unfinished)[0].protocol)] for e in self._experiments]
        self.markdown.append(markdown.table(["Experiment", "Differs in", "Protocol"], body))
        self._csv("scores", self._rows)

    def aggregates(self) -> None:
        if rows := tables.aggregate_rows(self._rows, self._names):
            self._csv("aggregates", rows)
            figures.aggregates(
                rows, self._names, self._out / "aggregates", self._options.width, f"Normalised {self._score}"
            )
            scales = "; ".join(
                dict.fromkeys(
                    "normalised with the study's own reference scores" if run.bounds else run.suite.scale
                    for experiment in self._drawn
                    for run in experiment.runs
                    if run.normalize(0) is not None
                )
            )
            self.markdown.append("## Aggregates")
            caption = f"Aggregates of the {self._score}s: {scales}. In brackets, {_INTERVAL}.{self._caveats}"
            self._table("aggregates", caption, *tables._aggregate_cells(rows))
            self.markdown.append("![Aggregates](aggregates.png)")

    def normalized_curves(self) -> None:
        panels, titles = figures._Panels(self._names), {}
        seen = "training" if self._options.score == "training" else "evaluation"
        for suite, experiments in self._suites.items():
            chosen = self._options.aggregate or ("median" if suite is suites.ATARI else "mean")
            aggregate = next(name for name in tables.AGGREGATES if name.lower() == chosen)
            title = f"{aggregate} over {suite.name} games" if suite.scale else f"{aggregate} over games"
            titles[suite.name] = title, aggregate
            for experiment in experiments:
                for split, kind in ((seen, None), ("held_out", HELD_OUT)):
                    curve = _runs.normalized(experiment, aggregate, split, self._options.bins)
                    panels.add(title, experiment.name, curve, kind, split=split, aggregate=aggregate)
        if panels.lines:
            for match, agent, name, kind in panels.published(self._matches if seen == "training" else ()):
                title, aggregate = titles[match.source.suite]
                curve = match.normalized(agent, aggregate, kind is HELD_OUT)
                panels.add(title, name, curve, kind, split="held_out" if kind else seen, aggregate=aggregate)
            panels.save(self._out / "normalized_curves", self._options.width, "Steps", f"Normalised {SCORES[seen]}")
            self.markdown += [
                "## Normalised curves",
                f"Over the steps at which all the scored runs have a value. The band is {_INTERVAL}.",
                "![Normalised curves](normalized_curves.png)",
            ]

    def profiles(self) -> None:
        panels = figures._Panels(self._names, "threshold")
        for suite, experiments in self._suites.items():
            scores = {e.name: list(tables.by_game(self._rows, e.name, "normalized").values()) for e in experiments}
            if every := [score for games in scores.values() for game in games for score in game]:
                low, high = min(0, *every), min(max(every), max(2, np.percentile(every, 90)))  # Atari's tail is long
                thresholds = np.linspace(low, high + (high == low), _THRESHOLDS)
                for name in filter(scores.__getitem__, scores):
                    curve = _runs.Curve(thresholds, *stats._profile(scores[name], thresholds))
                    panels.add(suite.name if suite.scale else "", name, curve, suite=suite.name)
        if panels.lines:
            panels.save(
                self._out / "profiles", self._options.width, f"Normalised {self._score}", "Share of runs above it"
            )
            self.markdown += [
                "## Performance profiles",
                f"The share of runs whose {self._score} is above each value. The band is {_INTERVAL}.",
                "![Performance profiles](profiles.png)",
            ]

    def improvement(self) -> None:
        rows = tables._improvement_rows(self._rows, self._names, self._options.score)
        if not rows:
            return
        self._csv("improvement", rows)
        first: dict[str, Row] = {}
        for row in rows:
            first.setdefault(row["experiment"], row)
        figures._improvement(
            list(first.values()), self._names, self._out / "improvement", self._options.width, self._score
        )
        self.markdown.append("## Probability of improvement")
        for rival in dict.fromkeys(row["over"] for row in first.values()):
            self._table(
                "improvement",
                f"The chance that a run has a higher {self._score} than one of {rival}, on a game that both "
                f"have played. A tie counts half. In brackets, {_INTERVAL}.{self._caveats}",
                ["Experiment", "Games", "Probability"],
                [
                    [name, str(row["games"]), tables._bracketed(row)]
                    for name, row in first.items()
                    if row["over"] == rival
                ],
            )
        self.markdown.append("![Probability of improvement](improvement.png)")

    def final_scores(self, window: str) -> None:
        evaluated = _runs.by_evaluation(self._experiments)
        apart = tables.run_rows(evaluated, "evaluation", self._options.last_steps), [one.name for one in evaluated]
        titles = {
            "training": f"Training episodes that ended in the last {window}",
            "evaluation": "Final evaluation",
            "held_out": "Final evaluation on held-out levels",
            "gap": "Train-test gap: the evaluation on training levels less that on held-out levels",
        }
        if self._rows:
            self.markdown.append("## Final scores")
        for column, title in titles.items():
            header, body = tables._score_cells(*((self._rows, self._names) if column == "training" else apart), column)
            if body:
                self._table(column, f"{title}. {_SPREAD}", header, body)

    def baselines(self) -> None:
        rows: list[Row] = []
        if self._matches:
            self.markdown.append("## Beside published results")
        for match in self._matches:
            titles = {
                "training": f"Training episodes that ended in the last {match.source.window(match.steps):,} steps",
                "held_out": "Held-out levels, in the final evaluation",
            }
            if match.source.is_evaluation:
                counts = sorted({run.flags.get("eval_episodes", 0) for one in match.experiments for run in one.runs})
                titles = {"evaluation": f"Final evaluation of {' or '.join(map(str, counts))} games (published: 100)"}
            for split, title in titles.items():
                if columns := match.scores(split == "held_out"):
                    caption = f"{title}, at {match.steps:,} steps. {_SPREAD} Published: {match.source.credit}."
                    self._table(f"published-{split}", caption, ["Game", *columns], _beside(match, columns))
                    rows += [
                        {
                            "experiment": name,
                            "game": game,
                            "split": split,
                            "steps": match.steps,
                            "mean": np.mean(scores),
                        }
                        | {"source": match.source.credit if name.endswith("(published)") else None}
                        for name, games in columns.items()
                        for game, scores in games.items()
                    ]
        self._csv("baselines", rows)

    def curves(self) -> None:
        width, bins, band = self._options.width, self._options.bins, self._options.band
        figures.curves(self._drawn, False, self._out / "curves_by_step", width, self._matches, bins, band)
        figures.curves(self._drawn, True, self._out / "curves_by_time", width, (), bins, band)
        self.markdown += [
            "## Curves",
            f"The training return in each of {bins} bins: the mean over seeds, in a band {_runs.BANDS[band]}.",
            "![By step](curves_by_step.png)",
            "![By wall time](curves_by_time.png)",
        ]

    def metric(self, tag: str) -> None:
        experiments = _runs.by_evaluation(self._drawn) if tag.startswith("eval/") else self._drawn
        name = f"metric_{files.safe_name(tag)}"
        if sum(files.safe_name(other).lower() == files.safe_name(tag).lower() for other in self._options.metric) > 1:
            name += f"-{hashlib.sha256(ascii(tag).encode()).hexdigest()[:6]}"
        if figures._metric(experiments, tag, self._out / name, self._options.width, self._options.band):
            self.markdown += [f"### {markdown.escape(tag)}", f"![Metric]({name}.png)"]


def _beside(match: Match, columns: dict[str, dict[str, list[float]]]) -> list[list[str]]:
    """A row per game, then the normalised aggregates over the games that every column has."""

    def cell(name: str, scores: list[float]) -> str:
        is_mean = name.endswith("(published)") and len(scores) == 1
        return f"{scores[0]:.2f}" if is_mean else tables._spread(scores)

    runs = dict(sorted(match.games.items()))
    body = [[game, *(cell(name, games.get(game, [])) for name, games in columns.items())] for game in runs]
    common = [
        g for g, run in runs.items() if run.normalize(0) is not None and all(g in one for one in columns.values())
    ]
    kinds = tables.AGGREGATES if match.source.is_evaluation else ("Mean", "Median")
    for kind in kinds if common else ():
        scores = (
            [[runs[game].normalize(score) for score in games[game]] for game in common] for games in columns.values()
        )
        label = f"{kind} normalised score, {len(common)} {'games' if common[1:] else 'game'}"
        body.append([label, *(f"{tables.AGGREGATES[kind](one):.3f}" for one in scores)])
    return body


def latex_escape(value: object) -> str:
    text = unicodedata.normalize("NFC", " ".join(str(value).split()))
    text = "".join(_COMMANDS.get(sign, sign) for sign in text if sign.isprintable())
    return re.sub("-(?=-)", "-{}", text)  # two would make a dash


def beyond_pdflatex(text: str) -> str:
    """The characters of `text` that may need XeLaTeX or LuaLaTeX, and a font that has them."""
    return "".join(dict.fromkeys(re.findall("[^\0-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026]", text)))


def _name(text: str) -> str:
    """With places to break its long words, since a name such as learning_rate=0.001 has no spaces."""

    def pieces(word: str) -> list[str]:
        return re.findall(r"[^_=/]{1,12}(?:[_=/]|$)|[^_=/]{8}|[_=/]", word) if len(word) > 13 else [word]

    words = unicodedata.normalize("NFC", text).split()
    return " ".join(r"\allowbreak{}".join(map(latex_escape, pieces(word))) for word in words)


def _number(text: str, stacked: bool) -> str:
    text = latex_escape(text).replace("-", "$-$")
    return text.replace(" (", r"\par(") if stacked else text


def latex_tables(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], width: float) -> list[str]:
    """One table, or as many as it takes to fit `width` inches and a page.

    The header and the first column are names, and the rest are numbers.
    """
    names, *columns = zip(header, *rows, strict=True)
    room = width - min(1.0, _inches(max(names, key=len)))

    def needs(column: Sequence[str], stacked: bool) -> float:
        lines = [line for cell in column[1:] for line in (cell.replace(" (", "\n(") if stacked else cell).split("\n")]
        return max(min(_inches(column[0]), 0.9), *map(_inches, lines))

    def parts(stacked: bool) -> list[list[tuple[int, float]]]:
        found: list[list[tuple[int, float]]] = [[]]
        for number, column in enumerate(columns, 1):
            if found[-1] and sum(inches + _GAP for _, inches in found[-1]) + needs(column, stacked) + _GAP > room:
                found.append([])
            found[-1].append((number, needs(column, stacked)))
        return found

    stacked = len(parts(True)) < len(parts(False))  # what is in brackets goes under its number
    most_rows = 20 if stacked else 40
    found: list[str] = []
    for part in parts(stacked):
        for first in range(0, len(rows), most_rows):
            head = [_name(header[0]), *(_name(header[number]) for number, _ in part)]
            body = [
                [_name(row[0]), *(_number(row[number], stacked) for number, _ in part)]
                for row in rows[first : first + most_rows]
            ]
            title = f"{re.split(r'[.:] ', caption)[0]}, continued." if found else caption
            found.append(_tabular(title, [inches for _, inches in part], head, body))
    return found


def _inches(text: str) -> float:
    """About its width in the tables' type."""
    return len(text) * 0.058 + 0.08


def _tabular(caption: str, widths: list[float], head: list[str], body: list[list[str]]) -> str:
    columns = [r">{\raggedright\arraybackslash}X", *(rf">{{\centering\arraybackslash}}p{{{w:.2f}in}}" for w in widths)]
    first, *rest = (" & ".join(cells) + r" \\" for cells in (head, *body))
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            rf"\caption{{{latex_escape(caption)}}}\smallskip",
            r"\centering\footnotesize\setlength{\tabcolsep}{2pt}",
            rf"\begin{{tabularx}}{{\linewidth}}{{@{{}}{''.join(columns)}@{{}}}}",
            *(r"\toprule", first, r"\midrule", *rest, r"\bottomrule"),
            r"\end{tabularx}",
            r"\end{table}",
        ]
    )
