"""Stable-Baselines3, or SBX, on the environments, networks, batch sizes and updates per step of our scripts."""

import argparse
import importlib
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import dqn_atari
import ppo_procgen
from benchmarks import scripts
from cleanrl_utils import SCRIPTS


class PoolVecEnv(VecEnv):
    """Our EnvPool environments behind Stable-Baselines3's interface, so that the peer has the fastest ones too."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self.envs.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminations, truncations, infos = self.envs.step(self.actions)
        dones, last = terminations | truncations, infos.get("final_obs", obs)
        return obs, rewards, dones, [{"terminal_observation": last[i]} if done else {} for i, done in enumerate(dones)]

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return [getattr(self.envs, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs


class Impala(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any, envs: Any) -> None:
        super().__init__(observation_space, features_dim=256)
        self.network = ppo_procgen.Agent(envs).network
        self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.network(obs)


class Clock(BaseCallback):
    """Notes the time every `window` steps, once the updates owed for them are done."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window
        self.marks: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps % self.window == 0:
            if self.model.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append((self.model.num_timesteps, time.time()))

    def _on_training_end(self) -> None:
        self._on_rollout_start()


def make_dqn(options: argparse.Namespace) -> BaseAlgorithm:
    args = dqn_atari.Args()
    return DQN(
        "CnnPolicy",
        PoolVecEnv(dqn_atari.make_envs(args)),
        learning_rate=args.learning_rate,
        buffer_size=options.buffer_size,
        learning_starts=options.learning_starts,
        batch_size=args.batch_size,
        train_freq=1,
        gradient_steps=args.num_envs // args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.end_e,
        exploration_final_eps=args.end_e,
        device=options.device,
    )


def make_ppo(options: argparse.Namespace) -> BaseAlgorithm:
    """Its default networks are ours for Atari and for vectors. On Procgen it gets our IMPALA network."""
    script = scripts.load(SCRIPTS[options.algorithm])
    args, policy, network = script.Args(), "CnnPolicy", {}
    envs: VecEnv
    if hasattr(args, "norm_obs"):
        policy, envs = "MlpPolicy", VecNormalize(make_vec_env(args.env_id, args.num_envs), gamma=args.gamma)
        torch.set_num_threads(1)  # as our scripts do
    else:
        envs = PoolVecEnv(pool := script.make_envs(args))
    if options.algorithm == "ppo":
        envs = VecNormalize(envs, norm_obs=False, gamma=args.gamma)
        network = {"features_extractor_class": Impala, "features_extractor_kwargs": {"envs": pool}, "net_arch": []}
    if options.library == "sbx":  # which cannot clip the value loss
        network = {"net_arch": [64, 64]}
    return importlib.import_module(options.library).PPO(
        policy,
        envs,
        learning_rate=args.learning_rate,
        n_steps=options.window // args.num_envs,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        clip_range=args.clip_coef,
        clip_range_vf=None if options.library == "sbx" else args.clip_coef,
        ent_coef=args.ent_coef,
        policy_kwargs=network,
        device=options.device,
    )


def make_sac(options: argparse.Namespace) -> BaseAlgorithm:
    """It updates the actor once at every step, where ours does twice at every second one."""
    args = scripts.load(SCRIPTS["sac"]).Args()
    return importlib.import_module(options.library).SAC(
        "MlpPolicy",
        make_vec_env(args.env_id, args.num_envs),
        learning_rate=args.policy_lr,
        buffer_size=options.buffer_size,
        learning_starts=options.learning_starts,
        batch_size=args.batch_size,
        device=options.device,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--library", choices=["stable_baselines3", "sbx"], default="stable_baselines3")
    parser.add_argument("--out", type=Path)
    for name in ("--total-timesteps", "--window", "--learning-starts", "--buffer-size"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()

    torch.backends.cuda.matmul.allow_tf32 = True  # as in our scripts on CUDA
    model: Any = {"dqn": make_dqn, "sac": make_sac}.get(options.algorithm, make_ppo)(options)
    clock = Clock(options.window)
    model.learn(options.total_timesteps, callback=clock)
    minibatches = (
        model.n_envs * model.n_steps // model.batch_size if "ppo" in options.algorithm else 1
    )  # PPO counts epochs
    updates = model._n_updates * minibatches  # noqa: SLF001 (it has no public count)
    options.out.write_text(json.dumps({"marks": clock.marks, "gradient_steps": updates}))


if __name__ == "__main__":
    main()
