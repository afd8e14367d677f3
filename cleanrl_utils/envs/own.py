"""The user's own environment, or any other that Gymnasium can make."""

import json
import os
import sys
from typing import Any

import gymnasium as gym

from cleanrl_utils.envs import ids
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system.console import first_line


def make_game(env_id: str, env_kwargs: str = "{}") -> gym.Env:
    """`gym.make`, with actions that start at 0, and rendering to images if the environment can.

    The module of an id such as `my_game:MyGame-v0` may also be in the current folder.
    """
    suite = ids.identify(env_id)[0]
    require(suite is ids.OTHER, f"--env-id {env_id} is in the {suite.name} suite; use {suite.scripts}")
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        options = dict(json.loads(env_kwargs))
    except (ValueError, TypeError):
        raise UsageError(f"""--env-kwargs takes a JSON object, such as '{{"size": 8}}', not {env_kwargs!r}""") from None
    try:
        env: Any = gym.make(env_id, **options)
        if "rgb_array" in env.metadata.get("render_modes", ()) and "render_mode" not in options:
            env.close()
            env = gym.make(env_id, **options, render_mode="rgb_array")
    except (gym.error.Error, ImportError, TypeError) as error:
        raise UsageError(
            f"--env-id {env_id} cannot be made: {first_line(error)}\n"
            "The id of your own environment starts with its module, as in my_game:MyGame-v0."
        ) from None

    actions = env.action_space
    require(
        isinstance(actions, gym.spaces.Discrete),
        f"--env-id {env_id} has the actions {actions}; this script needs discrete actions, one at a time",
    )
    require(
        env.observation_space.is_np_flattenable,
        f"--env-id {env_id} has observations of no fixed size; wrap them into a Box",
    )
    if actions.start:
        env = gym.wrappers.TransformAction(env, lambda action: action + actions.start, gym.spaces.Discrete(actions.n))
    env.metadata = env.metadata | {"video_fps": env.metadata.get("render_fps")}
    return env
