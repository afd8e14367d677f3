"""DQN with a full replay buffer of real frames: its speed, its memory, and the cost of stopping and resuming.

Takes a few minutes on two cores, and 9 GB of memory.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import measure
from cleanrl_utils import markdown

WINDOW = 400
WINDOWS = 4  # per turn, of which the first warms up


class Trainer:
    """The real script, learning once its buffer is full. It is frozen whenever it is not being timed."""

    def __init__(self, size: int, env_id: str, folder: Path) -> None:
        self.size, self.folder = size, folder
        flags = ["--env-id", env_id, "--buffer-size", size, "--learning-starts", size, "--end-e", 1, "--cuda", False]
        flags += ["--log-every", WINDOW, "--checkpoint-minutes", 0, "--run-dir", folder]
        self.command = [sys.executable, "-m", "benchmarks.quick_fill", *map(str, flags)]

    def start(self) -> float:
        """Return the seconds until it is ready to train."""
        started = time.monotonic()
        self.process = subprocess.Popen(self.command, cwd=measure.ROOT, stdout=subprocess.PIPE, text=True)
        if not self.process.stdout or not self.process.stdout.readline().startswith("Device"):
            raise RuntimeError("the script did not start")
        return time.monotonic() - started

    def last_step(self) -> int:
        with (self.folder / "episodes.csv").open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 200))
            field = file.read().splitlines()[-1].split(b",")[0]
        return int(field) if field.isdigit() else 0

    def run_until(self, step: int) -> None:
        self.process.send_signal(signal.SIGCONT)
        while self.last_step() < step:
            if self.process.poll() is not None:
                raise RuntimeError("the script ended early")
            time.sleep(0.2)
        self.process.send_signal(signal.SIGSTOP)

    def stop(self) -> float:
        """Return the seconds from SIGTERM to exit."""
        started = time.monotonic()
        self.process.send_signal(signal.SIGTERM)
        self.process.send_signal(signal.SIGCONT)
        if self.process.wait() != 128 + signal.SIGTERM:
            raise RuntimeError(f"the script ended with exit code {self.process.returncode}")
        return time.monotonic() - started


def compare(trainers: list[Trainer], rounds: int) -> list[list[object]]:
    for trainer in trainers:
        trainer.start()
        trainer.run_until(trainer.size + WINDOW)
    turns: dict[Trainer, list[tuple[int, int]]] = {trainer: [] for trainer in trainers}
    for trainer in trainers * rounds:
        first = trainer.last_step()
        trainer.run_until(first + WINDOWS * WINDOW)
        turns[trainer].append((first + WINDOW, trainer.last_step()))

    rows: list[list[object]] = []
    for trainer in trainers:
        memory = psutil.Process(trainer.process.pid).memory_info().rss
        stop = trainer.stop()
        marks = measure.logged_marks(trainer.folder)
        rates = [rate for a, b in turns[trainer] for rate in measure.rates([m for m in marks if m[0] <= b], a)]
        disk = sum(path.stat().st_size for path in (trainer.folder / "checkpoint").iterdir())
        resume = trainer.start()
        trainer.run_until(trainer.last_step() + WINDOW)
        times = [f"{seconds:.1f} s" for seconds in (stop, resume, trainer.stop())]
        rows.append(
            [f"{trainer.size:,}", measure.spread(rates), f"{memory / 1e9:.2f} GB", f"{disk / 1e9:.2f} GB", *times]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--env-id", default="BreakoutNoFrameskip-v4")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        trainers = [Trainer(size, args.env_id, Path(temporary, str(size))) for size in args.sizes]
        try:
            rows = compare(trainers, args.rounds)
        finally:
            for child in psutil.Process().children():
                child.kill()
    header = ["Buffer", "Steps/s: median (range)", "Memory", "Disk", "Stop, nothing saved yet", "Resume", "Next stop"]
    print(f"{measure.hardware('cpu')}; {args.env_id}.\n\n{markdown.table(header, rows)}")


if __name__ == "__main__":
    main()
