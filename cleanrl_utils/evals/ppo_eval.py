"""Play Procgen levels with a PPO agent, as CleanRL's module of this name does."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from cleanrl_utils.errors import require
from cleanrl_utils.evals import loop
from cleanrl_utils.storage import models

ALL_LEVELS = {"distribution_mode": "easy", "num_levels": 0, "start_level": 0}


def evaluate(
    model_path: str | Path,
    make_env: Callable,
    env_id: str,
    eval_episodes: int,
    run_name: str,
    Model: Callable,
    device: Any = "cpu",
    capture_video: bool = True,
    seed: int = 1,
    **levels: Any,
) -> list[float]:
    """The returns of `eval_episodes` episodes. The first is recorded in `videos/{run_name}/`.

    `make_env` is the script's `make_envs`. `levels` may set `distribution_mode`, `num_levels` and `start_level`;
    they default to what the model was trained on.
    """
    require(levels.keys() <= ALL_LEVELS.keys(), f"evaluate takes {', '.join(ALL_LEVELS)}, not {', '.join(levels)}")
    model = models.read(model_path)
    models.require_made_for(model, "ppo", env_id)
    chosen = {"env_id": env_id, "seed": seed, "eval_episodes": eval_episodes}
    args = SimpleNamespace(**ALL_LEVELS | model.flags | levels | chosen)
    with closing(make_env(args, [0])) as envs:
        agent = models.build(Model, envs, model).to(device)
    script = SimpleNamespace(make_envs=make_env, make_policy=_make_policy)
    evaluation = loop.play(script, args, agent, (run_name or ".") if capture_video else None)
    print(evaluation)
    return evaluation.returns


def _make_policy(args: Any, agent: nn.Module, seeds: list[int]) -> Callable:
    rngs = [np.random.default_rng(seed) for seed in seeds]

    def sample(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        logits = agent(obs)[0].cpu().numpy()
        return (logits + [rngs[game].gumbel(size=logits.shape[1]) for game in games]).argmax(1)

    return sample
