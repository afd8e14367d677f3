"""Adapters for release 5925741.

Its scripts define `QNetwork` and `make_env`, or `Agent` and `make_envs`, and are given today's contract. Its functions
told suites apart by an algorithm's name.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import scores
from cleanrl_utils.envs import _suites, atari, ids
from cleanrl_utils.errors import require
from cleanrl_utils.storage import _layout, models, run_folder

Envs = TypeVar("Envs")
LIBRARIES = ("onefile-rl", *run_folder._LIBRARIES)
SOURCES = {"dqn": _suites.ATARI.scale, "ppo": _suites.PROCGEN.scale}


def adapted(names: Mapping[str, Any], flags: dict[str, Any]) -> Mapping[str, Any]:
    """A script's global names, with those of the contract added if it is a released one."""
    if "make_network" in names or "make_policy" in names:
        return names
    if "QNetwork" in names and "make_env" in names:
        return {**names, **vars(for_atari(names["make_env"])), "make_network": _builder(names["QNetwork"], flags)}
    if "Agent" in names:
        return {**names, "make_policy": sampling, "make_network": _builder(names["Agent"], flags)}
    return names


def for_atari(make_env: Any) -> SimpleNamespace:
    def make_envs(args: Any, seeds: list[int]) -> gym.vector.VectorEnv:
        return atari.vectorize([make_env(args.env_id, seed, 0, False, "") for seed in seeds], "", seeds, "gymnasium")

    return SimpleNamespace(make_envs=make_envs, make_policy=epsilon_greedy)


def epsilon_greedy(args: Any, network: nn.Module, seeds: list[int]) -> Callable[..., list[int]]:
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]

    def policy(obs: Tensor, games: np.ndarray, _: np.ndarray) -> list[int]:
        values = network(obs)
        chosen = zip((rngs[game] for game in games), values.argmax(1).tolist(), strict=True)
        return [
            int(rng.integers(values.shape[1])) if rng.random() < args.eval_epsilon else best for rng, best in chosen
        ]

    return policy


def sampling(args: Any, network: nn.Module, seeds: list[int]) -> Callable[..., np.ndarray]:
    rngs = [np.random.default_rng(seed) for seed in seeds]

    def policy(obs: Tensor, games: np.ndarray, _: np.ndarray) -> np.ndarray:
        logits = network(obs)[0].cpu().numpy()
        return (logits + [rngs[game].gumbel(size=logits.shape[1]) for game in games]).argmax(1)

    return policy


def _builder(network_class: Callable[..., nn.Module], flags: dict[str, Any]) -> Callable[..., nn.Module]:
    def make_network(args: Any, envs: Any) -> nn.Module:
        parameters = list(inspect.signature(network_class).parameters)[1:]
        known = {**flags, "args": type("Args", (), flags)}
        return network_class(envs, **{name: known[name] for name in parameters if name in known})

    return make_network


def build(network_class: Callable[..., nn.Module], envs: Any, model: models.Model) -> nn.Module:
    """`network_class(envs)` with `model`'s weights.

    A constructor parameter named after a flag gets the value that the model was trained with, and one named
    `args` gets them all.
    """
    with torch.random.fork_rng(devices=[]):
        network = _builder(network_class, model.flags)(None, envs)
    models.load_into(network, model)
    return network.eval()


def require_same_games(names: Mapping[str, Any], args: Any, envs: Any) -> None:
    """These scripts hand an edited `make_env` to evaluation alone, unless told otherwise."""
    if "make_env" in names and isinstance(getattr(envs, "unwrapped", None), atari.AtariPool):
        with contextlib.suppress(TypeError):  # it has other parameters
            require(
                atari._is_imitated(names["make_env"](args.env_id, 0, 0, False, ""), args.env_id),
                "EnvPool cannot follow make_env once it is edited; train with --env-backend gymnasium",
            )


def game_name(algorithm: str, env_id: str) -> str:
    suite, game = _suites.identify(env_id)
    if suite is _suites.OTHER:  # each of these refuses it
        return ids.atari_game(env_id).rom if algorithm == "dqn" else ids.procgen_game(env_id)
    return game


def normalize(score: float, algorithm: str, env_id: str, distribution_mode: str = "easy") -> float | None:
    game_name(algorithm, env_id)
    return scores.normalized(score, env_id, distribution_mode)


def log_files(folder: Path) -> list[Path]:
    return [*folder.glob(_layout.EVENTS), *folder.glob(_layout.EPISODES)]
