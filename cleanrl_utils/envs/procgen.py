"""Procgen, on EnvPool's build of its engine."""

import ctypes
import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.envs import PoolEnv
from cleanrl_utils.envs.ids import procgen_game
from cleanrl_utils.errors import UsageError, require

LEVEL_LIMIT = 2**31 - 1  # the engine holds the end of a level range in a signed 32-bit integer
HELD_OUT_LEVELS = 1_000_000
ENV_BYTES = 2_000_000  # memory per environment, roughly
# The keys that each action presses. What the six buttons do, if anything, depends on the game.
_MOVES = ("DOWNLEFT", "LEFT", "UPLEFT", "DOWN", "NOOP", "UP", "DOWNRIGHT", "RIGHT", "UPRIGHT")
ACTIONS = (*_MOVES, *(f"Button {letter}" for letter in "DAWSQE"))


@functools.cache
def load_qt() -> None:
    """EnvPool's Procgen links to a Qt 5 that it does not ship. Load the PyQt5-Qt5 wheel's, or else the system's."""
    if sys.platform != "linux":
        return
    for name in ("libQt5Core.so.5", "libQt5Gui.so.5"):
        in_wheel = (Path(folder, "PyQt5/Qt5/lib", name).absolute() for folder in sys.path)
        try:
            ctypes.CDLL(str(next(filter(Path.exists, in_wheel), name)), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise UsageError(
                f"Procgen cannot load a system library ({error}).\nInstall libgl1 and libglib2.0-0 (Debian, Ubuntu) "
                "or mesa-libGL and glib2 (Fedora, RHEL), and the PyQt5-Qt5 wheel."
            ) from None
    if "envpool.procgen" in sys.modules:  # EnvPool was imported first, and remembers that Qt was missing
        importlib.reload(sys.modules["envpool.procgen"])


def _task(game: str, mode: str) -> str:
    """EnvPool's name, as in StarpilotEasy-v0."""
    return f"{game.title()}{mode.title()}-v0"


def check(env_id: str, distribution_mode: str, num_levels: int, start_level: int) -> None:
    """Stop with an error on flags that the engine would crash on or silently ignore."""
    game = procgen_game(env_id)
    load_qt()
    import envpool

    all_modes = ("easy", "hard", "extreme", "memory", "exploration")
    modes = [mode for mode in all_modes if _task(game, mode) in envpool.list_all_envs()]
    require(
        distribution_mode in modes,
        f"--distribution-mode {distribution_mode} does not exist for {game}; it has {', '.join(modes)}",
    )
    require(
        0 <= start_level <= start_level + num_levels <= LEVEL_LIMIT,
        f"--num-levels and --start-level must be 0 or more, with a sum of at most {LEVEL_LIMIT}: level ids are 32-bit",
    )
    require(
        num_levels or not start_level,
        "--start-level has no effect with --num-levels 0 (all levels); give a number of levels too",
    )
    require(
        distribution_mode != "exploration" or not num_levels,
        "--distribution-mode exploration is one fixed level; leave out --num-levels and --start-level",
    )


def held_out(num_levels: int, start_level: int) -> tuple[int, int]:
    """`(num_levels, start_level)` of the held-out levels: those after the training levels, or else before them."""
    end = start_level + num_levels
    after, before = min(HELD_OUT_LEVELS, LEVEL_LIMIT - end), min(HELD_OUT_LEVELS, start_level)
    require(after or before, "--num-levels leaves no level to hold out; lower it, or use 0 for all levels")
    return (after, end) if after >= before else (before, start_level - before)


class ProcgenPool(PoolEnv):
    """Frames are (64, 64, 3) and rewards are raw. A timeout is terminal, since the engine gives no final frame."""

    def __init__(
        self, env_id: str, seeds: list[int], distribution_mode: str = "easy", num_levels: int = 0, start_level: int = 0
    ) -> None:
        check(env_id, distribution_mode, num_levels, start_level)
        task = _task(procgen_game(env_id), distribution_mode)
        super().__init__(task, seeds, (64, 64, 3), channel_first=False, num_levels=num_levels, start_level=start_level)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self._reset_all()
        return obs, {"level_seed": info["level_seed"]}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state = self._step_all(actions)
        obs, levels = state["obs"], state["info:level_seed"]
        infos = {"level_seed": levels}
        if len(ended := state["done"].nonzero()[0]):
            self._report_episodes(ended, infos)
            # EnvPool spends the step after an episode on the reset. Take that step now, in those environments alone.
            start = self._step_some(np.zeros(len(ended)), ended)
            obs[ended], levels[ended] = start["obs"], start["info:level_seed"]
        return obs, state["reward"], state["done"], np.zeros(self.num_envs, bool), infos
