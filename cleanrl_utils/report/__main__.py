"""Turn run folders into Markdown, CSV and figures."""

from collections.abc import Sequence
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import require
from cleanrl_utils.report import figures, study, tables
from cleanrl_utils.report.tables import Row
from cleanrl_utils.system import files, markdown

FIGURES = ("curves_by_step", "curves_by_time", "aggregates")
OUTPUTS = ("scores.csv", "aggregates.csv", *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")))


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
                lines.append(f"Uneven: {experiment.name} has no finished {game} run for seeds {absent}")
    for suite in dict.fromkeys(experiment.runs[0].suite for experiment in experiments):
        rivals = [experiment for experiment in experiments if experiment.runs[0].suite == suite]
        if len({(tuple(rival.games), tuple(rival.runs[0].protocol.values())) for rival in rivals}) > 1:
            lines.append(f"Not comparable: the {suite.name} experiments differ in their games or protocols")
    return lines


def write_results(
    experiments: list[study.Experiment], rows: list[Row], score: str, window: str, out: Path
) -> list[str]:
    """Write the CSV files and figures, and return the Markdown that presents them."""
    names = [experiment.name for experiment in experiments]
    protocols = [", ".join(f"{key} {value}" for key, value in e.runs[0].protocol.items()) for e in experiments]
    sections = [markdown.table(["Experiment", "Protocol"], zip(names, protocols, strict=True))]
    tables.write_csv(out / "scores.csv", rows)
    if aggregates := tables.aggregate_rows(rows, names):
        tables.write_csv(out / "aggregates.csv", aggregates)
        figures.aggregates(aggregates, names, out / "aggregates")
        sources = "; ".join(filter(None, dict.fromkeys(e.runs[0].suite.scale for e in experiments)))
        sections += [
            "## Aggregates",
            f"Of the {score.replace('_', '-')} scores: {sources}. In brackets, the 95% stratified bootstrap interval, "
            "which needs two seeds of every game.",
            tables.aggregate_table(aggregates),
            "![Aggregates](aggregates.png)",
        ]
    sections += ["## Final scores", "The mean over n seeds ± their standard deviation."]
    titles = {
        "training": f"Training episodes that ended in the last {window}",
        "evaluation": "Final evaluation",
        "held_out": "Final evaluation on held-out levels",
        "gap": "Train-test gap: the evaluation on training levels less that on held-out levels",
    }
    for column, title in titles.items():
        if table := tables.score_table(rows, names, column):
            sections += [f"### {title}", table]
    figures.curves(experiments, False, out / "curves_by_step")
    figures.curves(experiments, True, out / "curves_by_time")
    return [
        *sections,
        "## Curves",
        "The mean over seeds, in a band from the lowest seed to the highest.",
        "![By step](curves_by_step.png)",
        "![By wall time](curves_by_time.png)",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(prog="python -m cleanrl_utils.report", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=cli._path, help="run folders, or folders that hold them")
    add("--out", type=cli._path, default=Path("reports"), help="where to write (default: reports)")
    add("--score", choices=["training", "evaluation", "held-out"], default="training", help="the score to aggregate")
    add("--last-steps", type=float, help="the steps that a training score covers (default: the last tenth)")
    args = parser.parse(argv)
    require(args.last_steps is None or 1 <= args.last_steps < 1e18, "--last-steps must be 1 or more")
    files.require_writable(args.out, "--out")
    score, last_steps = args.score.replace("-", "_"), args.last_steps and int(args.last_steps)

    experiments, problems = study.load(args.folders)
    rows = tables.run_rows(experiments, score, last_steps)
    problems += caveats(experiments, rows, score)
    args.out.mkdir(parents=True, exist_ok=True)
    if (args.out / "report.md").exists():  # an earlier report's files must not pass for this one's
        for name in OUTPUTS:
            (args.out / name).unlink(missing_ok=True)
    sections = ["# Report"]
    if problems:
        sections.append("\n".join(f"- {markdown.escape(problem)}" for problem in problems))
    if experiments:
        window = f"{last_steps:,} steps" if last_steps else "tenth of the steps"
        sections += write_results(experiments, rows, score, window, args.out)
    (args.out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print("\n".join([*problems, f"{len(rows)} finished runs. Report: {args.out / 'report.md'}"]))


if __name__ == "__main__":
    cli.run(main)
