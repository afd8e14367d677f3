"""Atari: game ids, and two back ends that play the same game in the same way."""

import functools
import inspect
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np

from cleanrl_utils import checks
from cleanrl_utils.envs import recorded
from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.envs.pool import PoolEnv, import_envpool
from cleanrl_utils.storage import script_code

NOOP_MAX = 30
FRAME_SKIP = 4
MAX_FRAMES = 108_000
MAX_STEPS = (MAX_FRAMES - NOOP_MAX) // FRAME_SKIP  # whole steps, so that a cut game has a true last frame
ENV_BYTES = 5_000_000  # memory per emulator, roughly
_LARGEST_PENALTY = -50_000  # no game takes so much at once
_IMITATED = "fa45d386"  # the digest of `make_env`'s thunk, which the tests hold against `AtariPool` step by step

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class Protocol(NamedTuple):
    """The rules in which papers differ, beside the sticky actions that an id fixes. docs/atari.md explains them."""

    episodic_life: bool = True
    clip_rewards: bool = True
    fire_reset: bool = True
    noop_max: int = NOOP_MAX
    full_action_space: bool = False
    max_episode_frames: int = MAX_FRAMES
    grey_first: bool = False  # what a model knows if it does not say; the scripts' own default is True

    @classmethod
    def of(cls, flags: dict[str, Any]) -> "Protocol":
        return cls(**{name: flags[name] for name in cls._fields if name in flags})

    @property
    def rules(self) -> dict[str, Any]:
        """Those that make scores comparable."""
        return {name: value for name, value in self._asdict().items() if name != "grey_first"}

    @property
    def noops(self) -> int:
        """The most idle frames that open a game. EnvPool always plays one, so both back ends do."""
        return max(1, self.noop_max)

    @property
    def max_steps(self) -> int:
        """The whole steps that fit in `max_episode_frames`, beside the no-ops."""
        return (self.max_episode_frames - max(NOOP_MAX, self.noop_max)) // FRAME_SKIP

    def check(self) -> None:
        checks.between(self, 0, 1000, "noop_max")
        # A life can open with three steps that are not the agent's, and EnvPool counts frames in 32 bits.
        checks.between(self, max(NOOP_MAX, self.noop_max) + 4 * FRAME_SKIP, 10**9, "max_episode_frames")


STANDARD = Protocol()


def make_game(
    env_id: str, full_action_space: bool = False, max_frames: int = MAX_FRAMES, grey: bool = False
) -> gym.Env:
    """The bare emulator: one frame a step, with sticky actions if the id has them.

    `grey` gives the emulator's own grey frames, from which EnvPool starts too. Videos stay in colour.
    """
    game = atari_game(env_id)
    options: dict[str, Any] = {"repeat_action_probability": game.sticky_actions, "full_action_space": full_action_space}
    options |= {"obs_type": "grayscale" if grey else "rgb", "max_num_frames_per_episode": max_frames}
    env = gym.make(f"ALE/{game.name}-v5", frameskip=1, render_mode="rgb_array", **options)
    return gym.wrappers.TransformReward(env, _unwrapped_score)


def _unwrapped_score(reward: Any) -> Any:
    """Where a game's counter wraps, as UpNDown's does at a million, the emulator takes all those points away."""
    return reward + 10 ** math.ceil(math.log10(-reward)) if reward < _LARGEST_PENALTY else reward


def has_noop(env: gym.Env) -> bool:
    """Whether a game can start with no-ops. Backgammon and a few others have no such action."""
    emulator: Any = env.unwrapped
    return emulator.get_action_meanings()[0] == "NOOP"


def has_fire(env: gym.Env) -> bool:
    """Whether a life can start with FIRE and the action after it."""
    emulator: Any = env.unwrapped
    return "FIRE" in emulator.get_action_meanings()[1:-1]


@functools.cache
def _inspect(name: str, full_action_space: bool = False) -> tuple[bool, int, bool]:
    """Whether the game has FIRE, its number of actions, and whether it has no-ops and the usual screen."""
    with make_game(name, full_action_space) as env:
        actions: Any = env.action_space
        found = has_fire(env), int(actions.n), has_noop(env) and env.observation_space.shape == (210, 160, 3)
    return found


def envpool_plays(env_id: str, full_action_space: bool = False) -> bool:
    """EnvPool crops screens taller than 210 lines, and lacks a few games or gives them other actions."""
    name = atari_game(env_id).name
    _, actions, is_usual = _inspect(name, full_action_space)
    envpool = import_envpool()
    if not is_usual or f"{name}-v5" not in envpool.list_all_envs():
        return False
    return envpool.make_spec(f"{name}-v5", full_action_space=full_action_space).gymnasium_action_space.n == actions


def vectorize(
    thunks: Sequence[Callable[[], gym.Env]],
    env_id: str,
    seeds: list[int],
    backend: str,
    video_name: str | None = None,
    protocol: Protocol = STANDARD,
) -> gym.vector.VectorEnv:
    """The games that `thunks` make. EnvPool stands in for those of an unedited `make_env`, and for no others."""
    if backend == "envpool":
        if not envpool_plays(env_id, protocol.full_action_space):
            print(f"EnvPool crops or lacks {env_id}, so it runs on the gymnasium back end.")
        elif not protocol.grey_first:
            print("EnvPool makes frames grey first, so with --no-grey-first the games run on the gymnasium back end.")
        elif not all(_is_imitated(thunk, env_id, protocol) for thunk in thunks):
            print(
                "EnvPool cannot follow make_env once it is edited, so the games run on the slower gymnasium back end."
            )
        else:
            return recorded(AtariPool(env_id, seeds, protocol.noops, protocol.max_steps, protocol), video_name)
    return gym.vector.SyncVectorEnv(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def _is_imitated(thunk: Callable[[], gym.Env], env_id: str, protocol: Protocol = STANDARD) -> bool:
    """No trial would do: an edit may touch one game of many, or act only late in a game."""
    try:
        source, given = textwrap.dedent(inspect.getsource(thunk)), inspect.getclosurevars(thunk).nonlocals
    except (OSError, TypeError):
        return False
    is_same_game = (given.get("env_id"), given.get("protocol", STANDARD)) == (env_id, protocol)
    return is_same_game and script_code.digest(source.encode()) == _IMITATED


class ReportGames(gym.Wrapper):
    """The outermost wrapper: puts each whole game in `info["episode"]`.

    The score "r" comes from a `RecordEpisodeStatistics` beneath the life and reward wrappers. The length "l"
    counts the agent's steps, not those that the wrappers take for it. A game that ends during one of those is
    reported by `reset`. The first `reset` uses `seed` unless it is given another.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.first_seed: int | None = seed
        self.scores = env.get_wrapper_attr("return_queue")
        self.steps = 0

    def _report(self, info: dict[str, Any]) -> dict[str, Any]:
        info.pop("episode", None)
        if self.scores and self.steps:
            info["episode"] = {"r": float(self.scores[0]), "l": self.steps}
            self.steps = 0
        self.scores.clear()
        return info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        return obs, reward, terminated, truncated, self._report(info)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        seed, self.first_seed = self.first_seed if seed is None else seed, None
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self._report(info)


class AtariPool(PoolEnv):
    """The standard preprocessing, on EnvPool's threads.

    EnvPool skips, resizes and greys the frames. Lives, FIRE and stacking are done here, because its own
    versions differ from the wrappers that published scores use. `noop_max` and `max_steps` stand in for the protocol's.
    """

    def __init__(
        self,
        env_id: str,
        seeds: list[int],
        noop_max: int = NOOP_MAX,
        max_steps: int = MAX_STEPS,
        protocol: Protocol = STANDARD,
    ) -> None:
        if noop_max < 1 or max_steps < 4:
            raise ValueError("EnvPool needs noop_max of 1 or more, and a life needs max_steps of 4 or more")
        game = atari_game(env_id)
        super().__init__(
            f"{game.name}-v5",
            seeds,
            (4, 84, 84),
            stack_num=1,
            frame_skip=FRAME_SKIP,
            noop_max=noop_max,
            use_fire_reset=False,
            max_episode_steps=max_steps,
            repeat_action_probability=game.sticky_actions,
            full_action_space=protocol.full_action_space,
        )
        self._protocol = protocol
        self.fire_actions = (1, 2) if protocol.fire_reset and _inspect(game.name, protocol.full_action_space)[0] else ()
        self.stacks = np.zeros((self.num_envs, 4, 84, 84), np.uint8)
        self.lives = np.zeros(self.num_envs, np.int32)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._reset_pool()
        self.stacks, self.lives[:] = np.repeat(frames, 4, axis=1), info["lives"]
        self._begin_life(np.arange(self.num_envs), self.fire_actions, {})
        return self.stacks, {"lives": self.lives.copy()}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        state = self._advance(self._checked(actions), self._everyone)
        rewards, lives, game_over = state["reward"], state["info:lives"], state["info:terminated"].astype(bool)
        self.stacks = np.concatenate([self.stacks[:, 1:], state["obs"]], axis=1)
        self.returns += rewards
        self.lengths += 1
        lost_life = (lives > 0) & (lives < self.lives)  # some games play on with 0 lives
        self.lives[:] = lives
        terminations = game_over | lost_life if self._protocol.episodic_life else game_over
        truncations = state["trunc"] & ~game_over

        infos: dict[str, Any] = {}
        done = terminations | truncations
        if len(ids := done.nonzero()[0]):
            infos = {"final_obs": self.stacks.copy(), "_final_obs": done}
            self._finish_episodes(state["done"].nonzero()[0], infos)
            # EnvPool takes this no-op as the reset of a finished game, and plays it in one that goes on.
            self._begin_life(ids, (0, *self.fire_actions), infos)
        infos["lives"] = self.lives.copy()
        return (
            self.stacks,
            np.sign(rewards) if self._protocol.clip_rewards else rewards,
            terminations,
            truncations,
            infos,
        )

    def _advance(self, actions: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
        state = super()._advance(actions, ids)
        if min(rewards := state["reward"].tolist()) < _LARGEST_PENALTY:
            state["reward"][:] = list(map(_unwrapped_score, rewards))
        return state

    def _begin_life(self, ids: np.ndarray, actions: tuple[int, ...], infos: dict[str, Any]) -> None:
        for action in actions:
            state = self._advance(np.full(len(ids), action), ids)
            self.stacks[ids], self.lives[ids] = state["obs"], state["info:lives"]
            self.returns[ids] += state["reward"]
            if (over := state["done"]).any():
                self._finish_episodes(ids[over], infos)
                self._begin_life(ids[over], (0, *self.fire_actions), infos)
                ids = ids[~over]
                if not len(ids):
                    return
