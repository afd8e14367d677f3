"""Our scripts and Stable-Baselines3, in turn, on the same work. docs/performance.md explains the method."""

import argparse
import json
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import measure
from cleanrl_utils.system import markdown

# Multiply-adds x 2 of the convolutions and linear layers, for one step's share of acting and learning.
FLOP_PER_STEP = {"dqn": 564e6, "ppo": 602e6}


@dataclass
class Workload:
    algorithm: str
    window: int  # steps per timing
    windows: int  # timed, after one more that warms up
    learning_starts: int = 0

    @property
    def warm_until(self) -> int:
        return self.learning_starts + self.window

    @property
    def total(self) -> int:
        return self.warm_until + self.windows * self.window

    @property
    def gradient_steps(self) -> int:
        return (self.total - self.learning_starts) // 4 if self.algorithm == "dqn" else self.total // 2048 * 3


@dataclass
class Contender:
    name: str
    flags: list[str]
    is_peer: bool = False
    rates: list[float] = field(default_factory=list)
    start_ups: list[float] = field(default_factory=list)
    memory: float = 0
    split: str = ""

    def run(self, work: Workload, device: str) -> None:
        flags = [*self.flags, "--total-timesteps", work.total]
        if work.algorithm == "dqn":
            flags += ["--learning-starts", work.learning_starts, "--buffer-size", 100_000]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if self.is_peer:
                flags += ["--window", work.window, "--device", device, "--out", folder / "summary.json"]
                started, memory = measure.execute("-m", "benchmarks.sb3_peer", work.algorithm, *flags)
            else:
                flags += ["--cuda", device == "cuda", "--run-dir", folder]
                started, memory = measure.execute(*our_command(work), *flags)
            summary = json.loads((folder / "summary.json").read_text())
            marks = summary["marks"] if self.is_peer else measure.logged_marks(folder)
        if summary["gradient_steps"] != work.gradient_steps:
            raise RuntimeError(f"{self.name} made {summary['gradient_steps']} updates, not {work.gradient_steps}")
        steady = measure.rates(marks, work.warm_until)
        self.rates += steady
        self.start_ups.append(marks[0][1] - started)
        self.memory = max(self.memory, memory)
        if not self.is_peer:
            shares = [
                summary["seconds"][phase] / summary["wall_time"] for phase in ("environments", "acting", "learning")
            ]
            self.split = " / ".join(f"{share:.0%}" for share in shares)


def our_command(work: Workload) -> list[object]:
    if work.algorithm == "dqn":  # epsilon at its final value, as for nine tenths of a real run
        return ["dqn_atari.py", "--start-e", 0.01, "--log-every", work.window]
    return ["ppo_procgen.py", "--num-steps", work.window // 64, "--num-minibatches", work.window // 2048]


def contenders(algorithm: str, device: str, all_peers: bool) -> list[Contender]:
    found = [Contender("onefile-rl", [])]
    if device == "cuda":
        for flags in (["--cuda-graphs"], ["--cuda-graphs", "--compile", "--precision", "bf16"]):
            found.append(Contender(f"onefile-rl {' '.join(flags)}", flags))
    kinds = {"envpool": "EnvPool"}
    if algorithm == "dqn" and all_peers:
        kinds |= {"dummy": "DummyVecEnv", "subproc": "SubprocVecEnv"}
    return found + [Contender(f"Stable-Baselines3, {name}", ["--envs", kind], True) for kind, name in kinds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=["dqn", "ppo"], default=["dqn", "ppo"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--all-peers", action="store_true", help="also try Stable-Baselines3's own vector environments")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if args.rounds < 1 or (args.device == "cuda" and not torch.cuda.is_available()):
        parser.error("--rounds must be 1 or more, and --device cuda needs a GPU")
    if args.device == "cuda":
        workloads = {"dqn": Workload("dqn", 2000, 5, learning_starts=2000), "ppo": Workload("ppo", 16384, 3)}
    else:
        workloads = {"dqn": Workload("dqn", 400, 5, learning_starts=400), "ppo": Workload("ppo", 2048, 2)}

    matmul, rows = measure.matmul_rate(args.device), []
    for algorithm in args.algorithms:
        entrants = contenders(algorithm, args.device, args.all_peers)
        for _ in range(args.rounds):
            for entrant in entrants:
                entrant.run(workloads[algorithm], args.device)
                print(f"{algorithm}, {entrant.name}: {measure.spread(entrant.rates)} steps/s so far", flush=True)
        best_peer = max(statistics.median(entrant.rates) for entrant in entrants if entrant.is_peer)
        for entrant in entrants:
            median = statistics.median(entrant.rates)
            speed = [measure.spread(entrant.rates), f"{median / best_peer:.2f}x"]
            costs = [f"{statistics.median(entrant.start_ups):.1f} s", f"{entrant.memory:.2f} GB"]
            share = f"{median * FLOP_PER_STEP[algorithm] / matmul:.0%}"
            rows.append([f"{algorithm.upper()}, {entrant.name}", *speed, *costs, share, entrant.split])

    header = ["", "Steps/s: median (range)", "Ratio", "Start-up", "Peak host memory", "Of matmul rate"]
    table = markdown.table([*header, "Games / acting / learning"], rows)
    text = f"{measure.hardware(args.device)}; matrix products at {matmul / 1e9:,.0f} GFLOP/s.\n\n{table}\n"
    print(f"\n{text}")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(text)


if __name__ == "__main__":
    main()
