"""`dqn_atari.py` as `full_buffer.py` runs it: with a buffer that fills quickly, and learning in timed turns."""

import sys
import time
from collections import deque
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym

import dqn_atari
from cleanrl_utils import cli

RECORDED_STEPS = 16_000
TURN_STEPS = 96
TURN_PREFIX = "seconds in this turn:"


class Looping(gym.vector.VectorWrapper):
    """The first `steps` steps loop over a recording of real play, since emulating a million takes minutes.

    The loop is far longer than a checkpoint chunk, so it compresses no better.
    """

    def __init__(self, envs: gym.vector.VectorEnv, steps: int) -> None:
        super().__init__(envs)
        self.left = steps // envs.num_envs
        self.recording: deque[Any] = deque()

    def step(self, actions: Any) -> Any:
        self.left -= 1
        if self.left < 0:
            self.recording.clear()
            return self.env.step(actions)
        if len(self.recording) * self.num_envs < RECORDED_STEPS:
            obs, rewards, terminations, truncations, infos = self.env.step(actions)
            infos.pop("final_obs", None)  # replay keeps the newest frame only, and no game here reaches the time limit
            self.recording.append((obs[:, -1:].copy(), rewards, terminations, truncations, infos))
        else:
            self.recording.rotate(-1)
        return self.recording[-1]


class TakingTurns(gym.vector.VectorWrapper):
    """After `untimed` steps, prints how long each turn took, and waits for a line of input before the next one."""

    def __init__(self, envs: gym.vector.VectorEnv, untimed: int) -> None:
        super().__init__(envs)
        self.steps = -untimed
        self.began = time.perf_counter()

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.steps += self.num_envs
        if self.steps >= TURN_STEPS:
            print(TURN_PREFIX, time.perf_counter() - self.began, flush=True)
            sys.stdin.readline()
            self.steps, self.began = 0, time.perf_counter()
        return result


def train(args: dqn_atari.Args) -> None:
    make_envs: Any = dqn_atari.make_envs
    fill = 0 if Path(str(args.run_dir), "checkpoint").exists() else args.learning_starts
    with mock.patch.object(dqn_atari, "make_envs", lambda *a: TakingTurns(Looping(make_envs(*a), fill), fill)):
        dqn_atari.train(args)


if __name__ == "__main__":
    cli.main(dqn_atari.Args, train)
