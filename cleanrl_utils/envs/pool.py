"""What the EnvPool adapters share."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from cleanrl_utils import distributed
from cleanrl_utils.errors import UsageError
from cleanrl_utils.system import machine


@functools.cache
def load_qt() -> None:
    """EnvPool's Procgen links to a Qt 5 that it does not ship. Load the PyQt5-Qt5 wheel's, which needs no root."""
    if sys.platform != "linux":
        return
    spec = importlib.util.find_spec("PyQt5")
    roots = [Path(root, "Qt5", "lib") for root in (spec.submodule_search_locations or [] if spec else [])]
    for name in ("libQt5Core.so.5", "libQt5Gui.so.5"):
        try:
            ctypes.CDLL(next((str(root / name) for root in roots if (root / name).exists()), name), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise UsageError(
                f"Procgen cannot load a system library ({error}).\nInstall libgl1 and libglib2.0-0 (Debian, Ubuntu) "
                "or mesa-libGL and glib2 (Fedora, RHEL), and the PyQt5-Qt5 wheel."
            ) from None
    if "envpool.procgen" in sys.modules:  # EnvPool was imported first, and remembers that Qt was missing
        importlib.reload(sys.modules["envpool.procgen"])


def import_envpool() -> ModuleType:
    """Imported on first use, since it takes a second or two."""
    return importlib.import_module("envpool")


class PoolEnv(VectorEnv):
    """An EnvPool as a Gymnasium vector environment that resets in the same step.

    A step that ends episodes has their raw returns and lengths in `infos["episode"]`, masked by
    `infos["_episode"]`. EnvPool fixes its seeds when it is made, so `reset` takes none.
    """

    def __init__(self, task: str, seeds: list[int], shape: tuple[int, ...], **options: Any) -> None:
        self.num_envs = len(seeds)
        threads = max(1, min(self.num_envs, machine.cores() // distributed.local_size()))
        self.pool = import_envpool().make_gymnasium(
            task, num_envs=self.num_envs, num_threads=threads, seed=seeds, render_mode="rgb_array", **options
        )
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.render_mode = "rgb_array"
        self.num_actions = int(self.pool.action_space.n)
        self._valid_actions = frozenset(range(self.num_actions))
        self.single_action_space = gym.spaces.Discrete(self.num_actions)
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.returns = np.zeros(self.num_envs)
        self.lengths = np.zeros(self.num_envs, np.int64)
        self.started = False
        self._everyone = np.arange(self.num_envs, dtype=np.int32)
        self._keys = self.pool._state_keys

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Emulators cannot be copied, and a network that holds its `envs` has no need of that."""
        return self

    def _advance(self, actions: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Step the games `ids`. This goes beneath EnvPool's own `step`, whose conversions take longer than ours."""
        ids = ids.astype(np.int32, copy=False)
        self.pool._send([ids, ids, actions.astype(np.int32)])
        return dict(zip(self._keys, self.pool._recv(), strict=True))

    def _reset_pool(self) -> tuple[np.ndarray, dict[str, Any]]:
        self.started = True
        self.returns[:], self.lengths[:] = 0, 0
        return self.pool.reset()

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        """EnvPool accepts a bad action, or crashes the process."""
        if not self.started:
            raise gym.error.ResetNeeded("call reset before step")
        actions = np.asarray(actions)
        well_formed = actions.shape == (self.num_envs,) and actions.dtype.kind in "iu"
        if not well_formed or not self._valid_actions.issuperset(actions.tolist()):
            raise ValueError(f"expected {self.num_envs} whole numbers from 0 to {self.num_actions - 1}, got {actions}")
        return actions

    def _finish_episodes(self, ids: np.ndarray, infos: dict[str, Any]) -> None:
        for i in ids.tolist():
            if self.lengths[i]:  # a game that the agent never played is not an episode
                if "episode" not in infos:
                    infos["episode"] = {"r": np.zeros(self.num_envs), "l": np.zeros(self.num_envs, np.int64)}
                    infos["_episode"] = np.zeros(self.num_envs, bool)
                infos["episode"]["r"][i], infos["episode"]["l"][i] = self.returns[i], self.lengths[i]
                infos["_episode"][i] = True
                self.returns[i], self.lengths[i] = 0, 0

    def render(self) -> tuple[np.ndarray, ...]:
        """The first game's screen, in colour."""
        return (self.pool.render()[0],)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
