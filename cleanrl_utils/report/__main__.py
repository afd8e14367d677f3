"""The command: its flags, its output folder and `report.md`."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from cleanrl_utils.errors import require
from cleanrl_utils.report import BANDS, Report, study, tables
from cleanrl_utils.system import console, files, markdown

FIGURES = ["curves_by_step", "curves_by_time", "aggregates", "normalized_curves", "profiles", "improvement"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(prog="python -m cleanrl_utils.report", description="Turn runs into tables and figures.")
    add = parser.add_argument
    add("folders", nargs="+", type=console.path, help="run folders, or folders that hold them")
    add("--out", type=console.path, default="reports", help="where to write (default: reports)")
    add("--score", choices=["training", "evaluation", "held-out"], default="training", help="the score to aggregate")
    add("--last-steps", type=float, help="the steps that a training score covers (default: the last tenth)")
    add("--metric", nargs="+", action="extend", default=[], metavar="TAG", help="also draw these logged tags")
    add("--baselines", action="store_true", help="add published results, where the protocol and the steps match")
    add("--unfinished", action="store_true", help="also draw unfinished runs, which enter no score")
    add("--name", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="name a label or a folder's runs")
    add("--order", nargs="+", action="extend", default=[], metavar="NAME", help="put these experiments first")
    add("--aggregate", choices=["mean", "median", "iqm"], help="of normalised curves (default: mean; Atari: median)")
    add("--bins", type=int, default=40, help="points of a curve of returns; fewer are smoother (default: 40)")
    add("--band", choices=BANDS, default="range", help="around the curves by environment (default: range)")
    add("--reference-scores", type=console.path, metavar="FILE", help="a CSV of game,low,high, to normalise scores")
    add("--width", type=float, default=5.5, help="of figures and tables, in inches (default: 5.5)")
    options = parser.parse(argv)
    options.score = options.score.replace("-", "_")
    tags = options.metric = list(dict.fromkeys(options.metric))
    require(options.last_steps is None or 1 <= options.last_steps < 1e18, "--last-steps must be 1 or more")
    require(2 <= options.bins <= 1000, "--bins must be from 2 to 1000")
    require(3 <= options.width <= 20, "--width is in inches, from 3 to 20")
    require(all(old and new.strip() and new.isprintable() for old, new in options.name), "--name takes a line of text")
    require(len(dict(options.name)) == len(options.name), "--name is given twice for one experiment")
    require("eval/episodic_return" not in tags, "--metric: eval/episodic_return has no steps; use eval/mean_return")
    names = {files.safe_name(tag).lower() for tag in tags}
    require(len(names) == len(tags), "--metric: two of these tags would have one file name; draw them in two reports")
    return options


def earlier_outputs(out: Path) -> list[Path]:
    """The files that an earlier report left in `out`. It is an error if a user's own file has one of their names."""
    report = out / "report.md"
    text = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    is_report = re.match(r"# Report\n\n(- [A-Z][\w ]+: |\| Experiment \|)", text)
    metrics = re.findall(r"^!\[Metric\]\((metric_[\w.+-]+)\.png\)$", text, re.MULTILINE)
    names = ["scores.csv", "baselines.csv", "tables.tex", "report.md"]
    names += [f"{figure}.{kind}" for figure in FIGURES + metrics for kind in ("png", "pdf", "csv")]
    paths = [out / name for name in names if (out / name).exists()]
    for path in paths:
        is_ours = path.read_bytes().startswith(tables.PREAMBLE.encode()) if path.suffix == ".tex" else is_report
        require(is_ours, f"--out: {path} is not a report's, and would be replaced; move it, or choose another folder")
    return paths


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    out, page = options.out, options.out / "report.md"
    files.require_writable(out, "--out")
    outdated = earlier_outputs(out)
    notes: list[str] = []
    runs, curves = study.load(options, notes)
    for tag in options.metric:
        require(f"metric {tag}" in set(curves.get("curve", ())), f"--metric: no run of this report has logged {tag!r}")

    for path in outdated:
        path.unlink()
    files.write(page, b"# Report\n\n- Unfinished: this report was stopped; run its command again\n")
    sections, count = [], 0
    if len(runs):
        report = Report(runs, curves, options, notes)
        report.write()
        sections, count = report.markdown, len(report.runs)
        if report.latex:
            (out / "tables.tex").write_text("\n".join([tables.PREAMBLE, "", *report.latex]), encoding="utf-8")
    if notes:
        parted = (note.partition(": ") for note in notes)
        sections.insert(0, "\n".join(f"- {kind}: {markdown.verbatim(text)}" for kind, _, text in parted))
    page.write_text("\n\n".join(["# Report", *sections]) + "\n", encoding="utf-8", errors="backslashreplace")
    print(*notes, f"Finished runs: {count}. Report: {page}", sep="\n")


if __name__ == "__main__":
    console.run(main)
