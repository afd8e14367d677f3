"""Play Atari games with a Q-network, as CleanRL's module of that name does."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from cleanrl_utils._released import adapters
from cleanrl_utils.envs import _suites
from cleanrl_utils.envs.atari import MAX_STEPS, Protocol
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, _loop
from cleanrl_utils.storage import models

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
    model = models.read(model_path)
    protocol = Protocol.of(model.flags)
    if "protocol" in inspect.signature(make_env).parameters and protocol != Protocol():
        make_env = functools.partial(make_env, protocol=protocol)  # type: ignore[call-arg]
    else:
        is_standard = protocol.rules == Protocol().rules
        require(is_standard, f"{model.path} was trained under other rules, so make_env must take a `protocol`")
    network = load(model, make_env, env_id, Model).to(device)
    video_name, more_steps = run_name if capture_video else None, max(0, protocol.max_steps - Protocol().max_steps)
    evaluation = play(network, make_env, env_id, eval_episodes, seed, epsilon, video_name, more_steps=more_steps)
    print(evaluation)
    return evaluation.returns


def load(model: models.Model, make_env: MakeEnv, env_id: str, network_class: Callable[..., nn.Module]) -> nn.Module:
    models.require_made_for(model, "pqn" if model.algorithm == "pqn" else "dqn", env_id)
    with make_env(env_id, 0, 0, False, "")() as env:
        spaces = SimpleNamespace(single_observation_space=env.observation_space, single_action_space=env.action_space)
    return adapters.build(network_class, spaces, model)


def play(
    network: nn.Module,
    make_env: MakeEnv,
    env_id: str,
    episodes: int,
    seed: int,
    epsilon: float,
    video_name: str | None = None,
    show: Callable[[Any], None] | None = None,
    more_steps: int = 0,
) -> Evaluation:
    """Play epsilon-greedily. With `show`, games are played one by one and it is given every screen."""
    require(0 <= epsilon <= 1, f"--eval-epsilon must be from 0 to 1, not {epsilon}")
    args = SimpleNamespace(env_id=env_id, eval_episodes=episodes, seed=seed, eval_epsilon=epsilon)
    suite = _suites.ATARI._replace(games_at_once=GAMES_AT_ONCE, max_steps=MAX_STEPS + more_steps)
    return _loop.play(adapters.for_atari(make_env), args, network, video_name, show, suite)
