"""Bigger, Better, Faster on Atari-100k (Schwarzer et al., 2023, arXiv:2305.19452).

    python bbf_atari.py --env-id BreakoutNoFrameskip-v4 --preset laptop

A large distributional Q-network that also predicts its own future representations (SPR). It is partly reset at
intervals, and after each reset its n-step returns shorten while its discount grows. The defaults are the paper's at a
replay ratio of 2, which needs a GPU; `laptop` is for one CPU core. docs/bbf.md has the equations and all departures.
"""

from collections.abc import Callable
from copy import deepcopy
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
from cleanrl_utils.accelerate.optimizers import move_towards
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import atari, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, PatchConv2d, channels_last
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
    fire_reset: bool = False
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
    num_envs: int = 1
    """Parallel environments. The number of updates does not depend on it."""
    total_timesteps: int = 100_000
    """Agent steps, summed over the environments. A step is 4 frames."""
    learning_rate: float = 1e-4
    """AdamW's learning rate."""
    cooldown_steps: int = 0
    """The last steps of the run, over which the learning rate falls linearly to 0."""
    adam_eps: float = 1.5e-4
    """Added to Adam's denominator."""
    weight_decay: float = 0.1
    """AdamW's decay of the weights. Biases and gains have none."""
    buffer_size: int = 100_000
    """Transitions kept for replay. Each takes a little more memory than one frame."""
    batch_size: int = 32
    """Transitions per update."""
    learning_starts: int = 2000
    """Steps before the first update."""
    replay_ratio: float = 2
    """Updates per step. It may be below 1."""
    tau: float = 0.005
    """How far the target network moves towards the Q-network after each update."""
    start_e: float = 1
    """Epsilon until --learning-starts."""
    end_e: float = 0
    """Epsilon once it has been annealed."""
    exploration_steps: int = 2000
    """Steps after --learning-starts over which epsilon is annealed."""

    network: Literal["impala", "nature", "small"] = "impala"
    """The convolutions: IMPALA's ResNet, DQN's three, or two small ones, as in rainbow_atari.py."""
    width: float = 4
    """Multiplies the channels of those convolutions."""
    hidden_size: int = 2048
    """Units in the layer between the convolutions and the heads."""
    layer_norm: bool = False
    """Normalise the latent and the hidden layer with LayerNorm, in place of scaling the latent to [0, 1]."""
    frame_differences: bool = False
    """Feed the network each earlier frame minus the newest, and the newest minus its local mean."""
    head_gain: float = 1
    """Scales the heads' initial weights. A small one starts all values near 0."""
    n_atoms: int = 51
    """The number of atoms in a distribution's support."""
    v_min: float = -10
    """The lowest return in the support."""
    v_max: float = 10
    """The highest return in the support."""
    double_q: bool = True
    """Double DQN: the Q-network chooses the next action, and the target network evaluates it."""
    augment: bool = True
    """In updates, shift and brighten each stack at random, as DrQ does."""
    spr_weight: float = 5
    """The weight of the SPR loss. 0: no such loss, and none of its cost."""
    jumps: int = 5
    """Steps that the SPR loss predicts."""

    reset_every: int = 20_000
    """Steps between resets. There is none when no more than this many steps remain. 0: never."""
    shrink: float = 0.5
    """The share of their old weights that the encoder and the transition model keep in a reset."""
    anneal_updates: int = 10_000
    """Updates after the start and after each reset, over which n and gamma move to their final values."""
    start_n_step: int = 10
    """Rewards summed before bootstrapping, at first."""
    n_step: int = 3
    """The same, once it has been annealed."""
    start_gamma: float = 0.97
    """The discount factor at first."""
    gamma: float = 0.997
    """The same, once it has been annealed."""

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
    eval_episodes: Free[int] = 100
    """Episodes per evaluation. Each is a whole game, with all its lives."""
    eval_epsilon: Free[float] = 0.001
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


# `--preset NAME` stands for these flags. In Python, write `Args(**PRESETS["laptop"])`.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "laptop": {
        "network": "nature",
        "width": 1,
        "hidden_size": 256,
        "layer_norm": True,
        "frame_differences": True,
        "head_gain": 0.05,
        "spr_weight": 0,
        "replay_ratio": 1,
        "batch_size": 16,
        "learning_rate": 4e-4,
        "cooldown_steps": 10_000,
        "reset_every": 30_000,
        "shrink": 0.8,
        "n_step": 5,
        "start_gamma": 0.95,
        "gamma": 0.985,
    },
}


def check(args: Args) -> None:
    checks.common(args)
    checks.between(args, 0, 1, "tau", "start_e", "end_e", "eval_epsilon", "shrink", "start_gamma")
    atari.Protocol.of(vars(args)).check()
    checks.at_least(args, 0, "learning_starts", "reset_every", "anneal_updates", "weight_decay", "spr_weight")
    checks.at_least(args, 0, "cooldown_steps")
    checks.at_least(args, 1, "exploration_steps")
    checks.at_least(args, 1, "batch_size", "hidden_size", "start_n_step", "n_step", "jumps", "log_every")
    checks.at_least(args, 2, "n_atoms")
    checks.between(args, -1e30, 1e30, "v_min", "v_max")
    checks.between(args, 1 / 16, 1024, "width")
    checks.positive(args, "tau", "adam_eps", "replay_ratio", "head_gain")
    require(args.v_min < args.v_max, f"--v-min must be below --v-max, which is {args.v_max}")
    require(
        args.clip_rewards or (args.v_min, args.v_max) != (-10, 10),
        "--no-clip-rewards gives returns beyond the support of -10 to 10; set --v-min and --v-max for this game",
    )
    fewest = args.num_envs * ReplayBuffer.horizon_of(args)
    require(args.buffer_size >= fewest, f"--buffer-size must be {fewest:,} or more, to hold a sample's later steps")
    require(distributed.size() == 1, "BBF runs in one process; for several GPUs, use cleanrl_utils.benchmark")
    atari_game(args.env_id)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--buffer-size": args.buffer_size * (84 * 84 * on_cpu + 47),
            "--batch-size": args.batch_size * (500_000 + 2_500_000 * args.width) * on_cpu,
            "--hidden-size": args.hidden_size * (3872 * args.width + args.hidden_size + 19 * args.n_atoms) * 40,
            "--width": args.width**2 * 6_000_000,
            "--n-atoms": args.n_atoms**2 * args.batch_size * 12 * on_cpu,
            "--num-envs": args.num_envs * atari.ENV_BYTES,
        }
    )
    if on_cpu and args.network == "impala" and args.width >= 4:
        print("warning: on a CPU this network takes seconds for each update; --preset laptop is made for one.")
    if args.cooldown_steps > args.total_timesteps:
        print("warning: the run is shorter than --cooldown-steps, so it never trains at the full --learning-rate.")
    first_update = max(args.learning_starts + 1 / args.replay_ratio, fewest + 1)
    if args.total_timesteps < first_update:
        print("warning: the run ends before its first update; lower --learning-starts or raise --total-timesteps.")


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


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0, self.conv1 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv1(self.conv0(x.relu()).relu())


class Rescale(nn.Module):
    """Scales each sample's latent to [0, 1], by its own minimum and maximum."""

    def forward(self, latent: Tensor) -> Tensor:
        low, high = latent.amin([1, 2, 3], keepdim=True), latent.amax([1, 2, 3], keepdim=True)
        return (latent - low) / (high - low + 1e-5)


class LatentNorm(nn.LayerNorm):
    """LayerNorm over each sample's whole latent."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1).flatten(1)).view_as(input.movedim(1, -1)).movedim(-1, 1)


class DifferenceConv2d(nn.Conv2d):
    """A first layer that sees twice each earlier frame minus the newest, and the newest minus its local mean.

    So a small ball is not lost in a still background. It transforms its weights, which are fewer than the pixels.
    """

    def forward(self, input: Tensor) -> Tensor:
        earlier, newest = 2 * self.weight[:, :-1], self.weight[:, -1:]
        newest = newest - newest.mean([2, 3], keepdim=True) - earlier.sum(1, keepdim=True)
        weight = torch.cat([earlier, newest], 1) / 255
        return F.conv2d(input.float(), weight, self.bias, self.stride, self.padding)


def convolutions(network: str, width: float, depth: int, side: int) -> tuple[nn.Sequential, int, int]:
    """The encoder's layers for square stacks, and the channels and the side of their output."""
    layers, scale = nn.Sequential(), 1 / 255  # the first layer scales the pixels
    if network == "impala":
        for channels in [round(width * plain) for plain in (16, 32, 32)]:
            layers.append(PatchConv2d(depth, channels, 3, 1, input_scale=scale, padding=1))
            layers.extend([nn.MaxPool2d(3, 2, padding=1), ResidualBlock(channels), ResidualBlock(channels)])
            depth, side, scale = channels, (side + 1) // 2, 1
        return layers.append(nn.ReLU()), depth, side
    shapes = {"nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "small": [(32, 7, 7), (64, 4, 4)]}
    for plain, kernel, stride in shapes[network]:
        layers.extend([PatchConv2d(depth, round(width * plain), kernel, stride, input_scale=scale), nn.ReLU()])
        depth, side, scale = round(width * plain), (side - kernel) // stride + 1, 1
    return layers, depth, side


class QNetwork(nn.Module):
    """Stack -> `encoder` -> latent -> `projection` -> dueling heads. SPR adds `transition` and `predictor`."""

    def __init__(self, envs: Any, args: Args) -> None:
        super().__init__()
        self.n_actions = int(envs.single_action_space.n)
        self.encoder, channels, side = convolutions(args.network, args.width, *envs.single_observation_space.shape[:2])
        if args.frame_differences:
            plain: Any = self.encoder[0]
            sizes = plain.in_channels, plain.out_channels, plain.kernel_size, plain.stride, plain.padding
            self.encoder[0] = DifferenceConv2d(*sizes)
        features = channels * side**2

        def normalization() -> nn.Module:
            return LatentNorm(features) if args.layer_norm else Rescale()

        self.encoder.append(normalization())
        self.projection = nn.Sequential(nn.Linear(features, args.hidden_size))
        if args.layer_norm:
            self.projection.append(nn.LayerNorm(args.hidden_size))
        self.advantage_head = Float32Linear(args.hidden_size, self.n_actions * args.n_atoms)
        self.value_head = Float32Linear(args.hidden_size, args.n_atoms)
        self.support = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)
        if args.spr_weight:
            first, second = (nn.Conv2d(channels + planes, channels, 3, padding=1) for planes in (self.n_actions, 0))
            self.transition = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), normalization())
            self.predictor = nn.Linear(args.hidden_size, args.hidden_size)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight, args.head_gain if isinstance(layer, Float32Linear) else 1)
                nn.init.zeros_(layer.bias)
        channels_last(self)

    def project(self, latent: Tensor) -> Tensor:
        """The hidden layer, before its ReLU."""
        return self.projection(latent.movedim(1, -1).flatten(1))  # channels-last, so that nothing is copied

    def logits(self, latent: Tensor) -> Tensor:
        """Of (n, actions, atoms)."""
        hidden = self.project(latent).relu()
        advantages = self.advantage_head(hidden).unflatten(1, (self.n_actions, -1))
        return advantages + (self.value_head(hidden).unsqueeze(1) - advantages.mean(1, keepdim=True))

    def imagine(self, latent: Tensor, actions: Tensor) -> Tensor:
        """The latent that the transition model expects after these actions."""
        one_hot = actions.unsqueeze(1) == torch.arange(self.n_actions, device=actions.device)
        planes = one_hot.to(latent.dtype)[:, :, None, None].expand(-1, -1, latent.shape[2], latent.shape[3])
        return self.transition(torch.cat([latent, planes], 1))

    def expected(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.support).sum(-1)

    def forward(self, obs: Tensor) -> Tensor:
        """Stacks of (n, 4, 84, 84), from 0 to 255, to one value per action."""
        return self.expected(self.logits(self.encoder(obs)))


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return QNetwork(envs, args)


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
    """Sequences run along the first axis. Without the SPR loss, `jumps` is 0 and there is one action."""

    obs: Tensor  # (1 + jumps, n, ...): the sampled stack, and those that followed it
    actions: Tensor  # (jumps, n): the sampled action, and those that followed it
    is_reached: Tensor  # (jumps, n): whether those actions led to that later stack, with no ending or resume between
    rewards: Tensor  # discounted and summed over up to n steps
    discounts: Tensor  # the weight of the value of `next_obs`: gamma ** steps, or 0 after a lost life
    next_obs: Tensor


class ReplayBuffer:
    """Uniform replay that stores each frame once, and forms returns and sequences when it samples.

    Transitions are added one per environment, so the successor of id `i` is `i + num_envs`.
    """

    @staticmethod
    def horizon_of(args: Args) -> int:
        """The most transitions that one sample spans."""
        return max(args.start_n_step, args.n_step, args.jumps if args.spr_weight else 0)

    def __init__(self, args: Args, obs_shape: Any, device: torch.device) -> None:
        self.num_envs, self.horizon = args.num_envs, self.horizon_of(args)
        self.jumps = args.jumps if args.spr_weight else 0
        depth, *frame_shape = obs_shape
        fields = [("stack", "i8", depth), ("next_frame", "i8"), ("action", "i2"), ("reward", "f4"), ("terminal", "?")]
        self.steps = Ring(args.buffer_size - args.buffer_size % args.num_envs, np.dtype(fields))
        # The oldest stacks reach `depth` frames back. A tiny buffer also needs room for every step being truncated.
        frames = max(args.buffer_size + depth * args.num_envs, 2 * (self.horizon + depth + 1) * args.num_envs)
        self.frames = FrameRing(frames, tuple(frame_shape), device)
        self.stacks = np.zeros((args.num_envs, depth), np.int64)  # the frame ids of the current observations
        self.oldest = 0  # the first transition whose frames are all still there

    def __len__(self) -> int:
        """How many transitions can be sampled. The newest wait until the steps after them are known."""
        return max(0, self.steps.count - (self.horizon - 1) * self.num_envs - self.oldest)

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
            self.oldest += self.num_envs

    def sample(self, batch_size: int, n_step: int, gamma: float) -> Batch:
        return self.get(self.oldest + np.random.randint(len(self), size=batch_size), n_step, gamma)

    def get(self, ids: np.ndarray, n_step: int, gamma: float) -> Batch:
        delays = np.arange(self.horizon)[:, None]
        ahead = self.steps[ids + self.num_envs * delays]
        led_to = np.concatenate([ahead["stack"][..., 1:], ahead["next_frame"][..., None]], -1)
        # The next transition starts from another frame after a time limit or a resume.
        goes_on = ~ahead["terminal"][:-1] & (ahead["stack"][1:, :, -1] == ahead["next_frame"][:-1])
        length = 1 + np.logical_and.accumulate(goes_on).sum(0)
        steps = np.minimum(length, n_step)
        last = steps - 1, np.arange(len(ids))
        return Batch(
            obs=self.frames.stacks(np.concatenate([ahead["stack"][:1], led_to[: self.jumps]])),
            actions=torch.from_numpy(ahead["action"][: max(1, self.jumps)].astype(np.int64)),
            is_reached=torch.from_numpy(((delays < length) & ~ahead["terminal"])[: self.jumps]),
            rewards=torch.from_numpy((ahead["reward"] * gamma**delays).sum(0, np.float32, where=delays < steps)),
            discounts=torch.from_numpy((gamma**steps * ~ahead["terminal"][last]).astype(np.float32)),
            next_obs=self.frames.stacks(led_to[last]),
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


def anneal(args: Args, updates_since_reset: int) -> tuple[int, float]:
    """n and gamma. Both n and 1 - gamma move exponentially."""
    done = linear_schedule(0, 1, args.anneal_updates, updates_since_reset)
    n_step = round(args.start_n_step ** (1 - done) * args.n_step**done)
    return n_step, 1 - (1 - args.start_gamma) ** (1 - done) * (1 - args.gamma) ** done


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
    """A distribution over the support for each transition."""
    next_logits, support = target_network.logits(target_network.encoder(batch.next_obs)), target_network.support
    best_actions = (q_network(batch.next_obs) if double_q else target_network.expected(next_logits)).argmax(1)
    probs = of_actions(next_logits, best_actions).softmax(1)
    return project(batch.rewards.unsqueeze(1) + batch.discounts.unsqueeze(1) * support, probs, support)


def spr_loss(q_network: QNetwork, target_network: QNetwork, latent: Tensor, batch: Batch) -> Tensor:
    """The squared distance from each predicted projection to the real stack's, both as unit vectors."""
    imagined = []
    for actions in batch.actions:
        latent = q_network.imagine(latent, actions)
        imagined.append(latent)
    predictions = q_network.predictor(q_network.project(torch.cat(imagined)))
    with torch.no_grad():
        targets = target_network.project(target_network.encoder(batch.obs[1:].flatten(0, 1)))
    distances = (F.normalize(predictions.float()) - F.normalize(targets.float())).square().sum(1)
    return (distances * batch.is_reached.flatten()).mean()


def bbf_loss(q_network: QNetwork, target_network: QNetwork, batch: Batch, args: Args) -> dict[str, Tensor]:
    """The loss, and what else is logged."""
    targets = td_target(q_network, target_network, batch, args.double_q)
    latent = q_network.encoder(batch.obs[0])
    logits = of_actions(q_network.logits(latent), batch.actions[0])
    loss = -(targets * logits.log_softmax(1)).sum(1).mean()
    stats = {"td_loss": loss, "q_values": q_network.expected(logits.detach()).mean()}
    if args.spr_weight:
        stats["spr_loss"] = spr_loss(q_network, target_network, latent, batch)
        loss = loss + args.spr_weight * stats["spr_loss"]
    return stats | {"loss": loss}


@torch.no_grad()
def shrink_and_perturb(network: nn.Module, fresh: nn.Module, shrink: float) -> None:
    """The encoder and the transition model keep a share of their weights, and the rest none.

    It works in place, since a CUDA graph holds their addresses.
    """
    for (name, weight), new in zip(network.named_parameters(), fresh.parameters(), strict=True):
        kept = shrink if name.startswith(("encoder.", "transition.")) else 0
        weight.lerp_(new.to(weight.device), 1 - kept)


@torch.no_grad()
def update_target(q_network: nn.Module, target_network: nn.Module, tau: float) -> None:
    move_towards(list(target_network.parameters()), list(q_network.parameters()), tau)
    for kept, buffer in zip(target_network.buffers(), q_network.buffers(), strict=True):  # such as running statistics
        kept.copy_(buffer)


def train(args: Args) -> dict[str, Any]:
    """Returns the contents of `summary.json`."""
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args, if_out_of_memory="lower --batch-size or --buffer-size")

    counters = ["gradient_steps", "cycle", "resets", "updates_since_reset"]
    with Run(args, "bbf", globals(), accelerator, counters=counters) as run:
        envs = run.make_envs()
        target_network = run.make_network(envs)  # the model: it acts, and is saved and evaluated
        q_network = deepcopy(target_network)
        target_network.requires_grad_(False)
        groups = [
            {"params": [p for p in q_network.parameters() if p.dim() > 1], "weight_decay": args.weight_decay},
            {"params": [p for p in q_network.parameters() if p.dim() <= 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, args.learning_rate, eps=args.adam_eps, **accelerator.adam_options)
        replay = ReplayBuffer(args, envs.single_observation_space.shape, accelerator.device)
        run.start(
            args.total_timesteps, target_network=target_network, q_network=q_network, optimizer=optimizer, replay=replay
        )

        @accelerator.capture
        @accelerator.forward
        @torch.no_grad()
        def greedy(obs: Tensor) -> Tensor:
            return target_network(obs).argmax(1)

        loss_function = accelerator.forward(bbf_loss)

        @accelerator.capture
        def update(batch: Batch) -> dict[str, Tensor]:
            """n and gamma reach it only through the batch, so one CUDA graph serves all their values."""
            batch = accelerator.tensors(batch)
            if args.augment:
                obs = augment(batch.obs.flatten(0, 1)).view_as(batch.obs)
                batch = batch._replace(obs=obs, next_obs=augment(batch.next_obs))
            stats = loss_function(q_network, target_network, batch, args)
            optimizer.zero_grad()
            stats["loss"].backward()
            optimizer.step()
            update_target(q_network, target_network, args.tau)
            return {f"losses/{name}": value.detach() for name, value in stats.items()}

        def reset() -> None:
            for network in (q_network, target_network):  # each with fresh weights of its own
                shrink_and_perturb(network, make_network(args, envs), args.shrink)
            for state in optimizer.state.values():
                for value in state.values():
                    value.zero_()
            count.resets, count.updates_since_reset = count.resets + 1, 0

        count, stats = run.count, {}
        obs = replay.begin(envs.reset()[0])
        while count.global_step < args.total_timesteps:
            run.checkpoint()

            # Reset as a new cycle begins, but not the last: the run should not end on a young network.
            if args.reset_every and count.global_step // args.reset_every > count.cycle:
                count.cycle = count.global_step // args.reset_every
                if (count.cycle + 1) * args.reset_every < args.total_timesteps and count.updates_since_reset:
                    reset()

            steps_left = args.total_timesteps - count.global_step
            learning_rate = linear_schedule(0, args.learning_rate, args.cooldown_steps, steps_left)
            accelerator.set_learning_rate(optimizer, learning_rate)

            # Act epsilon-greedily. Reading the actions is the only GPU sync.
            learning_steps = max(0, count.global_step - args.learning_starts)
            epsilon = linear_schedule(args.start_e, args.end_e, args.exploration_steps, learning_steps)
            best = accelerator.arrays(greedy(accelerator.tensor(obs)))
            at_random = np.random.randint(envs.single_action_space.n, size=args.num_envs)
            actions = np.where(np.random.random(args.num_envs) < epsilon, at_random, best)
            count.global_step += args.num_envs
            run.lap("acting")

            # Make the updates that are due. A GPU works through them while the environments step.
            due = int((count.global_step - args.learning_starts) * args.replay_ratio)
            while count.gradient_steps < due and len(replay):
                stats = update(replay.sample(args.batch_size, *anneal(args, count.updates_since_reset)))
                count.gradient_steps += 1
                count.updates_since_reset += 1
            run.lap("learning")

            # Step and store.
            accelerator.release_cores()
            next_obs, rewards, terminations, truncations, infos = envs.step(actions)
            obs = replay.add(actions, rewards, terminations, truncations, next_obs, infos)
            run.lap("environments")

            run.log_episodes(infos)
            if count.global_step % args.log_every < args.num_envs or count.global_step >= args.total_timesteps:
                n_step, gamma = anneal(args, count.updates_since_reset)
                charts = {"epsilon": epsilon, "learning_rate": learning_rate}
                charts |= {"n_step": n_step, "gamma": gamma, "resets": count.resets}
                run.log({f"charts/{name}": value for name, value in charts.items()} | stats)
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
