"""Play Procgen levels with a PPO agent, sampling from its policy as the benchmark does."""

import copy
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn

from cleanrl_utils import seeding, video
from cleanrl_utils.envs import procgen
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, playing
from cleanrl_utils.storage import models
from cleanrl_utils.system import signals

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
        return models.build(network_class, envs, model)


def play_seen_and_held_out(agent: nn.Module, make_envs: MakeEnvs, args: Any, video_name: str | None) -> Evaluation:
    """Play the training levels and, if they are limited, levels outside them."""
    evaluation = play(agent, make_envs, args, video_name)
    if args.num_levels:
        unseen = copy.copy(args)
        unseen.num_levels, unseen.start_level = procgen.held_out(args.num_levels, args.start_level)
        evaluation.held_out = play(agent, make_envs, unseen)
    return evaluation


def play(
    agent: nn.Module,
    make_envs: MakeEnvs,
    args: Any,
    video_name: str | None = None,
    show: Callable[[Any], None] | None = None,
) -> Evaluation:
    """Play `args.eval_episodes` episodes. With `show`, they are played one by one and it is given every screen."""
    require(args.eval_episodes >= 1, f"--eval-episodes must be 1 or more, not {args.eval_episodes}")
    seeds = seeding.derive(args.seed, args.eval_episodes, "evaluation")
    evaluation, at_once = Evaluation(), 1 if show else GAMES_AT_ONCE
    for first in range(0, len(seeds), at_once):
        envs = make_envs(args, seeds[first : first + at_once])
        if video_name is not None and first == 0:
            envs = video.RecordFirstEnv(envs, video_name, episodes=1)
        with closing(envs):
            evaluation.add(_first_episodes(agent, envs, seeds[first : first + at_once], show))
    return evaluation


def _first_episodes(
    agent: nn.Module, envs: VectorEnv, seeds: list[int], show: Callable[[Any], None] | None
) -> list[tuple[float, int, bool]]:
    rngs = [np.random.default_rng(seed) for seed in seeds]
    returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
    actions, going = np.zeros(len(seeds), int), np.ones(len(seeds), bool)
    obs, _ = envs.reset()
    with playing(agent) as device:
        while going.any() and lengths.max() < MAX_STEPS:
            signals.raise_if_received()
            if show:
                screens: Any = envs.render()
                show(screens[0])
            logits = agent(torch.from_numpy(obs[going]).to(device))[0].cpu().numpy()
            noise = [rngs[i].gumbel(size=logits.shape[1]) for i in np.flatnonzero(going)]
            actions[going] = (logits + noise).argmax(1)
            obs, rewards, terminations, truncations, _ = envs.step(actions)
            returns += going * rewards
            lengths += going
            going &= ~(terminations | truncations)
    return list(zip(returns.tolist(), lengths.tolist(), going.tolist(), strict=True))
