"""Made-up run folders, and readers for what a report makes of them."""

import csv
import json
from pathlib import Path

from helpers import SCRIPTS

from benchmarks.report_speed import records
from cleanrl_utils.report import _drawing
from cleanrl_utils.report.__main__ import main

HEADER = "global_step,return,length,wall_time\n"
EVENTS = "events.out.tfevents.1000000000.host.1.0"


def write_run(name, score=1, algorithm="ppo", evaluation=None, *, episodes=None, events=(), code=None, **flags):
    """A finished run, by default of 1,000 steps, whose episodes in the last tenth average `score`.

    `episodes` are pairs of step and return, `events` of step and scalars. `code` is a file's name and its text.
    """
    folder, (script, source) = Path("runs", name), code or ("x.py", None)
    folder.mkdir(parents=True)
    args = vars(SCRIPTS[algorithm].Args()) | {"total_timesteps": 1000} | flags
    config = {"format_version": 1, "algorithm": algorithm, "script": script, "run_name": name, "args": args}
    summary = {"global_step": args["total_timesteps"], "wall_time": 10, "evaluation": evaluation}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "summary.json").write_text(json.dumps(summary))
    episodes = episodes or ((10, 0), (900, 99), (980, score - 1), (1000, score + 1))
    (folder / "episodes.csv").write_text(HEADER + "\n".join(f"{s},{value},5,{s / 100}" for s, value in episodes))
    if events:
        (folder / EVENTS).write_bytes(records(events))
    if source is not None:
        (folder / script).write_text(source)
    return folder


def table(name):
    return list(csv.DictReader(Path("reports", name).read_text().splitlines()))


def drawn(monkeypatch, *flags):
    """Report on runs/, and return the figures by name. They are not rendered, which takes most of the time."""
    figures = {}
    monkeypatch.setattr(_drawing, "save", lambda sheet, path: figures.update({path.name: sheet}))
    main(["runs", *flags])
    return figures


def lines(figure):
    """The points of each line in its first panel."""
    return [line.get_xydata().round(6).tolist() for line in figure.axes[0].lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]
