"""Play Procgen levels with a PPO agent, sampling from its policy."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from cleanrl_utils.envs import suites
from cleanrl_utils.errors import require
from cleanrl_utils.evals import loop
from cleanrl_utils.storage import models

MakeEnvs = Callable[..., VectorEnv]  # a script's `make_envs(args, seeds)`
ALL_LEVELS = {"distribution_mode": "easy", "num_levels": 0, "start_level": 0}
CPU = torch.device("cpu")


def evaluate(
    model_path: str | Path,
    make_env: MakeEnvs,
    env_id: str,
    eval_episodes: int,
    run_name: str,
    Model: Callable[..., nn.Module],
    device: torch.device = CPU,
    capture_video: bool = True,
    seed: int = 1,
    **levels: Any,
) -> list[float]:
    """The returns of `eval_episodes` episodes. The first is recorded in `videos/{run_name}/`.

    `make_env` is the script's `make_envs`. `levels` may set `distribution_mode`, `num_levels` and
    `start_level`; they default to what the model was trained on.
    """
    require(levels.keys() <= ALL_LEVELS.keys(), f"evaluate takes {', '.join(ALL_LEVELS)}, not {', '.join(levels)}")
    model = models.read(model_path)
    chosen = {"env_id": env_id, "seed": seed, "eval_episodes": eval_episodes, **levels}
    args = SimpleNamespace(**ALL_LEVELS | model.flags | chosen)
    models.require_made_for(model, "ppo", env_id)
    with closing(make_env(args, [0])) as envs:
        agent = models.build(Model, envs, model).to(device)
    script = SimpleNamespace(make_envs=make_env, make_policy=_sampling)
    evaluation = loop.play(script, args, agent, run_name if capture_video else None, suite=suites.PROCGEN)
    print(evaluation)
    return evaluation.returns


def _sampling(args: Any, agent: nn.Module, seeds: list[int]) -> Callable[..., np.ndarray]:
    rngs = [np.random.default_rng(seed) for seed in seeds]

    def policy(obs: Tensor, games: np.ndarray, _: np.ndarray) -> np.ndarray:
        logits = agent(obs)[0].cpu().numpy()
        return (logits + [rngs[game].gumbel(size=logits.shape[1]) for game in games]).argmax(1)

    return policy
