"""Turn run folders into Markdown, LaTeX, CSV and figures."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import require
from cleanrl_utils.report import _baselines, _options, _reading, _runs, _sections, study, tables
from cleanrl_utils.report.tables import Row
from cleanrl_utils.system import _latex, files, markdown

FIGURES = ("curves_by_step", "curves_by_time", "aggregates", "normalized_curves", "profiles", "improvement")
OUTPUTS = (
    *(f"{name}.csv" for name in ("scores", "aggregates", "normalized_curves", "profiles", "improvement", "baselines")),
    *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")),
    "tables.tex",
)


def caveats(experiments: list[study.Experiment], rows: list[Row], score: str) -> list[str]:
    """Reasons to read the aggregates with care."""
    lines = [
        f"Not in the aggregates: {row['run_dir']} has no {'reference' if row[score] is not None else score} score"
        for row in rows
        if row["normalized"] is None
    ]
    for experiment in experiments:
        seeds = {run.flags["seed"] for run in experiment.runs}
        for game, runs in experiment.games.items():
            if absent := sorted(seeds - {run.flags["seed"] for run in runs}):
                lines.append(f"Uneven: {experiment.name} has no finished {game} run for seeds {str(absent)[1:-1]}")
    return lines + _incomparable(experiments, rows, score)


def _incomparable(experiments: list[study.Experiment], rows: list[Row], score: str) -> list[str]:
    lines = []
    for suite, rivals in _runs.by_suite(experiments).items():
        terms = [{"games": sorted(tables.by_game(rows, one.name, score)), **one.runs[0].protocol} for one in rivals]
        if score != "training":
            for own, rival in zip(terms, rivals, strict=True):
                own[_runs.EVALUATION_FLAG] = rival.runs[0].flags.get(_runs.EVALUATION_FLAG)
        if differing := [name for name, value in terms[0].items() if any(own.get(name) != value for own in terms)]:
            lines.append(f"Not comparable: the {suite.name} experiments differ in {', '.join(differing)}")
    return lines


def _gaps(experiments: list[study.Experiment], tags: Sequence[str]) -> list[str]:
    """What the figures lack."""
    lines = []
    for experiment in experiments:
        lacking = {"held-out evaluation": [run for run in experiment.runs if not run.held_out]}
        if len(lacking["held-out evaluation"]) == len(experiment.runs):
            lacking.clear()
        lacking |= {tag: [run for run in experiment.runs if tag not in run.metrics] for tag in tags}
        for what, runs in lacking.items():
            if runs:
                share = f"{len(runs)} of the {len(experiment.runs)} runs of {experiment.name}"
                lines.append(f"Not drawn: there is no {what} in {share}, such as {runs[0].path}")
        if signs := _latex.beyond_pdflatex(_latex.escape(experiment.name)):
            lines.append(f"Fonts: pdfLaTeX, and perhaps the figures, lack {signs} of {experiment.name}; see --name")
    return lines


def write_results(
    experiments: list[study.Experiment],
    rows: list[Row],
    score: str,
    window: str,
    out: Path,
    options: _options.Options | None = None,
    matches: Sequence[_baselines.Match] = (),
) -> list[str]:
    """Write the CSV files, the LaTeX and the figures, and return the Markdown that presents them."""
    from tqdm import tqdm

    options = dataclasses.replace(options or _options.Options(), score=score)
    parts = _sections.Sections(experiments, rows, out, options, matches, _incomparable(experiments, rows, score))
    steps: list[Callable[[], None]] = [parts.experiments, parts.aggregates, parts.normalized_curves, parts.profiles]
    steps += [parts.improvement, functools.partial(parts.final_scores, window), parts.baselines, parts.curves]
    steps += [functools.partial(parts.metric, tag) for tag in options.metrics]
    for step in tqdm(steps, "Drawing", unit="part", delay=0.5, mininterval=0.1 if sys.stderr.isatty() else 5):
        step()
    if parts.latex:
        (out / "tables.tex").write_text("\n\n".join([_latex.PREAMBLE, *parts.latex]) + "\n", encoding="utf-8")
    return parts.markdown


def _clear(out: Path) -> None:
    """An earlier report's files must not pass for this one's."""
    if (out / "report.md").exists():
        earlier = (out / "report.md").read_text(encoding="utf-8", errors="replace")
        metrics = re.findall(r"^!\[Metric\]\((metric_[\w.+-]+)\.png\)$", earlier, re.MULTILINE)
        for name in (*OUTPUTS, *(f"{metric}.{kind}" for metric in metrics for kind in ("png", "pdf"))):
            (out / name).unlink(missing_ok=True)


def _require_ours(out: Path) -> None:
    """A report replaces or removes an earlier report's files, and no others."""
    report = out / "report.md"
    is_report = report.is_file() and re.match(rb"# Report\n\n(- [A-Z][\w ]+: |\| Experiment \|)", report.read_bytes())
    for path in (out / name for name in ("report.md", *OUTPUTS)):
        require(
            not path.exists()
            or (path.read_bytes().startswith(_latex.PREAMBLE.encode()) if path.suffix == ".tex" else is_report),
            f"--out: {path} is not a report's, and would be replaced; move it, or choose another folder",
        )


def main(argv: Sequence[str] | None = None) -> None:
    folders, out, options = _options.parse(argv)
    files.require_writable(out, "--out")
    _require_ours(out)

    def shrink(run: study.Result) -> None:
        _reading.condense(run, [options.last_steps, _baselines.window(run) if options.baselines else None])

    experiments, problems = study._load(folders, options, shrink)
    rows = tables.run_rows(experiments, options.score, options.last_steps)
    matches, mismatches = _baselines.match(experiments) if options.baselines else ([], [])
    problems += caveats(experiments, rows, options.score) + _gaps(experiments, options.metrics) + mismatches
    problems.sort(key=lambda line: not line.startswith("Warning:"))
    out.mkdir(parents=True, exist_ok=True)
    _clear(out)
    (out / "report.md").write_text("# Report\n\n- Unfinished: this report was stopped; run its command again\n")
    sections = ["# Report"]
    if problems:
        parted = (problem.partition(": ") for problem in problems)
        sections.append("\n".join(f"- {kind}: {markdown._verbatim(text)}" for kind, _, text in parted))
    if experiments:
        window = f"{options.last_steps:,} steps" if options.last_steps else "tenth of the steps"
        sections += write_results(experiments, rows, options.score, window, out, options, matches)
    (out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")
    for problem in problems:
        print(problem, file=sys.stderr if problem.startswith("Warning:") else sys.stdout)
    if not options.unfinished and any(problem.startswith("Unfinished:") for problem in problems):
        print("--unfinished draws the unfinished runs.")
    print(f"{len(rows)} finished run{'s' * (len(rows) != 1)}. Report: {out / 'report.md'}")


if __name__ == "__main__":
    cli.run(main)
