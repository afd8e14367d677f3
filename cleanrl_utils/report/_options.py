"""What a report is asked for."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.errors import require


@dataclass(frozen=True)
class Options:
    score: str = "training"  # or evaluation, or held_out
    last_steps: int | None = None
    metrics: tuple[str, ...] = ()
    names: tuple[tuple[str, str], ...] = ()  # a label or a folder, and what to call it
    order: tuple[str, ...] = ()
    unfinished: bool = False
    baselines: bool = False
    aggregate: str | None = None  # of the normalised curves
    width: float = 5.5  # inches


def parse(argv: Sequence[str] | None) -> tuple[list[Path], Path, Options]:
    """The folders to read, the one to write, and all else."""
    parser = cli.Parser(prog="python -m cleanrl_utils.report", description="Turn run folders into tables and figures.")
    add = parser.add_argument
    add("folders", nargs="+", type=cli._path, help="run folders, or folders that hold them")
    add("--out", type=cli._path, default=Path("reports"), help="where to write (default: reports)")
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
        help="name an experiment, given by its label or its folder; may be repeated",
    )
    add("--order", nargs="+", action="extend", default=[], metavar="NAME", help="put these experiments first")
    add(
        "--aggregate",
        choices=["mean", "median", "iqm"],
        help="of the normalised curves (default: the mean on Procgen, the median on Atari)",
    )
    add("--width", type=float, default=Options.width, help="of figures and tables, in inches (default: 5.5)")
    args: argparse.Namespace = parser.parse(argv)
    require(args.last_steps is None or 1 <= args.last_steps < 1e18, "--last-steps must be 1 or more")
    require(3 <= args.width <= 20, f"--width is in inches, from 3 to 20, not {args.width}")
    require(all(old and new.strip() and new.isprintable() for old, new in args.name), "--name takes a line of text")
    require(len(dict(args.name)) == len(args.name), "--name is given twice for one experiment")
    require(all(args.metric), "--metric cannot take an empty tag")
    require(
        "eval/episodic_return" not in args.metric,
        "--metric: eval/episodic_return is logged by episode, not by step; use eval/mean_return",
    )
    options = Options(
        score=args.score.replace("-", "_"),
        last_steps=args.last_steps and int(args.last_steps),
        metrics=tuple(dict.fromkeys(args.metric)),
        names=tuple(map(tuple, args.name)),
        order=tuple(dict.fromkeys(args.order)),
        unfinished=args.unfinished,
        baselines=args.baselines,
        aggregate=args.aggregate,
        width=args.width,
    )
    return args.folders, args.out, options
