"""Atari, on two back ends that give the same frames and rewards: Gymnasium's wrappers, and EnvPool.

A script's `make_env` builds the wrappers from the pieces here. `vectorize` uses the faster `AtariPool` in their
place, but only while `make_env` is unedited.
"""

import ast
import functools
import inspect
import math
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self

import ale_py
import gymnasium as gym
import numpy as np

from cleanrl_utils.envs import PoolEnv, recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.errors import require

NOOP_MAX = 30
FRAME_SKIP = 4
MAX_FRAMES = 108_000
ENV_BYTES = 5_000_000  # memory per emulator, roughly
_LARGEST_PENALTY = -50_000  # no game takes away so many points at once

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class Protocol(NamedTuple):
    """The rules in which papers differ, beside the sticky actions that an id fixes. docs/atari.md explains them."""

    episodic_life: bool = True
    clip_rewards: bool = True
    fire_reset: bool = True
    noop_max: int = NOOP_MAX
    full_action_space: bool = False
    max_episode_frames: int = MAX_FRAMES
    grey_first: bool = False  # for a model that does not record it; the scripts' default is True

    @classmethod
    def of(cls, flags: dict[str, Any]) -> Self:
        return cls(**{name: flags[name] for name in cls._fields if name in flags})

    @property
    def rules(self) -> dict[str, Any]:
        """Those that have to match for scores to be comparable."""
        return {name: value for name, value in self._asdict().items() if name != "grey_first"}

    @property
    def noops(self) -> int:
        """The most idle frames that start a game. EnvPool always plays one, so both back ends do."""
        return max(1, self.noop_max)

    @property
    def max_steps(self) -> int:
        """The whole steps that fit beside the no-ops, so that a truncated game has a true final frame."""
        return (self.max_episode_frames - max(NOOP_MAX, self.noop_max)) // FRAME_SKIP

    def check(self) -> None:
        require(0 <= self.noop_max <= 1000, f"--noop-max must be from 0 to 1000, not {self.noop_max}")
        # A life can start with three steps that are not the agent's, and EnvPool counts frames in 32 bits.
        fewest = max(NOOP_MAX, self.noop_max) + 4 * FRAME_SKIP
        require(fewest <= self.max_episode_frames <= 1e9, f"--max-episode-frames must be from {fewest} to 1e9")


STANDARD = Protocol()


def make_game(
    env_id: str, full_action_space: bool = False, max_frames: int = MAX_FRAMES, grey: bool = False
) -> gym.Env:
    """The bare emulator: one frame a step, with sticky actions if the id has them.

    `grey` gives the emulator's own grey frames, from which EnvPool starts too. Videos stay in colour.
    """
    game = atari_game(env_id)
    env = gym.make(
        f"ALE/{game.name}-v5",
        frameskip=1,
        repeat_action_probability=game.sticky_actions,
        full_action_space=full_action_space,
        max_num_frames_per_episode=max_frames,
        obs_type="grayscale" if grey else "rgb",
        render_mode="rgb_array",
    )
    return gym.wrappers.TransformReward(env, _undo_rollover)


def _undo_rollover(reward: Any) -> Any:
    """When a score rolls over, as UpNDown's does at a million, the emulator takes all those points away."""
    return reward + 10 ** math.ceil(math.log10(-reward)) if reward < _LARGEST_PENALTY else reward


def has_noop(env: Any) -> bool:
    """Whether a game can start with no-ops. Backgammon and a few others have no such action."""
    return env.unwrapped.get_action_meanings()[0] == "NOOP"


def has_fire(env: Any) -> bool:
    """Whether a life can start with FIRE and the action after it."""
    return "FIRE" in env.unwrapped.get_action_meanings()[1:-1]


class ReportGames(gym.Wrapper):
    """The outermost wrapper, which reports each whole game in `info["episode"]`.

    The score "r" comes from a `RecordEpisodeStatistics` beneath the life and reward wrappers. The length "l"
    counts the agent's steps, without those that wrappers take to start a life. A game that ends during one of
    those is reported by `reset`. The first `reset` uses `seed` unless it is given another.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.first_seed: int | None = seed
        self.scores = env.get_wrapper_attr("return_queue")
        self.steps = 0

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=self.first_seed if seed is None else seed, options=options)
        self.first_seed = None
        return obs, self._report(info)

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        self.steps += 1
        return *outcome, self._report(info)

    def _report(self, info: dict[str, Any]) -> dict[str, Any]:
        info.pop("episode", None)
        if self.scores and self.steps:
            info["episode"] = {"r": float(self.scores[0]), "l": self.steps}
            self.steps = 0
        self.scores.clear()
        return info


def vectorize(
    thunks: Sequence[Callable[[], gym.Env]],
    env_id: str,
    seeds: list[int],
    backend: str,
    video_name: str | None = None,
    protocol: Protocol = STANDARD,
) -> gym.vector.VectorEnv:
    """The environments that `thunks` make, as one vector environment: on EnvPool if asked, and if that is the same."""
    if backend == "envpool":
        if not protocol.grey_first:
            obstacle = "makes frames grey first"
        elif not all(_is_standard(thunk, env_id, seed, protocol) for thunk, seed in zip(thunks, seeds, strict=False)):
            obstacle = "cannot follow make_env once it is edited"
        elif not _probe(env_id, protocol.full_action_space)[0]:
            obstacle = f"crops or lacks {env_id}"
        else:
            return recorded(AtariPool(env_id, seeds, protocol), video_name)
        print(f"EnvPool {obstacle}, so the environments run on the slower gymnasium back end.")
    return gym.vector.SyncVectorEnv(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def standard_make_env(env_id: str, seed: int, idx: int, capture_video: bool, run_name: str, protocol: Protocol) -> Any:
    """The preprocessing that `AtariPool` reproduces: the scripts' `make_env`, as it was released.

    The tests compare the two step by step. Do not edit `thunk`, or users' copies of the scripts would lose EnvPool.
    """
    atari = sys.modules[__name__]  # as the scripts call this module

    def thunk() -> gym.Env:
        from stable_baselines3.common import atari_wrappers as wrappers

        env = atari.make_game(env_id, protocol.full_action_space, protocol.max_episode_frames, protocol.grey_first)
        if atari.has_noop(env):
            env = wrappers.NoopResetEnv(env, noop_max=protocol.noops)
        env = wrappers.MaxAndSkipEnv(env, skip=atari.FRAME_SKIP)
        env = gym.wrappers.TimeLimit(env, protocol.max_steps)
        if capture_video and idx == 0:
            env = recorded(env, run_name)
        env = gym.wrappers.RecordEpisodeStatistics(env)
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
        env = gym.wrappers.FrameStackObservation(env, 4)
        env.action_space.seed(seed)
        return atari.ReportGames(env, seed)

    return thunk


def _is_standard(thunk: Any, env_id: str, seed: int, protocol: Protocol) -> bool:
    """Whether `thunk` has the code of the standard one, apart from comments and layout, and these arguments.

    A trial rollout could not tell: an edit may act only late in a game.
    """
    try:
        given = inspect.getclosurevars(thunk).nonlocals
        is_same_code = _syntax(thunk) == _syntax(standard_make_env(env_id, 0, 0, False, "", protocol))
    except (OSError, TypeError, SyntaxError):  # not a plain function in a file
        return False
    return is_same_code and [given.get(name) for name in ("env_id", "seed", "protocol")] == [env_id, seed, protocol]


def _syntax(function: Any) -> str:
    return ast.dump(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))


@functools.cache
def _probe(env_id: str, full_action_space: bool) -> tuple[bool, bool]:
    """Whether EnvPool plays this game as the emulator does, and whether the game has FIRE.

    EnvPool crops screens taller than 210 lines, and lacks a few games or gives them other actions.
    """
    import envpool

    task = f"{atari_game(env_id).name}-v5"
    with closing(make_game(env_id, full_action_space)) as env:
        is_supported = (
            has_noop(env)
            and env.observation_space.shape == (210, 160, 3)
            and task in envpool.list_all_envs()
            and envpool.make_spec(task, full_action_space=full_action_space).gymnasium_action_space == env.action_space
        )
        return is_supported, has_fire(env)


class AtariPool(PoolEnv):
    """The standard preprocessing, on EnvPool's threads.

    EnvPool skips, greys and resizes the frames. Lives, FIRE and stacking are done here, because its own versions
    differ from the wrappers that published scores use.
    """

    def __init__(self, env_id: str, seeds: list[int], protocol: Protocol = STANDARD) -> None:
        protocol.check()
        game = atari_game(env_id)
        super().__init__(
            f"{game.name}-v5",
            seeds,
            (4, 84, 84),
            stack_num=1,
            frame_skip=FRAME_SKIP,
            noop_max=protocol.noops,
            use_fire_reset=False,
            max_episode_steps=protocol.max_steps,
            repeat_action_probability=game.sticky_actions,
            full_action_space=protocol.full_action_space,
        )
        self._protocol = protocol
        self._fire_actions = (1, 2) if protocol.fire_reset and _probe(env_id, protocol.full_action_space)[1] else ()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._reset_all()
        self.stacks, self.lives = np.repeat(frames, 4, axis=1), info["lives"]
        self._start_life(np.arange(self.num_envs), self._fire_actions, {})
        return self.stacks, {"lives": self.lives.copy()}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state = self._step_all(actions)
        lives, game_over = state["info:lives"], state["info:terminated"].astype(bool)
        lost_life = (lives > 0) & (lives < self.lives)  # some games play on with 0 lives
        terminations = game_over | lost_life if self._protocol.episodic_life else game_over
        truncations = state["trunc"] & ~game_over
        rewards = np.sign(state["reward"]) if self._protocol.clip_rewards else state["reward"]
        self.stacks, self.lives = np.concatenate([self.stacks[:, 1:], state["obs"]], axis=1), lives

        infos, done = {}, terminations | truncations
        if done.any():
            infos = {"final_obs": self.stacks.copy(), "_final_obs": done}
            self._report_episodes(state["done"].nonzero()[0], infos)
            # EnvPool takes this no-op as the reset of a finished game, and plays it in one that goes on.
            self._start_life(done.nonzero()[0], (0, *self._fire_actions), infos)
        return self.stacks, rewards, terminations, truncations, infos | {"lives": self.lives.copy()}

    def _step_some(self, actions: np.ndarray, indices: np.ndarray) -> dict[str, Any]:
        state = super()._step_some(actions, indices)
        state["reward"][:] = [_undo_rollover(reward) for reward in state["reward"].tolist()]
        return state

    def _start_life(self, indices: np.ndarray, actions: Sequence[int], infos: dict[str, Any]) -> None:
        """Take `actions` for the agent, and fill each stack with the last frame. A game that ends starts again."""
        for action in actions:
            state = self._step_some(np.full(len(indices), action), indices)
            self.stacks[indices], self.lives[indices] = state["obs"], state["info:lives"]
            self.returns[indices] += state["reward"]
            if (over := state["done"]).any():
                self._report_episodes(indices[over], infos)
                self._start_life(indices[over], (0, *self._fire_actions), infos)
                if over.all():
                    return
                indices = indices[~over]
