"""Play Atari games with a Q-network, as CleanRL's module of this name does."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from cleanrl_utils.envs import atari
from cleanrl_utils.errors import require
from cleanrl_utils.evals import loop
from cleanrl_utils.storage import models


def evaluate(
    model_path: str | Path,
    make_env: Callable,
    env_id: str,
    eval_episodes: int,
    run_name: str,
    Model: Callable,
    device: Any = "cpu",
    epsilon: float = 0.05,
    capture_video: bool = True,
    seed: int = 1,
) -> list[float]:
    """The scores of `eval_episodes` whole games. The first is recorded in `videos/{run_name}/`."""
    require(0 <= epsilon <= 1, f"epsilon must be from 0 to 1, not {epsilon}")
    model = models.read(model_path)
    models.require_made_for(model, "pqn" if model.algorithm == "pqn" else "dqn", env_id)
    protocol = atari.Protocol.of(model.flags)
    if "protocol" in inspect.signature(make_env).parameters:  # as our scripts' have, and CleanRL's has not
        models.require_our_frame_skip(model, env_id)
        make_env = functools.partial(make_env, protocol=protocol)
    else:
        is_standard = protocol.rules == atari.Protocol().rules
        require(is_standard, f"{model.path} was trained under other rules, so make_env must take a `protocol`")

    def make_envs(args: Any, seeds: list[int]) -> Any:
        return atari.vectorize([make_env(env_id, seed, 0, False, "") for seed in seeds], env_id, seeds, "gymnasium")

    def make_policy(args: Any, network: nn.Module, seeds: list[int]) -> Callable:
        rngs = [np.random.default_rng([seed, 1]) for seed in seeds]

        def epsilon_greedy(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> list[int]:
            return [
                rngs[game].integers(len(values)) if rngs[game].random() < epsilon else values.argmax()
                for game, values in zip(games, network(obs).cpu().numpy(), strict=True)
            ]

        return epsilon_greedy

    with make_env(env_id, 0, 0, False, "")() as env:
        spaces = SimpleNamespace(single_observation_space=env.observation_space, single_action_space=env.action_space)
    network = models.build(Model, spaces, model).to(device)
    script = SimpleNamespace(make_envs=make_envs, make_policy=make_policy)
    args = SimpleNamespace(env_id=env_id, eval_episodes=eval_episodes, seed=seed)
    video_name = (run_name or ".") if capture_video else None
    evaluation = loop.play(script, args, network, video_name, max_steps=protocol.max_steps)
    print(evaluation)
    return evaluation.returns
