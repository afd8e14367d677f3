"""How far a run is, from the ends of its logs."""

import itertools
import statistics
from pathlib import Path
from typing import NamedTuple

from cleanrl_utils.storage import _episodes, _layout, _records
from cleanrl_utils.system import _events

_RECENT_EPISODES = 100
_RECENT_SPEEDS = 5
_LAST_BYTES = 1 << 19


class Progress(NamedTuple):
    step: int
    total: int
    recent_return: float | None
    speed: float | None  # steps a second

    @property
    def seconds_left(self) -> float | None:
        return max(0, self.total - self.step) / self.speed if self.speed else None


def read(folder: Path) -> Progress:
    total, summary = _records.read_config(folder)["args"]["total_timesteps"], _records.read_summary(folder)
    path = folder / _layout.EPISODES
    episodes = _episodes.latest(path, _RECENT_EPISODES) if path.exists() else []
    recent = sum(episode[1] for episode in episodes) / len(episodes) if episodes else None
    if summary:
        step, seconds = summary["global_step"], summary["wall_time"]
        return Progress(step, total, recent, step / seconds if seconds else None)

    logged = _events.newest_first(_layout.event_files(folder), "charts/SPS", _LAST_BYTES)
    speeds = [(step, speed) for step, speed in itertools.islice(logged, _RECENT_SPEEDS) if speed > 0]
    step = max([0, *(step for step, _ in speeds), *(episode[0] for episode in episodes)])
    if speeds:
        return Progress(step, total, recent, statistics.harmonic_mean(speed for _, speed in speeds))
    return Progress(step, total, recent, step / episodes[-1][3] if episodes and episodes[-1][3] > 0 else None)
