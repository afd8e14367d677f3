"""`--inspect`: follows an evaluation's first game, and reads what the network made of each frame."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import video
from cleanrl_utils.enjoy._slide import TRACE_STEPS, Moment, Slide
from cleanrl_utils.envs import procgen
from cleanrl_utils.errors import require
from cleanrl_utils.run._parts import layers


class Inspector:
    """A policy gives actions only, so this listens to the network beneath it, and tells the outputs by their form."""

    def __init__(self, network: nn.Module, video_name: str, title: str, subtitle: str, is_greedy: bool) -> None:
        self.recorder = video.Recorder(video.folder_of(video_name), enlarge=False)
        self._slide, self._is_greedy = Slide(title, subtitle), is_greedy
        self._outputs: list[Any] = []
        self._image: Tensor | None = None  # what the first convolution was given
        convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
        self._hooks = [network.register_forward_hook(self._listen)]
        self._hooks += [module.register_forward_pre_hook(self._look) for module in convolutions[:1]]
        self._trace: deque[tuple[float, float]] = deque(maxlen=TRACE_STEPS)
        self._steps, self._score = 0, 0.0

    def _listen(self, _network: nn.Module, _inputs: Any, outputs: Any) -> None:
        self._outputs = torch.utils._pytree.tree_leaves(outputs)

    def _look(self, _layer: nn.Module, inputs: Any) -> None:
        self._image = inputs[0][0].float()

    def __call__(self, envs: Any, obs: np.ndarray, actions: np.ndarray, reward: float) -> None:
        """The game is row 0 of `obs` and `actions`. `reward` is what its previous step earned."""
        names = _action_names(envs)
        rows = [x[0].float().cpu().numpy() for x in self._outputs if _has_rows(x, len(obs))]
        self._outputs = []
        per_action = next((row for row in rows if row.shape == (len(names),)), None)
        require(per_action is not None, "--inspect needs a network whose forward gives a number for each action")
        assert per_action is not None
        value = next((row.item() for row in rows if row.size == 1), None)
        chances = next((x for x in (np.exp(per_action.clip(max=1)), per_action) if _is_distribution(x)), None)
        is_value = self._is_greedy and value is None
        if is_value:
            heading, trace_heading, value = "Value of each action", "Value of the best action", per_action.max()
        else:
            heading = "Output for each action" if chances is None else "Probability of each action"
            trace_heading = "Value of the state"

        self._score += reward
        self._trace.append((np.nan if value is None else float(value), reward))
        is_chance = chances is not None and not is_value
        numbers = chances if chances is not None and is_chance else per_action
        tiles = _tiles(obs[0], None if self._image is None else self._image.cpu().numpy())
        moment = Moment(
            envs.render()[0], obs[0], tiles, names, numbers, is_chance, int(actions[0]), heading, trace_heading
        )
        self.recorder.add(self._slide.draw(moment, np.array(self._trace), self._steps, self._score))
        self._steps += 1

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.recorder.close()


def _tiles(obs: np.ndarray, image: np.ndarray | None) -> dict[str, np.ndarray]:
    """The observation; or, where the network first does more to it than scaling, what its convolutions see."""
    is_channels_last = obs.ndim == 3 and obs.shape[2] < obs.shape[0]
    planes = np.moveaxis(obs, 2, 0) if is_channels_last else obs.reshape(-1, *np.atleast_2d(obs).shape[-2:])
    if obs.dtype == np.uint8 and (
        image is None
        or (image.shape == planes.shape and any(np.allclose(image * k, planes, atol=0.5) for k in (1, 255)))
    ):
        if len(planes) == 3:
            return {"Frame": np.dstack(list(planes))} | dict(zip(("Red", "Green", "Blue"), planes, strict=True))
        if len(planes) == 4 and not is_channels_last:
            return dict(zip(("3 steps ago", "2 steps ago", "1 step ago", "Now"), planes, strict=True))
    else:
        values = (planes if image is None else image).astype(float)
        values = values / (np.abs(values).max() or 1)
        planes = (127.5 * (values + 1) if values.min() < 0 else 255 * values).astype(np.uint8)  # 0 is then grey
    return {f"Channel {i + 1} of {len(planes)}": planes[i] for i in range(len(planes))[-4:]}


def _has_rows(output: object, count: int) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.shape[:1] == (count,)


def _is_distribution(numbers: np.ndarray) -> bool:
    return bool(numbers.min() >= 0 and abs(numbers.sum() - 1) < 1e-3)


def _action_names(envs: Any) -> list[str]:
    """The buttons, unless a wrapper may have changed what the numbers mean."""
    require(isinstance(envs.single_action_space, gym.spaces.Discrete), "--inspect needs a game with discrete actions")
    count, game = int(envs.single_action_space.n), getattr(envs.unwrapped, "envs", [envs])[0]
    if isinstance(game.unwrapped, procgen.ProcgenPool):
        names = list(procgen.ACTIONS)
    else:
        names = getattr(game.unwrapped, "get_action_meanings", list)()
    remapping = gym.ActionWrapper | gym.vector.VectorActionWrapper
    is_remapped = any(isinstance(layer, remapping) for env in (envs, game) for layer in layers(env))
    return names if len(names) == count and not is_remapped else [f"Action {i}" for i in range(count)]
