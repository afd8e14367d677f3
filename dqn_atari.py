"""Deep Q-Network on Atari (Mnih et al., 2015, doi:10.1038/nature14236).

    python dqn_atari.py --env-id BreakoutNoFrameskip-v4

The settings are CleanRL's: Adam, a squared TD error and a target update every 1,000 steps. Eight games run at
once, and every schedule counts steps, so the number of updates is that of one game. docs/dqn.md has the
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

from cleanrl_utils import checks, cli, config, distributed, seeding, video
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.envs import atari
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, dqn_eval
from cleanrl_utils.layers import Float32Linear, WideLinear, channels_last
from cleanrl_utils.ring import FrameRing, Ring
from cleanrl_utils.run import Run


@dataclass
class Args:
    exp_name: str = Path(__file__).stem
    """The experiment's name, used for the run folder and the model file."""
    seed: int = 1
    """Seeds the weights, exploration, sampling, games and evaluation."""
    torch_deterministic: bool = True
    """Use only cuDNN's deterministic algorithms."""
    cuda: bool = True
    """Use a CUDA GPU when there is one."""
    precision: Literal["fp32", "tf32", "bf16"] | None = None
    """Arithmetic for acting and learning. None: tf32 on CUDA, fp32 on the CPU."""
    compile: bool = False
    """Compile the policy and the loss with torch.compile."""
    cuda_graphs: bool = False
    """Capture acting and updating as CUDA graphs."""
    track: bool = False
    """Mirror the run to Weights & Biases."""
    wandb_project_name: str = "cleanRL"
    """The wandb project."""
    wandb_entity: str | None = None
    """The wandb user or team."""
    capture_video: bool = False
    """Record occasional training games and the final evaluation under videos/."""
    save_model: bool = False
    """Save the weights at the end, then evaluate them."""
    upload_model: bool = False
    """Push the model to the Hugging Face Hub. Implies --save-model."""
    hf_entity: str = ""
    """The Hub user or organisation. Empty: the one logged in."""
    load_model: str | None = None
    """Start from the weights in this file."""
    run_dir: str | None = None
    """The run's folder, continued if it holds a checkpoint. None: a new one under runs/."""
    resume: str | None = None
    """Continue the run in this folder, with its own saved flags."""
    checkpoint_minutes: float = 15
    """Minutes between checkpoints. 0: only at a stop and at the end."""
    log_every: int = 1000
    """Steps between logged losses. Each log waits for the GPU."""
    eval_every: int = 0
    """Steps between evaluations. 0: never."""
    eval_episodes: int = 10
    """Whole games per evaluation."""
    eval_epsilon: float = 0.05
    """The chance of a random action in evaluation."""

    env_id: str = "BreakoutNoFrameskip-v4"
    """The game: Pong or PongNoFrameskip-v4, or ALE/Pong-v5 for sticky actions."""
    env_backend: Literal["envpool", "gymnasium"] = "envpool"
    """EnvPool's threads, or the wrappers of make_env, which you can edit."""
    num_envs: int = 8
    """Games played at once. The number of updates does not depend on it."""
    total_timesteps: int = 10_000_000
    """Agent steps in all games together. A step is 4 frames."""
    learning_rate: float = 1e-4
    """Adam's step size."""
    buffer_size: int = 1_000_000
    """Transitions kept for replay, at 7.1 kB each."""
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
    """The share of --total-timesteps over which epsilon is annealed."""
    learning_starts: int = 80_000
    """Steps before the first update."""
    train_frequency: int = 4
    """Steps between updates."""
    double_q: bool = False
    """Choose the next action with the Q-network, and value it with the target network."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""
    huber_loss: bool = False
    """Use the Huber loss (delta 1) in place of the squared error."""


def check(args: Args) -> None:
    checks.common(args)
    checks.between(args, 0, 1, "tau", "start_e", "end_e", "eval_epsilon")
    checks.at_least(args, 0, "learning_starts", "exploration_fraction")
    checks.at_least(args, 1, "buffer_size", "batch_size", "n_step", "log_every")
    checks.at_least(args, 1, "train_frequency", "target_network_frequency")
    checks.positive(args, "tau")
    require(args.buffer_size >= args.num_envs * args.n_step, "--buffer-size must be --num-envs x --n-step or more")
    require(distributed.size() == 1, "DQN runs in one process; for several GPUs, sweep with cleanrl_utils.benchmark")
    atari_game(args.env_id)


def make_env(env_id: str, seed: int, idx: int, capture_video: bool, run_name: str) -> Callable[[], gym.Env]:
    """One preprocessed game, for evaluation and `--env-backend gymnasium`. Add your own wrappers here."""

    def thunk() -> gym.Env:
        from stable_baselines3.common import atari_wrappers as wrappers

        env = atari.make_game(env_id)
        env = wrappers.NoopResetEnv(env, noop_max=atari.NOOP_MAX)
        env = wrappers.MaxAndSkipEnv(env, skip=atari.FRAME_SKIP)
        env = gym.wrappers.TimeLimit(env, atari.MAX_STEPS)
        if capture_video and idx == 0:
            env = video.RecordVideo(env, run_name)
        env = gym.wrappers.RecordEpisodeStatistics(env)  # here it sees whole games and raw rewards
        env = wrappers.EpisodicLifeEnv(env)
        if atari.has_fire(env):
            env = wrappers.FireResetEnv(env)
        env = wrappers.ClipRewardEnv(env)
        env = wrappers.WarpFrame(env, 84, 84)  # OpenCV's grey, which existing models were trained on
        env = gym.wrappers.ReshapeObservation(env, (84, 84))
        env = gym.wrappers.FrameStackObservation(env, 4)  # last to change frames: replay relies on the overlap
        env.action_space.seed(seed)
        return atari.ReportGames(env, seed)

    return thunk


def make_envs(args: Args, seeds: list[int] | None = None, video_name: str | None = None) -> gym.vector.VectorEnv:
    """The training games, one per seed: uint8 stacks of (n, 4, 84, 84) that reset in the same step."""
    seeds = seeds or seeding.derive(args.seed, args.num_envs, "training")
    if args.env_backend == "envpool":
        if atari.envpool_plays(args.env_id):
            envs = atari.AtariPool(args.env_id, seeds)
            return video.RecordFirstEnv(envs, video_name) if video_name else envs
        print(f"EnvPool crops or lacks {args.env_id}, so it runs on the gymnasium back end.")
    thunks = [make_env(args.env_id, seed, i, bool(video_name), video_name or "") for i, seed in enumerate(seeds)]
    return gym.vector.SyncVectorEnv(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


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


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor  # discounted and summed over up to n steps
    discounts: Tensor  # the weight of the value of `next_obs`: gamma ** steps, or 0 after a lost life
    next_obs: Tensor


class ReplayBuffer:
    """Uniform replay that stores each frame once; a transition holds the ids of its frames.

    Transitions are added one per game, so the one that follows id `i` in the same game is `i + num_envs`.
    """

    def __init__(self, args: Args, obs_shape: Any, device: torch.device) -> None:
        self.num_envs, self.n_step, self.gamma = args.num_envs, args.n_step, args.gamma
        depth, *frame_shape = obs_shape
        fields = [("stack", "i8", depth), ("next_frame", "i8"), ("action", "i2"), ("reward", "f4"), ("terminal", "?")]
        self.steps = Ring(args.buffer_size - args.buffer_size % args.num_envs, np.dtype(fields))
        # The oldest stacks reach `depth` frames back. A tiny buffer also needs room for every step being cut.
        frames = max(args.buffer_size + depth * args.num_envs, 2 * (args.n_step + depth + 1) * args.num_envs)
        self.frames = FrameRing(frames, tuple(frame_shape), device)
        self.stacks = np.zeros((args.num_envs, depth), np.int64)  # the frame ids of each game's current observation
        self.oldest = 0  # the first transition whose frames are all still there

    def __len__(self) -> int:
        """How many transitions can be sampled. The newest wait until their n steps are known."""
        return max(0, self.steps.count - (self.n_step - 1) * self.num_envs - self.oldest)

    def begin(self, obs: np.ndarray) -> None:
        """Start new games. No transition leads from the earlier ones to these."""
        self.stacks[:] = self.frames.append(obs[:, -1])[:, None]
        self._drop_overwritten()

    def add(self, actions: Any, rewards: Any, terminations: Any, truncations: Any, next_obs: Any, infos: Any) -> None:
        """Store one vector step. Where an episode ended, `next_obs` is the start of the next one."""
        newest = self.frames.append(next_obs[:, -1])
        steps = np.empty(self.num_envs, self.steps.dtype)
        steps["stack"], steps["next_frame"] = self.stacks, newest
        steps["action"], steps["reward"], steps["terminal"] = actions, rewards, terminations
        for i in np.flatnonzero(truncations & ~terminations):  # a time limit bootstraps from its true last frame
            steps["next_frame"][i] = self.frames.append(infos["final_obs"][i][-1:])[0]
        self.steps.append(steps)
        self.stacks = np.column_stack([self.stacks[:, 1:], newest])
        self.stacks[terminations | truncations] = newest[terminations | truncations, None]
        self._drop_overwritten()

    def _drop_overwritten(self) -> None:
        self.oldest = max(self.oldest, self.steps.oldest)
        while len(self) and self.steps[self.oldest + np.arange(self.num_envs)]["stack"].min() < self.frames.oldest:
            self.oldest += self.num_envs

    def sample(self, batch_size: int) -> Batch:
        return self.get(self.oldest + np.random.randint(len(self), size=batch_size))

    def get(self, ids: np.ndarray) -> Batch:
        first = last = self.steps[ids]
        rewards, discounts = first["reward"].copy(), np.full(len(ids), self.gamma, np.float32)
        for _ in range(self.n_step - 1):
            # The next transition starts from another frame after a time limit or a resume.
            following = self.steps[ids + self.num_envs]
            goes_on = ~last["terminal"] & (following["stack"][:, -1] == last["next_frame"])
            rewards += goes_on * discounts * following["reward"]
            discounts[goes_on] *= self.gamma
            ids = ids + goes_on * self.num_envs
            last = self.steps[ids]
        return Batch(
            obs=self.frames.stacks(first["stack"]),
            actions=torch.from_numpy(first["action"].astype(np.int64)),
            rewards=torch.from_numpy(rewards),
            discounts=torch.from_numpy(discounts * ~last["terminal"]),
            next_obs=self.frames.stacks(np.column_stack([last["stack"][:, 1:], last["next_frame"]])),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.frames, "steps": self.steps, "oldest": self.oldest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames, self.steps, self.oldest = state["frames"], state["steps"], state["oldest"]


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


def train(args: Args) -> None:
    args = config.with_saved_flags(args)
    check(args)
    accelerator = Accelerator(args)
    replay_bytes = args.buffer_size * (84 * 84 + 47)
    replay_device = accelerator.storage_device(replay_bytes)
    checks.fits_in_memory(
        {
            "--buffer-size": replay_bytes if replay_device.type == "cpu" else 0,
            "--batch-size": args.batch_size * 500_000,
            "--num-envs": args.num_envs * atari.ENV_BYTES,
        }
    )

    with Run(args, "dqn", __file__, accelerator, counters=["gradient_steps", "target_updates"]) as run:
        if run.finished:
            return
        envs: Any = run.closing(make_envs(args, run.env_seeds(), run.video_name))
        q_network = QNetwork(envs).to(accelerator.device)
        run.load_model(q_network)
        target_network = deepcopy(q_network).requires_grad_(False)
        optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, **accelerator.adam_options)
        replay = ReplayBuffer(args, envs.single_observation_space.shape, replay_device)
        run.start(
            args.total_timesteps, q_network=q_network, target_network=target_network, optimizer=optimizer, replay=replay
        )
        if args.total_timesteps < args.learning_starts + args.train_frequency:
            run.say(
                "warning: the run ends before its first update; lower --learning-starts or raise --total-timesteps."
            )

        @accelerator.capture
        @accelerator.forward
        @torch.no_grad()
        def greedy(obs: Tensor) -> Tensor:
            return q_network(obs).argmax(1)

        loss_function = accelerator.forward(td_loss)

        @accelerator.capture
        def update(*batch: Tensor) -> tuple[Tensor, Tensor]:
            loss, q_values = loss_function(q_network, target_network, Batch(*batch), args)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach(), q_values.detach()

        def evaluate(video_name: str | None) -> Evaluation:
            episodes, epsilon = args.eval_episodes, args.eval_epsilon
            return dqn_eval.play(q_network, make_env, args.env_id, episodes, args.seed, epsilon, video_name)

        count, losses = run.count, {}
        exploration_steps = args.exploration_fraction * args.total_timesteps
        obs, _ = envs.reset()
        replay.begin(obs)
        while count.global_step < args.total_timesteps:
            # Act, epsilon-greedily. Reading the actions is the one wait for the GPU.
            epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, count.global_step)
            actions = np.random.randint(envs.single_action_space.n, size=args.num_envs)
            explore = np.random.random(args.num_envs) < epsilon
            if not explore.all():
                actions = np.where(explore, actions, greedy(accelerator.tensor(obs)).cpu().numpy())
            count.global_step += args.num_envs
            run.lap("acting")

            # Make the updates that these steps are owed. A GPU works through them while the games step.
            learning_steps = count.global_step - args.learning_starts
            while count.gradient_steps < learning_steps // args.train_frequency and len(replay):
                loss, q_values = update(*map(accelerator.tensor, replay.sample(args.batch_size)))
                losses = {"losses/td_loss": loss, "losses/q_values": q_values}
                count.gradient_steps += 1
            while count.target_updates < learning_steps // args.target_network_frequency:
                update_target(q_network, target_network, args.tau)
                count.target_updates += 1
            run.lap("learning")

            # Step and store.
            accelerator.release_cores()
            obs, rewards, terminations, truncations, infos = envs.step(actions)
            replay.add(actions, rewards, terminations, truncations, obs, infos)
            run.lap("environments")

            run.log_episodes(infos)
            if count.global_step % args.log_every < args.num_envs or count.global_step >= args.total_timesteps:
                run.log({"charts/epsilon": epsilon, **losses})
            run.evaluate_if_due(evaluate)
            run.checkpoint()

        run.finish(evaluate)


def main() -> None:
    cli.main(Args, train)


if __name__ == "__main__":
    main()
