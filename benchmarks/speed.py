"""Our scripts and Stable-Baselines3, in turn, on the same work. docs/performance.md explains the method."""

import argparse
import importlib.util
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
from cleanrl_utils.system import files, markdown

SMALL = ("ppo_gym", "ppo_continuous", "sac")  # networks, which are also timed compiled and beside SBX
PEERS = ("dqn", "ppo", "ppo_atari", *SMALL)  # the algorithms that Stable-Baselines3 has
RECIPES = {name: scripts.recipes()[name] for name in ("der", "bbf-laptop")}
SCRIPTS = cleanrl_utils.SCRIPTS | {name: Path(words[0]).stem for name, words in RECIPES.items()}
GRAPHS = ["--cuda-graphs"]
FASTEST = [*GRAPHS, "--compile", "--precision", "bf16"]
PHASES = ("environments", "acting", "learning")
HEADER = ["Algorithm", "Contender", "Steps/s: median (range)", "Ours over it", "Start-up", "Peak host memory"]
UPDATES_PER_STEP = {"der": 1, "sac": 1, "bbf": 2, "bbf-laptop": 1}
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
        return int((self.total - self.learning_starts) * UPDATES_PER_STEP.get(self.algorithm, 1 / 4))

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
    flags: list[str] = field(default_factory=list)
    is_peer: bool = False
    checkout: Path = scripts.ROOT
    rates: list[float] = field(default_factory=list)
    start_ups: list[float] = field(default_factory=list)
    memory: float = 0
    split: str = ""
    failure: str = ""

    def run(self, work: Workload, device: str) -> None:
        """Take one turn, in a new process."""
        work = work.past_the_checks() if "--cuda-graphs" in self.flags else work
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if self.is_peer:
                command = ["-m", "benchmarks.sb3_peer", work.algorithm, "--window", work.window, "--device", device]
                command += ["--out", folder / "summary.json", *self.flags]
            else:
                command = [*our_command(work), *self.flags, "--cuda", device == "cuda", "--run-dir", folder]
            started, memory = measure.execute([*command, *work.flags], self.checkout)
            summary = json.loads((folder / "summary.json").read_text())
            marks = summary["marks"] if self.is_peer else measure.logged_marks(folder)
            if not self.is_peer:
                self.split = " / ".join(f"{share:.0%}" for share in measure.shares(folder, PHASES, work.warm_until))
        if (work.algorithm in PEERS or work.learning_starts) and summary["gradient_steps"] != work.gradient_steps:
            raise RuntimeError(f"{self.name} made {summary['gradient_steps']} updates, not {work.gradient_steps}")
        self.rates += measure.rates(marks, work.warm_until)
        self.start_ups.append(marks[0][1] - started)
        self.memory = max(self.memory, memory)

    def cells(self, ours: "Contender") -> list[str]:
        if self.failure or not self.rates:
            return [self.name, f"FAILED: {self.failure}" if self.failure else "not run yet"]
        ratio = f"{statistics.median(ours.rates) / statistics.median(self.rates):.2f}x" if ours.rates else ""
        costs = f"{statistics.median(self.start_ups):.1f} s", f"{self.memory:.3f} GB"
        return [self.name, measure.spread(self.rates), ratio, *costs, self.split]


def workload(algorithm: str, device: str) -> Workload:
    args = scripts.load(SCRIPTS[algorithm]).Args()
    if algorithm == "bbf":  # whose step takes seconds on a CPU
        return Workload(algorithm, 100, 5, 100) if device == "cuda" else Workload(algorithm, 2, 3, learning_starts=10)
    if hasattr(args, "learning_starts"):
        window = 1000 if device == "cuda" and algorithm not in RECIPES else 400
        return Workload(algorithm, window, 10 if device == "cuda" else 5, learning_starts=window)
    if "procgen" in SCRIPTS[algorithm] and device == "cpu":
        return Workload(algorithm, 2048, 2)
    windows = 60 if algorithm == "ppo_gym" else 3 if device == "cpu" else 5
    return Workload(algorithm, args.num_envs * args.num_steps, windows)


def our_command(work: Workload) -> list[object]:
    name = SCRIPTS[work.algorithm]
    settings = {"start_e": 0.01, "log_every": work.window}  # epsilon as for nine tenths of a real run
    if "procgen" in name:
        settings |= {"num_steps": work.window // 64, "num_minibatches": work.window // 2048}
    recipe = [*RECIPES[work.algorithm][1:], "--no-save-model"] if work.algorithm in RECIPES else []
    flags = scripts.flags_of(scripts.load(name), **settings)
    return [*shlex.split(config.command_line([f"{name}.py", *recipe], flags))]


def contenders(algorithm: str, args: argparse.Namespace) -> list[Contender]:
    """The first is ours, at its defaults."""
    found = [Contender("onefile-rl")]
    if args.device == "cuda":
        found += [Contender(" ".join(flags), flags) for flags in (GRAPHS, FASTEST)]
    elif algorithm in SMALL:
        found.append(Contender("--compile", ["--compile"]))
    if args.against:
        found.append(Contender(args.against.name, checkout=args.against))
    if algorithm in PEERS and not args.no_peers:
        found.append(Contender("Stable-Baselines3", is_peer=True))
    if algorithm in SMALL and not args.no_peers and importlib.util.find_spec("sbx"):
        found.append(Contender("SBX", ["--library", "sbx"], is_peer=True))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=list(SCRIPTS), default=list(SCRIPTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--no-peers", action="store_true", help="leave Stable-Baselines3 and SBX out")
    parser.add_argument("--against", type=Path, metavar="DIR", help="also time another checkout of this project")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if args.rounds < 1 or (args.device == "cuda" and not torch.cuda.is_available()):
        parser.error("--rounds must be 1 or more, and --device cuda needs a GPU")

    fields = {algorithm: contenders(algorithm, args) for algorithm in args.algorithms}
    turns = [(algorithm, entrant) for algorithm, entrants in fields.items() for entrant in entrants]
    for algorithm, entrant in turns * args.rounds:
        try:
            entrant.run(workload(algorithm, args.device), args.device)
            print(f"{algorithm}, {entrant.name}: {measure.spread(entrant.rates)} steps/s so far", flush=True)
        except RuntimeError as error:
            entrant.failure = str(error).strip().splitlines()[-1][:200]
            print(f"{algorithm}, {entrant.name}: {error}", flush=True)
        rows = [[name, *one.cells(fields[name][0])] for name, one in turns]
        text = f"{measure.hardware(args.device)}.\n\n{markdown.table([*HEADER, ' / '.join(PHASES)], rows)}\n"
        if args.out:
            files.write(args.out, text.encode())
    print(f"\n{text}")
    sys.exit(any(entrant.failure for _, entrant in turns))


if __name__ == "__main__":
    main()
