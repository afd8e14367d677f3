"""Play Procgen levels with a PPO agent, sampling from its policy."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from gymnasium.vector import VectorEnv
from torch import nn

from cleanrl_utils._released import adapters
from cleanrl_utils.envs import _suites
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, _loop
from cleanrl_utils.storage import models

MakeEnvs = Callable[..., VectorEnv]  # a script's `make_envs(args, seeds)`
GAMES_AT_ONCE = 128
MAX_STEPS = 10_000  # Procgen's longest time limit is 6,000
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
    agent = load(model, make_env, args, Model).to(device)
    evaluation = play(agent, make_env, args, run_name if capture_video else None)
    print(evaluation)
    return evaluation.returns


def load(model: models.Model, make_envs: MakeEnvs, args: Any, network_class: Callable[..., nn.Module]) -> nn.Module:
    models.require_made_for(model, "ppo", args.env_id)
    with closing(make_envs(args, [0])) as envs:
        return adapters.build(network_class, envs, model)


def play_seen_and_held_out(agent: nn.Module, make_envs: MakeEnvs, args: Any, video_name: str | None) -> Evaluation:
    """Play the training levels and, if they are limited, levels outside them."""
    return _loop.evaluate(_script(make_envs), args, agent, video_name, _suite())


def play(
    agent: nn.Module,
    make_envs: MakeEnvs,
    args: Any,
    video_name: str | None = None,
    show: Callable[[Any], None] | None = None,
) -> Evaluation:
    """Play `args.eval_episodes` episodes. With `show`, they are played one by one and it is given every screen."""
    return _loop.play(_script(make_envs), args, agent, video_name, show, _suite())


def _script(make_envs: MakeEnvs) -> SimpleNamespace:
    return SimpleNamespace(make_envs=make_envs, make_policy=adapters.sampling)


def _suite() -> _suites.Suite:
    return _suites.PROCGEN._replace(games_at_once=GAMES_AT_ONCE, max_steps=MAX_STEPS)
