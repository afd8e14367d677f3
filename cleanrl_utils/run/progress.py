"""Progress: a bar in a terminal, and occasional plain lines in a log file."""

import sys
import time
from collections import deque
from datetime import timedelta

LINE_SECONDS = 30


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
        recent = f", return {sum(self.returns) / len(self.returns):.2f}" if self.returns else ""
        return f"step {step:,}/{self.total:,}, {rate:,.0f} steps/s, {left} left{recent}"

    def finish(self) -> None:
        self._show(line_seconds=0)
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
