"""Proximal Policy Optimization on Atari (Schulman et al., 2017, arXiv:1707.06347).

    python ppo_atari.py --env-id BreakoutNoFrameskip-v4

The settings are CleanRL's, with DQN's convolutions shared by the policy and the value. A truncated episode is
bootstrapped from its final observation. docs/ppo-pixels.md has the equations and all departures from the paper.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import checks, cli, config, distributed, seeding
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import atari, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, WideLinear, channels_last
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
    total_timesteps: int = 10_000_000
    """Agent steps, summed over the environments, rounded down to whole rollouts."""
    learning_rate: float = 2.5e-4
    """Adam's learning rate."""
    num_envs: int = 8
    """Parallel environments, over all ranks."""
    num_steps: int = 128
    """Steps per environment in a rollout."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0."""
    anneal_clip: bool = False
    """Lower the clip range linearly to 0."""
    gamma: float = 0.99
    """The discount factor."""
    gae: bool = True
    """Use generalised advantage estimation in place of plain bootstrapped returns."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    num_minibatches: int = 4
    """Minibatches per epoch."""
    update_epochs: int = 4
    """Passes over each rollout."""
    norm_adv: bool = True
    """Normalise advantages in each minibatch."""
    clip_coef: float = 0.1
    """The clip range, for the probability ratio and the value."""
    clip_vloss: bool = True
    """Clip the value loss too."""
    ent_coef: float = 0.01
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the value loss."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this norm."""
    target_kl: float | None = None
    """Skip a rollout's remaining epochs once the approximate KL passes this."""

    # The seed and the initial weights
    seed: int = 1
    """Seeds the weights, actions, minibatches, environments and evaluation."""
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
    checks.between(args, 0, 1, "gae_lambda")
    checks.at_least(args, 0, "ent_coef", "vf_coef")
    checks.at_least(args, 1, "num_steps", "num_minibatches", "update_epochs")
    checks.positive(args, "clip_coef", "max_grad_norm", "target_kl")
    ranks, rollout = distributed.size(), args.num_envs * args.num_steps
    size = f"{rollout // ranks:,} steps (--num-envs x --num-steps / ranks)"
    require(args.num_envs % ranks == 0, f"--num-envs is the total, and must be a multiple of the {ranks} ranks")
    require(rollout // ranks % args.num_minibatches == 0, f"--num-minibatches must divide a rollout of {size}")
    require(
        rollout > args.num_minibatches or not args.norm_adv,
        "--num-minibatches leaves one sample each, too few to normalise; raise --num-steps, or pass --no-norm-adv",
    )
    require(args.total_timesteps >= rollout, f"--total-timesteps must be one rollout or more: {rollout:,} steps")
    atari.Protocol.of(vars(args)).check()
    atari_game(args.env_id)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--num-steps or --num-envs": rollout // ranks * 4 * 84 * 84 * (1 + 20 / args.num_minibatches) * on_cpu,
            "--num-envs": args.num_envs // ranks * atari.ENV_BYTES,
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


def orthogonal(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def head(inputs: int, outputs: int, gain: float) -> nn.Linear:
    return orthogonal(Float32Linear(inputs, outputs), gain)


class Agent(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        self.network = nn.Sequential(
            orthogonal(nn.Conv2d(4, 32, 8, stride=4)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, 4, stride=2)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, 3, stride=1)),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            orthogonal(WideLinear(3136, 512)),
            nn.ReLU(inplace=True),
        )
        self.actor = head(512, int(envs.single_action_space.n), gain=0.01)
        self.critic = head(512, 1, gain=1)
        channels_last(self)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Stacks of (n, 4, 84, 84), from 0 to 255, to the log-probability of each action, and the value."""
        hidden = self.network(obs.to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255))
        return self.actor(hidden).log_softmax(1), self.critic(hidden).squeeze(1)


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return Agent(envs)


def make_policy(args: Args, agent: nn.Module, seeds: list[int]) -> Policy:
    """How evaluation and `enjoy` play: by sampling, with a random generator for each environment."""
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]  # the environment itself uses `seed` alone

    def policy(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        log_probs = agent(obs)[0].cpu().numpy()
        noise = [rngs[game].gumbel(size=log_probs.shape[1]) for game in games]
        return (log_probs + noise).argmax(1)

    return policy


class Batch(NamedTuple):
    """Samples from a rollout, with the agent's outputs when it collected them."""

    obs: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def sample_actions(agent: nn.Module, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Actions, their log-probabilities, and values. Sampling uses the Gumbel-max trick."""
    log_probs, values = agent(obs)
    actions = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(1)
    return actions, log_probs.gather(1, actions.unsqueeze(1)).squeeze(1), values


def gae(rewards: Tensor, dones: Tensor, values: Tensor, last_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages of (steps, envs). `dones[t]` is 1 where step t ended an episode. `lam=1` gives plain returns."""
    discounts = gamma * (1 - dones)
    next_values = torch.cat([values[1:], last_value.unsqueeze(0)])
    advantages = rewards + discounts * next_values - values  # the TD errors, until the loop adds the later ones
    for t in reversed(range(len(rewards) - 1)):
        advantages[t].addcmul_(discounts[t], advantages[t + 1], value=lam)
    return advantages


def normalize(advantages: Tensor) -> Tensor:
    """Zero mean and unit standard deviation over the whole minibatch, of which each rank holds a part."""
    size = advantages.numel() * distributed.size()
    centred = advantages - distributed.mean(advantages.mean())
    variance = distributed.mean(centred.square().mean()) * size / (size - 1)
    return centred / (variance.sqrt() + 1e-8)


def ppo_loss(agent: nn.Module, batch: Batch, clip_coef: Tensor, args: Args) -> dict[str, Tensor]:
    """The loss, and the statistics that are logged."""
    all_log_probs, values = agent(batch.obs)
    log_ratio = all_log_probs.gather(1, batch.actions.unsqueeze(1)).squeeze(1) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    value_errors = (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_errors = torch.maximum(value_errors, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_errors.mean()

    entropy = -(all_log_probs.exp() * all_log_probs.clamp(min=-1e4)).sum(1).mean()  # a masked action has -inf
    return {
        "loss": policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "old_approx_kl": -log_ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": ((ratio - 1).abs() > clip_coef).float().mean(),
    }


def explained_variance(values: Tensor, returns: Tensor) -> float:
    predicted, actual = (distributed.concatenate(tensor.cpu().numpy()) for tensor in (values, returns))
    return float(1 - np.var(actual - predicted) / np.var(actual)) if np.var(actual) > 0 else np.nan


def train(args: Args) -> dict[str, Any]:
    """Returns the contents of `summary.json`."""
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --num-steps or --num-envs, or raise --num-minibatches")
    device = accelerator.device
    total_steps = args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps)

    with Run(args, "ppo_atari", globals(), accelerator, counters=["gradient_steps"]) as run:
        envs = run.make_envs()  # this rank's share
        agent = run.make_network(envs)
        # Tensors, changed in place, so that a CUDA graph sees them anneal.
        learning_rate = torch.tensor(args.learning_rate, device=device)
        clip_coef = torch.tensor(args.clip_coef, device=device)
        optimizer = torch.optim.Adam(agent.parameters(), learning_rate, eps=1e-5, **accelerator.adam_options)
        run.start(total_steps, agent=agent, optimizer=optimizer)

        @accelerator.capture
        @accelerator.forward
        def act(obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return sample_actions(agent, obs)

        loss_function = accelerator.forward(ppo_loss)

        @accelerator.capture
        def update(minibatch: Batch) -> dict[str, Tensor]:
            if args.norm_adv:
                minibatch = minibatch._replace(advantages=normalize(minibatch.advantages))
            stats = loss_function(agent, minibatch, clip_coef, args)
            optimizer.zero_grad()
            stats["loss"].backward()
            distributed.average_gradients(optimizer)
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
            return {name: value.detach() for name, value in stats.items()}

        next_obs, _ = envs.reset()
        shape = (args.num_steps, envs.num_envs)
        obs = accelerator.storage(shape + next_obs.shape[1:], next_obs.dtype)
        rewards, dones = np.zeros(shape, np.float32), np.zeros(shape, np.float32)

        count = run.count
        while count.global_step < total_steps:
            run.checkpoint()  # a run that stops during this iteration resumes here
            remaining = 1 - count.global_step / total_steps
            learning_rate.fill_(args.learning_rate * (remaining if args.anneal_lr else 1))
            clip_coef.fill_(args.clip_coef * (remaining if args.anneal_clip else 1))

            # Collect a rollout. Reading the actions is the only GPU sync.
            steps = []
            for t in range(args.num_steps):
                action, log_prob, value = act(accelerator.tensor(next_obs, out=obs[t]))
                steps.append((action, log_prob, value))
                chosen = action.cpu().numpy()
                run.lap("acting")

                accelerator.release_cores()
                next_obs, rewards[t], terminations, truncations, infos = envs.step(chosen)
                dones[t] = terminations | truncations
                cut = truncations & ~terminations
                if cut.any():  # truncated by the time limit, so bootstrap from the final observation
                    last = np.stack([infos["final_obs"][i] if cut[i] else next_obs[i] for i in range(len(cut))])
                    rewards[t] += args.gamma * cut * act(accelerator.tensor(last))[2].cpu().numpy()
                count.global_step += args.num_envs
                run.lap("environments")
                run.log_episodes(infos)
            actions, log_probs, values = map(torch.stack, zip(*steps, strict=True))

            # Estimate advantages.
            _, _, last_value = act(accelerator.tensor(next_obs))
            lam = args.gae_lambda if args.gae else 1
            advantages = gae(
                accelerator.tensor(rewards), accelerator.tensor(dones), values, last_value, args.gamma, lam
            )
            returns = advantages + values
            batch = Batch(*(x.flatten(0, 1) for x in (obs, actions, log_probs, values, advantages, returns)))

            # Learn from it for a few epochs.
            clipfracs = []
            for _ in range(args.update_epochs):
                for rows in torch.randperm(len(batch.obs)).chunk(args.num_minibatches):
                    stats = update(Batch(*accelerator.select(batch, rows)))
                    clipfracs.append(stats["clipfrac"])
                    count.gradient_steps += 1
                    run.lap("learning")
                if args.target_kl is not None and distributed.mean(stats["approx_kl"]) > args.target_kl:
                    break

            stats["clipfrac"] = torch.stack(clipfracs).mean()
            metrics = {f"losses/{name}": float(distributed.mean(value)) for name, value in stats.items()}
            metrics["losses/explained_variance"] = explained_variance(batch.values, batch.returns)
            run.lap("learning")
            run.log({"charts/learning_rate": learning_rate, "charts/clip_coef": clip_coef, **metrics})
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
