"""`dqn_atari.py`, except that the steps before learning starts loop over a recording of real play.

Emulating a million steps takes minutes. The loop is far longer than a checkpoint chunk, so it compresses no better.
"""

from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym

import dqn_atari
from cleanrl_utils import cli

RECORDED_STEPS = 16_000


class Looping(gym.vector.VectorWrapper):
    def __init__(self, envs: gym.vector.VectorEnv, steps: int) -> None:
        super().__init__(envs)
        self.left = steps // envs.num_envs
        self.recording: list[Any] = []

    def step(self, actions: Any) -> Any:
        self.left -= 1
        if self.left < 0:
            self.recording.clear()
            return self.env.step(actions)
        if len(self.recording) * self.num_envs < RECORDED_STEPS:
            obs, rewards, terminations, truncations, infos = self.env.step(actions)
            infos.pop("final_obs", None)  # replay keeps the newest frame only, and no game here reaches the time limit
            self.recording.append((obs[:, -1:].copy(), rewards, terminations, truncations, infos))
            return self.recording[-1]
        self.recording.append(self.recording.pop(0))
        return self.recording[-1]


def train(args: dqn_atari.Args) -> None:
    make_envs: Any = dqn_atari.make_envs
    is_new = not Path(str(args.run_dir), "checkpoint").exists()
    with mock.patch.object(dqn_atari, "make_envs", lambda *a: Looping(make_envs(*a), args.learning_starts * is_new)):
        dqn_atari.train(args)


if __name__ == "__main__":
    cli.main(dqn_atari.Args, train)
