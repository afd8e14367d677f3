"""The names of a run's files."""

import re
from pathlib import Path

CONFIG = "config.json"
SUMMARY = "summary.json"
EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
SNAPSHOTS = "snapshots"
EVENTS = "events.out.tfevents.*"
REPLAY = "replay.mp4"
CHECKPOINT = "checkpoint"
STATE = "state.pt"
EARLIER = "earlier"
LOCK = ".lock"


def event_files(folder: Path) -> list[Path]:
    """Those named as TensorBoard's writer names them, which leaves out a user's `.bak`."""
    return sorted(path for path in folder.glob(EVENTS) if re.fullmatch(r".*tfevents\.\d{10}\..+\.\d+", path.name))
