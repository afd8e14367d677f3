"""Kill each script at random moments, and audit its folder after every kill. Then watch PPO's memory.

docs/resuming.md and docs/performance.md have the methods and the figures.
"""

import argparse
import csv
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from benchmarks import measure, scripts
from benchmarks.measure import check
from cleanrl_utils import cli
from cleanrl_utils.storage import checkpoint, csv_logs, layout, models
from cleanrl_utils.system import markdown

USERS_FILES = ("notes.txt", "replay.mp4", "events.out.tfevents.1.bak")
SETTINGS = {"total_timesteps": 1024, "num_envs": 1, "num_steps": 32, "train_frequency": 32, "save_model": True}
SETTINGS |= {"eval_episodes": 1, "eval_epsilon": 1, "cuda": False}


SNAPSHOTS = {"save_every": 100, "eval_every": 400}


def train(name: str, folder: Path, checkpoint_minutes: float, settings: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    script = scripts.load(name)
    with open(folder.with_suffix(".log"), "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if scripts.flags_of(script, lstm_size=0):  # its minibatches are of whole games, and there is one
        settings = settings | {"num_minibatches": 1}
    args = scripts.brief(script, **settings, run_dir=str(folder), checkpoint_minutes=checkpoint_minutes)
    cli.run(lambda: script.train(args))


class Audit:
    """What a folder has held, and must go on holding."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step = folder, -1
        self.episodes: list[tuple[int, float, int, float]] = []
        self.own: tuple[str, ...] = ()

    def after_a_kill(self) -> None:
        check(all((self.folder / name).read_text() == name for name in self.own), "a user's file changed")
        if not self.own and (self.folder / layout.CONFIG).exists():  # before that, they would be another's results
            self.own = USERS_FILES
            for name in self.own:
                (self.folder / name).write_text(name)
        state = checkpoint.read_state(self.folder / layout.CHECKPOINT)
        step = state["counters"]["global_step"] if state else -1
        check(step >= self.step, "the checkpoint went back")
        if state:
            episodes = [row for row in csv_logs.read(self.folder / layout.EPISODES).tolist() if row[0] <= step]
            check(episodes[: len(self.episodes)] == self.episodes, "an episode before the checkpoint was lost")
            check(len(episodes) == state["episodes"], "the checkpoint counts other episodes than the file holds")
            self.step, self.episodes = step, episodes

    def at_the_end(self, unbroken: dict[str, Any]) -> None:
        summary, state = layout.read_summary(self.folder), checkpoint.read_state(self.folder / layout.CHECKPOINT)
        assert summary and state
        check(all(summary[name] == unbroken[name] for name in state["counters"]), "the counters are not exact")
        updates = {int(entry["step"]) for entry in state["parts"]["optimizer"]["state"].values()}
        check(updates == {summary["gradient_steps"]} and summary["evaluation"], "the result is not whole")
        events = [
            event for path in layout.event_files(self.folder) for event in LegacyEventFileLoader(str(path)).Load()
        ]
        points = [(value.tag, event.step, value.simple_value) for event in events for value in event.summary.value]
        returns = [point[1:] for point in points if point[0] == "charts/episodic_return"]
        check(returns == [row[:2] for row in self.episodes], "TensorBoard and episodes.csv differ")
        speeds = [step for tag, step, _ in points if tag == "charts/SPS"]
        check(speeds == sorted(set(speeds)), "a step is logged twice")
        check(not list(self.folder.rglob("*.partial")), "a partial file is left")


def history(folder: Path) -> tuple[list[int], list[str]]:
    """The steps of the snapshots and of the evaluations. The best model has to be that of the best evaluation."""
    rows = list(csv.DictReader((folder / layout.EVALUATIONS).read_text().splitlines()))
    steps = [models.read(folder / layout.snapshot_name(step)).label["step"] for step in layout.snapshot_steps(folder)]
    if len(rows) > 1:
        best = max(reversed(rows), key=lambda row: float(row["return"]))
        kept = models.read(folder / layout.BEST).label
        check(kept["step"] == int(best["global_step"]), "the best model is not that of the best evaluation")
    return steps, [row["global_step"] for row in rows]


def soak(name: str, kills: int, top: Path, rng: random.Random, settings: dict[str, Any]) -> Counter[str]:
    """Each start is forked from a process that has the libraries loaded, so that no kill is spent on imports."""
    context = multiprocessing.get_context("forkserver")

    def start(folder: Path, seconds: float | None) -> int | None:
        process = context.Process(target=train, args=(name, folder, rng.choice([0.001, 0.005]), settings))
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode

    for attempt in ("warm-up", "unbroken"):
        began = time.monotonic()
        check(start(top / f"{name}-{attempt}", None) == 0, f"{name} failed with no kill")
    longest, unbroken = (time.monotonic() - began) / 2, layout.read_summary(top / f"{name}-unbroken") or {}

    tally: Counter[str] = Counter()
    while tally["Kills"] < kills:
        audit, code = Audit(top / f"{name}-{tally['Runs finished']}"), None
        while code != 0:
            code = start(audit.folder, rng.uniform(0, longest) if tally["Kills"] < kills else None)
            check(code in (0, -signal.SIGKILL), f"exit code {code}; see {audit.folder}.log")
            audit.after_a_kill()
            if code:
                tally["Kills"] += 1
                tally["While a file was half written"] += any(audit.folder.rglob("*.partial"))
                tally["Before the first checkpoint"] += audit.step < 0
                tally["After the last checkpoint"] += audit.step == unbroken["global_step"]
        audit.at_the_end(unbroken)
        check(
            history(audit.folder) == history(top / f"{name}-unbroken"), "a snapshot or evaluation is missing or extra"
        )
        tally["Runs finished"] += 1
        tally["Their episodes"] += len(audit.episodes)
        print(f"{name}: {tally['Kills']} kills, {tally['Runs finished']} runs finished", flush=True)
    return tally


def memory(iterations: int, folder: Path) -> list[float]:
    """PPO's peak resident memory so far, in MB, after each iteration at its defaults."""
    args = scripts.load("ppo_procgen").Args()
    rollout = args.num_envs * args.num_steps
    flags = ["--no-cuda", "--total-timesteps", str((iterations + 1) * rollout), "--run-dir", str(folder)]
    process = subprocess.Popen([sys.executable, "ppo_procgen.py", *flags], cwd=scripts.ROOT, stdout=subprocess.DEVNULL)
    peaks: list[float] = []
    try:
        while len(peaks) < iterations:
            time.sleep(5)
            check(process.poll() is None, "PPO ended early")
            if len(measure.logged_marks(folder)[1:] if layout.event_files(folder) else []) > len(peaks):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)
                now = psutil.Process(process.pid).memory_info().rss / 1e6
                print(f"PPO, iteration {len(peaks)}: {now:,.0f} MB, peak {peaks[-1]:,.0f} MB", flush=True)
    finally:
        process.kill()
        process.wait()
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each script (default: 100)")
    parser.add_argument("--iterations", type=int, default=30, help="of PPO, for its memory (default: 30)")
    parser.add_argument("--scripts", nargs="+", choices=scripts.names(), default=scripts.names())
    parser.add_argument("--snapshots", action="store_true", help="also save and evaluate along the way")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    top, rng = Path(tempfile.mkdtemp(prefix="soak-")), random.Random(args.seed)
    print(f"{measure.hardware('cpu')}. The folders are left in {top}.", flush=True)
    os.environ["XDG_STATE_HOME"] = str(top / "state")
    multiprocessing.set_forkserver_preload(
        [*scripts.names(), "torch._dynamo", "stable_baselines3", "benchmarks.measure"]
    )
    if args.kills > 0:
        settings = SETTINGS | (SNAPSHOTS if args.snapshots else {})
        tallies = {name: soak(name, args.kills, top, rng, settings) for name in args.scripts}
        columns = list(next(iter(tallies.values())))
        print(markdown.table(["", *columns], [[name, *(tally[c] for c in columns)] for name, tally in tallies.items()]))
        print("Every audit passed.", flush=True)
    if args.iterations > 0:
        peaks = memory(args.iterations, top / "memory")
        half = len(peaks) // 2
        growth = (peaks[-1] - peaks[half - 1]) / (len(peaks) - half)
        print(f"PPO's peak: {peaks[-1]:,.0f} MB. It grew by {growth:.1f} MB an iteration over the second half.")


if __name__ == "__main__":
    main()
