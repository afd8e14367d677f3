"""Progress: a bar in a terminal, and occasional plain lines in a log file."""

import sys
import time
from collections import deque

from tqdm import tqdm

LINE_SECONDS = 30


class Progress:
    def __init__(self, step: int, total: int) -> None:
        self.total = total
        self.returns: deque[float] = deque(maxlen=100)
        self._step = step
        self._last_line = time.monotonic()
        self._bar = tqdm(
            total=total,
            initial=step,
            disable=not sys.stderr.isatty(),
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            desc="starting",
            dynamic_ncols=True,
            mininterval=0.5,
            miniters=0,
        )
        self._samples = deque([(self._last_line, step)], maxlen=600)  # a second or more apart

    def update(self, step: int) -> None:
        self._step = step
        if time.monotonic() - self._samples[-1][0] >= 1:
            self._show(LINE_SECONDS)

    def _show(self, line_seconds: float) -> None:
        now, step = time.monotonic(), self._step
        self._samples.append((now, step))
        if not self._bar.disable:
            self._bar.n = min(step, self.total)
            self._bar.set_description_str(self._describe())
        elif now - self._last_line >= line_seconds:
            self._last_line = now
            print(self._describe(), flush=True)

    def _describe(self) -> str:
        (then, first), (now, step) = self._samples[0], self._samples[-1]
        rate = (step - first) / max(now - then, 1e-9)
        left = tqdm.format_interval(max(0, self.total - step) / rate) if rate else "?"
        recent = f", return {sum(self.returns) / len(self.returns):.2f}" if self.returns else ""
        return f"step {step:,}/{self.total:,}, {rate:,.0f} steps/s, {left} left{recent}"

    def finish(self) -> None:
        self._show(line_seconds=0)
        self.close()

    def close(self) -> None:
        self._bar.close()
