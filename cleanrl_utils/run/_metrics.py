"""What a run measures: its time by phase, its episodes and its speed."""

import time
from collections import Counter
from typing import Any

from cleanrl_utils import distributed
from cleanrl_utils.envs import _reports
from cleanrl_utils.run.progress import Progress
from cleanrl_utils.run.tracking import Logs

WRITE_SECONDS = 1


class Metrics:
    """Only rank 0 has `logs` and `progress`."""

    def __init__(
        self, step: int, seconds: dict[str, Any], episodes: int, logs: Logs | None, progress: Progress | None
    ) -> None:
        self.logs, self.progress = logs, progress
        self.seconds: Any = Counter(seconds)  # by phase, over every start of this run
        self.episodes = episodes  # how many have been written
        self.now = self._written_at = time.perf_counter()  # as of the last lap
        self._origin = self.now - self.seconds.total()
        self._waiting: list[tuple[int, float, int, float]] = []
        self._last_log = step, self.seconds.copy()

    def lap(self, phase: str, step: int) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self.now
        self.now = now
        if now - self._written_at >= WRITE_SECONDS and self.logs and self.progress:
            self._written_at = now
            if distributed.size() == 1:
                self.write_episodes()
            self.logs.flush()
            self.progress.update(step)

    def note_episodes(self, infos: dict[str, Any], step: int) -> None:
        if "episode" in infos or "final_info" in infos:
            self._waiting += [(step, score, length, self.now - self._origin) for _, score, length in _reports(infos)]

    def write_episodes(self) -> None:
        """Under torchrun this is an exchange, which every rank must make."""
        episodes = [episode for episodes in distributed.gather(self._waiting) for episode in episodes]
        self._waiting = []
        self.episodes += len(episodes)
        if self.logs and self.progress:
            epoch = time.time() - (time.perf_counter() - self._origin)
            for episode in sorted(episodes, key=lambda episode: episode[0]):
                self.logs.episode(*episode, at=epoch + episode[3])
                self.progress.returns.append(episode[1])

    def log(self, scalars: dict[str, float], step: int) -> None:
        self.write_episodes()
        last_step, last_seconds = self._last_log
        if step > last_step and (spent := self.seconds - last_seconds):
            scalars["charts/SPS"] = (step - last_step) / spent.total()
            scalars |= {f"time/{phase}": seconds / spent.total() for phase, seconds in spent.items()}
            self._last_log = step, self.seconds.copy()
        if self.logs:
            self.logs.scalars(scalars, step)
            if self.logs.mirror:
                self.logs.mirror.send_new_videos(step)
