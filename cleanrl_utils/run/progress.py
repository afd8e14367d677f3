"""What a run measures: its time by phase, its episodes and its speed; and the bar or lines that show its progress."""

import sys
import time
from collections import Counter, deque
from datetime import timedelta
from typing import Any

from cleanrl_utils import distributed
from cleanrl_utils.envs import episode_reports
from cleanrl_utils.run.tracking import Logs

LINE_SECONDS = 30
_WRITE_SECONDS = 1


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.total = total
        self.returns: deque[float] = deque(maxlen=100)
        self._step = step
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                total=total,
                initial=step,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
                desc="starting",
                dynamic_ncols=True,
                mininterval=0.5,
                miniters=0,
            )
        self._samples = deque([(self._last_line, step)], maxlen=600)  # a second or more apart

    def recent_return(self) -> float | None:
        return sum(self.returns) / len(self.returns) if self.returns else None

    def update(self, step: int) -> None:
        self._step = step
        if time.monotonic() - self._samples[-1][0] >= 1:
            self._show(LINE_SECONDS)

    def _show(self, line_seconds: float) -> None:
        now, step = time.monotonic(), self._step
        self._samples.append((now, step))
        if self._bar is not None:
            self._bar.n = min(step, self.total)
            self._bar.set_description_str(self._describe())
        elif now - self._last_line >= line_seconds:
            self._last_line = now
            print(self._describe(), flush=True)

    def _describe(self) -> str:
        (then, first), (now, step) = self._samples[0], self._samples[-1]
        rate = (step - first) / max(now - then, 1e-9)
        left = timedelta(seconds=min(max(0, self.total - step) // rate, 1e12)) if rate else "?"
        recent = f", return {self.recent_return():.2f}" if self.returns else ""
        return f"step {step:,}/{self.total:,}, {rate:,.0f} steps/s, {left} left{recent}"

    def finish(self) -> None:
        self._show(line_seconds=0)
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Metrics:
    """Only rank 0 has `logs`, and shows progress."""

    def __init__(self, step: int, total: int, seconds: dict[str, Any], episodes: list[Any], logs: Logs | None) -> None:
        self.logs = logs
        self.progress: Any = Progress(step, total) if logs else None
        if self.progress:
            self.progress.returns.extend(score for _, score, _, _ in episodes)
        self.seconds: Any = Counter(seconds)  # by phase, over every start of this run
        self.episodes = len(episodes)  # how many have been written
        self.now = self._written_at = time.perf_counter()  # as of the last lap
        self._origin = self.now - self.seconds.total()
        self._waiting: list[tuple[int, float, int, float]] = []
        self._last_log = step, self.seconds.copy()

    def lap(self, phase: str, step: int) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self.now
        self.now = now
        if now - self._written_at >= _WRITE_SECONDS and self.logs:
            self._written_at = now
            if distributed.size() == 1:
                self.write_episodes()
            self.logs.flush()
            self.progress.update(step)

    def note_episodes(self, infos: dict[str, Any], step: int) -> None:
        if "episode" in infos or "final_info" in infos:
            self._waiting += [
                (step, score, length, self.now - self._origin) for _, score, length in episode_reports(infos)
            ]

    def write_episodes(self) -> None:
        """Under torchrun this is an exchange, which every rank must make."""
        episodes = [episode for episodes in distributed.gather(self._waiting) for episode in episodes]
        self._waiting = []
        self.episodes += len(episodes)
        if self.logs:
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
