"""Atari: game ids, and two back ends that play the same game in the same way."""

import functools
from typing import Any, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np

from cleanrl_utils.envs.ids import atari_game
from cleanrl_utils.envs.pool import PoolEnv, import_envpool

NOOP_MAX = 30
FRAME_SKIP = 4
MAX_FRAMES = 108_000
MAX_STEPS = (MAX_FRAMES - NOOP_MAX) // FRAME_SKIP  # whole steps, so that a cut game has a true last frame
ENV_BYTES = 5_000_000  # memory per emulator, roughly

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_game(env_id: str) -> gym.Env:
    """The bare emulator: one frame a step, with sticky actions if the id has them."""
    game = atari_game(env_id)
    return gym.make(
        f"ALE/{game.name}-v5", frameskip=1, repeat_action_probability=game.sticky_actions, render_mode="rgb_array"
    )


def has_fire(env: gym.Env) -> bool:
    emulator: Any = env.unwrapped
    return "FIRE" in emulator.get_action_meanings()


@functools.cache
def _inspect(name: str) -> tuple[bool, int, tuple[int, ...] | None]:
    with make_game(name) as env:
        actions: Any = env.action_space
        found = has_fire(env), int(actions.n), env.observation_space.shape
    return found


def envpool_plays(env_id: str) -> bool:
    """EnvPool crops screens taller than 210 lines, and lacks a few games or gives them other actions."""
    name = atari_game(env_id).name
    _, actions, screen = _inspect(name)
    envpool = import_envpool()
    if screen != (210, 160, 3) or f"{name}-v5" not in envpool.list_all_envs():
        return False
    return envpool.make_spec(f"{name}-v5").gymnasium_action_space.n == actions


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
    """The preprocessing of `dqn_atari.make_env`, on EnvPool's threads.

    EnvPool skips, resizes and greys the frames. Lives, FIRE and stacking are done here, because its own
    versions differ from the wrappers that published scores use.
    """

    def __init__(self, env_id: str, seeds: list[int], noop_max: int = NOOP_MAX, max_steps: int = MAX_STEPS) -> None:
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
        )
        self.fire_actions = (1, 2) if _inspect(game.name)[0] else ()
        self.stacks = np.zeros((self.num_envs, 4, 84, 84), np.uint8)
        self.lives = np.zeros(self.num_envs, np.int32)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        frames, info = self._reset_pool()
        self.stacks, self.lives[:] = np.repeat(frames, 4, axis=1), info["lives"]
        self._begin_life(np.arange(self.num_envs), self.fire_actions, {})
        return self.stacks, {"lives": self.lives.copy()}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        frames, rewards, ended, cut, info = self.pool.step(self._checked(actions))
        self.stacks = np.concatenate([self.stacks[:, 1:], frames], axis=1)
        self.returns += rewards
        self.lengths += 1
        game_over = info["terminated"].astype(bool)
        lost_life = (info["lives"] > 0) & (info["lives"] < self.lives)  # some games play on with 0 lives
        self.lives[:] = info["lives"]
        terminations, truncations = game_over | lost_life, cut & ~game_over

        infos: dict[str, Any] = {}
        done = terminations | truncations
        if done.any():
            infos = {"final_obs": self.stacks.copy(), "_final_obs": done}
            self._finish_episodes(np.flatnonzero(ended | cut), infos)
            # EnvPool takes this no-op as the reset of a finished game, and plays it in one that goes on.
            self._begin_life(np.flatnonzero(done), (0, *self.fire_actions), infos)
        infos["lives"] = self.lives.copy()
        return self.stacks, np.sign(rewards), terminations, truncations, infos

    def _begin_life(self, ids: np.ndarray, actions: tuple[int, ...], infos: dict[str, Any]) -> None:
        for action in actions:
            frames, rewards, ended, cut, info = self.pool.step(np.full(len(ids), action), ids)
            self.stacks[ids], self.lives[ids] = frames, info["lives"]
            self.returns[ids] += rewards
            over = ended | cut
            if over.any():
                self._finish_episodes(ids[over], infos)
                self._begin_life(ids[over], (0, *self.fire_actions), infos)
                ids = ids[~over]
                if not len(ids):
                    return
