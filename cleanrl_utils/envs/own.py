"""The user's own environment, or any other that Gymnasium can make.

A script's environment is three layers: `make_game`, which checks all that the environment gives; the script's own
wrappers, which see the environment's spaces; and `Adapted`, which gives the script one form of each space.
"""

import json
import os
import sys
import warnings
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils.envs import ILLEGAL, actions, ids, observations, unwrap
from cleanrl_utils.errors import EnvironmentFailed, UsageError, require
from cleanrl_utils.system.console import first_line, say

_LEAVE_PLAY_ALONE = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.TimeLimit,
    gym.wrappers.RecordEpisodeStatistics,
)


def make_game(env_id: str, env_kwargs: str = "{}", render: bool = True, ignore: str = "") -> gym.Env:
    """`gym.make`, with discrete actions that start at 0, and without the comma-separated `Dict` keys in `ignore`.

    With `render`, it draws images if it can. The module of `my_env:MyEnv-v0` may also be in the current folder.
    """
    suite = ids.identify(env_id)[0]
    require(suite is ids.OTHER, f"--env-id {env_id} is in the {suite.name} suite; use {suite.scripts}")
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        options = dict(json.loads(env_kwargs))
    except (ValueError, TypeError):
        raise UsageError(f"""--env-kwargs takes a JSON object, such as '{{"size": 8}}', not {env_kwargs!r}""") from None
    env = _make(env_id, options)
    if render and "rgb_array" in env.metadata.get("render_modes", ()) and "render_mode" not in options:
        env.close()
        try:
            env = _make(env_id, options | {"render_mode": "rgb_array"})
        except UsageError:  # a subclass inherits the list of modes, though its constructor takes none
            env = _make(env_id, options)
            env.unwrapped.render_mode = "rgb_array"
    env = _Checked(env, env_id, ignore)
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete) and space.start:
        env = gym.wrappers.TransformAction(env, lambda action: action + space.start, gym.spaces.Discrete(space.n))
    env.metadata = env.metadata | {"video_fps": env.metadata.get("render_fps")}
    return env


def _make(env_id: str, options: dict[str, Any]) -> Any:
    if "envs.mujoco" in str(getattr(gym.registry.get(env_id), "entry_point", "")):
        _prepare_mujoco(env_id)
        if "render_mode" in options and "camera_id" not in options:  # the robot would leave the default camera's view
            options = {"camera_name": "track"} | options
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # published results are on the older versions
            return gym.make(env_id, **options)
    except (gym.error.Error, ImportError, TypeError) as error:
        raise UsageError(
            f"--env-id {env_id} cannot be made: {first_line(error)}\n"
            "The id of your own environment starts with its module, as in my_env:MyEnv-v0."
        ) from None
    except Exception as error:
        error.add_note(f"If {env_id} can be open only once at a time, pass --num-envs 1, and no --eval-every.")
        raise


def _prepare_mujoco(env_id: str) -> None:
    """MuJoCo would append its warnings to a file in the current folder, and warns of Gymnasium's own models."""
    try:
        import mujoco
    except ImportError:
        raise UsageError(f"--env-id {env_id} needs MuJoCo; in the clone, run: pip install '.[mujoco]'") from None
    mujoco.set_mju_user_warning(lambda text: None if "is deprecated" in text else say(f"warning: MuJoCo: {text}"))
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")  # after the import, which would fail where there is no EGL


class _Checked(gym.ObservationWrapper):
    """Copies what the environment gives, which may reuse its arrays and dicts, and stops at what breaks its spaces."""

    def __init__(self, env: gym.Env, env_id: str, ignore: str) -> None:
        super().__init__(env)
        self.given_id, self._space = env_id, env.observation_space
        if ignored := set(filter(None, map(str.strip, ignore.split(",")))):
            members = dict(self._space) if isinstance(self._space, gym.spaces.Dict) else {}
            keys = ", ".join(members) or "none"
            require(ignored < members.keys(), f"--ignore-obs must name some keys of {env_id}, which has: {keys}")
            self._space = gym.spaces.Dict([(key, one) for key, one in members.items() if key not in ignored])
            self.observation_space = self._space

    def observation(self, observation: Any) -> Any:
        try:
            return observations.checked(self._space, observation)
        except (ValueError, TypeError) as error:
            raise EnvironmentFailed(f"the environment {self.given_id} gave an observation with {error}") from None

    def render(self) -> Any:
        try:
            return self.env.render()
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            if "mujoco" in type(self.unwrapped).__module__:
                cause += "; MuJoCo needs a display, or EGL: on Debian and Ubuntu, install libegl1 and libgl1-mesa-dri"
            raise EnvironmentFailed(f"the environment {self.given_id} cannot render ({cause})") from error

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) is not float:
            try:
                reward = float(np.asarray(reward).item())
            except (ValueError, TypeError):
                raise EnvironmentFailed(
                    f"the environment {self.given_id} gave the reward {reward!r:.60}, which is not one number"
                ) from None
        info = dict(info)
        if "episode" in info:  # which is the name of RecordEpisodeStatistics' report
            info["env_episode"] = info.pop("episode")
        return self.observation(obs), reward, bool(terminated), bool(truncated), info


class SyncVectorEnv(gym.vector.SyncVectorEnv):
    """Gymnasium's, for `Adapted` environments that reset in the same step. That lets `step` take half the time."""

    def __init__(self, thunks: Sequence[Callable[[], gym.Env]]) -> None:
        super().__init__(thunks, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

    def step(self, actions: Any) -> Any:
        infos: dict[str, Any] = {}
        results = []
        for index, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            obs, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                self._add_info(infos, {"final_obs": obs, "final_info": info}, index)
                obs, info = env.reset()
            if info:
                self._add_info(infos, info, index)
            results.append((obs, reward, terminated, truncated))
        return *map(np.array, zip(*results, strict=True)), infos


class Adapted(gym.Wrapper):
    """The outermost wrapper. Observations become one array, and actions the form of `Choices` or `Controls`.

    `info` holds "episode", "is_success" and the illegal actions, and the rest under "info", where a vector
    environment does not try to merge it. With `masks` it asks the environment which actions are legal.
    """

    def __init__(self, env: Any, continuous: bool = False, masks: bool = False) -> None:
        super().__init__(env)
        self._id = next((layer.given_id for layer in unwrap(env) if isinstance(layer, _Checked)), str(env))
        self._actions: Any = self._form_of_actions(actions.Controls if continuous else actions.Choices)
        self._require_fixed_size()
        self._flat = None if observations.is_image(env.observation_space) else observations.Flat(env.observation_space)
        self.observation_space, self.action_space = self._flat or env.observation_space, self._actions.space
        self._masks, self._has_mask_method = masks, env.has_wrapper_attr("action_masks")

    def _form_of_actions(self, form: Any) -> Any:
        space = self.env.action_space
        if form.takes(space):
            return form(space)
        self.close()
        advice = [f"use {other.scripts}" for other in (actions.Choices, actions.Controls) if other.takes(space)]
        advice.append("in make_env, wrap them into discrete actions or a Box of floats")
        raise UsageError(f"--env-id {self._id} has the actions {' '.join(str(space).split())}; {advice[0]}")

    def _require_fixed_size(self) -> None:
        space = self.env.observation_space
        for key, member in space.items() if isinstance(space, gym.spaces.Dict) else [(None, space)]:
            try:
                gym.spaces.flatdim(member)
            except (ValueError, NotImplementedError):
                self.close()
                what = f"the observation {key!r}" if key else "observations"
                advice = f"ppo.py leaves it out with --ignore-obs {key}" if key else "wrap them into a Box in make_env"
                raise UsageError(
                    f"--env-id {self._id} has {what} in a {type(member).__name__} space, of no fixed size; {advice}"
                ) from None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._packed(obs), self._info(obs, info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(self._actions.to_original(action))
        if terminated or truncated:
            kept = {"episode": info["episode"]} if "episode" in info else {}
            if info.get("is_success") is not None:
                kept["is_success"] = bool(info["is_success"])
            return self._packed(obs), reward, terminated, truncated, kept | {"info": UserDict(info)}
        return self._packed(obs), reward, False, False, self._info(obs, info)

    def _packed(self, obs: Any) -> np.ndarray:
        return self._flat.pack(obs) if self._flat else np.array(obs, self.observation_space.dtype)

    def _info(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {"info": UserDict(info)} if info else {}
        if self._masks:
            mask = self.env.get_wrapper_attr("action_masks") if self._has_mask_method else info.get("action_mask")
            mask = mask() if callable(mask) else mask
            if (illegal := self._illegal(obs, mask)) is not None:
                kept[ILLEGAL] = illegal
        return kept

    def _illegal(self, obs: Any, mask: Any) -> np.ndarray | None:
        if mask is None and self._masks and isinstance(obs, dict):
            mask = obs.get("action_mask")
        try:
            return None if mask is None else self._actions.illegal(mask)
        except ValueError as error:
            raise EnvironmentFailed(f"the environment {self._id} gave {' '.join(str(error).split())}") from None

    # For `agent.action`, whose caller has the environment without any of these wrappers.

    def from_bare(self, obs: Any, mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """What the script would see of that observation, and which actions are legal, if that is known."""
        require(mask is None or isinstance(self._actions, actions.Choices), "action_mask needs discrete actions")
        for layer in reversed(self._wrappers()):
            if isinstance(layer, gym.ObservationWrapper):
                obs = layer.observation(obs)
        illegal = self._illegal(obs, mask)
        return self._packed(obs), None if illegal is None else ~illegal

    def to_bare(self, action: Any) -> Any:
        action = self._actions.to_original(action)
        for layer in self._wrappers():
            if isinstance(layer, gym.ActionWrapper):
                action = layer.action(action)
        return action

    def _wrappers(self) -> list[Any]:
        """From the outside in, down to the environment as `gym.make` gives it."""
        layers = []
        for layer in unwrap(self.env)[:-1]:
            require(
                isinstance(layer, (gym.ObservationWrapper, gym.ActionWrapper, *_LEAVE_PLAY_ALONE)),
                f"the script's {type(layer).__name__} cannot be applied to a single observation; "
                "use agent.make_envs and agent.act",
            )
            layers.append(layer)
            if isinstance(layer, _Checked):
                break
        return layers
