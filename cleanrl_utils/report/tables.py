"""Turns scores and curves into tables of estimates, and tables into CSV and LaTeX in which users' text stays text."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cleanrl_utils.scores import stats
from cleanrl_utils.system.console import readable

AGGREGATES = {"Mean": stats.mean, "Median": stats.median, "IQM": stats.iqm}
CURVE_RESAMPLES = 2000  # fewer than for a single value, since every point needs them
PREAMBLE = r"% Each report writes this anew. For \input in a document that has \usepackage{booktabs,tabularx}."
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # these two would be read as arguments of the line break before them
    "*": "{*}",
    "±": r"$\pm$",
} | {sign: "\\" + sign for sign in "&%$#_{}"}
for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":  # pdfLaTeX has Greek only in formulas
    command = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    LATEX[letter] = f"$\\{command.lower() if letter.islower() else command.title()}$"


def estimate(scores: stats.Scores, aggregate: stats.Aggregate, resamples: int = stats.RESAMPLES) -> dict[str, Any]:
    low, high = stats.interval(scores, aggregate, resamples) or (np.nan, np.nan)
    return {"value": aggregate(scores), "low": low, "high": high}


def by_game(runs: pd.DataFrame, column: str) -> dict[str, np.ndarray]:
    return {game: values.values for game, values in runs[column].dropna().groupby(runs.game)}


def aligned(points: pd.DataFrame, most: int) -> pd.DataFrame:
    """A column for each run's curve, interpolated at the same x, of which there are at most `most`.

    It covers only the range that all the runs cover, so that no seed drops in or out of a mean.
    """
    x = np.unique(points.x)
    columns = {
        run_dir: np.interp(x, own.x.values, own.value.values, left=np.nan, right=np.nan)
        for run_dir, own in points[["x", "value"]].groupby(points.run_dir)
    }
    table = pd.DataFrame(columns, x).dropna()
    return table.iloc[np.linspace(0, len(table) - 1, min(len(table), most)).round().astype(int)]


def over_seeds(curves: pd.DataFrame, band: str) -> pd.DataFrame:
    """The mean of aligned curves, and the band that `--band` asks for."""
    mean, low, high = curves.mean(axis=1), curves.min(axis=1), curves.max(axis=1)
    if curves.shape[1] == 1 or curves.empty:
        low = high = np.nan
    elif band == "stderr":
        low, high = mean - curves.sem(axis=1), mean + curves.sem(axis=1)
    elif band == "interval":
        return pd.DataFrame(estimate([curves.values], stats.mean, CURVE_RESAMPLES), curves.index)
    return pd.DataFrame({"value": mean, "low": low, "high": high})


def spread(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """Cells such as `7.50 ± 3.54 (n=2)`, with a row for each game and a column for each experiment."""

    def cell(values: pd.Series) -> str:
        deviation = [values.std()] if len(values) > 1 else []
        return f"{readable(values.mean(), *deviation, between=' ± ')} (n={len(values)})"

    scores = scores.dropna(subset=column)
    cells = scores.groupby(["game", "experiment"])[column].agg(cell).unstack(fill_value="")
    return cells[scores.experiment.unique()]


def bracketed(value: float, low: float, high: float) -> str:
    return f"{value:.3f}" + ("" if np.isnan(low) else f" ({low:.3f} to {high:.3f})")


def write_csv(path: Path, rows: Any) -> None:
    """Text that starts like a formula gets a quote in front, or a spreadsheet would run it."""
    table = pd.DataFrame(rows).replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    table.to_csv(path, index=False, errors="backslashreplace")


def latex_escape(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = "".join(LATEX.get(sign, sign) for sign in text if sign.isprintable())
    return re.sub("-(?=-)", "-{}", text)  # two would make a dash


def beyond_pdflatex(text: str) -> str:
    """The characters that may need XeLaTeX or LuaLaTeX, and a font that has them."""
    return "".join(re.findall("[^\0-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026]", latex_escape(text)))


def latex_name(text: str) -> str:
    """With places to break its long words, since a name such as learning_rate=0.001 has no spaces."""
    words = [re.findall(r"[^_=/]{1,12}[_=/]?|.", word) if len(word) > 13 else [word] for word in text.split()]
    return " ".join(r"\allowbreak{}".join(map(latex_escape, parts)) for parts in words)


def latex_tabulars(table: pd.DataFrame, corner: str, width: float) -> list[str]:
    """One tabular, or as many as it takes to fit `width` inches and a page. The cells are text."""

    def inches(text: str) -> float:
        return 0.058 * len(text) + 0.14  # with the gap between columns

    room, most_rows = width - min(1, inches(max(table.index, key=len))), 40
    header_widths = pd.Series(table.columns.map(inches), table.columns).clip(upper=0.9)
    widths = table.map(inches).max().clip(lower=header_widths)
    is_crowded = widths.sum() > room
    if is_crowded:  # what is in brackets goes under its number
        most_rows = 20
        widths = table.map(lambda cell: max(map(inches, cell.split(" (")))).max().clip(lower=header_widths)
    parts: list[list[str]] = [[]]
    for column in table.columns:
        if parts[-1] and widths[[*parts[-1], column]].sum() > room:
            parts.append([])
        parts[-1].append(column)

    table = table.map(latex_escape).replace("-", "$-$", regex=True)
    if is_crowded:
        table = table.replace(r" \(", r"\\par(", regex=True)
    tabulars = []
    for columns in parts:
        layout = "".join(rf">{{\centering\arraybackslash}}p{{{widths[name] - 0.06:.2f}in}}" for name in columns)
        part = table[columns].rename(index=latex_name, columns=latex_name).rename_axis(index=None, columns=corner)
        for start in range(0, len(part), most_rows):
            text = part.iloc[start : start + most_rows].to_latex(column_format=r"@{}>{\raggedright}X" + layout + "@{}")
            tabulars.append(text.replace("{tabular}{", r"{tabularx}{\linewidth}{").replace("{tabular}", "{tabularx}"))
    return tabulars
