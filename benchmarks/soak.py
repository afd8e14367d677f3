"""Kill each script again and again, and audit its folder after every kill.

It uses only the scripts' command lines and the files in docs/run-folder.md. docs/resuming.md has the figures.
"""

import argparse
import contextlib
import csv
import importlib
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import measure, scripts

FORK = multiprocessing.get_context("fork")
# Imported once, before any run is forked, so that a start takes a fraction of a second.
LIBRARIES = ["torch._dynamo", "torch.utils.tensorboard", "stable_baselines3", "envpool", "ale_py"]
# Each script gets those that it has. Episodes are short, since one that a kill interrupts is never logged.
FLAGS = (
    "total_timesteps=1024 num_envs=1 max_episode_frames=200 cuda=False checkpoint_minutes=0.003 save_model=True "
    "eval_episodes=1 num_steps=32 num_minibatches=1 update_epochs=1 lstm_size=32 hidden_size=64 learning_starts=192 "
    "buffer_size=256 batch_size=8 train_frequency=8 target_network_frequency=64 log_every=64 "
    "save_every=256 eval_every=256 width=0.25 jumps=2 replay_ratio=0.03125 reset_every=300"
)
USER_FILES = ["notes.txt", "replay.mp4", "events.out.tfevents.1.bak"]


def train(command: list[str], folder: Path) -> None:
    """Runs in a forked process, as `python SCRIPT FLAGS --run-dir FOLDER` would."""
    with folder.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = [*command, f"--run-dir={folder}"]
    runpy.run_path(command[0], run_name="__main__")


def start(command: list[str], folder: Path, seconds: float | None = None, in_save: bool = False) -> bool:
    """Run the command, and return whether it was killed: after `seconds`, or with `in_save` at the next save after."""
    process = FORK.Process(target=train, args=(command, folder))
    process.start()
    process.join(seconds)
    before = checkpoint_files(folder)
    while in_save and process.is_alive() and checkpoint_files(folder) == before:
        time.sleep(0.0002)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"exit code {process.exitcode}; see {folder}.log"
    return process.exitcode != 0


def checkpoint_files(folder: Path) -> set[str]:
    with contextlib.suppress(FileNotFoundError):
        return set(os.listdir(folder / "checkpoint"))
    return set()


def is_half_saved(folder: Path, state: dict[str, Any] | None) -> bool:
    """Between saves, the checkpoint is `state.pt` and the chunks that it lists."""
    listed = 1 + sum(len(ring["chunks"]) for ring in state["rings"].values()) if state else 0
    return len(checkpoint_files(folder)) != listed


def load(path: Path) -> Any:
    return torch.load(path, weights_only=True) if path.exists() else None


def rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def scalars(folder: Path, tag: str) -> list[tuple[int, float]]:
    """The steps and values that TensorBoard shows."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []


def outcome(folder: Path) -> list[Any]:
    """What a finished run has in common with one that was never killed: its counters, files and evaluations."""
    state = load(folder / "checkpoint/state.pt")
    optimizer = next(part for name, part in state["parts"].items() if name.endswith("optimizer"))
    return [
        state["counters"],
        {int(entry["step"]) for entry in optimizer["state"].values()},
        is_half_saved(folder, state),
        sorted(path.name for path in [*folder.glob("[!e]*"), *folder.glob("snapshots/*")]),
        [row["global_step"] for row in rows(folder / "evaluations.csv")],
    ]


def kill_one_run(command: list[str], folder: Path, longest: float, kills: int, tally: Counter[str]) -> None:
    """Start and kill a run until it finishes, or until the script has had its `kills`."""
    step, episodes, was_killed = -1, list[dict[str, str]](), True
    while was_killed:
        before = checkpoint_files(folder)
        if tally["Kills"] < kills:
            was_killed = start(command, folder, random.uniform(0, longest), in_save=tally["Kills"] % 2 == 0)
        else:
            was_killed = start(command, folder)

        state = load(folder / "checkpoint/state.pt")
        assert state or step < 0, "the checkpoint is gone"
        if state:
            for path in map(folder.joinpath, USER_FILES):
                if step < 0:
                    path.write_text(path.name)
                assert path.read_text() == path.name, "a user's file changed"
            assert state["counters"]["global_step"] >= step, "the checkpoint went back"
            logged = rows(folder / "episodes.csv")[: state["episodes"]]
            assert len(logged) == state["episodes"] and logged[: len(episodes)] == episodes, "an episode was lost"
            step, episodes = state["counters"]["global_step"], logged
        if was_killed:
            tally["Kills"] += 1
            tally["During a save"] += is_half_saved(folder, state) and checkpoint_files(folder) != before
            tally["Before the first checkpoint"] += not state

    for name in USER_FILES:
        (folder / name).unlink()
    returns = [(int(row["global_step"]), float(row["return"])) for row in rows(folder / "episodes.csv")]
    assert len(returns) == len(episodes), "an episode is logged twice"
    drawn = scalars(folder, "charts/episodic_return")  # in float32, where the CSV has six decimals
    torch.testing.assert_close(drawn, returns, rtol=1e-6, atol=1e-6, msg="TensorBoard and episodes.csv differ")
    steps = [step for step, _ in scalars(folder, "charts/SPS")]
    assert steps == sorted(set(steps)), "a step is logged twice"
    if best := load(folder / "snapshots/best.cleanrl_model"):
        winner = max(reversed(rows(folder / "evaluations.csv")), key=lambda row: float(row["return"]))
        torch.testing.assert_close(
            best, load(folder / f"snapshots/{winner['global_step']}.cleanrl_model"), atol=0, rtol=0
        )
    tally["Runs finished"] += 1
    tally["Their episodes"] += len(episodes)


def soak(name: str, args: argparse.Namespace, top: Path) -> dict[str, Any]:
    random.seed(f"{name} {args.seed}")
    script = importlib.import_module(name)
    command = [
        str(script.__file__),
        *(f"--{flag}" for flag in FLAGS.split() if hasattr(script.Args, flag.split("=")[0])),
    ]
    if "continuous" in name:
        command.append('--env-kwargs={"max_episode_steps": 50}')
    began, unbroken = time.monotonic(), top / f"{name}-unbroken"
    start(command, unbroken)
    longest = (time.monotonic() - began) / 2

    tally: Counter[str] = Counter()
    while tally["Kills"] < args.kills:
        folder = top / f"{name}-{tally['Runs finished']}"
        kill_one_run(command, folder, longest, args.kills, tally)
        assert outcome(folder) == outcome(unbroken), f"{folder} has {outcome(folder)}, not {outcome(unbroken)}"
        print(f"{name}: {dict(tally)}", flush=True)
    return {"Script": name, **tally, "Seconds": round(time.monotonic() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="for each script (default: 30)")
    parser.add_argument("--scripts", nargs="+", choices=scripts.names(), default=scripts.names())
    parser.add_argument("--workers", type=int, default=2, help="scripts at once (default: 2)")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    top = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"{measure.hardware('cpu')}. The folders are left in {top}.", flush=True)
    os.environ["XDG_STATE_HOME"] = str(top / "state")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for name in LIBRARIES:
        importlib.import_module(name)
    with ProcessPoolExecutor(args.workers, FORK) as pool:
        tallies = [pool.submit(soak, name, args, top) for name in args.scripts]
    print(tabulate([tally.result() for tally in tallies], "keys", "github"))
    print("Every audit passed.")


if __name__ == "__main__":
    main()
