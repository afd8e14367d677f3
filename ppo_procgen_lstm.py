"""Recurrent PPO on Procgen: ppo_procgen.py with the LSTM and the minibatches of openai/baselines' ppo2.

    python ppo_procgen_lstm.py --env-id maze --distribution-mode memory
    torchrun --standalone --nproc-per-node 4 ppo_procgen_lstm.py --num-envs 256

A minibatch is the whole rollouts of some environments, replayed from the LSTM state (`memory`) that they began with.
docs/ppo-pixels.md has the equations and all departures from the papers.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cleanrl_utils import checks, cli, config, distributed, seeding
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.accelerate.piecewise import PiecewiseSequential
from cleanrl_utils.accelerate.recurrence import fused_lstm, unfuse_if_edited
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import procgen, recorded
from cleanrl_utils.errors import require
from cleanrl_utils.evals import playing
from cleanrl_utils.layers import Float32Linear, channels_last
from cleanrl_utils.run import Run


@dataclass
class Args:
    # The environment
    env_id: str = "starpilot"
    """One of Procgen's 16 games."""
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] = "easy"
    """The kind of level. Every game has easy and hard."""
    num_levels: int = 0
    """How many levels to train on. 0: all."""
    start_level: int = 0
    """The first training level's id."""

    # The algorithm
    total_timesteps: int = 25_000_000
    """Agent steps, summed over the environments, rounded down to whole rollouts."""
    learning_rate: float = 5e-4
    """Adam's learning rate."""
    num_envs: int = 64
    """Parallel environments, over all ranks."""
    num_steps: int = 256
    """Steps per environment in a rollout."""
    anneal_lr: bool = False
    """Lower the learning rate linearly to 0."""
    anneal_clip: bool = False
    """Lower the clip range linearly to 0."""
    gamma: float = 0.999
    """The discount factor, for returns and for reward scaling."""
    gae: bool = True
    """Use generalised advantage estimation in place of plain bootstrapped returns."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    num_minibatches: int = 8
    """Minibatches per epoch, each made of whole rollouts of some environments."""
    update_epochs: int = 3
    """Passes over each rollout."""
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
    network: Literal["impala", "cnn", "flat"] = "impala"
    """The encoder before the LSTM. flat: none, so that the LSTM reads the pixels."""
    lstm_size: int = 256
    """The LSTM's units."""
    layer_norm: bool = False
    """Use the cell with layer normalisation (arXiv:1607.06450)."""
    model_scale: int = 1
    """Multiplies the channels of IMPALA's convolutions."""
    pool_head: bool = False
    """Average IMPALA's last feature map over space in place of flattening it (arXiv:2503.05546)."""

    # The seed and the initial weights
    seed: int = 1
    """Seeds the weights, actions, minibatches, levels and evaluation."""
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
    eval_every: Free[int | None] = None
    """Steps between evaluations. 0: never. None: 1,000,000 if levels are limited, else never."""
    eval_episodes: Free[int] = 128
    """Episodes per evaluation, on the training levels and again on held-out ones."""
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
    checks.at_least(args, 1, "num_steps", "num_minibatches", "update_epochs", "model_scale", "lstm_size")
    checks.positive(args, "clip_coef", "max_grad_norm", "target_kl")
    require(args.network == "impala" or args.model_scale == 1, "--model-scale applies to --network impala only")
    require(args.network == "impala" or not args.pool_head, "--pool-head applies to --network impala only")
    ranks, rollout = distributed.size(), args.num_envs * args.num_steps
    size = f"{args.num_envs // ranks:,} environments (--num-envs{' / ranks' * (ranks > 1)})"
    require(args.num_envs % ranks == 0, f"--num-envs is the total, and must be a multiple of the {ranks} ranks")
    require(args.num_envs // ranks % args.num_minibatches == 0, f"--num-minibatches must divide the {size}")
    require(
        rollout > args.num_minibatches or not args.norm_adv,
        "--num-minibatches leaves one sample each, too few to normalise; raise --num-steps, or pass --no-norm-adv",
    )
    require(args.total_timesteps >= rollout, f"--total-timesteps must be one rollout or more: {rollout:,} steps")
    procgen.check(args.env_id, args.distribution_mode, args.num_levels, args.start_level)
    procgen.held_out(args.num_levels, args.start_level)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--num-steps or --num-envs": rollout // ranks * 64 * 64 * 3 * (1 + 1 / args.num_minibatches) * on_cpu,
            "--num-envs": args.num_envs // ranks * procgen.ENV_BYTES,
            "--lstm-size": 100 * args.lstm_size * (args.lstm_size + (12_288 if args.network == "flat" else 512)),
            "--model-scale": args.model_scale**2 * 4_000_000
            + args.model_scale * (400_000_000 if on_cpu else 100_000_000),
        }
    )


def make_envs(args: Args, seeds: list[int] | None = None, video_name: str | None = None) -> gym.vector.VectorEnv:
    """One environment per seed, with uint8 frames of (n, 64, 64, 3), raw rewards and same-step resets."""
    seeds = seeds or seeding.derive(args.seed, args.num_envs, "training")
    envs = procgen.ProcgenPool(args.env_id, seeds, args.distribution_mode, args.num_levels, args.start_level)
    return recorded(envs, video_name)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0 = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv1(self.conv0(x.relu()).relu_()).add_(x)


class ImpalaStage(nn.Module):
    """Halves the height and the width."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.res_block0 = ResidualBlock(channels)
        self.res_block1 = ResidualBlock(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv(x), kernel_size=3, stride=2, padding=1)
        return self.res_block1(self.res_block0(x))


def impala(shape: tuple[int, ...], model_scale: int, pool_head: bool) -> list[nn.Module]:
    height, width, colours = shape
    narrow, wide = 16 * model_scale, 32 * model_scale
    return [
        ImpalaStage(colours, narrow),
        ImpalaStage(narrow, wide),
        ImpalaStage(wide, wide),
        nn.Sequential(nn.ReLU(), nn.AvgPool2d((height // 8, width // 8)) if pool_head else nn.Identity()),
        nn.Flatten(),
        nn.Linear(wide if pool_head else wide * (height // 8) * (width // 8), 256),
        nn.ReLU(),
    ]


def glorot(layers: list[nn.Module]) -> list[nn.Module]:
    """OpenAI's initialisation. With PyTorch's, little of a frame gets through the cell, and learning starts late."""
    for layer in nn.Sequential(*layers).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return layers


def orthogonal(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def head(inputs: int, outputs: int, gain: float) -> nn.Linear:
    return orthogonal(Float32Linear(inputs, outputs), gain)


def cnn(shape: tuple[int, ...], convolutions: list[tuple[int, ...]], units: int | None) -> list[nn.Module]:
    """Each convolution is (channels, kernel, stride) and any padding. A linear layer of `units` may follow."""
    layers: list[nn.Module] = []
    channels = shape[-1]
    for convolution in convolutions:
        layer = orthogonal(nn.Conv2d(channels, *convolution))  # type: ignore[arg-type]
        if not units:
            nn.init.xavier_uniform_(layer.weight)
        layers, channels = [*layers, layer, nn.ReLU()], layer.out_channels
    layers.append(nn.Flatten())
    return [*layers, orthogonal(nn.Linear(count_features(layers, shape), units)), nn.ReLU()] if units else layers


def count_features(layers: list[nn.Module], shape: tuple[int, ...]) -> int:
    with playing(network := nn.Sequential(*layers)):  # which changes no batch norm or random generator
        return network(torch.zeros(2, *shape).permute(0, 3, 1, 2)).shape[1]


class LSTM(nn.Module):
    """The cell of openai/baselines, plain or with layer normalisation. A memory is (envs, 2, size): c, then h."""

    def __init__(self, inputs: int, size: int, layer_norm: bool) -> None:
        super().__init__()
        self.sizes = inputs, size
        self.fused = False  # whether cuDNN's LSTM replaces the loop over a rollout, as it does while the two agree
        self.from_input = nn.Linear(inputs, 4 * size, bias=False)
        self.from_hidden = Float32Linear(size, 4 * size, bias=False)
        self.bias = nn.Parameter(torch.zeros(4 * size))
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.input_norm, self.hidden_norm, self.cell_norm = norm(4 * size), norm(4 * size), norm(size)
        nn.init.orthogonal_(self.from_input.weight)
        nn.init.orthogonal_(self.from_hidden.weight)

    def step(self, drive: Tensor, c: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        i, f, o, u = (drive + self.hidden_norm(self.from_hidden(h))).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * u.tanh()
        return c, o.sigmoid() * self.cell_norm(c).tanh()

    def forward(self, x: Tensor, firsts: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """For inputs of (envs, steps, features): every step's h, and the memory after the last."""
        drives = self.input_norm(self.from_input(x)) + self.bias  # the part that need not wait for the step before
        if not torch.jit.is_scripting() and self.fused and x.shape[1] > 1:
            return fused_lstm(drives, firsts, memory, self.from_hidden.weight)
        (c, h), outputs = memory.unbind(1), []
        keeps = (~firsts).unsqueeze(2).to(memory.dtype).unbind(1)
        for t, drive in enumerate(drives.unbind(1)):
            c, h = self.step(drive, c * keeps[t], h * keeps[t])
            outputs.append(h)
        return torch.stack(outputs, dim=1), torch.stack([c, h], dim=1)


class Agent(nn.Module):
    def __init__(
        self,
        envs: Any,
        model_scale: int = 1,
        pool_head: bool = False,
        network: str = "impala",
        lstm_size: int = 256,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        shape = envs.single_observation_space.shape
        if network == "impala":
            layers = glorot(impala(shape, model_scale, pool_head))
        elif network == "cnn":
            layers = cnn(shape, [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512)
        elif network == "flat":
            layers = [nn.Flatten()]
        self.divisor = 1 if network == "flat" else 255  # openai/baselines scales frames for convolutions only
        self.network, features = PiecewiseSequential(*layers), count_features(layers, shape)
        self.lstm = LSTM(features, lstm_size, layer_norm)
        self.actor = head(lstm_size, int(envs.single_action_space.n), gain=0.01)
        self.critic = head(lstm_size, 1, gain=1)
        channels_last(self)

    def forward(self, obs: Tensor, firsts: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Frames of (n, 64, 64, 3), from 0 to 255, to the log-probability of each action, the value and the memory.

        The frames are the steps of the first environment in `memory`, then as many of the second, and so on.
        `firsts` is true where a frame starts an episode, and clears that environment's memory.
        """
        features = self.network(obs.permute(0, 3, 1, 2) / self.divisor)  # already channels-last in memory
        by_game = (len(memory), -1)
        hidden, memory = self.lstm(features.unflatten(0, by_game), firsts.unflatten(0, by_game), memory)
        hidden = hidden.flatten(0, 1)
        return self.actor(hidden).log_softmax(1), self.critic(hidden).squeeze(1), memory


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return Agent(envs, args.model_scale, args.pool_head, args.network, args.lstm_size, args.layer_norm)


def make_policy(args: Args, agent: nn.Module, seeds: list[int]) -> Policy:
    """How evaluation and `enjoy` play: by sampling, with a random generator and a memory for each environment."""
    rngs = [np.random.default_rng(seed) for seed in seeds]
    memory = next(agent.parameters()).new_zeros(len(seeds), 2, args.lstm_size)

    def policy(obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        log_probs, _, memory[games] = agent(obs, torch.from_numpy(firsts).to(obs.device), memory[games])
        noise = [rngs[game].gumbel(size=log_probs.shape[1]) for game in games]
        return (log_probs.cpu().numpy() + noise).argmax(1)

    return policy


class Batch(NamedTuple):
    """Rollouts of (envs, steps), with their `firsts` and the agent's outputs when it collected them."""

    obs: Tensor
    firsts: Tensor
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


@torch.no_grad()
def sample_actions(agent: nn.Module, obs: Tensor, firsts: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    """Actions, their log-probabilities, values and memory. Sampling uses the Gumbel-max trick."""
    log_probs, values, memory = agent(obs, firsts, memory)
    actions = (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(1)
    return actions, log_probs.gather(1, actions.unsqueeze(1)).squeeze(1), values, memory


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


def ppo_loss(agent: nn.Module, batch: Batch, memory: Tensor, clip_coef: Tensor, args: Args) -> dict[str, Tensor]:
    """The loss, and the statistics that are logged. `memory` is the LSTM state before the batch's first step."""
    batch = Batch(*(x.flatten(0, 1) for x in batch))
    all_log_probs, values, _ = agent(batch.obs, batch.firsts, memory)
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
    if args.eval_every is None:
        args = replace(args, eval_every=1_000_000 if args.num_levels else 0)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --num-steps or --num-envs, or raise --num-minibatches")
    device = accelerator.device
    total_steps = args.total_timesteps - args.total_timesteps % (args.num_envs * args.num_steps)

    with Run(args, "ppo_lstm", globals(), accelerator, counters=["gradient_steps"]) as run:
        envs = run.make_envs()  # this rank's share
        agent = run.make_network(envs)
        agent.lstm.fused = accelerator.is_gpu and not args.layer_norm
        if args.compile:  # which takes one step of the memory, and not an unrolled rollout
            agent.lstm.forward = torch.compiler.disable(agent.lstm.forward, recursive=False)
        # Tensors, changed in place, so that a CUDA graph sees them anneal.
        learning_rate = torch.tensor(args.learning_rate, device=device)
        clip_coef = torch.tensor(args.clip_coef, device=device)
        optimizer = torch.optim.Adam(agent.parameters(), learning_rate, eps=1e-5, **accelerator.adam_options)
        scale_rewards = RewardScaler(envs.num_envs, args.gamma)
        run.start(total_steps, agent=agent, optimizer=optimizer, reward_scaler=scale_rewards)

        @accelerator.capture
        @accelerator.forward
        def act(obs: Tensor, firsts: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
            return sample_actions(agent, obs, firsts, memory)

        loss_function = accelerator.in_pieces(accelerator.forward(ppo_loss), size=256, steps=args.num_steps)

        @accelerator.capture
        def update(minibatch: Batch, memory: Tensor) -> dict[str, Tensor]:
            if args.norm_adv:
                minibatch = minibatch._replace(advantages=normalize(minibatch.advantages))
            stats = loss_function(agent, minibatch, memory, clip_coef, args)
            optimizer.zero_grad()
            stats["loss"].backward()
            distributed.average_gradients(optimizer)
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
            return {name: value.detach() for name, value in stats.items()}

        next_obs, _ = envs.reset()
        shape = (args.num_steps, envs.num_envs)
        activations = 150 * next_obs.nbytes * args.num_steps / args.num_minibatches  # bytes, in an update
        obs = accelerator.storage(shape + next_obs.shape[1:], next_obs.dtype, beside=activations)
        rewards, dones = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        firsts, next_firsts = np.zeros(shape, bool), np.ones(envs.num_envs, bool)
        memory = torch.zeros(envs.num_envs, 2, args.lstm_size, device=device)  # a resumed run starts new episodes

        count = run.count
        while count.global_step < total_steps:
            run.checkpoint()  # a run that stops during this iteration resumes here
            unfuse_if_edited(agent.lstm, args.num_steps)
            remaining = 1 - count.global_step / total_steps
            learning_rate.fill_(args.learning_rate * (remaining if args.anneal_lr else 1))
            clip_coef.fill_(args.clip_coef * (remaining if args.anneal_clip else 1))

            # Collect a rollout. Reading the actions is the only GPU sync.
            steps, first_memory = [], memory
            for t in range(args.num_steps):
                firsts[t] = next_firsts
                frames = accelerator.tensor(next_obs, out=obs[t])
                action, log_prob, value, memory = act(frames, accelerator.tensor(next_firsts), memory)
                steps.append((action, log_prob, value))
                chosen = action.cpu().numpy()
                run.lap("acting")

                next_obs, rewards[t], terminations, truncations, infos = envs.step(chosen)
                dones[t] = next_firsts = terminations | truncations
                count.global_step += args.num_envs
                run.lap("environments")
                run.log_episodes(infos)
            actions, log_probs, values = map(torch.stack, zip(*steps, strict=True))

            # Estimate advantages.
            _, _, last_value, _ = act(*accelerator.tensors((next_obs, next_firsts)), memory)  # the memory stays
            scaled = accelerator.tensor(scale_rewards(rewards, dones).astype(np.float32))
            lam = args.gae_lambda if args.gae else 1
            advantages = gae(scaled, accelerator.tensor(dones), values, last_value, args.gamma, lam)
            returns = advantages + values
            rollout = (obs, accelerator.tensor(firsts), actions, log_probs, values, advantages, returns)
            batch = Batch(*(x.transpose(0, 1) for x in rollout))

            # Learn from it for a few epochs.
            clipfracs = []
            for _ in range(args.update_epochs):
                for games in torch.randperm(envs.num_envs).chunk(args.num_minibatches):
                    stats = update(Batch(*accelerator.select(batch, games)), *accelerator.select([first_memory], games))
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
