"""What all environments share.

Scripts work with Gymnasium vector environments that follow two conventions:

- They reset in the same step: where an episode ends, `step` returns the first observation of the next one.
- They report the raw return and the length of each finished episode in `infos["episode"]`.

`ids` says what an `--env-id` means. `atari`, `procgen` and `own` each make one kind of environment, and `own` adapts
spaces with `observations` and `actions`.
"""

from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from cleanrl_utils.errors import require
from cleanrl_utils.system import machine

ILLEGAL = "illegal_actions"  # a key of `infos`; a vector environment fills in zeros for a member that gives none


def episode_reports(infos: dict[str, Any]) -> list[tuple[int, float, int]]:
    """The environment index, return and length of each episode that a vector step finished."""
    return [
        (index, float(source["episode"]["r"][index]), int(source["episode"]["l"][index]))
        for source in (infos.get("final_info", {}), infos)
        if "episode" in source
        for index in source["_episode"].nonzero()[0].tolist()
    ]


def finished_episodes(infos: dict[str, Any]) -> list[tuple[float, int]]:
    """The return and length of each episode that a vector step finished."""
    return [report[1:] for report in episode_reports(infos)]


def successes(infos: dict[str, Any]) -> list[bool | None]:
    """`is_success` in the last `info` of each episode that a vector step finished; None where it has none."""
    last = infos.get("final_info", {})
    has_it = last.get("_is_success")
    return [
        None if has_it is None or not has_it[i] else bool(last["is_success"][i]) for i, *_ in episode_reports(infos)
    ]


def action_masks(infos: dict[str, Any]) -> np.ndarray | None:
    """Which actions are legal for each environment's next step, or None if no environment says."""
    return ~infos[ILLEGAL] if ILLEGAL in infos else None


def require_frames(envs: Any) -> None:
    require(envs.render_mode, 'this environment has no images to record or show; add "rgb_array" to its render_modes')


def recorded(envs: Any, video_name: str | None) -> Any:
    """Record an environment, or the first of a vector environment, to `videos/{video_name}/`, if there is a name."""
    if not video_name:
        return envs
    from cleanrl_utils import video

    require_frames(envs)
    return (video.RecordFirstEnv if hasattr(envs, "num_envs") else video.RecordVideo)(envs, video_name)


def seeded(envs: Any, seeds: list[int]) -> Any:
    """Seed the action spaces of a vector environment, and make `seeds` the default of its first `reset`."""
    plain_reset, default = envs.reset, {"seed": seeds}

    def reset(*, seed: Any = None, **options: Any) -> Any:
        first = default.pop("seed", None)
        return plain_reset(seed=first if seed is None else seed, **options)

    envs.reset = reset
    envs.action_space.seed(seeds[0])
    envs.single_action_space.seed(seeds[0])
    return envs


def unwrap(env: Any) -> list[Any]:
    """An environment and all that it wraps, from the outside in, including the members of a vector environment."""
    inner = [env.env] if env is not env.unwrapped and "env" in vars(env) else vars(env).get("envs", [])
    return [env, *(layer for each in inner for layer in unwrap(each))]


class PoolEnv(gym.vector.VectorEnv):
    """The base of `AtariPool` and `ProcgenPool`, which adapt EnvPool to the conventions above.

    EnvPool takes its seeds when it is made, so `reset` ignores them.
    """

    render_mode = "rgb_array"

    def __init__(self, task: str, seeds: list[int], shape: tuple[int, ...], **options: Any) -> None:
        import envpool  # these two take seconds to import, and reports need neither

        from cleanrl_utils import distributed

        self.num_envs = len(seeds)
        threads = max(1, min(self.num_envs, machine.cores() // distributed.local_size()))
        self.pool: Any = envpool.make_gymnasium(
            task, num_envs=self.num_envs, num_threads=threads, seed=seeds, render_mode="rgb_array", **options
        )
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_action_space = self.pool.action_space
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._keys = self.pool._state_keys  # noqa: SLF001

    def __deepcopy__(self, memo: object) -> Self:
        """Emulators cannot be copied, so the copy of a network that holds its `envs` shares them."""
        return self

    def _reset_all(self) -> tuple[np.ndarray, dict[str, Any]]:
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)  # of the current episodes
        return self.pool.reset()

    def _step_all(self, actions: Any) -> dict[str, Any]:
        """The agent's step. EnvPool would accept a bad action, or crash the process."""
        actions = np.asarray(actions)
        if actions not in self.action_space:
            raise ValueError(f"expected actions in {self.action_space}, got {actions}")
        state = self._step_some(actions, np.arange(self.num_envs))
        self.returns += state["reward"]
        self.lengths += 1
        return state

    def _step_some(self, actions: np.ndarray, indices: np.ndarray) -> dict[str, Any]:
        """Step the environments at `indices`, and return EnvPool's arrays by name.

        EnvPool's public `step` is these two calls plus slow conversions. Its version is pinned.
        """
        indices = indices.astype(np.int32)
        self.pool._send([indices, indices, actions.astype(np.int32)])  # noqa: SLF001
        return dict(zip(self._keys, self.pool._recv(), strict=True))  # noqa: SLF001

    def _report_episodes(self, indices: np.ndarray, infos: dict[str, Any]) -> None:
        for index in indices:
            if self.lengths[index]:  # an episode can end before the agent's first step
                self._add_info(infos, {"episode": {"r": self.returns[index], "l": self.lengths[index]}}, index)
                self.returns[index] = self.lengths[index] = 0

    def render(self) -> tuple[np.ndarray]:
        """The first environment's screen, in colour."""
        return (self.pool.render()[0],)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
