"""`enjoy --inspect`: a video of the first episode, beside the network's input and what it makes of each action."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib
import numpy as np
from optree import tree_leaves
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from cleanrl_utils import title, video
from cleanrl_utils.agent import Agent
from cleanrl_utils.envs import actions, procgen, unwrap
from cleanrl_utils.errors import require
from cleanrl_utils.storage.models import Model

HISTORY = 150  # steps
BACKGROUND, PANEL, TEXT, MUTED = "#11151c", "#1d2430", "#f2f4f8", "#9aa5b5"
BAR, CHOSEN, GAIN, LOSS = "#4c8ed9", "#ffb627", "#5fd08a", "#f2616b"
_FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
LARGE = ImageFont.truetype(_FONTS / "DejaVuSans-Bold.ttf", 30)
MEDIUM, SMALL = (ImageFont.truetype(_FONTS / "DejaVuSans.ttf", size) for size in (20, 16))


class Decision(NamedTuple):
    """What one frame of the video shows."""

    screen: np.ndarray
    inputs: np.ndarray  # channels, height, width
    names: list[str]  # of the actions
    numbers: np.ndarray  # one for each action
    kind: str  # of those numbers: "Value", "Probability" or "Output"; or "Action", for one in each dimension
    action: int | None  # the one taken, among `numbers`
    step: int
    history: np.ndarray  # for each recent step: the score, the state's value (or NaN), and the spread of `numbers`
    shares: np.ndarray | None = None  # of an action in each dimension: how far it is from the lowest to the highest


class Inspector:
    """The `watch` of `evals.loop.play`. A policy gives actions only, so this listens to the network beneath it.

    It shows the first output that has a number for each action, or else the action in each dimension, and the first
    output that is one number. The first episode is row 0 of every batch.
    """

    def __init__(self, agent: Agent, model: Model, video_name: str) -> None:
        self._agent, self._video_name = agent, video_name
        self._recorder: video.Recorder | None = None
        self._title = f"{title(model.algorithm or 'Agent')} plays {agent.args.env_id}"
        self._subtitle = f"After {model.label['step']:,} steps of training" if "step" in model.label else ""
        self._history: deque[tuple] = deque(maxlen=HISTORY)
        self._step = 0
        self._outputs: list[Any] = []
        self._inputs: np.ndarray | None = None
        convolutions = [module for module in agent.network.modules() if isinstance(module, nn.Conv2d)]
        self._hooks = [agent.network.register_forward_hook(self._note_outputs)]
        self._hooks += [module.register_forward_pre_hook(self._note_inputs) for module in convolutions[:1]]

    def _note_outputs(self, network: nn.Module, _inputs: Any, outputs: Any) -> None:
        if hasattr(self._agent.script, "show_outputs"):
            outputs = self._agent.script.show_outputs(network, outputs)
        self._outputs = tree_leaves(outputs)

    def _note_inputs(self, _layer: nn.Module, inputs: Any) -> None:
        if self._inputs is None:  # a later call in the same step may be for other rows
            self._inputs = _first_row(inputs[0])

    def __call__(self, envs: Any, obs: np.ndarray, action: Any, score: float) -> None:
        rows = [_first_row(x) for x in self._outputs if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
        space, shares = envs.single_action_space, None
        if isinstance(space, gym.spaces.Discrete):
            names = _action_names(envs)
            numbers, kind, value = self._for_each_action(rows, len(names))
        else:
            (numbers, shares), kind, action = _in_each_dimension(space, action), "Action", None
            names = [f"Dimension {i}" for i in range(len(numbers))]
            value = next((row.item() for row in rows if row.ndim == 0), np.nan)

        inputs = _channels_first(obs) if self._inputs is None else self._inputs
        self._history.append((_raw_score(envs, score), value, np.ptp(numbers)))
        screen, history = video.as_rgb(envs.render()[0]), np.array(self._history)
        now = Decision(screen, inputs, names, numbers, kind, action, self._step, history, shares)
        self._recorder = self._recorder or video.Recorder(self._video_name, video.rate(envs), enlarge=False)
        self._recorder.add(draw(now, self._title, self._subtitle))
        self._step, self._inputs, self._outputs = self._step + 1, None, []

    def _for_each_action(self, rows: list[np.ndarray], count: int) -> tuple[np.ndarray, str, float]:
        """The numbers, their kind, and the state's value."""
        per_action = [row for row in rows if row.shape == (count,)]
        require(
            per_action,
            "--inspect needs a number for each action, and the network's forward gives none; have the script define "
            "show_outputs(network, outputs), which makes them from its outputs, and pass it as --script",
        )
        numbers, value = per_action[0], next((row.item() for row in rows if row.size == 1), np.nan)
        if hasattr(self._agent.args, "eval_epsilon") and np.isnan(value):
            return numbers, "Value", numbers.max()
        for candidate in (np.exp(numbers.clip(max=1)), numbers):  # they may be log-probabilities
            if candidate.min() >= 0 and abs(candidate.sum() - 1) < 1e-3:
                return candidate, "Probability", value
        return numbers, "Output", value

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._recorder:
            self._recorder.end_episode()


def _in_each_dimension(space: Any, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The action as the environment takes it, and where it lies between the bounds, from 0 to 1."""
    if isinstance(space, gym.spaces.MultiDiscrete):
        return action.ravel(), (action / np.maximum(space.nvec - 1, 1)).ravel()
    require(isinstance(space, gym.spaces.Box), "--inspect needs Discrete, MultiDiscrete or Box actions")
    taken, (centre, scale) = np.clip(action, space.low, space.high), actions.centre_and_scale(space)
    return taken.ravel(), ((taken - centre) / scale / 2 + 0.5).clip(0, 1).ravel()


def _first_row(batch: Tensor) -> np.ndarray:
    return batch[0].float().cpu().numpy().copy()


def _channels_first(obs: np.ndarray) -> np.ndarray:
    """The observation as planes, for a network with no convolution."""
    obs = np.atleast_3d(obs) if obs.ndim > 1 else obs.reshape(1, 1, -1)
    return np.moveaxis(obs, 2, 0) if obs.shape[2] < obs.shape[0] else obs


def _raw_score(envs: Any, rewards_so_far: float) -> float:
    """The first episode's score so far, before any wrapper clipped or scaled its rewards."""
    base = envs.unwrapped
    if hasattr(base, "envs") and base.envs[0].has_wrapper_attr("episode_returns"):
        return base.envs[0].get_wrapper_attr("episode_returns")
    return base.returns[0] if isinstance(base, procgen.ProcgenPool) else rewards_so_far


def _action_names(envs: Any) -> list[str]:
    """The buttons, unless a wrapper may have changed what the numbers mean."""
    count, env = envs.single_action_space.n, getattr(envs.unwrapped, "envs", [envs])[0].unwrapped
    names: Any = getattr(env, "get_action_meanings", list)()
    if isinstance(env, procgen.ProcgenPool):
        names = procgen.ACTIONS
    is_remapped = any(isinstance(layer, gym.ActionWrapper | gym.vector.VectorActionWrapper) for layer in unwrap(envs))
    return list(names) if len(names) == count and not is_remapped else [f"Action {i}" for i in range(count)]


# Drawing, in pixels from the top left. Pillow's anchors: "ls" is the left of the baseline, "rm" the right middle.


def draw(now: Decision, title: str, subtitle: str) -> np.ndarray:
    image = Image.new("RGB", (1280, 720), BACKGROUND)
    scores, values, spreads = now.history.T
    pen = ImageDraw.Draw(image)
    pen.text((40, 48), title[:44], TEXT, LARGE, "ls")
    pen.text((40, 76), subtitle, MUTED, SMALL, "ls")
    pen.text((1240, 48), f"Score {round(scores[-1], 2):g}", TEXT, LARGE, "rs")
    pen.text((1240, 76), f"Step {now.step:,}", MUTED, SMALL, "rs")
    about_actions = "Action in each dimension" if now.kind == "Action" else f"{now.kind} of each action"
    for left, heading in {40: "The environment", 492: "What the network sees", 884: about_actions}.items():
        pen.text((left, 118), heading, TEXT, MEDIUM, "ls")
    _paste(image, now.screen, 40, 130, 420, 550)
    for i, (caption, tile) in enumerate(tiles(now.inputs)):
        left, top = 492 + i % 2 * 192, 130 + i // 2 * 196
        _paste(image, tile, left, top, 168, 168)
        pen.text((left, top + 186), caption, MUTED, SMALL, "ls")
    _draw_actions(pen, now, spreads.max() or 1)
    _draw_values(pen, values, np.diff(scores))
    return np.asarray(image)


def tiles(inputs: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Up to four images of the input, each after its caption. Where it has negative numbers, 0 is grey."""
    scaled = inputs / (np.abs(inputs).max() or 1)
    planes = (127.5 * (scaled + 1) if scaled.min() < 0 else 255 * scaled).astype(np.uint8)
    found = [(f"Channel {i + 1} of {len(planes)}", plane) for i, plane in enumerate(planes)]
    return [("In colour", np.moveaxis(planes, 0, 2)), *found] if len(planes) == 3 else found[-4:]


def _paste(image: Image.Image, pixels: np.ndarray, left: int, top: int, width: int, height: int) -> None:
    """As large as fits, with every pixel left sharp."""
    tile = Image.fromarray(pixels)
    zoom = min(width / tile.width, height / tile.height)
    size = int(np.ceil(tile.width * zoom)), int(np.ceil(tile.height * zoom))
    image.paste(tile.resize(size, Image.Resampling.NEAREST), (left, top))


def _draw_actions(pen: ImageDraw.ImageDraw, now: Decision, spread: float) -> None:
    pen.rounded_rectangle((884, 130, 1240, 680), 8, PANEL)
    legend = "Bars span the bounds" if now.shares is not None else "■ Taken"
    pen.text((898, 666), legend, MUTED if now.shares is not None else CHOSEN, SMALL, "ls")
    shares, style = now.numbers, ".0%"
    if now.shares is not None:
        shares, style = now.shares, ".3g"
    elif now.kind != "Probability":  # values differ little, so the scale is their widest recent spread
        shares, style = (now.numbers - now.numbers.min()) / spread, ".4g"
        pen.text((1226, 666), "Bars rise from the lowest", MUTED, SMALL, "rs")
    height, left = min(64, 500 / len(now.names)), 908 + max(map(SMALL.getlength, now.names))
    for i, name in enumerate(now.names):
        y, colour = 142 + (i + 0.5) * height, CHOSEN if i == now.action else TEXT
        right = left + 3 + shares[i] * (1150 - left)
        pen.text((898, y), name, colour, SMALL, "lm")
        pen.rectangle((left, y - 0.3 * height, right, y + 0.3 * height), CHOSEN if i == now.action else BAR)
        pen.text((1226, y), format(now.numbers[i], style), colour, SMALL, "rm")


def _draw_values(pen: ImageDraw.ImageDraw, values: np.ndarray, rewards: np.ndarray) -> None:
    pen.rounded_rectangle((492, 560, 852, 680), 8, PANEL)
    pen.text((492, 548), "Value of the state", TEXT, MEDIUM, "ls")
    pen.text((492, 702), f"Last {HISTORY} steps; upright lines are rewards", MUTED, SMALL, "ls")
    xs = np.linspace(556, 838, HISTORY)[-len(values) :]
    for x, reward in zip(xs[1:], rewards, strict=True):
        if reward and np.count_nonzero(rewards) < 0.9 * len(rewards):  # a line at every step would say nothing
            pen.line((x, 566, x, 674), GAIN if reward > 0 else LOSS, 2)
    if np.isfinite(values).all():
        low, high = values.min(), max(values.max(), values.min() + 0.05)
        pen.line(list(zip(xs, np.interp(values, (low, high), (666, 574)), strict=True)), BAR, 3, "curve")
        pen.text((548, 574), f"{high:.3g}", MUTED, SMALL, "rm")
        pen.text((548, 666), f"{low:.3g}", MUTED, SMALL, "rm")
        pen.text((852, 548), f"{values[-1]:.2f}", CHOSEN, MEDIUM, "rs")
