"""Soft Actor-Critic on any Gymnasium environment with bounded continuous actions (Haarnoja et al., arXiv:1812.05905).

    python sac_continuous_action.py --env-id Hopper-v4

The settings are CleanRL's. A truncated episode is bootstrapped from its final observation, and each action dimension
has its own bounds. docs/sac.md has the equations and the departures.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cleanrl_utils import checks, cli, config, distributed
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.accelerate.optimizers import Adam, move_towards, set_gradients
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import actions, observations, own, recorded
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, ParallelLinear
from cleanrl_utils.ring import TensorRing
from cleanrl_utils.run import Run


@dataclass
class Args:
    # The environment
    env_id: str = "Hopper-v4"
    """A Gymnasium id. For an environment that a module of yours registers: my_env:MyEnv-v0."""
    env_kwargs: str = "{}"
    """More arguments for gym.make, as JSON."""

    # The algorithm
    total_timesteps: int = 1_000_000
    """Agent steps, summed over the environments."""
    num_envs: int = 1
    """Parallel environments. There is one update of the critics for each step of each."""
    buffer_size: int = 1_000_000
    """Transitions that replay keeps."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 0.005
    """The share of the way that the target critics move towards the critics."""
    batch_size: int = 256
    """Transitions per update."""
    learning_starts: int = 5000
    """Steps before the first update. Their actions are uniform, unless --load-model gives a policy."""
    policy_lr: float = 3e-4
    """Adam's learning rate for the actor."""
    q_lr: float = 1e-3
    """Adam's learning rate for the critics and the temperature."""
    policy_frequency: int = 2
    """After this many updates of the critics, the actor makes as many."""
    target_network_frequency: int = 1
    """Updates of the critics between those of their targets."""
    alpha: float = 0.2
    """The temperature, which weighs the entropy, under --no-autotune."""
    autotune: bool = True
    """Learn the temperature, from 1, towards an entropy of -1 for each action dimension."""

    # The seed and the initial weights
    seed: int = 1
    """Seeds the weights, actions, replay, environments and evaluation."""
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
    """Compile acting and updating with torch.compile."""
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
    log_every: Free[int] = 1000
    """Steps between logs of the losses and the speed."""
    eval_every: Free[int] = 0
    """Steps between evaluations. 0: never."""
    eval_episodes: Free[int] = 10
    """Episodes per evaluation."""
    eval_deterministic: Free[bool] = True
    """Evaluate with the policy's mean action, in place of sampling."""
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
    checks.between(args, 0, 1, "tau")
    checks.at_least(args, 0, "learning_starts", "alpha")
    checks.at_least(args, 1, "batch_size", "policy_frequency", "target_network_frequency", "log_every")
    checks.positive(args, "tau", "policy_lr", "q_lr")
    require(args.buffer_size >= args.num_envs, "--buffer-size must be --num-envs or more")
    require(distributed.size() == 1, "SAC runs in one process; for several GPUs, sweep with cleanrl_utils.benchmark")
    with own.Adapted(make_env(args), continuous=True) as env:
        observations.require_no_image(env.observation_space, args.env_id)
    require(
        actions.bounded(env.action_space).all(),
        f"--env-id {args.env_id} has unbounded actions, and SAC squashes into bounds; "
        "give its action space finite ones, or use ppo_continuous_action.py",
    )
    row_bytes = 4 * sum(ReplayBuffer.widths(env.observation_space, env.action_space))
    kept = 0 if args.cuda and torch.cuda.is_available() else min(args.buffer_size, args.total_timesteps)
    checks.fits_in_memory({"--buffer-size": kept * row_bytes, "--batch-size": args.batch_size * (20_000 + row_bytes)})
    if args.total_timesteps <= args.learning_starts:
        print("warning: the run ends before its first update; lower --learning-starts or raise --total-timesteps.")


def make_env(args: Args) -> gym.Env:
    """One environment. Add your own wrappers here."""
    env = own.make_game(args.env_id, args.env_kwargs, args.capture_video)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # after wrappers that end episodes, before those of rewards
    return env


def make_envs(args: Args, seeds: list[int] | None = None, video_name: str | None = None) -> gym.vector.VectorEnv:
    """One environment per seed. They reset in the same step, and `Run` passes the seeds to their first `reset`."""
    thunks = [lambda: own.Adapted(make_env(args), continuous=True)] * len(seeds or range(args.num_envs))
    return recorded(own.SyncVectorEnv(thunks), video_name)


class Actor(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, 256), nn.Linear(256, 256)
        self.fc_mean, self.fc_logstd = Float32Linear(256, outputs), Float32Linear(256, outputs)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log of the standard deviation of a Gaussian, before it is squashed."""
        hidden = self.fc2(self.fc1(obs).relu_()).relu_()
        return self.fc_mean(hidden), -1.5 + 3.5 * self.fc_logstd(hidden).tanh()  # from -5 to 2


class Critics(nn.Module):
    """Two independent Q-networks, whose layers are computed side by side."""

    def __init__(self, inputs: int, count: int = 2) -> None:
        super().__init__()
        self.fc1, self.fc2 = ParallelLinear(count, inputs, 256), ParallelLinear(count, 256, 256)
        self.fc3 = ParallelLinear(count, 256, 1, in_float32=True)

    def forward(self, obs: Tensor, squashed: Tensor) -> Tensor:
        """Values of (critics, n), for actions from -1 to 1."""
        hidden = self.fc2(self.fc1(torch.cat([obs.T, squashed.T])).relu_()).relu_()
        return self.fc3(hidden).squeeze(1)


class Agent(nn.Module):
    """All that is learned, so that --load-model brings the critics and the temperature with the actor."""

    def __init__(self, envs: Any) -> None:
        super().__init__()
        (inputs,), (outputs,) = envs.single_observation_space.shape, envs.single_action_space.shape
        self.actor, self.critics = Actor(inputs, outputs), Critics(inputs + outputs)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        centre, scale = map(torch.from_numpy, actions.centre_and_scale(envs.single_action_space))
        self.action_bias, self.action_scale = nn.Buffer(centre, persistent=False), nn.Buffer(scale, persistent=False)

    def forward(self, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        """An action in the environment's units: a sample, for standard normal `noise`, or else the squashed mean."""
        mean, log_std = self.actor(obs.float())
        gaussian = mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)
        return torch.addcmul(self.action_bias, self.action_scale, gaussian.tanh())


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return Agent(envs)


def make_policy(args: Args, agent: Any, seeds: list[int]) -> Policy:
    """How evaluation and `enjoy` play. Sampling has a random generator for each environment."""
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]  # the environment itself uses `seed` alone

    def policy(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> Tensor:
        if args.eval_deterministic:
            return agent(obs)
        noise = np.array([rngs[game].standard_normal(len(agent.action_scale), np.float32) for game in games])
        return agent(obs, torch.from_numpy(noise).to(obs.device))

    return policy


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor  # in the environment's units
    rewards: Tensor
    terminals: Tensor  # 1 where the episode ended, other than by a time limit
    next_obs: Tensor


class ReplayBuffer:
    """Uniform replay. A transition is one row with its own next observation, so no sample joins two episodes."""

    @staticmethod
    def widths(observation_space: Any, action_space: Any) -> list[int]:
        return [observation_space.shape[0], action_space.shape[0], 1, 1, observation_space.shape[0]]

    def __init__(self, capacity: int, envs: Any, device: torch.device) -> None:
        self.columns = self.widths(envs.single_observation_space, envs.single_action_space)
        self.rows = TensorRing(capacity, (sum(self.columns),), device)

    def add(self, obs: Any, chosen: Any, rewards: Any, terminations: Any, next_obs: Any) -> None:
        self.rows.append(np.column_stack([obs, chosen, rewards, terminations, next_obs]).astype(np.float32))

    def sample(self, batch_size: int) -> Batch:
        rows = self.rows[np.random.randint(self.rows.oldest, self.rows.count, batch_size)]
        obs, chosen, rewards, terminals, next_obs = rows.split(self.columns, 1)
        return Batch(obs, chosen, rewards.squeeze(1), terminals.squeeze(1), next_obs)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]


def sample_squashed(agent: Any, obs: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised action from -1 to 1, and the log-density of that action in the environment's units."""
    mean, log_std = agent.actor(obs)
    noise = torch.randn_like(mean)
    gaussian = torch.addcmul(mean, log_std.exp(), noise)
    log_slope = 2 * (
        math.log(2) - gaussian - F.softplus(-2 * gaussian)
    )  # log(1 - tanh^2), exact where tanh rounds to 1
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    return gaussian.tanh(), (log_gaussian - log_slope - agent.action_scale.log()).sum(1)


def temperature(agent: Any, args: Args) -> Tensor | float:
    return agent.log_alpha.detach().exp() if args.autotune else args.alpha


def critic_loss(agent: Any, target_critics: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Each critic's mean squared error from the soft Bellman target, and its values."""
    with torch.no_grad():
        next_actions, log_probs = sample_squashed(agent, batch.next_obs)
        next_values = target_critics(batch.next_obs, next_actions).amin(0) - temperature(agent, args) * log_probs
        targets = batch.rewards + args.gamma * (1 - batch.terminals) * next_values
    values = agent.critics(batch.obs, (batch.actions - agent.action_bias) / agent.action_scale)
    return (values - targets).square().mean(1), values


def actor_loss(agent: Any, obs: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """The loss, and the log-densities of the actions that it sampled."""
    squashed, log_probs = sample_squashed(agent, obs)
    return (temperature(agent, args) * log_probs - agent.critics(obs, squashed).amin(0)).mean(), log_probs.detach()


def alpha_loss(agent: Any, log_probs: Tensor) -> Tensor:
    """The target entropy is -1 a dimension for actions from -1 to 1, and so moves with the bounds."""
    target_entropy = (agent.action_scale.log() - 1).sum()
    return -agent.log_alpha.exp() * (log_probs.mean() + target_entropy)


def train(args: Args) -> dict[str, Any]:
    """Returns the contents of `summary.json`."""
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --batch-size or --buffer-size")

    with Run(args, "sac", globals(), accelerator, counters=["gradient_steps"]) as run:
        envs = run.make_envs()
        agent = run.make_network(envs)
        target_critics = deepcopy(agent.critics).requires_grad_(False)
        q_optimizer = Adam(agent.critics.parameters(), args.q_lr, **accelerator.adam_options)
        actor_optimizer = Adam(agent.actor.parameters(), args.policy_lr, **accelerator.adam_options)
        alpha_optimizer = Adam([agent.log_alpha], args.q_lr, **accelerator.adam_options)
        replay = ReplayBuffer(args.buffer_size, envs, accelerator.device)
        optimizers = dict(q_optimizer=q_optimizer, actor_optimizer=actor_optimizer, alpha_optimizer=alpha_optimizer)
        run.start(args.total_timesteps, agent=agent, target_critics=target_critics, replay=replay, **optimizers)
        action_shape, targets, critics = (
            envs.action_space.shape,
            [*target_critics.parameters()],
            [*agent.critics.parameters()],
        )

        @accelerator.capture
        @accelerator.policy
        def act(obs: Tensor) -> Tensor:
            return agent(obs, torch.randn(action_shape, device=obs.device))

        critic_loss_function, actor_loss_function = accelerator.autocast(critic_loss), accelerator.autocast(actor_loss)

        @accelerator.capture
        @accelerator.update
        def update_critics(batch: Batch) -> tuple[Tensor, Tensor]:
            errors, values = critic_loss_function(agent, target_critics, batch, args)
            set_gradients(errors.sum(), q_optimizer)
            q_optimizer.step()
            return errors.detach(), values.detach()

        @accelerator.capture
        @accelerator.update
        def update_actor(obs: Tensor) -> dict[str, Tensor]:
            loss, log_probs = actor_loss_function(agent, obs, args)
            set_gradients(loss, actor_optimizer)
            actor_optimizer.step()
            losses = {"losses/actor_loss": loss.detach()}
            if args.autotune:
                loss = alpha_loss(agent, log_probs)
                set_gradients(loss, alpha_optimizer)
                alpha_optimizer.step()
                losses["losses/alpha_loss"] = loss.detach()
            return losses

        count, losses, errors = run.count, {}, None
        obs, _ = envs.reset()
        while count.global_step < args.total_timesteps:
            run.checkpoint()

            # Act. Reading the actions is the only GPU sync.
            if count.global_step < args.learning_starts and not args.load_model:
                chosen = envs.action_space.sample()
            else:
                chosen = act(accelerator.tensor(obs)).cpu().numpy()
            run.lap("acting")

            # Step and store. Where an episode ended, `next_obs` is the start of the next one.
            next_obs, rewards, terminations, truncations, infos = envs.step(chosen)
            led_to = next_obs.copy()
            for i in np.flatnonzero(terminations | truncations):
                led_to[i] = infos["final_obs"][i]
            replay.add(obs, chosen, rewards, terminations, led_to)
            obs = next_obs
            count.global_step += args.num_envs
            run.lap("environments")
            run.log_episodes(infos)

            # Make the updates that are due.
            while count.gradient_steps < count.global_step - args.learning_starts:
                batch = replay.sample(args.batch_size)
                errors, values = update_critics(batch)
                count.gradient_steps += 1
                if count.gradient_steps % args.policy_frequency == 0:
                    for _ in range(args.policy_frequency):
                        losses = update_actor(batch.obs)
                if count.gradient_steps % args.target_network_frequency == 0:
                    move_towards(targets, critics, args.tau)
            run.lap("learning")

            if count.global_step % args.log_every < args.num_envs or count.global_step >= args.total_timesteps:
                metrics = {"losses/alpha": temperature(agent, args), **losses}
                if errors is not None:
                    metrics["losses/qf_loss"] = errors.mean()
                    for n, (error, value) in enumerate(zip(errors, values.mean(1), strict=True), 1):
                        metrics |= {f"losses/qf{n}_loss": error, f"losses/qf{n}_values": value}
                run.log(metrics)
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
