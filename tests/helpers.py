"""Small runs, toy games, and readers for what a run leaves behind."""

import csv
import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from forks import Forked, heed_signals
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import cleanrl_utils
import dqn_atari
import ppo_procgen
from benchmarks.scripts import flags_of
from cleanrl_utils import config
from cleanrl_utils.run import Run

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
SCRIPTS = {algorithm: importlib.import_module(name) for algorithm, name in cleanrl_utils.SCRIPTS.items()}
EVERY_SCRIPT = pytest.mark.parametrize("algorithm", SCRIPTS)


def small_flags(script):
    """By the flags that a script has, so that a new one needs no entry."""
    if hasattr(script.Args, "buffer_size"):
        flags = dict(total_timesteps=160, learning_starts=80, buffer_size=120, batch_size=4, log_every=40)
        flags |= dict(target_network_frequency=20, network="small", hidden_size=32)
        flags |= dict(width=0.25, replay_ratio=0.25, reset_every=100, anneal_updates=8, exploration_steps=60, jumps=2)
    else:
        flags = dict(total_timesteps=96, num_steps=8, num_minibatches=2, update_epochs=1, lstm_size=16)
    if is_continuous(script):
        flags["env_kwargs"] = '{"max_episode_steps": 10}'
    return flags_of(script, **flags, num_envs=2 if is_atari(script) else 4, eval_episodes=2, cuda=False)


def is_atari(script):
    return hasattr(script.Args, "noop_max")


def is_continuous(script):
    return "continuous" in script.__name__


def updates(algorithm, steps, **flags):
    """How many gradient steps a small run of that length makes."""
    args = small_args(algorithm, **flags)
    if hasattr(args, "buffer_size"):
        ratio = getattr(args, "replay_ratio", 1) / getattr(args, "train_frequency", 1)
        return int((steps - args.learning_starts) * ratio)
    return steps // (args.num_envs * args.num_steps) * args.num_minibatches * args.update_epochs


SMALL = {algorithm: small_flags(script) for algorithm, script in SCRIPTS.items()}


def small_args(algorithm, **flags):
    return SCRIPTS[algorithm].Args(**SMALL[algorithm] | flags)


def train(algorithm, run_dir="run", **flags):
    SCRIPTS[algorithm].train(small_args(algorithm, run_dir=str(run_dir), **flags))
    return Path(run_dir)


def words(algorithm, **flags):
    """The arguments to Python for a small run."""
    return shlex.split(config.command_line([SCRIPTS[algorithm].__file__], SMALL[algorithm] | flags))


def environment(**variables):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PYTHONPATH": path, "PATH": programs, **variables}


def start(*arguments, fresh=False, **variables):
    """Python with these arguments. `fresh` is for what needs an interpreter of its own."""
    words = list(map(str, arguments))
    if not fresh:
        return Forked(words, environment(**variables))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *words], env=environment(**variables), preexec_fn=heed_signals, **pipes)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert code is None or process.returncode == code, output
    return output


def python(*arguments, code=0, **variables):
    return finish(start(*arguments, **variables), code)


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(process.communicate()[0])
        time.sleep(0.02)


def scalars(run_dir):
    """Every scalar in the event files, as written, with none of TensorBoard's purging."""
    found = {}
    for path in sorted(Path(run_dir).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def episodes(run_dir):
    with Path(run_dir, "episodes.csv").open() as file:
        return [(int(row["global_step"]), float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def state(run_dir):
    return torch.load(Path(run_dir, "checkpoint", "state.pt"), weights_only=True, map_location="cpu")


def weights(run_dir):
    return next(iter(state(run_dir)["parts"].values()))


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_steps_never_go_back(run):
    for tag, points in scalars(run).items():
        steps = [step for step, _ in points]
        repeats = tag.startswith(("charts/episodic", "hyperparameters"))
        assert steps == sorted(steps if repeats else set(steps)), tag
    in_float32 = [(step, float(np.float32(score))) for step, score, _ in episodes(run)]  # as TensorBoard stores them
    assert in_float32 == scalars(run).get("charts/episodic_return", [])


def stop_at(step, monkeypatch, number=signal.SIGTERM):
    """Send this process a real signal once training reaches `step`."""
    real_lap = Run.lap

    def lap(run, phase):
        if phase == "environments" and run.count.global_step == step:
            os.kill(os.getpid(), number)
        real_lap(run, phase)

    monkeypatch.setattr(Run, "lap", lap)


def spaces(algorithm, actions=None):
    shape, default = ((4, 84, 84), 4) if is_atari(SCRIPTS[algorithm]) else ((64, 64, 3), 15)
    return SimpleNamespace(
        single_observation_space=gym.spaces.Box(0, 255, shape, np.uint8),
        single_action_space=gym.spaces.Discrete(actions or default),
    )


def network(algorithm, actions=None, **options):
    return getattr(SCRIPTS[algorithm], "Agent" if "ppo" in algorithm else "QNetwork")(
        spaces(algorithm, actions), **options
    )


def vector(thunks):
    return gym.vector.SyncVectorEnv(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


class CueGame(gym.Env):
    """The top or the bottom half is lit. The action that names it earns 1, which is paid `delay` steps later."""

    def __init__(self, shape, seed, delay):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(2)
        self.rng, self.delay = np.random.default_rng(seed), delay

    def picture(self, halves, brightness):
        frame = np.zeros(self.observation_space.shape, np.uint8)
        for half in halves:
            frame[half * len(frame) // 2 : (half + 1) * len(frame) // 2] = brightness
        return frame

    def reset(self, *, seed=None, options=None):
        self.cue, self.steps = int(self.rng.integers(2)), 0
        return self.picture([self.cue], 255), {}

    def step(self, action):
        if self.steps == 0:
            self.won = action == self.cue
        self.steps += 1
        done = self.steps > self.delay
        return self.picture([0, 1], 200 * self.won), float(done and self.won), done, False, {}


def cue_games(algorithm):
    """A stand-in for a script's `make_envs`. DQN's reward is late, so that it has to bootstrap."""

    if is_continuous(SCRIPTS[algorithm]):  # whose own environments are cheap
        return SCRIPTS[algorithm].make_envs

    def make(seed):
        if not is_atari(SCRIPTS[algorithm]):
            return gym.wrappers.RecordEpisodeStatistics(
                CueGame((4, 4, 3) if algorithm == "ppo_gym" else (16, 16, 3), seed, delay=0)
            )
        game = gym.wrappers.RecordEpisodeStatistics(CueGame((84, 84), seed, delay=1))
        return gym.wrappers.FrameStackObservation(game, 4)

    return lambda args, seeds, video_name=None: vector([lambda seed=seed: make(seed) for seed in seeds])


class MemoryGame(CueGame):
    """The cue goes dark, and the answer is due up to `delay` steps later, on a grey screen."""

    def reset(self, *, seed=None, options=None):
        self.due = int(self.rng.integers(2, self.delay + 1))
        return super().reset()

    def step(self, action):
        self.steps += 1
        done = self.steps > self.due
        return self.picture([0, 1], 99 * (self.steps == self.due)), float(done and action == self.cue), done, False, {}


def memory_games(seeds, longest=3):
    games = [MemoryGame((8, 8, 3), seed, longest) for seed in seeds]
    return vector([lambda game=game: gym.wrappers.RecordEpisodeStatistics(game) for game in games])


def video_frames(path):
    import imageio_ffmpeg

    reader = imageio_ffmpeg.read_frames(str(path))
    meta = next(reader)
    return meta, [np.frombuffer(frame, np.uint8).reshape(*meta["size"][::-1], 3) for frame in reader]


def random_batch(algorithm, size):
    obs = torch.randint(256, (2, size, *spaces(algorithm).single_observation_space.shape), dtype=torch.uint8)
    actions, noise = torch.randint(4, (size,)), torch.randn(4, size)
    if algorithm == "dqn":
        return dqn_atari.Batch(obs[0], actions, noise[0], torch.full((size,), 0.99), obs[1])
    return ppo_procgen.Batch(obs[0], actions, noise[0] * 0.2 - np.log(15), *noise[1:])
