"""Parallelised Q-Network on Atari (Gallici et al., 2024, arXiv:2407.04811).

    python pqn_atari.py --env-id BreakoutNoFrameskip-v4

Q-learning from fresh rollouts, with no replay buffer and no target network: layer normalisation keeps it stable.
The settings are CleanRL's. docs/pqn.md has the equations, the paper's settings and all departures.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cleanrl_utils import checks, cli, config, distributed, seeding
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import atari, finished_episodes, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, ImageLayerNorm, channels_last
from cleanrl_utils.run import Run


@dataclass
class Args:
    # The environment
    env_id: str = "BreakoutNoFrameskip-v4"
    """The game: Pong or PongNoFrameskip-v4, or ALE/Pong-v5 for sticky actions."""
    env_backend: Literal["envpool", "gymnasium"] = "envpool"
    """EnvPool's threads, or the wrappers of make_env. An edited make_env always runs on gymnasium."""
    episodic_life: bool = True
    """Treat a lost life as terminal. Logged scores are always those of whole games."""
    clip_rewards: bool = True
    """Clip each reward to its sign."""
    fire_reset: bool = True
    """Press FIRE after each reset, in games that have that action."""
    noop_max: int = 30
    """Start each game with a random number of no-op frames, up to this. 0: always the same start."""
    full_action_space: bool = False
    """Use all the emulator's actions, usually 18, in place of the game's minimal set."""
    max_episode_frames: int = 108_000
    """Truncate a game after this many frames. The default is 30 minutes."""
    grey_first: bool = True
    """Convert frames to grey before the maximum of two, as EnvPool does. CleanRL uses the other order."""

    # The algorithm
    num_envs: int = 8
    """Parallel environments."""
    total_timesteps: int = 10_000_000
    """Agent steps, summed over the environments, rounded down to whole rollouts. A step is 4 frames."""
    learning_rate: float = 2.5e-4
    """RAdam's learning rate."""
    num_steps: int = 128
    """Steps per environment in a rollout."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0."""
    gamma: float = 0.99
    """The discount factor."""
    num_minibatches: int = 4
    """Minibatches per epoch."""
    update_epochs: int = 4
    """Passes over each rollout."""
    max_grad_norm: float = 10.0
    """Gradients are scaled down to this norm."""
    start_e: float = 1
    """Epsilon at the first step."""
    end_e: float = 0.01
    """Epsilon once it has been annealed."""
    exploration_fraction: float = 0.10
    """The fraction of --total-timesteps over which epsilon is annealed."""
    q_lambda: float = 0.65
    """The lambda of the Q(lambda) returns. 0: one-step targets."""
    model_scale: float = 1
    """Multiplies the width of every layer."""
    channel_norm: bool = False
    """Normalise each pixel's channels, as the authors do, in place of whole feature maps."""
    frame_differences: bool = False
    """Feed the network each earlier frame minus the newest, and the newest minus its mean."""
    head_gain: float = 2**0.5
    """The scale of the last layer's initial weights. A small one starts all values near 0."""

    # The seed and the initial weights
    seed: int = 1
    """Seeds the weights, exploration, sampling, environments and evaluation."""
    load_model: str | None = None
    """Start from the weights in this model file or run folder."""
    transfer: bool = False
    """Let --load-model come from any environment or network, and load the tensors whose shapes match."""

    # Hardware. A `Free` flag does not change what the agent learns, and may change on a resume.
    cuda: Free[bool] = True
    """Use a CUDA GPU when there is one."""
    torch_deterministic: Free[bool] = True
    """Use only cuDNN's deterministic algorithms."""
    precision: Free[Literal["fp32", "tf32", "bf16"] | None] = None
    """The floating-point precision of acting and learning. None: tf32 on CUDA, fp32 on the CPU."""
    compile: Free[bool] = False
    """Compile the policy and the loss with torch.compile."""
    cuda_graphs: Free[bool] = False
    """Capture acting and updating as CUDA graphs."""

    # Logging, evaluation and saving
    exp_name: Free[str] = Path(__file__).stem
    """The experiment's name, used for the run folder and the model file."""
    track: Free[bool] = False
    """Log to Weights & Biases too."""
    wandb_project_name: Free[str] = "cleanRL"
    """The wandb project."""
    wandb_entity: Free[str | None] = None
    """The wandb user or team."""
    capture_video: Free[bool] = False
    """Record occasional training episodes and the final evaluation under videos/."""
    eval_every: Free[int] = 0
    """Steps between evaluations. 0: never."""
    eval_episodes: Free[int] = 10
    """Episodes per evaluation. Each is a whole game, with all its lives."""
    eval_epsilon: Free[float] = 0.05
    """The probability of a random action in evaluation."""
    save_model: Free[bool] = False
    """Save the weights at the end, then evaluate them."""
    save_every: Free[int] = 0
    """Steps between the models kept under snapshots/. 0: never."""
    upload_model: Free[bool] = False
    """Push the model to a private repository on the Hugging Face Hub. Implies --save-model."""
    public: Free[bool] = False
    """Let anyone see the upload: the model, flags, curves, script and the modules that it imports."""
    hf_entity: Free[str] = ""
    """The Hub user or organisation. Empty: the one logged in."""
    run_dir: Free[str | None] = None
    """The run's folder, continued if it holds a checkpoint. None: a new one under runs/."""
    resume: Free[str | None] = None
    """Continue the run in this folder, with its own saved flags."""
    checkpoint_minutes: Free[float] = 15
    """Minutes between checkpoints. 0: only at a stop and at the end."""


def check(args: Args) -> None:
    checks.common(args)
    checks.between(args, 0, 1, "q_lambda", "start_e", "end_e", "eval_epsilon")
    atari.Protocol.of(vars(args)).check()
    checks.at_least(args, 0, "exploration_fraction")
    checks.at_least(args, 1, "num_steps", "num_minibatches", "update_epochs")
    checks.between(args, 0.125, 1000, "model_scale")
    checks.positive(args, "max_grad_norm", "head_gain")
    rollout = args.num_envs * args.num_steps
    size = f"{rollout:,} steps (--num-envs x --num-steps)"
    require(rollout % args.num_minibatches == 0, f"--num-minibatches must divide a rollout of {size}")
    require(args.total_timesteps >= rollout, f"--total-timesteps must be one rollout or more: {size}")
    require(distributed.size() == 1, "PQN runs in one process; for several GPUs, sweep with cleanrl_utils.benchmark")
    atari_game(args.env_id)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--num-steps or --num-envs": rollout * 4 * 84 * 84 * (1 + 1 / args.num_minibatches) * on_cpu,
            "--num-envs": args.num_envs * atari.ENV_BYTES,
            "--model-scale": args.model_scale**2 * 70_000_000,
        }
    )


def make_env(
    env_id: str, seed: int, idx: int, capture_video: bool, run_name: str, protocol: atari.Protocol = atari.STANDARD
) -> Callable[[], gym.Env]:
    """One preprocessed environment. Add your own wrappers here."""

    def thunk() -> gym.Env:
        from stable_baselines3.common import atari_wrappers as wrappers

        env = atari.make_game(env_id, protocol.full_action_space, protocol.max_episode_frames, protocol.grey_first)
        if atari.has_noop(env):
            env = wrappers.NoopResetEnv(env, noop_max=protocol.noops)
        env = wrappers.MaxAndSkipEnv(env, skip=atari.FRAME_SKIP)
        env = gym.wrappers.TimeLimit(env, protocol.max_steps)
        if capture_video and idx == 0:
            env = recorded(env, run_name)
        env = gym.wrappers.RecordEpisodeStatistics(env)  # here it sees whole games and raw rewards
        if protocol.episodic_life:
            env = wrappers.EpisodicLifeEnv(env)
        if protocol.fire_reset and atari.has_fire(env):
            env = wrappers.FireResetEnv(env)
        if protocol.clip_rewards:
            env = wrappers.ClipRewardEnv(env)
        if protocol.grey_first:
            env = gym.wrappers.ResizeObservation(env, (84, 84))
        else:
            env = gym.wrappers.ReshapeObservation(wrappers.WarpFrame(env, 84, 84), (84, 84))
        env = gym.wrappers.FrameStackObservation(env, 4)  # wrappers that change frames go before it
        env.action_space.seed(seed)
        return atari.ReportGames(env, seed)

    return thunk


def make_envs(args: Args, seeds: list[int] | None = None, video_name: str | None = None) -> gym.vector.VectorEnv:
    """One environment per seed. They give uint8 frame stacks of (n, 4, 84, 84), and reset in the same step."""
    seeds = seeds or seeding.derive(args.seed, args.num_envs, "training")
    protocol, name = atari.Protocol.of(vars(args)), video_name or ""
    thunks = [make_env(args.env_id, seed, i, bool(name), name, protocol) for i, seed in enumerate(seeds)]
    return atari.vectorize(thunks, args.env_id, seeds, args.env_backend, video_name, protocol)


class QNetwork(nn.Module):
    def __init__(
        self,
        envs: Any,
        model_scale: float = 1,
        channel_norm: bool = False,
        frame_differences: bool = False,
        head_gain: float = 2**0.5,
    ) -> None:
        super().__init__()
        self.frame_differences = frame_differences
        narrow, wide, units = (round(size * model_scale) for size in (32, 64, 512))
        self.network = nn.Sequential(
            nn.Conv2d(4, narrow, 8, stride=4),
            ImageLayerNorm([narrow] if channel_norm else [narrow, 20, 20]),
            nn.ReLU(),
            nn.Conv2d(narrow, wide, 4, stride=2),
            ImageLayerNorm([wide] if channel_norm else [wide, 9, 9]),
            nn.ReLU(),
            nn.Conv2d(wide, wide, 3, stride=1),
            ImageLayerNorm([wide] if channel_norm else [wide, 7, 7]),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(wide * 7 * 7, units),
            nn.LayerNorm(units),
            nn.ReLU(),
            Float32Linear(units, int(envs.single_action_space.n)),
        )
        for layer in self.network:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, head_gain if layer is self.network[-1] else 2**0.5)
                nn.init.zeros_(layer.bias)
        channels_last(self)

    def forward(self, obs: Tensor) -> Tensor:
        """Stacks of (n, 4, 84, 84), from 0 to 255, to one value per action."""
        if self.frame_differences:
            obs = obs.to(torch.float32, copy=True)
            earlier, newest = obs[:, :-1], obs[:, -1:]
            earlier -= newest
            newest -= newest.mean((2, 3), keepdim=True)
        return self.network(obs.to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255))


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return QNetwork(envs, args.model_scale, args.channel_norm, args.frame_differences, args.head_gain)


def make_policy(args: Args, q_network: nn.Module, seeds: list[int]) -> Policy:
    """How evaluation and `enjoy` play: epsilon-greedily, with a random generator for each environment."""
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]  # the environment itself uses `seed` alone

    def policy(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        q_values = q_network(obs)
        actions = q_values.argmax(1).cpu().numpy()
        for row, game in enumerate(games):
            if rngs[game].random() < args.eval_epsilon:
                actions[row] = rngs[game].integers(q_values.shape[1])
        return actions

    return policy


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    targets: Tensor


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


def q_lambda_targets(
    rewards: np.ndarray, terminals: np.ndarray, dones: np.ndarray, next_values: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """Targets of (steps, envs). `next_values[t]` is the best action's value in the observation after step t.

    A terminal step (a lost life, or game over) does not bootstrap. A step that is done but not terminal was
    truncated by the time limit, and bootstraps from its final observation alone.
    """
    discounts = np.float32(gamma) * ~terminals
    targets = rewards + discounts * next_values  # of one step, until the loop adds the later ones
    for t in reversed(range(len(rewards) - 1)):
        targets[t] += ~dones[t] * discounts[t] * lam * (targets[t + 1] - next_values[t])
    return targets


def td_loss(q_network: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The loss, and the statistics that are logged."""
    values = q_network(batch.obs).gather(1, batch.actions.unsqueeze(1)).squeeze(1)
    return {"loss": F.mse_loss(values, batch.targets), "q_values": values.mean()}


def train(args: Args) -> dict[str, Any]:
    """Returns the contents of `summary.json`."""
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --num-steps or --num-envs, or raise --num-minibatches")
    total_steps = args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps)

    with Run(args, "pqn", globals(), accelerator, counters=["gradient_steps"]) as run:
        envs = run.make_envs()
        q_network = run.make_network(envs)
        optimizer = torch.optim.RAdam(q_network.parameters(), args.learning_rate, **accelerator.radam_options)
        scores: deque[float] = deque(maxlen=20)
        run.start(total_steps, q_network=q_network, optimizer=optimizer, scores=scores)

        @accelerator.capture
        @accelerator.forward
        @torch.no_grad()
        def action_values(obs: Tensor) -> Tensor:
            return q_network(obs)

        loss_function = accelerator.in_pieces(accelerator.forward(td_loss), size=128)

        @accelerator.capture
        def update(minibatch: Batch) -> dict[str, Tensor]:
            stats = loss_function(q_network, minibatch)
            optimizer.zero_grad()
            stats["loss"].backward()
            nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
            optimizer.step()
            return {"losses/td_loss": stats["loss"].detach(), "losses/q_values": stats["q_values"].detach()}

        next_obs, _ = envs.reset()
        shape = (args.num_steps, args.num_envs)
        obs = accelerator.storage(shape + next_obs.shape[1:], next_obs.dtype)
        actions, terminals, dones = np.zeros(shape, np.int64), np.zeros(shape, bool), np.zeros(shape, bool)
        rewards, values, final_values = np.zeros((3, *shape), np.float32)

        count, exploration_steps = run.count, args.exploration_fraction * args.total_timesteps
        while count.global_step < total_steps:
            run.checkpoint()  # a run that stops during this iteration resumes here
            learning_rate = args.learning_rate * (1 - count.global_step / total_steps if args.anneal_lr else 1)
            accelerator.set_learning_rate(optimizer, learning_rate)

            # Collect a rollout, epsilon-greedily. Reading the values is the only GPU sync.
            for t in range(args.num_steps):
                q_values = action_values(accelerator.tensor(next_obs, out=obs[t])).cpu().numpy()
                epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, count.global_step)
                explore = np.random.random(args.num_envs) < epsilon
                at_random = np.random.randint(envs.single_action_space.n, size=args.num_envs)
                actions[t], values[t] = np.where(explore, at_random, q_values.argmax(1)), q_values.max(1)
                run.lap("acting")

                accelerator.release_cores()
                next_obs, rewards[t], terminals[t], truncations, infos = envs.step(actions[t])
                dones[t] = terminals[t] | truncations
                if truncations.any():  # `next_obs` starts a new episode, so evaluate the final observation now
                    last = np.stack(
                        [infos["final_obs"][i] if cut else next_obs[i] for i, cut in enumerate(truncations)]
                    )
                    final_values[t] = action_values(accelerator.tensor(last)).amax(1).cpu().numpy()
                count.global_step += args.num_envs
                run.lap("environments")
                run.log_episodes(infos)
                scores.extend(score for score, _ in finished_episodes(infos))

            # Compute the targets, which stay fixed for all epochs.
            last_values = action_values(accelerator.tensor(next_obs)).amax(1).cpu().numpy()
            next_values = np.where(dones, final_values, [*values[1:], last_values])
            targets = q_lambda_targets(rewards, terminals, dones, next_values, args.gamma, args.q_lambda)
            batch = Batch(*(x.flatten(0, 1) for x in (obs, accelerator.tensor(actions), accelerator.tensor(targets))))

            # Learn from it for a few epochs.
            for _ in range(args.update_epochs):
                for rows in torch.randperm(len(batch.obs)).chunk(args.num_minibatches):
                    losses = update(Batch(*accelerator.select(batch, rows)))
                    count.gradient_steps += 1
                    run.lap("learning")

            recent = {"charts/avg_episodic_return": sum(scores) / len(scores)} if scores else {}
            run.log({"charts/epsilon": epsilon, "charts/learning_rate": learning_rate, **recent, **losses})
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
