"""Play Atari games with a Q-network, as CleanRL's module of that name does."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.envs import atari, suites
from cleanrl_utils.envs.atari import Protocol
from cleanrl_utils.errors import require
from cleanrl_utils.evals import loop
from cleanrl_utils.storage import models

MakeEnv = Callable[[str, int, int, bool, str], Callable[[], gym.Env]]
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
    require(0 <= epsilon <= 1, f"epsilon must be from 0 to 1, not {epsilon}")
    model = models.read(model_path)
    models.require_made_for(model, "pqn" if model.algorithm == "pqn" else "dqn", env_id)
    protocol, is_ours = Protocol.of(model.flags), "protocol" in inspect.signature(make_env).parameters
    if is_ours:
        models.require_our_frame_skip(model, env_id)
    if is_ours and protocol != Protocol():
        make_env = functools.partial(make_env, protocol=protocol)  # type: ignore[call-arg]
    else:
        is_standard = protocol.rules == Protocol().rules
        require(is_standard, f"{model.path} was trained under other rules, so make_env must take a `protocol`")
    with make_env(env_id, 0, 0, False, "")() as env:
        spaces = SimpleNamespace(single_observation_space=env.observation_space, single_action_space=env.action_space)
    network = models.build(Model, spaces, model).to(device)

    def make_envs(args: Any, seeds: list[int]) -> gym.vector.VectorEnv:
        return atari.vectorize([make_env(env_id, seed, 0, False, "") for seed in seeds], env_id, seeds, "gymnasium")

    script = SimpleNamespace(make_envs=make_envs, make_policy=_epsilon_greedy)
    args = SimpleNamespace(env_id=env_id, eval_episodes=eval_episodes, seed=seed, eval_epsilon=epsilon)
    suite = suites.ATARI._replace(max_steps=protocol.max_steps)
    evaluation = loop.play(script, args, network, run_name if capture_video else None, suite=suite)
    print(evaluation)
    return evaluation.returns


def _epsilon_greedy(args: Any, network: nn.Module, seeds: list[int]) -> Callable[..., list[int]]:
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]

    def policy(obs: Tensor, games: np.ndarray, _: np.ndarray) -> list[int]:
        values = network(obs)
        chosen = zip((rngs[game] for game in games), values.argmax(1).tolist(), strict=True)
        return [
            int(rng.integers(values.shape[1])) if rng.random() < args.eval_epsilon else best for rng, best in chosen
        ]

    return policy
