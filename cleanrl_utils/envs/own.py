"""A game of the user's own, or any other of Gymnasium's."""

import json
import os
import sys
from typing import Any

import gymnasium as gym

from cleanrl_utils.envs import suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system.console import first_line


def make_game(env_id: str, env_kwargs: str = "{}") -> gym.Env:
    """`gym.make`, with actions from 0, and with pictures from `render` if the game has any.

    The module of an id such as `my_game:MyGame-v0` may also be in the current folder.
    """
    suite = suites.identify(env_id)[0]
    require(suite is suites.OTHER, f"--env-id {env_id} is a game of {suite.name}; use ppo_{suite.name.lower()}.py")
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
        hint = (
            ""
            if ":" in env_id or env_id in gym.registry
            else f"\nFor a game of your own, give its module: my_game:{env_id}"
        )
        raise UsageError(f"--env-id {env_id} cannot be made: {first_line(error)}{hint}") from None

    actions = env.action_space
    require(
        isinstance(actions, gym.spaces.Discrete),
        f"--env-id {env_id} has the actions {actions}; this script plays games with discrete actions, one at a time",
    )
    require(
        env.observation_space.is_np_flattenable,
        f"--env-id {env_id} has observations of no fixed size, {env.observation_space}; wrap them into a Box",
    )
    if actions.start:
        env = gym.wrappers.TransformAction(env, lambda action: action + actions.start, gym.spaces.Discrete(actions.n))
    env.metadata = env.metadata | {"video_fps": env.metadata.get("render_fps")}
    return env
