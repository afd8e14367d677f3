"""Proximal Policy Optimization for discrete actions on any Gymnasium environment (Schulman et al., arXiv:1707.06347).

    python ppo.py --env-id CartPole-v1
    python ppo.py --env-id my_env:MyEnv-v0 --env-kwargs '{"size": 8}'

The settings are CleanRL's, with three additions: observations and rewards are normalised, and illegal actions are
masked. Images get a CNN, and other numbers two small MLPs. A truncated episode is bootstrapped from its final
observation. docs/your-own-environment.md goes from an environment to a report, and docs/ppo.md has the equations.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import checks, cli, config, distributed
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.accelerate.optimizers import Adam, clip_gradients, set_gradients
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import action_masks, actions, finished_episodes, observations, own, recorded
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, Mlp, channels_last
from cleanrl_utils.run import Run


@dataclass
class Args:
    # The environment
    env_id: str = "CartPole-v1"
    """A Gymnasium id. For an environment that a module of yours registers: my_env:MyEnv-v0."""
    env_kwargs: str = "{}"
    """More arguments for gym.make, as JSON."""
    ignore_obs: str = ""
    """Keys of a Dict observation to leave out, separated by commas."""
    action_masks: bool = True
    """Take only legal actions, if the environment has action_masks(), or an action_mask in its info or observation."""
    detect_images: bool = True
    """Find images of any type and bounds, stacked or in a Dict. Off: only a plain uint8 one, divided by 255."""

    # The algorithm
    total_timesteps: int = 500_000
    """Agent steps, summed over the environments, rounded down to whole rollouts."""
    learning_rate: float = 2.5e-4
    """Adam's learning rate."""
    num_envs: int = 4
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
    norm_obs: bool = True
    """Normalise observations by their running mean and variance, which the model keeps, and clip them to 10."""
    norm_reward: bool = True
    """Divide rewards by the running deviation of the discounted return, and clip them to 10. Logs stay raw."""
    norm_adv: bool = True
    """Normalise advantages in each minibatch."""
    clip_coef: float = 0.2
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
    eval_every: Free[int] = 0
    """Steps between evaluations. 0: never."""
    eval_episodes: Free[int] = 10
    """Episodes per evaluation."""
    eval_deterministic: Free[bool] = False
    """Evaluate with the policy's likeliest action, in place of sampling."""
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
    with own.Adapted(make_env(args)) as env:
        space: Any = env.observation_space
    activations = 0  # bytes a sample
    for layer in observations.inputs(space, detect_images=args.detect_images):
        depth, *sides = layer.shape
        activations += math.prod(sides) * (16 * depth + (600 if sides and min(sides) < 36 else 0))  # see `cnn`
    on_cpu = not (args.cuda and torch.cuda.is_available())
    needed = rollout // ranks * (3 * space.low.nbytes + on_cpu * activations / args.num_minibatches)
    checks.fits_in_memory({"--num-steps or --num-envs": needed})


def make_env(args: Args) -> gym.Env:
    """One environment. Add your own wrappers here."""
    env = own.make_game(args.env_id, args.env_kwargs, args.capture_video, args.ignore_obs)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # after wrappers that end episodes, before those of rewards
    return env


def make_envs(args: Args, seeds: list[int] | None = None, video_name: str | None = None) -> gym.vector.VectorEnv:
    """One environment per seed. They reset in the same step, and `Run` passes the seeds to their first `reset`."""
    thunks = [lambda: own.Adapted(make_env(args), masks=args.action_masks)] * len(seeds or range(args.num_envs))
    return recorded(own.SyncVectorEnv(thunks), video_name)


def orthogonal(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def head(inputs: int, outputs: int, gain: float) -> nn.Linear:
    return orthogonal(Float32Linear(inputs, outputs), gain)


def mlp(inputs: int, outputs: int, gain: float) -> nn.Module:
    first, second = orthogonal(nn.Linear(inputs, 64)), orthogonal(nn.Linear(64, 64))
    return Mlp(first, nn.Tanh(), second, nn.Tanh(), head(64, outputs, gain))


def cnn(depth: int, height: int, width: int) -> nn.Module:
    """DQN's convolutions, to 512 features. An image too small for those gets two that keep its size."""
    is_large = min(height, width) >= 36
    layers: list[nn.Module] = []
    for channels, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 3, 1), (32, 3, 1)]:
        layers += [orthogonal(nn.Conv2d(depth, channels, kernel, stride, padding=0 if is_large else 1)), nn.ReLU()]
        depth = channels
        if is_large:
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return nn.Sequential(*layers, nn.Flatten(), orthogonal(nn.Linear(depth * height * width, 512)), nn.ReLU())


class Agent(nn.Module):
    def __init__(self, envs: Any, norm_obs: bool = True, detect_images: bool = True) -> None:
        super().__init__()
        # An input for each image, and one for all other numbers. Each keeps its own running statistics.
        inputs = observations.inputs(envs.single_observation_space, norm_obs, detect_images)
        encoders = [cnn(*one.shape) if one.is_image else nn.Identity() for one in inputs]
        features = sum(512 if one.is_image else one.shape[0] for one in inputs)
        if len(inputs) > 1 and not inputs[-1].is_image:  # a few numbers would be lost among an image's features
            encoders[-1] = nn.Sequential(nn.Linear(inputs[-1].shape[0], 256), nn.Tanh())
            features += 256 - inputs[-1].shape[0]
        self.input, self.network = inputs[0], encoders[0]
        self.others = nn.ModuleList(map(nn.Sequential, inputs[1:], encoders[1:]))

        # The logits of several choices are a table, with a row for each. A shorter row is padded.
        exists = torch.from_numpy(actions.existing(envs.single_action_space))
        self.logits_shape = [-1, *exists.shape]
        self.exists = nn.Buffer(exists, persistent=False) if exists.dim() > 1 else None
        top = head if self.input.is_image and not self.others else mlp
        self.critic, self.actor = top(features, 1, gain=1), top(features, exists.numel(), gain=0.01)
        channels_last(self)

    def forward(self, obs: Tensor, with_value: bool = True, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the value, which acting skips. `masks` is true where one is legal."""
        hidden = self.network(self.input(obs))
        for other in self.others:
            hidden = torch.cat([hidden, other(obs)], 1)
        logits = self.actor(hidden)
        if self.exists is not None:
            logits = torch.where(self.exists, logits.reshape(self.logits_shape), -math.inf)
        if masks is not None:
            logits = torch.where(masks, logits, -math.inf)
        return logits.log_softmax(-1), self.critic(hidden).squeeze(1) if with_value else logits.new_empty(0)


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return Agent(envs, args.norm_obs, args.detect_images)


def make_policy(args: Args, agent: nn.Module, seeds: list[int]) -> Policy:
    """How evaluation and `enjoy` play. Sampling has a random generator for each environment."""
    rngs = [np.random.default_rng([seed, 1]) for seed in seeds]  # the environment itself uses `seed` alone

    def policy(obs: Tensor, games: np.ndarray, firsts: np.ndarray, masks: Tensor | None = None) -> np.ndarray:
        log_probs = agent(obs, masks=masks)[0].cpu().numpy()
        noise = 0 if args.eval_deterministic else [rngs[game].gumbel(size=log_probs.shape[1:]) for game in games]
        return (log_probs + noise).argmax(-1)

    return policy


class Batch(NamedTuple):
    """Samples from a rollout, with the agent's outputs when it collected them."""

    obs: Tensor
    masks: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class RewardScaler:
    """Divides rewards by the running standard deviation of the discounted return, then clips them to 10."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.returns = np.zeros(num_envs)
        self.mean, self.var, self.count = 0.0, 1.0, 1e-4

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """For a rollout of (steps, envs), or one step. Each step is scaled by the statistics up to that step."""
        returns, variances = [], []
        for reward, done in zip(*np.atleast_2d(rewards, dones), strict=True):
            returns.append(self.gamma * self.returns + reward)
            self.returns = np.where(done, 0, returns[-1])
        everyone = distributed.concatenate(np.array(returns), axis=1)
        for mean, var in zip(everyone.mean(1), everyone.var(1), strict=True):
            self.count += everyone.shape[1]
            share, shift = everyone.shape[1] / self.count, mean - self.mean
            self.mean += share * shift
            self.var = (1 - share) * self.var + share * var + share * (1 - share) * shift**2
            variances.append([self.var])
        return np.clip(rewards / np.sqrt(np.array(variances) + 1e-8), -10, 10).reshape(rewards.shape)

    def state_dict(self) -> dict[str, float]:
        """Without `returns`: a resumed run starts new episodes."""
        return {"mean": self.mean, "var": self.var, "count": self.count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.mean, self.var, self.count = state["mean"], state["var"], state["count"]


def log_prob_of(taken: Tensor, log_probs: Tensor) -> Tensor:
    """The log-probability of each action taken. The choices within one action are independent."""
    chosen = log_probs.gather(-1, taken.unsqueeze(-1))
    return chosen.squeeze(1) if taken.dim() == 1 else chosen.sum((1, 2))


def gae(rewards: Tensor, dones: Tensor, values: Tensor, last_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages of (steps, envs). `dones[t]` is 1 where step t ended an episode. `lam=1` gives plain returns."""
    discounts = gamma * (1 - dones)
    next_values = torch.cat([values[1:], last_value.unsqueeze(0)])
    advantages = rewards + discounts * next_values - values  # the TD errors, until the loop adds the later ones
    rows, weights = advantages.unbind(), discounts.unbind()
    for t in reversed(range(len(rewards) - 1)):
        rows[t].addcmul_(weights[t], rows[t + 1], value=lam)
    return advantages


def normalize(advantages: Tensor) -> Tensor:
    """Zero mean and unit standard deviation over the whole minibatch, of which each rank holds a part."""
    if distributed.size() == 1:
        deviation, mean = torch.std_mean(advantages)
        return (advantages - mean) / (deviation + 1e-8)
    size = advantages.numel() * distributed.size()
    centred = advantages - distributed.mean(advantages.mean())
    variance = distributed.mean(centred.square().mean()) * size / (size - 1)
    return centred / (variance.sqrt() + 1e-8)


def ppo_loss(agent: nn.Module, batch: Batch, clip_coef: Tensor, args: Args) -> dict[str, Tensor]:
    """The loss, and the statistics that are logged."""
    all_log_probs, values = agent(batch.obs, masks=batch.masks)
    log_ratio = log_prob_of(batch.actions, all_log_probs) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    value_errors = (values - batch.returns).square()
    if args.clip_vloss:
        clipped_values = batch.values + (values - batch.values).clamp(-clip_coef, clip_coef)
        value_errors = torch.maximum(value_errors, (clipped_values - batch.returns).square())
    value_loss = 0.5 * value_errors.mean()

    entropy = -(all_log_probs.exp() * all_log_probs.clamp(min=-1e4)).sum() / len(values)  # a masked action has -inf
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

    with Run(args, "ppo_gym", globals(), accelerator, counters=["gradient_steps"]) as run:
        envs = run.make_envs()  # this rank's share
        agent = run.make_network(envs)
        parameters = list(agent.parameters())
        if sum(map(torch.numel, parameters)) < 100_000:
            torch.set_num_threads(1)  # for so small a network, waking a second thread costs more than it saves
        # Tensors, changed in place, so that a CUDA graph sees them anneal.
        learning_rate = torch.tensor(args.learning_rate, device=device)
        clip_coef = torch.tensor(args.clip_coef, device=device)
        optimizer = Adam(parameters, learning_rate, eps=1e-5, **accelerator.adam_options)
        scaler = {"reward_scaler": RewardScaler(envs.num_envs, args.gamma)} if args.norm_reward else {}
        run.start(total_steps, agent=agent, optimizer=optimizer, **scaler)

        @accelerator.capture
        @accelerator.policy
        def act(obs: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
            """Sampling uses the Gumbel-max trick."""
            return (agent(obs, with_value=False, masks=masks)[0] + noise).argmax(-1)

        @accelerator.autocast
        @torch.no_grad()
        def assess(obs: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
            return agent(obs, masks=masks)

        loss_function = accelerator.autocast(ppo_loss)

        @accelerator.capture
        @accelerator.update
        def update(minibatch: Batch) -> dict[str, Tensor]:
            if args.norm_adv:
                minibatch = minibatch._replace(advantages=normalize(minibatch.advantages))
            stats = loss_function(agent, minibatch, clip_coef, args)
            set_gradients(stats["loss"], optimizer)
            distributed.average_gradients(optimizer)
            clip_gradients(parameters, args.max_grad_norm)
            optimizer.step()
            return {name: value.detach() for name, value in stats.items()}

        next_obs, infos = envs.reset()
        agent.needs_masks = action_masks(infos) is not None  # the model keeps it, so that `agent.action` insists on one
        shape, options = (args.num_steps, envs.num_envs), actions.existing(envs.single_action_space).shape
        obs = np.zeros((args.num_steps + 1, *next_obs.shape), next_obs.dtype)
        masks = np.ones((*obs.shape[:2], *options), bool)
        chosen = np.zeros((*shape, *options[:-1]), np.int64)

        count = run.count
        while count.global_step < total_steps:
            run.checkpoint()  # a run that stops during this iteration resumes here
            remaining = 1 - count.global_step / total_steps
            learning_rate.fill_(args.learning_rate * (remaining if args.anneal_lr else 1))
            clip_coef.fill_(args.clip_coef * (remaining if args.anneal_clip else 1))

            # Collect a rollout. That needs the policy alone.
            noise = -torch.empty(*shape, *options, device=device).exponential_().clamp(min=1e-30).log()
            rewards, dones, final_values = np.zeros((3, *shape), np.float32)
            for t in range(args.num_steps):
                legal = action_masks(infos)
                obs[t], masks[t] = next_obs, True if legal is None else legal
                legal_now = None if legal is None else accelerator.tensor(legal)
                chosen[t] = act(accelerator.tensor(next_obs), legal_now, noise[t]).cpu().numpy()
                run.lap("acting")

                next_obs, rewards[t], terminations, truncations, infos = envs.step(chosen[t].copy())
                dones[t] = terminations | truncations
                if ended := np.count_nonzero(dones[t]):
                    is_logged, cut = len(finished_episodes(infos)) == ended, truncations & ~terminations
                    require(is_logged, "a wrapper that ends episodes has to come before RecordEpisodeStatistics")
                    if cut.any():  # truncated by a time limit, so bootstrap from the final observation
                        last = accelerator.tensor(np.stack(infos["final_obs"][cut]).astype(obs.dtype))
                        final_values[t, cut] = assess(last)[1].cpu().numpy()
                count.global_step += args.num_envs
                run.lap("environments")
                run.log_episodes(infos)
            obs[-1] = next_obs

            # Compute its values, and estimate advantages.
            scaled = scaler["reward_scaler"](rewards, dones) if scaler else rewards
            targets = (scaled + args.gamma * final_values).astype(np.float32)
            seen, allowed, taken, earned, over = accelerator.tensors((obs, masks, chosen, targets, dones))
            in_parts = (x.flatten(0, 1).split(1024) for x in (seen, allowed))  # to bound the memory
            log_probs, values = map(torch.cat, zip(*map(assess, *in_parts), strict=True))
            values, last_value = values.view(-1, envs.num_envs)[:-1], values[-envs.num_envs :]
            log_probs = log_prob_of(taken.flatten(0, 1), log_probs[: -envs.num_envs]).view(shape)
            advantages = gae(earned, over, values, last_value, args.gamma, args.gae_lambda if args.gae else 1)
            columns = seen[:-1], allowed[:-1], taken, log_probs, values, advantages, advantages + values
            batch = Batch(*(x.flatten(0, 1) for x in columns))

            # Learn from it for a few epochs.
            clipfracs = []
            for _ in range(args.update_epochs):
                shuffled = accelerator.select(batch, torch.randperm(len(batch.obs)))
                for minibatch in map(Batch, *(x.chunk(args.num_minibatches) for x in shuffled)):
                    stats = update(minibatch)
                    clipfracs.append(stats["clipfrac"])
                    count.gradient_steps += 1
                    run.lap("learning")
                if args.target_kl is not None and distributed.mean(stats["approx_kl"]) > args.target_kl:
                    break

            # Only now do the statistics move, so that the loss saw observations as the policy did when it acted.
            observations.update_statistics(agent, batch.obs)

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
