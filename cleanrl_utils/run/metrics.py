"""What a run measures: its time by phase, its episodes and its speed. It also shows the progress."""

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from cleanrl_utils import distributed
from cleanrl_utils.envs import finished_episodes, successes
from cleanrl_utils.run.logs import Logs
from cleanrl_utils.system.console import readable

WRITE_SECONDS = 1
_PROGRESS = "step {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left{postfix}"


class _Progress(tqdm):
    """A bar on a terminal. A log file gets a line every 30 seconds."""

    monitor_interval = 0  # tqdm's watchdog thread is not needed

    def __init__(self, step: int, total: int) -> None:
        self.set_lock(threading.RLock())  # tqdm's own lock can start a process
        self._has_bar = sys.stderr.isatty()
        super().__init__(
            initial=step,
            total=total,
            unit=" steps",
            bar_format="{percentage:3.0f}%|{bar}| " + _PROGRESS if self._has_bar else _PROGRESS,
            dynamic_ncols=self._has_bar,
            mininterval=0 if self._has_bar else 30,
            miniters=0,
            leave=self._has_bar,
            smoothing=0.05,
            file=sys.stderr if self._has_bar else sys.stdout,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._has_bar:
            return super().display(msg, pos)
        return print(self, flush=True)

    def clear(self, nolock: bool = False) -> None:
        if self._has_bar:
            super().clear(nolock)


class Metrics:
    """Every rank measures. Only rank 0, which calls `writing_to`, logs and shows progress."""

    def __init__(self, step: int, seconds: dict[str, float]) -> None:
        self._logs: Logs | None = None
        self._seconds: Any = Counter(seconds)  # by phase, over every start of this run
        self._step = step
        self._episodes = 0  # how many have been logged, by which a report sees that rows were lost
        self._waiting: list[tuple[int, float, int, float, bool | None]] = []
        self._successes: deque[bool | None] = deque(maxlen=100)
        self._reports_success = False
        self._last_lap = self._last_write = time.perf_counter()
        self._origin = self._last_lap - self._seconds.total()  # where `wall_time` is 0
        self._last_log = step, self._seconds.copy()

    @contextmanager
    def writing_to(self, logs: Logs, total_steps: int, episodes: int, latest: list[Any]) -> Iterator[None]:
        """The run has logged that many `episodes` so far, which end with the `latest`."""
        self._logs, self._episodes = logs, episodes
        self._returns = deque((score for _, score, _, _ in latest), maxlen=100)
        with _Progress(self._last_log[0], total_steps) as self._progress:
            try:
                yield
            finally:
                self._show_progress(self._step)

    def lap(self, phase: str, step: int) -> None:
        now = time.perf_counter()
        self._seconds[phase] += now - self._last_lap
        self._last_lap, self._step = now, step
        if now - self._last_write >= WRITE_SECONDS and self._logs:
            self._last_write = now
            if distributed.size() == 1:
                self.write_episodes()
            self._logs.flush()
            self._show_progress(step)

    def _show_progress(self, step: int) -> None:
        if self._returns:
            self._progress.set_postfix_str(f"return {readable(float(np.mean(self._returns)))}", refresh=False)
        self._progress.update(min(step, self._progress.total) - self._progress.n)

    def end_progress(self, step: int) -> None:
        self._show_progress(step)
        self._progress.close()

    def note_episodes(self, infos: dict[str, Any], step: int) -> None:
        if "episode" in infos or "final_info" in infos:
            for (score, length), success in zip(finished_episodes(infos), successes(infos), strict=True):
                self._waiting.append((step, score, length, self._last_lap - self._origin, success))

    def write_episodes(self) -> None:
        """Under torchrun this is an exchange, which every rank must make."""
        episodes = [episode for of_rank in distributed.gather(self._waiting) for episode in of_rank]
        self._waiting = []
        self._episodes += len(episodes)
        if self._logs:
            unix_origin = time.time() - (time.perf_counter() - self._origin)
            for step, score, length, wall_time, success in sorted(episodes, key=lambda episode: episode[0]):
                self._logs.episode(step, score, length, wall_time, at=unix_origin + wall_time)
                self._returns.append(score)
                self._successes.append(success)
                self._reports_success |= success is not None

    def log(self, scalars: dict[str, float], step: int) -> None:
        """Log them, with the speed and each phase's share of the time since the last call."""
        self.write_episodes()
        if self._reports_success:  # an episode that does not say has failed
            scalars["charts/success_rate"] = self._successes.count(True) / len(self._successes)
        last_step, last_seconds = self._last_log
        if step > last_step and (spent := self._seconds - last_seconds):
            scalars["charts/SPS"] = (step - last_step) / spent.total()
            scalars |= {f"time/{phase}": seconds / spent.total() for phase, seconds in spent.items()}
            self._last_log = step, self._seconds.copy()
        if self._logs:
            self._logs.scalars(scalars, step)

    def export(self) -> dict[str, Any]:
        return {"seconds": dict(self._seconds), "episodes": self._episodes}

    def summary(self) -> dict[str, Any]:
        return {
            "wall_time": self._seconds.total(),
            "seconds": self._seconds,
            "logged_episodes": self._episodes,
            "training_return": float(np.mean(self._returns)) if self._returns else None,
        }
