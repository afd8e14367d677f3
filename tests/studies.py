"""Made-up run folders, and readers for what a report makes of them."""

import csv
import functools
import io
import json
from collections import UserDict
from pathlib import Path

import pytest
from helpers import SCRIPTS
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_utils.report import figures
from cleanrl_utils.report.__main__ import main

HEADER = "global_step,return,length,wall_time\n"
EVENTS = "events.out.tfevents.1000000000.host.1.0"


def records(events):
    """The bytes of an event file, for each step and its scalars."""
    content = io.BytesIO()
    for step, scalars in events:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        RecordWriter(content).write(Event(wall_time=1e9, step=step, summary={"value": values}).SerializeToString())
    return content.getvalue()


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


class Figures(UserDict):
    """Draws a figure when it is asked for, and does not render it. Those two take most of a report's time."""

    def __getitem__(self, name):
        sheets = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(figures, "save", lambda sheet, path: sheets.append(sheet))
            self.data[name]()
        return sheets[0]


def drawn(monkeypatch, *flags):
    """Report on runs/, and return the figures by name."""
    found = Figures()

    def postpone(draw, table, path, *arguments, **options):
        found[path.name] = functools.partial(draw, table, path, *arguments, **options)

    with monkeypatch.context() as patch:
        for name in ("curves", "intervals"):
            patch.setattr(figures, name, functools.partial(postpone, getattr(figures, name)))
        main(["runs", *flags])
    return found


def notes():
    """The remarks at the top of the report."""
    return [line[2:] for line in Path("reports/report.md").read_text().splitlines() if line.startswith("- ")]


def lines(figure):
    """The points of each line in its first panel."""
    return [line.get_xydata().round(6).tolist() for line in figure.axes[0].lines]


def legend(figure):
    return [text.get_text().strip() for text in figure.legends[0].get_texts()]
