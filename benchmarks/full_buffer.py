"""DQN with a full replay buffer of real frames: its speed, its memory, and the cost of stopping and resuming.

Takes about five minutes on two cores, and 10 GB of memory.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import measure
from benchmarks.quick_fill import TURN_PREFIX, TURN_STEPS
from cleanrl_utils.scores import stats
from cleanrl_utils.system import markdown

WARM_UP_TURNS = 4


class Trainer:
    """The real script, learning once its buffer is full. Between turns it waits, and uses no core."""

    def __init__(self, size: int, env_id: str, folder: Path) -> None:
        self.size, self.folder = size, folder
        flags = ["--env-id", env_id, "--buffer-size", size, "--learning-starts", size, "--cuda", False]
        flags += ["--total-timesteps", 10 * size + 1_000_000, "--end-e", 1, "--checkpoint-minutes", 0]
        self.command = [sys.executable, "-m", "benchmarks.quick_fill", *map(str, flags), "--run-dir", str(folder)]

    def _read(self, prefix: str) -> str:
        for line in self.process.stdout:
            if line.startswith(prefix):
                return line.removeprefix(prefix)
        raise RuntimeError(f"the script ended early, with exit code {self.process.wait()}")

    def start(self) -> float:
        """Launch it, and let it take its first turn. Return the seconds until it was ready to train."""
        started, pipe = time.monotonic(), subprocess.PIPE
        self.process: Any = subprocess.Popen(self.command, cwd=measure.ROOT, stdin=pipe, stdout=pipe, text=True)
        self._read("Device")
        ready = time.monotonic()
        self._read(TURN_PREFIX)
        return ready - started

    def take_turn(self) -> float:
        """Return its steps a second."""
        print(file=self.process.stdin, flush=True)
        return TURN_STEPS / float(self._read(TURN_PREFIX))

    def stop(self) -> float:
        """Return the seconds from SIGTERM to exit."""
        started = time.monotonic()
        self.process.send_signal(signal.SIGTERM)
        self.process.communicate()  # closing its input ends the wait for a turn
        if self.process.returncode != 128 + signal.SIGTERM:
            raise RuntimeError(f"the script ended with exit code {self.process.returncode}")
        return time.monotonic() - started


def rates_in_turn(trainers: list[Any], rounds: int) -> np.ndarray:
    """Steps a second by trainer and round. A round is brief, and reverses the last one's order, to cancel drift."""
    rates = np.zeros((len(trainers), rounds))
    order = list(enumerate(trainers))
    for number in range(rounds):
        for i, trainer in order:
            rates[i, number] = trainer.take_turn()
        order.reverse()
    return rates


def relative_speed(rates: np.ndarray, baseline: np.ndarray) -> str:
    """The geometric mean of the rounds' ratios, and its 95% bootstrap interval."""
    logs = [np.log(rates / baseline)]
    bounds = stats.interval(logs, stats.mean)
    return f"{np.exp(stats.mean(logs)):.3f}" + (" ({:.3f} to {:.3f})".format(*np.exp(bounds)) if bounds else "")


def compare(trainers: list[Trainer], rounds: int) -> list[list[object]]:
    for trainer in trainers:
        trainer.start()
    rates = rates_in_turn(trainers, WARM_UP_TURNS + rounds)[:, WARM_UP_TURNS:]

    rows: list[list[object]] = []
    for trainer, own in zip(trainers, rates, strict=True):
        speed = [measure.spread(list(own)), relative_speed(own, rates[0]) if rows else ""]
        memory = psutil.Process(trainer.process.pid).memory_info().rss
        times = [trainer.stop()]
        disk = sum(path.stat().st_size for path in (trainer.folder / "checkpoint").iterdir())
        times += [trainer.start(), trainer.stop()]
        sizes = [f"{size / 1e9:.2f} GB" for size in (memory, disk)]
        rows.append([f"{trainer.size:,}", *speed, *sizes, *(f"{seconds:.1f} s" for seconds in times)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", type=int, default=[100_000, 1_000_000], help="repeat one to see the noise")
    add("--env-id", default="BreakoutNoFrameskip-v4")
    add("--rounds", type=int, default=80, help=f"turns of {TURN_STEPS} steps for each size (default: 80)")
    args = parser.parse_args()
    if args.rounds < 1 or min(args.sizes) < 8:
        parser.error("--rounds must be 1 or more, and --sizes 8 or more")
    with tempfile.TemporaryDirectory() as temporary:
        trainers = [Trainer(size, args.env_id, Path(temporary, str(i))) for i, size in enumerate(args.sizes)]
        try:
            rows = compare(trainers, args.rounds)
        finally:
            for child in psutil.Process().children():
                child.kill()
    header = ["Buffer", "Steps/s: median (range)", "Ratio to the first (95% interval)", "Memory", "Disk"]
    table = markdown.table([*header, "Stop, nothing saved yet", "Resume", "Next stop"], rows)
    print(f"{measure.hardware('cpu')}; {args.env_id}.\n\n{table}")


if __name__ == "__main__":
    main()
