"""Deep Q-Network on Atari (Mnih et al., 2015, doi:10.1038/nature14236).

    python dqn_atari.py --env-id BreakoutNoFrameskip-v4

The settings are CleanRL's: Adam, a squared TD error and a target update every 1,000 steps. Eight environments run
in parallel, and every schedule counts steps, so the number of updates is the same as with one. docs/dqn.md has the
equations and all departures from the paper.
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
from cleanrl_utils.contract import Free, Policy
from cleanrl_utils.envs import atari, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.layers import Float32Linear, WideLinear, channels_last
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
    learning_rate: float = 1e-4
    """Adam's learning rate."""
    buffer_size: int = 1_000_000
    """Transitions kept for replay. Each takes a little more memory than one frame."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 1.0
    """How far a target update moves towards the Q-network. 1 copies it."""
    target_network_frequency: int = 1000
    """Steps between target updates."""
    batch_size: int = 32
    """Transitions per update."""
    start_e: float = 1
    """Epsilon at the first step."""
    end_e: float = 0.01
    """Epsilon once it has been annealed."""
    exploration_fraction: float = 0.10
    """The fraction of --total-timesteps over which epsilon is annealed."""
    learning_starts: int = 80_000
    """Steps before the first update."""
    train_frequency: int = 4
    """Steps between updates."""
    double_q: bool = False
    """Double DQN: the Q-network chooses the next action, and the target network evaluates it."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""
    huber_loss: bool = False
    """Use the Huber loss (delta 1) in place of the squared error."""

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
    checks.between(args, 0, 1, "tau", "start_e", "end_e", "eval_epsilon")
    atari.Protocol.of(vars(args)).check()
    checks.at_least(args, 0, "learning_starts", "exploration_fraction")
    checks.at_least(args, 1, "buffer_size", "batch_size", "n_step", "log_every")
    checks.at_least(args, 1, "train_frequency", "target_network_frequency")
    checks.positive(args, "tau")
    require(args.buffer_size >= args.num_envs * args.n_step, "--buffer-size must be --num-envs x --n-step or more")
    require(distributed.size() == 1, "DQN runs in one process; for several GPUs, sweep with cleanrl_utils.benchmark")
    atari_game(args.env_id)
    on_cpu = not (args.cuda and torch.cuda.is_available())
    checks.fits_in_memory(
        {
            "--buffer-size": args.buffer_size * (84 * 84 * on_cpu + 47),
            "--batch-size": args.batch_size * (500_000 + 8 * 84 * 84 * args.num_envs // args.train_frequency * on_cpu),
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


class QNetwork(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3, stride=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            WideLinear(3136, 512),
            nn.ReLU(inplace=True),
            Float32Linear(512, int(envs.single_action_space.n)),
        )
        channels_last(self)

    def forward(self, obs: Tensor) -> Tensor:
        """Stacks of (n, 4, 84, 84), from 0 to 255, to one value per action."""
        return self.network(obs.to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255))


def make_network(args: Args, envs: gym.vector.VectorEnv) -> nn.Module:
    return QNetwork(envs)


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
    rewards: Tensor  # discounted and summed over up to n steps
    discounts: Tensor  # the weight of the value of `next_obs`: gamma ** steps, or 0 after a lost life
    next_obs: Tensor


class ReplayBuffer:
    """Uniform replay that stores each frame once; a transition holds the ids of its frames.

    Transitions are added one per environment, so the successor of id `i` is `i + num_envs`.
    """

    def __init__(self, args: Args, obs_shape: Any, device: torch.device) -> None:
        self.num_envs, self.n_step, self.gamma = args.num_envs, args.n_step, args.gamma
        depth, *frame_shape = obs_shape
        fields = [("stack", "i8", depth), ("next_frame", "i8"), ("action", "i2"), ("reward", "f4"), ("terminal", "?")]
        self.steps = Ring(args.buffer_size - args.buffer_size % args.num_envs, np.dtype(fields))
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

    def sample(self, batch_size: int | tuple[int, int]) -> Batch:
        """One batch, or for a size of (updates, batch size) a batch for each update."""
        return self.get(np.random.randint(self.oldest, self.oldest + len(self), size=batch_size))

    def get(self, ids: np.ndarray) -> Batch:
        first = last = self.steps[ids]
        rewards, discounts = first["reward"].copy(), np.full(ids.shape, self.gamma, np.float32)
        for _ in range(self.n_step - 1):
            # The next transition starts from another frame after a time limit or a resume.
            following = self.steps[ids + self.num_envs]
            goes_on = ~last["terminal"] & (following["stack"][..., -1] == last["next_frame"])
            rewards += goes_on * discounts * following["reward"]
            discounts[goes_on] *= self.gamma
            ids = ids + goes_on * self.num_envs
            last = self.steps[ids]
        return Batch(
            obs=self.frames.stacks(first["stack"]),
            actions=torch.from_numpy(first["action"].astype(np.int64)),
            rewards=torch.from_numpy(rewards),
            discounts=torch.from_numpy(discounts * ~last["terminal"]),
            next_obs=self.frames.stacks(np.concatenate([last["stack"][..., 1:], last["next_frame"][..., None]], -1)),
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


@torch.no_grad()
def td_target(q_network: nn.Module, target_network: nn.Module, batch: Batch, double_q: bool) -> Tensor:
    next_values = target_network(batch.next_obs)
    best_actions = (q_network(batch.next_obs) if double_q else next_values).argmax(1, keepdim=True)
    return batch.rewards + batch.discounts * next_values.gather(1, best_actions).squeeze(1)


def td_loss(q_network: nn.Module, target_network: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """The loss, and the mean value of the actions taken."""
    targets = td_target(q_network, target_network, batch, args.double_q)
    values = q_network(batch.obs).gather(1, batch.actions.unsqueeze(1)).squeeze(1)
    loss = F.huber_loss(values, targets) if args.huber_loss else F.mse_loss(values, targets)
    return loss, values.mean()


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

    with Run(args, "dqn", globals(), accelerator, counters=["gradient_steps", "target_updates"]) as run:
        envs = run.make_envs()
        q_network = run.make_network(envs)
        target_network = deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, **accelerator.adam_options)
        replay = ReplayBuffer(args, envs.single_observation_space.shape, accelerator.device)
        run.start(
            args.total_timesteps, q_network=q_network, target_network=target_network, optimizer=optimizer, replay=replay
        )

        @accelerator.capture
        @accelerator.forward
        @torch.no_grad()
        def greedy(obs: Tensor) -> Tensor:
            return q_network(obs).argmax(1)

        loss_function = accelerator.forward(td_loss)

        @accelerator.capture
        def update(batches: Batch) -> dict[str, Tensor]:
            """A gradient step on each batch."""
            for batch in map(Batch, *accelerator.tensors(batches)):
                loss, q_values = loss_function(q_network, target_network, batch, args)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            return {"losses/td_loss": loss.detach(), "losses/q_values": q_values.detach()}

        count, losses = run.count, {}
        exploration_steps = args.exploration_fraction * args.total_timesteps
        obs = replay.begin(envs.reset()[0])
        while count.global_step < args.total_timesteps:
            run.checkpoint()

            # Act, epsilon-greedily. Reading the actions is the only GPU sync.
            epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, count.global_step)
            actions = np.random.randint(envs.single_action_space.n, size=args.num_envs)
            explore = np.random.random(args.num_envs) < epsilon
            if not explore.all():
                actions = np.where(explore, actions, greedy(accelerator.tensor(obs)).cpu().numpy())
            count.global_step += args.num_envs
            run.lap("acting")

            # Make the updates that are due. A GPU works through them while the environments step.
            learning_steps = count.global_step - args.learning_starts
            owed = learning_steps // args.train_frequency - count.gradient_steps
            if owed > 0 and len(replay):
                losses = update(replay.sample((owed, args.batch_size)))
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

            run.log_episodes(infos)
            if count.global_step % args.log_every < args.num_envs or count.global_step >= args.total_timesteps:
                run.log({"charts/epsilon": epsilon, **losses})
            run.evaluate_if_due()

        run.finish()
    return run.summary


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
