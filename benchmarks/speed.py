"""Our scripts and Stable-Baselines3, in turn, on the same work. docs/performance.md explains the method."""

import argparse
import json
import math
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

import cleanrl_utils
from benchmarks import measure, scripts
from cleanrl_utils import config
from cleanrl_utils.system import markdown

# Multiply-adds x 2 of the convolutions and linear layers, for one step's share of acting and learning.
FLOP_PER_STEP = {"dqn": 564e6, "pqn": 217e6, "rainbow": 856e6, "der": 444e6, "ppo": 602e6, "ppo_lstm": 612e6}
FLOP_PER_STEP["ppo_atari"] = 217e6
PEERS = ("dqn", "ppo", "ppo_atari", "ppo_gym")  # the algorithms that Stable-Baselines3 has
# The others are held against our own script for the same games.
SIBLINGS = {"pqn": "dqn", "rainbow": "dqn", "der": "dqn", "ppo_lstm": "ppo"}
SCRIPTS = cleanrl_utils.SCRIPTS | {"der": "rainbow_atari"}
PHASES = ("environments", "acting", "learning")
CHECKED_CALLS = 128  # of `update`, which are not timed under CUDA graphs


@dataclass
class Workload:
    algorithm: str
    window: int  # steps per timing
    windows: int  # that are timed
    learning_starts: int = 0
    warm_up: int = 1  # windows before those

    @property
    def warm_until(self) -> int:
        return self.learning_starts + self.warm_up * self.window

    @property
    def total(self) -> int:
        return self.warm_until + self.windows * self.window

    @property
    def gradient_steps(self) -> int:
        if not self.learning_starts:
            args = scripts.load(SCRIPTS[self.algorithm]).Args()
            return self.total * args.num_minibatches // (args.num_envs * args.num_steps) * args.update_epochs
        return (self.total - self.learning_starts) // (1 if self.algorithm == "der" else 4)

    @property
    def flags(self) -> list[object]:
        replay = ["--learning-starts", self.learning_starts, "--buffer-size", 100_000] if self.learning_starts else []
        return ["--total-timesteps", self.total, *replay]

    def past_the_checks(self) -> "Workload":
        """A new CUDA graph is checked often, which is slow. Later checks slow too few windows to move a median."""
        if self.learning_starts:
            calls = self.window // scripts.load(SCRIPTS[self.algorithm]).Args.num_envs
        else:
            calls = self.gradient_steps // (self.warm_up + self.windows)
        windows = self.windows * (4 if self.windows * self.window < 20_000 else 1)
        return replace(self, warm_up=math.ceil(CHECKED_CALLS / calls), windows=windows)


@dataclass
class Contender:
    name: str
    flags: list[str]
    is_peer: bool = False
    rates: list[float] = field(default_factory=list)
    start_ups: list[float] = field(default_factory=list)
    memory: float = 0
    split: str = ""
    failure: str = ""

    def run(self, work: Workload, device: str) -> None:
        work = work.past_the_checks() if "--cuda-graphs" in self.flags else work
        flags = [*self.flags, *work.flags]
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
            if not self.is_peer:
                self.split = " / ".join(f"{share:.0%}" for share in measure.shares(folder, PHASES, work.warm_until))
        if (work.algorithm in PEERS or work.learning_starts) and summary["gradient_steps"] != work.gradient_steps:
            raise RuntimeError(f"{self.name} made {summary['gradient_steps']} updates, not {work.gradient_steps}")
        steady = measure.rates(marks, work.warm_until)
        self.rates += steady
        self.start_ups.append(marks[0][1] - started)
        self.memory = max(self.memory, memory)


def workload(algorithm: str, device: str, full_rollouts: bool = False) -> Workload:
    if scripts.flags_of(scripts.load(SCRIPTS[algorithm]), learning_starts=0):
        window = 1000 if device == "cuda" and algorithm != "der" else 400
        return Workload(algorithm, window, 10 if device == "cuda" else 5, learning_starts=window)
    args = scripts.load(SCRIPTS[algorithm]).Args()
    if "procgen" in SCRIPTS[algorithm] and device == "cpu" and not full_rollouts:
        return Workload(algorithm, 2048, 2)
    windows = 60 if algorithm == "ppo_gym" else 3 if device == "cpu" else 5 if "procgen" in SCRIPTS[algorithm] else 10
    return Workload(algorithm, args.num_envs * args.num_steps, windows)


def our_command(work: Workload) -> list[object]:
    name = SCRIPTS[work.algorithm]
    settings = {"start_e": 0.01, "log_every": work.window}  # epsilon as for nine tenths of a real run
    if "procgen" in name:
        settings |= {"num_steps": work.window // 64, "num_minibatches": work.window // 2048}
    recipe = [*scripts.der_flags(), "--no-save-model"] if work.algorithm == "der" else []
    flags = scripts.flags_of(scripts.load(name), **settings)
    return [*shlex.split(config.command_line([f"{name}.py", *recipe], flags))]


def contenders(algorithm: str, device: str, all_peers: bool) -> list[Contender]:
    found = [Contender("onefile-rl", [])]
    if device == "cuda":
        for flags in (["--cuda-graphs"], ["--cuda-graphs", "--compile", "--precision", "bf16"]):
            found.append(Contender(f"onefile-rl {' '.join(flags)}", flags))
    kinds = {"envpool": "DummyVecEnv" if algorithm == "ppo_gym" else "EnvPool"} if algorithm in PEERS else {}
    if algorithm == "dqn" and all_peers:
        kinds |= {"dummy": "DummyVecEnv", "subproc": "SubprocVecEnv"}
    return found + [Contender(f"Stable-Baselines3, {name}", ["--envs", kind], True) for kind, name in kinds.items()]


def rows_of(algorithm: str, fields: dict[str, list[Contender]], matmul: float) -> list[list[str]]:
    """A row for each contender that has had a turn."""
    entrants, sibling = fields[algorithm], SIBLINGS.get(algorithm, "")
    peers = [statistics.median(entrant.rates) for entrant in entrants if entrant.is_peer and entrant.rates]
    rows = []
    for entrant in entrants:
        name = f"{algorithm.upper()}, {entrant.name}"
        if entrant.failure:
            rows.append([name, f"FAILED: {entrant.failure}", *[""] * 5])
        elif entrant.rates:
            median = statistics.median(entrant.rates)
            speed = [measure.spread(entrant.rates), f"{median / max(peers):.2f}x" if peers else ""]
            for other in fields.get(sibling, []):
                if other.name == entrant.name and other.rates:
                    speed[1] = f"{median / statistics.median(other.rates):.2f}x our {sibling.upper()}"
            costs = [f"{statistics.median(entrant.start_ups):.1f} s", f"{entrant.memory:.2f} GB"]
            share = f"{median * FLOP_PER_STEP[algorithm] / matmul:.0%}" if algorithm in FLOP_PER_STEP else ""
            rows.append([name, *speed, *costs, share, entrant.split])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=list(SCRIPTS), default=list(SCRIPTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--windows", type=int, help="timed windows in a turn (default: by script and device)")
    parser.add_argument("--full-rollouts", action="store_true", help="on the CPU too, give PPO its default rollouts")
    parser.add_argument("--no-peers", action="store_true", help="leave Stable-Baselines3 out")
    parser.add_argument("--all-peers", action="store_true", help="also try Stable-Baselines3's own vector environments")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if min(args.rounds, 1 if args.windows is None else args.windows) < 1 or (
        args.device == "cuda" and not torch.cuda.is_available()
    ):
        parser.error("--rounds and --windows must be 1 or more, and --device cuda needs a GPU")

    matmul = measure.matmul_rate(args.device)
    heading = f"{measure.hardware(args.device)}; matrix products at {matmul / 1e9:,.0f} GFLOP/s."
    header = ["", "Steps/s: median (range)", "Ratio", "Start-up", "Peak host memory", "Of matmul rate"]
    fields = {algorithm: contenders(algorithm, args.device, args.all_peers) for algorithm in args.algorithms}
    turns = [(algorithm, entrant) for algorithm, entrants in fields.items() for entrant in entrants] * args.rounds
    turns = [turn for turn in turns if not (args.no_peers and turn[1].is_peer)]
    for algorithm, entrant in turns:
        try:
            work = workload(algorithm, args.device, args.full_rollouts)
            entrant.run(replace(work, windows=args.windows or work.windows), args.device)
            print(f"{algorithm}, {entrant.name}: {measure.spread(entrant.rates)} steps/s so far", flush=True)
        except RuntimeError as error:
            entrant.failure = str(error).strip().splitlines()[-1][:200]
            print(f"{algorithm}, {entrant.name}: {error}", flush=True)
        rows = [row for algorithm in fields for row in rows_of(algorithm, fields, matmul)]
        text = f"{heading}\n\n{markdown.table([*header, 'Games / acting / learning'], rows)}\n"
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.write_text(text)
    failures = sum(bool(entrant.failure) for entrants in fields.values() for entrant in entrants)
    print(f"\n{text}\n{len(rows) - failures} of {len(rows)} contenders finished.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
