"""Stable-Baselines3 on the games, networks, batch sizes and updates per step of our scripts. `speed.py` runs it."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

import dqn_atari
import ppo
import ppo_atari
import ppo_procgen


class PoolVecEnv(VecEnv):
    """Our EnvPool games behind Stable-Baselines3's interface, so that the peer has the fastest ones too."""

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
    if options.envs == "envpool":
        envs: VecEnv = PoolVecEnv(dqn_atari.make_envs(args))
    else:
        thunks = [dqn_atari.make_env(args.env_id, i, i, False, "") for i in range(args.num_envs)]
        envs = {"dummy": DummyVecEnv, "subproc": SubprocVecEnv}[options.envs](thunks)
    return DQN(
        "CnnPolicy",
        envs,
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
    args = ppo_procgen.Args()
    envs = ppo_procgen.make_envs(args)
    return PPO(
        "CnnPolicy",
        VecNormalize(PoolVecEnv(envs), norm_obs=False, gamma=args.gamma),
        learning_rate=args.learning_rate,
        n_steps=options.window // args.num_envs,
        batch_size=2048,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        clip_range_vf=args.clip_coef,
        ent_coef=args.ent_coef,
        policy_kwargs={"features_extractor_class": Impala, "features_extractor_kwargs": {"envs": envs}, "net_arch": []},
        device=options.device,
    )


def make_plain_ppo(options: argparse.Namespace) -> BaseAlgorithm:
    """Its default networks are ours: DQN's convolutions for Atari, and two of 64 and 64 for vectors."""
    if options.algorithm == "ppo_atari":
        args: Any = ppo_atari.Args()
        policy, envs = "CnnPolicy", PoolVecEnv(ppo_atari.make_envs(args))
    else:
        args = ppo.Args()
        policy, envs = "MlpPolicy", make_vec_env(args.env_id, args.num_envs)  # type: ignore[assignment]
        torch.set_num_threads(1)  # as ppo.py does
    return PPO(
        policy,
        envs,
        learning_rate=args.learning_rate,
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        clip_range=args.clip_coef,
        clip_range_vf=args.clip_coef,
        ent_coef=args.ent_coef,
        device=options.device,
    )


MAKERS = {"dqn": make_dqn, "ppo": make_ppo, "ppo_atari": make_plain_ppo, "ppo_gym": make_plain_ppo}


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=list(MAKERS))
    parser.add_argument("--envs", choices=["envpool", "dummy", "subproc"], default="envpool")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    for name in ("--total-timesteps", "--window", "--learning-starts", "--buffer-size"):
        parser.add_argument(name, type=int)
    return parser.parse_args(words)


def train(options: argparse.Namespace) -> dict[str, Any]:
    torch.backends.cuda.matmul.allow_tf32 = True  # as in our scripts on CUDA
    model = MAKERS[options.algorithm](options)
    clock = Clock(options.window)
    model.learn(options.total_timesteps, callback=clock)
    minibatches = model.n_envs * model.n_steps // model.batch_size if isinstance(model, PPO) else 1  # PPO counts epochs
    return {"marks": clock.marks, "gradient_steps": model._n_updates * minibatches}


def main() -> None:
    options = parse()
    options.out.write_text(json.dumps(train(options)))


if __name__ == "__main__":
    main()
