"""The CPU time and peak memory of `report` and `status` on a large made-up study.

python -m benchmarks.report_speed

The study is 4 variants x 16 games x 5 seeds of Procgen with held-out levels. To spare the disk, its games share
their logs through hard links; every run's files are read all the same.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl_utils import cli, scores
from cleanrl_utils.storage import csv_logs, layout
from cleanrl_utils.system import markdown

ROOT = Path(__file__).resolve().parent.parent
STEPS = 25_000_000


def records(events: Iterable[tuple[int, dict[str, float]]]) -> bytes:
    """Of an event file, for each step and its scalars."""
    content = io.BytesIO()
    writer = RecordWriter(content)
    for step, scalars in events:
        event = Event(wall_time=1e9 + step, step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    return content.getvalue()


def write_logs(folder: Path, episodes: int, rng: np.random.Generator) -> None:
    folder.mkdir(parents=True)
    steps = np.sort(rng.integers(STEPS, size=episodes))
    columns = steps, rng.poisson(1 + 9 * steps / STEPS) * 1.0, rng.integers(20, 1000, episodes), steps / 9000
    rows = zip(*(column.tolist() for column in columns), strict=True)
    (folder / layout.EPISODES).write_text("".join([csv_logs.HEADER, *map(csv_logs.line, rows)]))
    evaluated = range(STEPS // 25, STEPS + 1, STEPS // 25)
    lines = [
        f"{step},{split},{score}.0,100,{level}\n"
        for step in evaluated
        for split in ("train", "test")
        for level, score in enumerate(rng.poisson(1 + 6 * step / STEPS, 128))
    ]
    (folder / "evaluations.csv").write_text("".join(["global_step,split,return,length,level\n", *lines]))
    with (folder / "events.out.tfevents.1000000000.host.1.0").open("wb") as file:
        for step in evaluated:
            file.write(records([(step, {"charts/episodic_return": 1, "charts/episodic_length": 1})]) * (episodes // 25))
            file.write(records([(step, {"charts/SPS": 9000})]) * 60)
            file.write(records([(step, {"eval/test_levels_return": 1 + 6 * step / STEPS})]))


def write_study(folder: Path, episodes: int) -> None:
    rng = np.random.default_rng(0)
    for variant, seed in np.ndindex(4, 5):
        write_logs(logs := folder / "shared" / f"{variant}-{seed}", episodes, rng)
        for game in scores.PROCGEN:
            run = shutil.copytree(logs, folder / "runs" / f"{variant}-{game}-{seed}", copy_function=os.link)
            shutil.copy(ROOT / "ppo_procgen.py", run)
            flags = {"exp_name": "ppo", "env_id": game, "seed": seed, "model_scale": variant + 1}
            flags |= {"total_timesteps": STEPS, "distribution_mode": "easy", "num_levels": 200}
            saved = {"format_version": 1, "algorithm": "ppo", "script": "ppo_procgen.py", "run_name": "", "args": flags}
            evaluation = {"mean_return": rng.normal(10), "held_out": {"mean_return": rng.normal(7)}}
            summary = {"global_step": STEPS, "wall_time": STEPS / 9000, "evaluation": evaluation}
            (run / layout.CONFIG).write_text(json.dumps(saved))
            (run / layout.SUMMARY).write_text(json.dumps(summary))


def cost(*words: object) -> list[str]:
    """Of `python -m` with `words`: the seconds of user and system time, and the peak resident memory."""
    process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{words} failed")
    return [f"{usage.ru_utime + usage.ru_stime:.1f} s", f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"]


def main() -> None:
    parser = cli.Parser(prog="python -m benchmarks.report_speed", description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=100_000, help="in each run (default: 100000)")
    episodes = parser.parse(None).episodes
    with tempfile.TemporaryDirectory() as name:
        write_study(folder := Path(name), episodes)
        report = ["cleanrl_utils.report", folder / "runs", "--out", folder / "report"]
        rows = [["report", *cost(*report)]]
        rows += [["report --baselines --metric charts/SPS", *cost(*report, "--baselines", "--metric", "charts/SPS")]]
        for path in folder.glob(f"runs/*/{layout.SUMMARY}"):
            path.unlink()
        seconds, _ = cost("cleanrl_utils.status", folder / "runs")  # a child's peak is never below this process's
        rows += [["status, with no run finished", seconds, ""]]
    print(markdown.table([f"320 runs of {episodes:,} episodes", "CPU time", "Peak memory"], rows))


if __name__ == "__main__":
    cli.run(main)
