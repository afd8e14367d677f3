"""Play Atari games with a Q-network."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from cleanrl_utils import seeding
from cleanrl_utils.envs.atari import MAX_STEPS
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, playing
from cleanrl_utils.storage import models
from cleanrl_utils.system import signals

MakeEnv = Callable[[str, int, int, bool, str], Callable[[], gym.Env]]
GAMES_AT_ONCE = 16
CPU = torch.device("cpu")


def evaluate(
    model_path: str | Path,
    make_env: MakeEnv,
    env_id: str,
    eval_episodes: int,
    run_name: str,
    Model: Callable[..., nn.Module],
    device: torch.device = CPU,
    epsilon: float = 0.05,
    capture_video: bool = True,
    seed: int = 1,
) -> list[float]:
    """The scores of `eval_episodes` whole games. The first is recorded in `videos/{run_name}/`."""
    network = load(models.read(model_path), make_env, env_id, Model).to(device)
    evaluation = play(network, make_env, env_id, eval_episodes, seed, epsilon, run_name if capture_video else None)
    print(evaluation)
    return evaluation.returns


def load(model: models.Model, make_env: MakeEnv, env_id: str, network_class: Callable[..., nn.Module]) -> nn.Module:
    models.require_made_for(model, "dqn", env_id)
    with make_env(env_id, 0, 0, False, "")() as env:
        spaces = SimpleNamespace(single_observation_space=env.observation_space, single_action_space=env.action_space)
    return models.build(network_class, spaces, model)


def play(
    network: nn.Module,
    make_env: MakeEnv,
    env_id: str,
    episodes: int,
    seed: int,
    epsilon: float,
    video_name: str | None = None,
    show: Callable[[Any], None] | None = None,
) -> Evaluation:
    """Play epsilon-greedily. With `show`, games are played one by one and it is given every screen."""
    require(episodes >= 1, f"--eval-episodes must be 1 or more, not {episodes}")
    require(0 <= epsilon <= 1, f"--eval-epsilon must be from 0 to 1, not {epsilon}")
    seeds = seeding.derive(seed, episodes, "evaluation")
    evaluation, at_once = Evaluation(), 1 if show else GAMES_AT_ONCE
    for first in range(0, episodes, at_once):
        with playing(network) as device, ExitStack() as stack:
            games = []
            for i in range(first, min(first + at_once, episodes)):
                env = stack.enter_context(make_env(env_id, seeds[i], i, video_name is not None, video_name or "")())
                games.append(_Game(env, seeds[i]))
            while going := [game for game in games if game.result is None]:
                signals.raise_if_received()
                q_values = network(torch.from_numpy(np.stack([game.obs for game in going])).to(device))
                for game, greedy in zip(going, q_values.argmax(1).tolist(), strict=True):
                    game.step(int(game.rng.integers(q_values.shape[1])) if game.rng.random() < epsilon else greedy)
                if show:
                    show(going[0].env.render())
        evaluation.add([game.result for game in games if game.result])
    return evaluation


class _Game:
    """One whole game, across its lives."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.env = env
        self.rng = np.random.default_rng([seed, 1])  # Gymnasium seeds its own generator with `seed` alone
        self.obs, _ = env.reset(seed=seed)
        self.rewards = 0.0
        self.steps = 0
        self.result: tuple[float, int, bool] | None = None

    def step(self, action: int) -> None:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards += float(reward)
        self.steps += 1
        if (terminated or truncated) and "episode" not in info:  # a lost life
            self.obs, info = self.env.reset()
        if "episode" in info:
            self.result = float(info["episode"]["r"]), self.steps, bool(truncated)
        elif self.steps >= MAX_STEPS:  # a `make_env` with no time limit of its own
            self.result = self.rewards, self.steps, True
