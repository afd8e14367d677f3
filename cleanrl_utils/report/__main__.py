"""Turn run folders into Markdown, LaTeX, CSV and figures."""

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from cleanrl_utils.errors import require
from cleanrl_utils.report import _baselines, _provenance, _runs, _sections, study, tables
from cleanrl_utils.report.tables import Row
from cleanrl_utils.system import console, files, markdown

FIGURES = ("curves_by_step", "curves_by_time", "aggregates", "normalized_curves", "profiles", "improvement")
_KINDS = ("png", "pdf", "csv")
OUTPUTS = ("scores.csv", "baselines.csv", "tables.tex", *(f"{name}.{kind}" for name in FIGURES for kind in _KINDS))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(
        prog="python -m cleanrl_utils.report", description="Turn run folders into tables and figures."
    )
    add = parser.add_argument
    add("folders", nargs="+", type=console.path, help="run folders, or folders that hold them")
    add("--out", type=console.path, default=Path("reports"), help="where to write (default: reports)")
    add("--score", choices=["training", "evaluation", "held-out"], default="training", help="the score to aggregate")
    add("--last-steps", type=float, help="the steps that a training score covers (default: the last tenth)")
    add("--metric", nargs="+", action="extend", default=[], metavar="TAG", help="also draw these logged tags")
    add("--baselines", action="store_true", help="add published results, where the protocol and the steps match")
    add("--unfinished", action="store_true", help="also draw unfinished runs, which enter no score")
    add(
        "--name",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="name an experiment, given by its label or folder; runs under one name are pooled whatever their code",
    )
    add("--order", nargs="+", action="extend", default=[], metavar="NAME", help="put these experiments first")
    add(
        "--aggregate",
        choices=["mean", "median", "iqm"],
        help="of the normalised curves (default: the mean on Procgen, the median on Atari)",
    )
    add("--bins", type=int, default=_runs.BINS, help="points of a curve of returns; fewer are smoother (default: 40)")
    add("--band", choices=list(_runs.BANDS), default="range", help="around the curves by game (default: range)")
    add(
        "--reference-scores",
        type=console.path,
        metavar="FILE",
        help="a CSV of game,low,high, to normalise other games",
    )
    add("--width", type=float, default=_runs.WIDTH, help="of figures and tables, in inches (default: 5.5)")
    args = parser.parse(argv)
    require(args.last_steps is None or 1 <= args.last_steps < 1e18, "--last-steps must be 1 or more")
    require(2 <= args.bins <= 1000, f"--bins must be from 2 to 1000, not {args.bins}")
    require(3 <= args.width <= 20, f"--width is in inches, from 3 to 20, not {args.width}")
    require(all(old and new.strip() and new.isprintable() for old, new in args.name), "--name takes a line of text")
    require(len(dict(args.name)) == len(args.name), "--name is given twice for one experiment")
    require(all(args.metric), "--metric cannot take an empty tag")
    require(
        "eval/episodic_return" not in args.metric,
        "--metric: eval/episodic_return is logged by episode, not by step; use eval/mean_return",
    )
    args.score, args.metric = args.score.replace("-", "_"), list(dict.fromkeys(args.metric))
    args.last_steps = args.last_steps and int(args.last_steps)
    return args


def caveats(experiments: list[study.Experiment], rows: list[Row], score: str) -> list[str]:
    """Reasons to read the aggregates with care."""
    lines = [f"Not in the aggregates: {row['run_dir']} has no {score} score" for row in rows if row[score] is None]
    unknown = dict.fromkeys(row["game"] for row in rows if row[score] is not None and row["normalized"] is None)
    lines += [f"Not in the aggregates: {game} has no reference score; see --reference-scores" for game in unknown]
    for experiment in experiments:
        seeds = {run.flags["seed"] for run in experiment.runs}
        for game, runs in experiment.games.items():
            if absent := sorted(seeds - {run.flags["seed"] for run in runs}):
                lines.append(f"Uneven: {experiment.name} has no finished {game} run for seeds {str(absent)[1:-1]}")
    return lines + _pooled(experiments) + _incomparable(experiments, rows, score)


def _pooled(experiments: list[study.Experiment]) -> list[str]:
    """What `--name` has put together."""
    lines = []
    for one in experiments:
        if one.mixed:
            repeats = (
                f", and of those with one seed only the latest counts ({one.repeats} left out)" if one.repeats else ""
            )
            lines.append(f"Pooled by name: the runs of {one.name} differ in {', '.join(one.mixed)}{repeats}")
    return lines


def _incomparable(experiments: list[study.Experiment], rows: list[Row], score: str) -> list[str]:
    lines = []
    for suite, rivals in _runs.by_suite(experiments).items():
        terms = [{"games": sorted(tables.by_game(rows, one.name, score)), **one.runs[0].protocol} for one in rivals]
        if score != "training":
            for own, rival in zip(terms, rivals, strict=True):
                own[_runs.EVALUATION_FLAG] = rival.runs[0].flags.get(_runs.EVALUATION_FLAG)
        differing = [name for name, value in terms[0].items() if any(own.get(name) != value for own in terms)]
        if rivals[1:]:
            made = _provenance.differences([run for rival in rivals for run in rival.runs])
            differing += [key for key in made if key not in _provenance.OF_THE_AGENT]
        if differing:
            lines.append(
                f"Not comparable: the {suite.name} experiments differ in {', '.join(differing).replace('_', ' ')}"
            )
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
        if signs := _sections.beyond_pdflatex(_sections.latex_escape(experiment.name)):
            lines.append(f"Fonts: pdfLaTeX, and perhaps the figures, lack {signs} of {experiment.name}; see --name")
    return lines


def write_results(
    experiments: list[study.Experiment],
    rows: list[Row],
    score: str,
    window: str,
    out: Path,
    options: argparse.Namespace,
    matches: Sequence[_baselines.Match],
) -> list[str]:
    """Write the CSV files, the LaTeX and the figures, and return the Markdown that presents them."""
    notes = _pooled(experiments), _incomparable(experiments, rows, score)
    parts = _sections.Sections(experiments, rows, out, options, matches, *notes)
    steps: list[Callable[[], None]] = [parts.experiments, parts.aggregates, parts.normalized_curves, parts.profiles]
    steps += [parts.improvement, functools.partial(parts.final_scores, window), parts.baselines, parts.curves]
    steps += [functools.partial(parts.metric, tag) for tag in options.metric]
    for step in study._with_bar(steps, "Drawing"):
        step()
    if parts.latex:
        (out / "tables.tex").write_text("\n\n".join([_sections.PREAMBLE, *parts.latex]) + "\n", encoding="utf-8")
    return parts.markdown


def _clear(out: Path) -> None:
    """An earlier report's files must not pass for this one's."""
    if (out / "report.md").exists():
        earlier = (out / "report.md").read_text(encoding="utf-8", errors="replace")
        metrics = re.findall(r"^!\[Metric\]\((metric_[\w.+-]+)\.png\)$", earlier, re.MULTILINE)
        for name in (*OUTPUTS, *(f"{metric}.{kind}" for metric in metrics for kind in _KINDS)):
            (out / name).unlink(missing_ok=True)


def _require_ours(out: Path) -> None:
    """A report replaces or removes an earlier report's files, and no others."""
    report = out / "report.md"
    is_report = report.is_file() and re.match(rb"# Report\n\n(- [A-Z][\w ]+: |\| Experiment \|)", report.read_bytes())
    for path in (out / name for name in ("report.md", *OUTPUTS)):
        require(
            not path.exists()
            or (path.read_bytes().startswith(_sections.PREAMBLE.encode()) if path.suffix == ".tex" else is_report),
            f"--out: {path} is not a report's, and would be replaced; move it, or choose another folder",
        )


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    out = options.out
    files.require_writable(out, "--out")
    _require_ours(out)
    experiments, problems = study._load(options, condensed=True)
    rows = tables.run_rows(experiments, options.score, options.last_steps)
    matches, mismatches = _baselines.match(experiments) if options.baselines else ([], [])
    problems += caveats(experiments, rows, options.score) + _gaps(experiments, options.metric) + mismatches
    out.mkdir(parents=True, exist_ok=True)
    _clear(out)
    (out / "report.md").write_text("# Report\n\n- Unfinished: this report was stopped; run its command again\n")
    sections = ["# Report"]
    if problems:
        parted = (problem.partition(": ") for problem in problems)
        sections.append("\n".join(f"- {kind}: {markdown.verbatim(text)}" for kind, _, text in parted))
    if experiments:
        window = f"{options.last_steps:,} steps" if options.last_steps else "tenth of the steps"
        sections += write_results(experiments, rows, options.score, window, out, options, matches)
    (out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")
    for problem in problems:
        print(problem)
    if not options.unfinished and any(problem.startswith("Unfinished:") for problem in problems):
        print("--unfinished draws the unfinished runs.")
    print(f"Finished runs: {len(rows)}. Report: {out / 'report.md'}")


if __name__ == "__main__":
    console.run(main)
