"""Rainbow on Atari (Hessel et al., 2018, arXiv:1710.02298).

    python rainbow_atari.py --env-id BreakoutNoFrameskip-v4

DQN with six additions, each of which has a switch: noisy layers, dueling streams, double Q-learning, distributions
of returns, n-step returns and prioritised replay. The settings are CleanRL's. docs/rainbow.md has the equations, all
departures, and the command lines for C51, data-efficient Rainbow and DrQ(eps).
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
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
from cleanrl_utils.envs import atari, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.layers import PatchConv2d, channels_last
from cleanrl_utils.priorities import PriorityRing
from cleanrl_utils.ring import FrameRing, Ring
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
    """Parallel environments. The number of updates does not depend on it."""
    total_timesteps: int = 10_000_000
    """Agent steps, summed over the environments. A step is 4 frames."""
    learning_rate: float = 6.25e-5
    """Adam's learning rate."""
    adam_eps: float = 1.5e-4
    """Added to Adam's denominator."""
    max_grad_norm: float | None = None
    """Gradients are scaled down to this norm. None: never."""
    buffer_size: int = 1_000_000
    """Transitions kept for replay. Each takes a little more memory than one frame."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 1.0
    """How far a target update moves towards the Q-network. 1 copies it."""
    target_network_frequency: int = 8000
    """Steps between target updates."""
    batch_size: int = 32
    """Transitions per update."""
    start_e: float = 1
    """With --no-noisy only: epsilon at the first step."""
    end_e: float = 0.01
    """With --no-noisy only: epsilon once it has been annealed."""
    exploration_fraction: float = 0.10
    """With --no-noisy only: the fraction of --total-timesteps over which epsilon is annealed."""
    learning_starts: int = 80_000
    """Steps before the first update."""
    train_frequency: int = 4
    """Steps between updates."""
    network: Literal["nature", "small"] = "nature"
    """The convolutions: DQN's three, or two for data-efficient Rainbow."""
    hidden_size: int = 512
    """Units in each stream."""
    augment: bool = False
    """In updates, shift and brighten each stack at random, as DrQ does."""

    noisy: bool = True
    """Explore by learned noise on the weights, in place of epsilon."""
    noisy_std: float = 0.5
    """The initial scale of that noise."""
    dueling: bool = True
    """Add up separate streams for the state's value and the actions' advantages."""
    double_q: bool = True
    """Double DQN: the Q-network chooses the next action, and the target network evaluates it."""
    distributional: bool = True
    """Learn a distribution of returns. Otherwise its mean, by the Huber loss."""
    n_atoms: int = 51
    """The number of atoms in a distribution's support."""
    v_min: float = -10
    """The lowest return in the support."""
    v_max: float = 10
    """The highest return in the support."""
    n_step: int = 3
    """Rewards summed before bootstrapping."""
    prioritized_replay_alpha: float = 0.5
    """Transitions are sampled in proportion to their loss to this power. 0: uniformly."""
    prioritized_replay_beta: float = 0.4
    """The exponent of the importance-sampling weights at the first step. It rises to 1 by the last."""
    prioritized_replay_eps: float = 1e-6
    """Added to each loss, so that every transition can be sampled."""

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
    log_every: Free[int] = 1000
    """Steps between logged losses. Each log waits for the GPU."""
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
    eval_epsilon: Free[float] = 0.001
    """The probability of a random action in evaluation, where the noise is off."""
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
    checks.between(args, 0, 1, "tau", "start_e", "end_e", "eval_epsilon", "prioritized_replay_beta")
    atari.Protocol.of(vars(args)).check()
    checks.at_least(args, 0, "learning_starts", "exploration_fraction", "noisy_std", "prioritized_replay_alpha")
    checks.at_least(args, 1, "buffer_size", "batch_size", "n_step", "log_every")
    checks.at_least(args, 1, "train_frequency", "target_network_frequency", "hidden_size")
    checks.at_least(args, 2, "n_atoms")
    checks.between(args, -1e30, 1e30, "v_min", "v_max")
    checks.positive(args, "tau", "adam_eps", "max_grad_norm", "prioritized_replay_eps")
    require(args.v_min < args.v_max, f"--v-min must be below --v-max, which is {args.v_max}")
    is_clamped = args.distributional and not args.clip_rewards and (args.v_min, args.v_max) == (-10, 10)
    require(
        not is_clamped or checks.is_resuming(args),
        "--no-clip-rewards gives returns beyond the support of -10 to 10; set --v-min and --v-max for this game",
    )
    require(args.buffer_size >= args.num_envs * args.n_step, "--buffer-size must be --num-envs x --n-step or more")
    require(distributed.size() == 1, "Rainbow runs in one process; for several GPUs, use cleanrl_utils.benchmark")
    atari_game(args.env_id)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--buffer-size": args.buffer_size * (84 * 84 * on_cpu + 55),
            "--batch-size": args.batch_size * (500_000 + 8 * 84 * 84 * args.num_envs // args.train_frequency * on_cpu),
            "--hidden-size": args.hidden_size * (2 * 3136 + 19 * args.n_atoms) * 60 * on_cpu,
            "--n-atoms": args.n_atoms**2 * args.batch_size * 12 * on_cpu,
            "--num-envs": args.num_envs * atari.ENV_BYTES,
        }
    )
    first_update = max(args.learning_starts + args.train_frequency, args.n_step * args.num_envs + 1)
    if args.total_timesteps < first_update:
        print(f"warning: the run ends before its first update, at step {first_update:,}; raise --total-timesteps.")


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


def signed_root(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.copysign(x.abs().sqrt(), x, out=out)


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise (Fortunato et al., arXiv:1706.10295). In evaluation it has none."""

    noise: Tensor  # one number per output, then one per input; in `explore`, such a row per environment

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight_mu = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), std * bound))
        self.bias_mu = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), std * bound))
        self.register_buffer("noise", torch.zeros(outputs + inputs), persistent=False)

    def draw_noise(self) -> None:
        signed_root(torch.randn_like(self.noise), out=self.noise)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.linear(x, self.weight_mu, self.bias_mu)
        if self.noise.dim() == 2:  # the same sum as below, without a weight matrix per environment
            by_game = [len(x)] + [1] * (x.dim() - 2) + [-1]  # the first axis is the environment
            per_output, per_input = self.noise.view(by_game).split_with_sizes(self.weight_mu.shape, -1)
            noise = per_output * F.linear(x * per_input, self.weight_sigma, self.bias_sigma)
            return F.linear(x, self.weight_mu, self.bias_mu) + noise
        per_output, per_input = self.noise.split_with_sizes(self.weight_mu.shape)
        weight = torch.addcmul(self.weight_mu, self.weight_sigma, per_output.outer(per_input))
        return F.linear(x, weight, torch.addcmul(self.bias_mu, self.bias_sigma, per_output))


class QNetwork(nn.Module):
    support: Tensor | None

    def __init__(
        self, envs: Any, network: str, hidden_size: int, linear: Any, dueling: bool, support: Tensor | None
    ) -> None:
        """`support` has the evenly spaced atoms of the return distribution, if there is one."""
        super().__init__()
        convolutions = {  # channels, kernel and stride
            "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
            "small": [(32, 7, 7), (64, 4, 4)],  # the DER paper's (32, 5, 5), (64, 5, 5) miss the last 9 rows
        }
        depth, side, _ = envs.single_observation_space.shape
        self.network, scale = nn.Sequential(), 1 / 255  # the first layer scales the pixels
        for channels, kernel, stride in convolutions[network]:
            self.network.extend([PatchConv2d(depth, channels, kernel, stride, input_scale=scale), nn.ReLU()])
            depth, side, scale = channels, (side - kernel) // stride + 1, 1
        self.network.append(nn.Flatten())

        def stream(outputs: int) -> nn.Module:
            return nn.Sequential(linear(depth * side**2, hidden_size), nn.ReLU(), linear(hidden_size, outputs))

        self.n_atoms = 1 if support is None else len(support)
        self.advantage_head = stream(int(envs.single_action_space.n) * self.n_atoms)
        self.value_head = stream(self.n_atoms) if dueling else None
        self.register_buffer("support", support, persistent=False)  # the flags set it, whatever model is loaded
        channels_last(self)

    def draw_noise(self) -> None:
        for layer in self.modules():
            if isinstance(layer, NoisyLinear):
                layer.draw_noise()

    def logits(self, obs: Tensor) -> Tensor:
        """Stacks of (n, 4, 84, 84), from 0 to 255, to (n, actions, atoms). With no support, one atom is the value."""
        features = self.network(obs).float()
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):  # bf16 would lose small noise
            logits = self.advantage_head(features).unflatten(1, (-1, self.n_atoms))
            if self.value_head is not None:
                logits = logits + (self.value_head(features).unsqueeze(1) - logits.mean(1, keepdim=True))
        return logits

    def expected(self, logits: Tensor) -> Tensor:
        support = self.support
        return logits.squeeze(-1) if support is None else (logits.softmax(-1) * support).sum(-1)

    def forward(self, obs: Tensor) -> Tensor:
        """One value per action."""
        return self.expected(self.logits(obs))


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    linear = partial(NoisyLinear, std=args.noisy_std) if args.noisy else nn.Linear
    support = torch.linspace(args.v_min, args.v_max, args.n_atoms) if args.distributional else None
    return QNetwork(envs, args.network, args.hidden_size, linear, args.dueling, support)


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


def explore(q_network: nn.Module, obs: Tensor) -> Tensor:
    """Q-values under new noise for each environment. With shared noise, they would all act alike."""
    noise = {
        f"{name}.noise": signed_root(torch.randn(len(obs), len(layer.noise), device=obs.device))
        for name, layer in q_network.named_modules()
        if isinstance(layer, NoisyLinear)
    }
    return torch.func.functional_call(q_network, noise, obs, tie_weights=False)  # True breaks a shared layer


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor  # discounted and summed over up to n steps
    discounts: Tensor  # the weight of the value of `next_obs`: gamma ** steps, or 0 after a lost life
    next_obs: Tensor
    weights: Tensor  # importance-sampling weights, which correct for the priorities


class ReplayBuffer:
    """Prioritised replay that stores each frame once; a transition holds the ids of its frames.

    Transitions are added one per environment, so the successor of id `i` is `i + num_envs`.
    """

    def __init__(self, args: Args, obs_shape: Any, device: torch.device) -> None:
        self.num_envs, self.n_step, self.gamma = args.num_envs, args.n_step, args.gamma
        depth, *frame_shape = obs_shape
        fields = [("stack", "i8", depth), ("next_frame", "i8"), ("action", "i2"), ("reward", "f4"), ("terminal", "?")]
        self.steps = Ring(args.buffer_size - args.buffer_size % args.num_envs, np.dtype(fields))
        self.priorities = PriorityRing(self.steps.capacity)  # by the same ids; 0 for those that cannot be sampled
        self.alpha, self.eps, self.max_priority = args.prioritized_replay_alpha, args.prioritized_replay_eps, 1.0
        # The oldest stacks reach `depth` frames back. A tiny buffer also needs room for every step being truncated.
        frames = max(args.buffer_size + depth * args.num_envs, 2 * (args.n_step + depth + 1) * args.num_envs)
        self.frames = FrameRing(frames, tuple(frame_shape), device)
        self.stacks = np.zeros((args.num_envs, depth), np.int64)  # the frame ids of the current observations
        self.oldest = 0  # the first transition whose frames are all still there

    def __len__(self) -> int:
        """How many transitions can be sampled. The newest wait until their n steps are known."""
        return max(0, self.steps.count - (self.n_step - 1) * self.num_envs - self.oldest)

    def begin(self, obs: np.ndarray) -> Tensor:
        """Start new episodes, to which no stored transition leads. Returns `obs` on the frames' device."""
        stacks = self.frames.upload(obs)
        self.stacks[:] = self.frames.append(stacks[:, -1])[:, None]
        self._drop_overwritten()
        return stacks

    def add(self, actions: Any, rewards: Any, terminations: Any, truncations: Any, next_obs: Any, infos: Any) -> Tensor:
        """Store one vector step. Where an episode ended, `next_obs` is the start of the next one.

        Returns `next_obs` on the frames' device, so that acting needs no upload of its own.
        """
        cut = (truncations & ~terminations).nonzero()[0]  # these bootstrap from the final observation
        stacks = self.frames.upload(np.stack([*next_obs, *infos["final_obs"][cut]]) if len(cut) else next_obs)
        frame_ids = self.frames.append(stacks[:, -1])
        newest = frame_ids[: self.num_envs]
        steps = np.zeros(self.num_envs, self.steps.dtype)
        steps["stack"], steps["next_frame"] = self.stacks, newest
        steps["action"], steps["reward"], steps["terminal"] = actions, rewards, terminations
        steps["next_frame"][cut] = frame_ids[self.num_envs :]
        self.steps.append(steps)
        ready = self.priorities.append(np.zeros(self.num_envs)) - (self.n_step - 1) * self.num_envs
        self.priorities[ready[ready >= self.oldest]] = self.max_priority
        self.stacks[:, :-1], self.stacks[:, -1] = self.stacks[:, 1:], newest
        np.copyto(self.stacks, newest[:, None], where=(terminations | truncations)[:, None])
        self.frames.confirm(self.stacks, next_obs)
        self._drop_overwritten()
        return stacks[: self.num_envs] if len(cut) else stacks

    def _drop_overwritten(self) -> None:
        self.oldest = max(self.oldest, self.steps.oldest)
        while (
            len(self) and self.steps.read(self.oldest, self.oldest + self.num_envs)["stack"].min() < self.frames.oldest
        ):
            self.priorities[self.oldest + np.arange(self.num_envs)] = 0
            self.oldest += self.num_envs

    def sample(self, size: tuple[int, int], beta: float) -> tuple[np.ndarray, Batch]:
        """For a size of (updates, batch size), the ids and a batch for each update."""
        ids = self.priorities.draw(size)
        priorities = self.priorities[ids]
        return ids, self.get(ids, weights=(priorities / priorities.min(-1, keepdims=True)) ** -beta)

    def prioritize(self, ids: np.ndarray, losses: np.ndarray) -> None:
        priorities, is_kept = (losses.astype(np.float64) + self.eps) ** self.alpha, ids >= self.oldest
        self.priorities[ids[is_kept]] = priorities[is_kept]
        self.max_priority = max(self.max_priority, float(priorities.max()))

    def get(self, ids: np.ndarray, weights: np.ndarray) -> Batch:
        ahead = self.steps[ids[..., None] + self.num_envs * np.arange(self.n_step)]
        first, earlier, later = ahead[..., 0], ahead[..., :-1], ahead[..., 1:]
        # The next transition starts from another frame after a time limit or a resume.
        goes_on = ~earlier["terminal"] & (later["stack"][..., -1] == earlier["next_frame"])
        steps = 1 + np.logical_and.accumulate(goes_on, -1).sum(-1)
        last, delays = self.steps[ids + self.num_envs * (steps - 1)], np.arange(self.n_step)
        rewards = (ahead["reward"] * self.gamma**delays).sum(-1, where=delays < steps[..., None])
        return Batch(
            obs=self.frames.stacks(first["stack"]),
            actions=torch.from_numpy(first["action"].astype(np.int64)),
            rewards=torch.from_numpy(rewards.astype(np.float32)),
            discounts=torch.from_numpy((self.gamma**steps * ~last["terminal"]).astype(np.float32)),
            next_obs=self.frames.stacks(np.concatenate([last["stack"][..., 1:], last["next_frame"][..., None]], -1)),
            weights=torch.from_numpy(weights.astype(np.float32)),
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


def augment(obs: Tensor) -> Tensor:
    """Shift each stack by up to 4 pixels, repeating its edges, and scale its brightness by up to a tenth."""
    n, depth, side, _ = obs.shape
    shifts = torch.randint(-4, 5, (2, n, 1), device=obs.device)
    rows, columns = (torch.arange(side, device=obs.device) + shifts).clamp(0, side - 1)
    rows = rows + side * torch.arange(n, device=obs.device).unsqueeze(1)  # counted through the whole batch
    pixels = (side * rows.unsqueeze(2) + columns.unsqueeze(1)).flatten()
    shifted = obs.movedim(1, -1).reshape(-1, depth).index_select(0, pixels).view(n, side, side, depth).movedim(-1, 1)
    return shifted.float().mul_(1 + 0.05 * torch.randn(n, 1, 1, 1, device=obs.device).clamp(-2, 2))


def project(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Move distributions over `returns`, of (n, atoms), onto an evenly spaced `support`. Neighbours share the mass."""
    last = len(support) - 1
    places = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    distances = (places.unsqueeze(1) - torch.arange(last + 1, device=places.device).unsqueeze(1)).abs()
    return ((1 - distances).relu() * probs.unsqueeze(1)).sum(2)


def of_actions(logits: Tensor, actions: Tensor) -> Tensor:
    return logits.take_along_dim(actions[:, None, None], 1).squeeze(1)


@torch.no_grad()
def td_target(q_network: QNetwork, target_network: QNetwork, batch: Batch, double_q: bool) -> Tensor:
    """A distribution over the support for each transition, or else a value."""
    next_logits, support = target_network.logits(batch.next_obs), target_network.support
    best_actions = (q_network(batch.next_obs) if double_q else target_network.expected(next_logits)).argmax(1)
    best = of_actions(next_logits, best_actions)
    if support is None:
        return batch.rewards + batch.discounts * best.squeeze(1)
    return project(batch.rewards.unsqueeze(1) + batch.discounts.unsqueeze(1) * support, best.softmax(1), support)


def td_loss(q_network: QNetwork, target_network: QNetwork, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Each transition's loss, before its weight, and the mean value of the actions taken."""
    targets = td_target(q_network, target_network, batch, args.double_q)
    logits = of_actions(q_network.logits(batch.obs), batch.actions)
    if args.distributional:
        losses = -(targets * logits.log_softmax(1)).sum(1)
    else:
        losses = F.huber_loss(logits.squeeze(1), targets, reduction="none")
    return losses, q_network.expected(logits.detach()).mean()


@torch.no_grad()
def update_target(q_network: nn.Module, target_network: nn.Module, tau: float) -> None:
    for target, source in zip(target_network.parameters(), q_network.parameters(), strict=True):
        target.lerp_(source, tau)
    for kept, buffer in zip(target_network.buffers(), q_network.buffers(), strict=True):  # such as running statistics
        kept.copy_(buffer)


def train(args: Args) -> dict[str, Any]:
    """Returns the contents of `summary.json`."""
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --batch-size or --buffer-size")

    with Run(args, "rainbow", globals(), accelerator, counters=["gradient_steps", "target_updates"]) as run:
        envs = run.make_envs()
        q_network = run.make_network(envs)
        target_network = deepcopy(q_network).requires_grad_(False)
        parameters = list(q_network.parameters())
        optimizer = torch.optim.Adam(parameters, args.learning_rate, eps=args.adam_eps, **accelerator.adam_options)
        replay = ReplayBuffer(args, envs.single_observation_space.shape, accelerator.device)
        run.start(
            args.total_timesteps, q_network=q_network, target_network=target_network, optimizer=optimizer, replay=replay
        )

        @accelerator.capture
        @accelerator.forward
        @torch.no_grad()
        def greedy(obs: Tensor) -> Tensor:
            return explore(q_network, obs).argmax(1)

        loss_function = accelerator.forward(td_loss)

        @accelerator.capture
        def update(batches: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            """A gradient step on each batch. Returns every transition's loss, and what is logged."""
            all_losses = []
            for batch in map(Batch, *accelerator.tensors(batches)):
                if args.augment:
                    batch = batch._replace(obs=augment(batch.obs), next_obs=augment(batch.next_obs))
                q_network.draw_noise()
                target_network.draw_noise()
                losses, q_values = loss_function(q_network, target_network, batch, args)
                loss = (batch.weights * losses).mean()
                optimizer.zero_grad()
                loss.backward()
                if args.max_grad_norm:
                    nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
                optimizer.step()
                all_losses.append(losses.detach())
            return torch.stack(all_losses), {"losses/td_loss": loss.detach(), "losses/q_values": q_values}

        count, stats = run.count, {}
        exploration_steps = args.exploration_fraction * args.total_timesteps
        obs = replay.begin(envs.reset()[0])
        best = accelerator.arrays(greedy(accelerator.tensor(obs)))
        while count.global_step < args.total_timesteps:
            run.checkpoint()

            # Act greedily under the noise, or else epsilon-greedily.
            annealed = linear_schedule(args.start_e, args.end_e, exploration_steps, count.global_step)
            epsilon = 0 if args.noisy else annealed
            at_random = np.random.randint(envs.single_action_space.n, size=args.num_envs)
            actions = np.where(np.random.random(args.num_envs) < epsilon, at_random, best)
            count.global_step += args.num_envs

            # Make the updates that are due. A GPU works through them while the environments step.
            learning_steps = count.global_step - args.learning_starts
            owed = learning_steps // args.train_frequency - count.gradient_steps
            beta = linear_schedule(args.prioritized_replay_beta, 1, args.total_timesteps, count.global_step)
            losses = None
            if owed > 0 and len(replay):
                ids, batches = replay.sample((owed, args.batch_size), beta)
                losses, stats = update(batches)
                count.gradient_steps += owed
            while count.target_updates < learning_steps // args.target_network_frequency:
                update_target(q_network, target_network, args.tau)
                count.target_updates += 1
            run.lap("learning")

            # Step and store.
            accelerator.release_cores()
            next_obs, rewards, terminations, truncations, infos = envs.step(actions)
            obs = replay.add(actions, rewards, terminations, truncations, next_obs, infos)
            run.lap("environments")

            # Choose the next actions. Reading them and the losses is the only GPU sync.
            best, losses = accelerator.arrays((greedy(accelerator.tensor(obs)), losses))
            run.lap("acting")
            if losses is not None:
                replay.prioritize(ids, losses)
                run.lap("learning")

            run.log_episodes(infos)
            if count.global_step % args.log_every < args.num_envs or count.global_step >= args.total_timesteps:
                run.log({"charts/epsilon": epsilon, "charts/beta": beta, **stats})
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
