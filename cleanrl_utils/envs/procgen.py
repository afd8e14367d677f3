"""Procgen: modes, level ranges, and EnvPool's build of the engine."""

from typing import Any

import numpy as np

from cleanrl_utils.envs.ids import PROCGEN_MODES, procgen_game
from cleanrl_utils.envs.pool import PoolEnv, load_qt
from cleanrl_utils.errors import require

LEVEL_LIMIT = 2**31 - 1  # the engine holds the end of a level range in a signed 32-bit integer
HELD_OUT_LEVELS = 1_000_000
ENV_BYTES = 2_000_000  # memory per game, roughly
# The keys of each action. What the six letters do, if anything, depends on the game.
_MOVES = ("DOWNLEFT", "LEFT", "UPLEFT", "DOWN", "NOOP", "UP", "DOWNRIGHT", "RIGHT", "UPRIGHT")
ACTIONS = (*_MOVES, *(f"Button {letter}" for letter in "DAWSQE"))


def check(env_id: str, distribution_mode: str, num_levels: int, start_level: int) -> None:
    """Refuse what the engine would crash on or silently ignore."""
    game = procgen_game(env_id)
    modes = ("easy", "hard", *PROCGEN_MODES[game])
    require(
        distribution_mode in modes,
        f"--distribution-mode {distribution_mode} does not exist for {game}; it has {', '.join(modes)}",
    )
    require(num_levels >= 0, f"--num-levels must be 0 (all levels) or more, not {num_levels}")
    require(start_level >= 0, f"--start-level must be 0 or more, not {start_level}")
    require(
        start_level + num_levels <= LEVEL_LIMIT,
        f"--start-level plus --num-levels is {start_level + num_levels}; level ids are 32-bit, so keep it "
        f"to {LEVEL_LIMIT} at most",
    )
    require(
        num_levels or not start_level,
        "--start-level has no effect with --num-levels 0 (all levels); give a number of levels too",
    )
    require(
        distribution_mode != "exploration" or not num_levels,
        "--distribution-mode exploration is one fixed level; leave out --num-levels and --start-level",
    )
    load_qt()


def held_out(num_levels: int, start_level: int) -> tuple[int, int]:
    """`(num_levels, start_level)` of a range with no id in the training range: after it, or else before it."""
    end = start_level + num_levels
    after, before = min(HELD_OUT_LEVELS, LEVEL_LIMIT - end), min(HELD_OUT_LEVELS, start_level)
    require(after or before, "--num-levels leaves no level to hold out; lower it, or use 0 for all levels")
    return (after, end) if after >= before else (before, start_level - before)


class ProcgenPool(PoolEnv):
    """Frames are (64, 64, 3) and rewards are raw. A timeout is terminal, as the engine gives no last frame."""

    def __init__(
        self, env_id: str, seeds: list[int], distribution_mode: str = "easy", num_levels: int = 0, start_level: int = 0
    ) -> None:
        check(env_id, distribution_mode, num_levels, start_level)
        task = f"{procgen_game(env_id).title()}{distribution_mode.title()}-v0"
        levels = {"num_levels": num_levels, "start_level": start_level} if num_levels else {}
        super().__init__(task, seeds, (64, 64, 3), channel_first=False, **levels)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self._reset_pool()
        return obs, {"level_seed": info["level_seed"]}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        state = self._advance(self._checked(actions), self._everyone)
        obs, rewards, done = state["obs"], state["reward"], state["done"]
        self.returns += rewards
        self.lengths += 1
        infos = {"level_seed": state["info:level_seed"]}
        if len(ids := done.nonzero()[0]):
            self._finish_episodes(ids, infos)
            # EnvPool spends a finished game's next step on resetting it. Take that step now, for those alone.
            state = self._advance(np.zeros(len(ids)), ids)
            obs[ids], infos["level_seed"][ids] = state["obs"], state["info:level_seed"]
        return obs, rewards, done, np.zeros(self.num_envs, bool), infos
