"""`--inspect`: follows an evaluation's first game, and draws what the network made of each frame."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib
import numpy as np
from optree import tree_leaves
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from cleanrl_utils import video
from cleanrl_utils.envs import procgen, unwrap
from cleanrl_utils.errors import require

SIZE = (1280, 720)
TRACE_STEPS = 150
BACKGROUND, PANEL, TEXT, MUTED = "#11151c", "#1d2430", "#f2f4f8", "#9aa5b5"
BAR, CHOSEN, GAIN, LOSS = "#4c8ed9", "#ffb627", "#5fd08a", "#f2616b"
Box = tuple[int, int, int, int]  # left, top, right, bottom
INPUT, ACTIONS = (492, 130, 852, 510), (884, 130, 1240, 680)
TALL = (40, 130, 460, 680), (492, 560, 852, 680)  # the game and the trace of values, for Atari's screen
SQUARE = (40, 130, 424, 514), (40, 560, 852, 680)


class Inspector:
    """A policy gives actions only, so this listens to the network beneath it.

    It shows the first output that has a number for each action, and the first that is one number. A script whose
    network gives neither defines `show_outputs`.
    """

    def __init__(self, script: Any, args: Any, network: nn.Module, video_name: str, title: str, subtitle: str) -> None:
        self._show_outputs = getattr(script, "show_outputs", lambda network, outputs: outputs)
        self.recorder = video.Recorder(video.folder_of(video_name), enlarge=False)
        self._slide, self._is_greedy = Slide(title, subtitle), hasattr(args, "eval_epsilon")
        self._outputs: list[Any] = []
        self._image: Tensor | None = None  # what the first convolution was given
        convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
        self._hooks = [network.register_forward_hook(self._listen)]
        self._hooks += [module.register_forward_pre_hook(self._look) for module in convolutions[:1]]
        self._trace: deque[tuple[float, float]] = deque(maxlen=TRACE_STEPS)
        self._steps, self._score = 0, 0.0

    def _listen(self, network: nn.Module, _inputs: Any, outputs: Any) -> None:
        self._outputs = tree_leaves(self._show_outputs(network, outputs))

    def _look(self, _layer: nn.Module, inputs: Any) -> None:
        self._image = inputs[0][0].float()

    def __call__(self, envs: Any, obs: np.ndarray, actions: np.ndarray, reward: float) -> None:
        """The game is row 0 of `obs` and `actions`. `reward` is what its previous step earned."""
        names = _action_names(envs)
        rows = [x[0].float().cpu().numpy() for x in self._outputs if _has_rows(x, len(obs))]
        self._outputs = []
        per_action = next((row for row in rows if row.shape == (len(names),)), None)
        require(
            per_action is not None,
            "--inspect needs a number for each action, and the network's forward gives none; have the script define "
            "show_outputs(network, outputs), which makes them from its outputs, and pass it as --script",
        )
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
    is_remapped = any(isinstance(layer, remapping) for layer in unwrap(envs))
    return names if len(names) == count and not is_remapped else [f"Action {i}" for i in range(count)]


class Moment(NamedTuple):
    screen: np.ndarray
    obs: np.ndarray
    tiles: dict[str, np.ndarray]  # up to four pictures of the network's input, by caption
    names: list[str]
    numbers: np.ndarray  # one for each action
    is_chance: bool
    chosen: int
    heading: str
    trace_heading: str


class Slide:
    def __init__(self, title: str, subtitle: str) -> None:
        fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
        self._large = ImageFont.truetype(fonts / "DejaVuSans-Bold.ttf", 30)
        self._medium, self._small = (ImageFont.truetype(fonts / "DejaVuSans.ttf", size) for size in (20, 16))
        self._blank = Image.new("RGB", SIZE, BACKGROUND)
        pen = ImageDraw.Draw(self._blank)
        pen.text((40, 48), title[:40], TEXT, self._large, "ls")
        pen.text((40, 76), subtitle[:90], MUTED, self._small, "ls")
        self._spread = 1e-6

    def draw(self, moment: Moment, trace: np.ndarray, step: int, score: float) -> np.ndarray:
        """`trace` has the value and the reward of each recent step."""
        image = self._blank.copy()
        pen = ImageDraw.Draw(image)
        pen.text((1240, 48), f"Score {score:g}", TEXT, self._large, "rs")
        pen.text((1240, 76), f"Step {step:,}", MUTED, self._small, "rs")
        game, curve = TALL if moment.screen.shape[0] > moment.screen.shape[1] else SQUARE
        for box in (ACTIONS, curve):
            pen.rounded_rectangle(box, 8, PANEL)
        headings = {game: "The game", INPUT: "What the network sees", ACTIONS: moment.heading}
        for box, heading in (headings | {curve: moment.trace_heading}).items():
            pen.text((box[0], box[1] - 12), heading, TEXT, self._medium, "ls")
        _paste(image, moment.screen, game)
        self._input(image, pen, moment.tiles)
        self._bars(pen, moment)
        self._curve(pen, trace, curve)
        return np.asarray(image)

    def _input(self, image: Image.Image, pen: ImageDraw.ImageDraw, tiles: dict[str, np.ndarray]) -> None:
        for i, (caption, tile) in enumerate(tiles.items()):
            left, top = INPUT[0] + i % 2 * 192, INPUT[1] + i // 2 * 196
            _paste(image, tile, (left, top, left + 168, top + 168))
            pen.text((left, top + 186), caption, MUTED, self._small, "ls")

    def _bars(self, pen: ImageDraw.ImageDraw, moment: Moment) -> None:
        """Values differ little, so their bars rise from the lowest, on a scale that changes slowly."""
        numbers, (left, top, right, bottom) = moment.numbers, ACTIONS
        self._spread = max(0.99 * self._spread, float(np.ptp(numbers)), 1e-6)
        shares = numbers if moment.is_chance else (numbers - numbers.min()) / self._spread
        height = min(64, (bottom - top - 50) / len(numbers))
        start = left + 24 + max(map(self._small.getlength, moment.names))
        for i, (name, number, share) in enumerate(zip(moment.names, numbers, shares, strict=True)):
            y, colour = top + 12 + (i + 0.5) * height, CHOSEN if i == moment.chosen else TEXT
            end = start + 3 + float(share) * (right - 90 - start)
            pen.text((left + 14, y), name, colour, self._small, "lm")
            pen.rectangle((start, y - 0.3 * height, end, y + 0.3 * height), CHOSEN if i == moment.chosen else BAR)
            label = f"{number:.0%}" if moment.is_chance else f"{number:.{3 if abs(number) < 10 else 1}f}"
            pen.text((right - 14, y), label, colour, self._small, "rm")
        pen.text((left + 14, bottom - 14), "■ Taken", CHOSEN, self._small, "ls")
        if not moment.is_chance:
            pen.text((right - 14, bottom - 14), "Bars rise from the lowest", MUTED, self._small, "rs")

    def _curve(self, pen: ImageDraw.ImageDraw, trace: np.ndarray, box: Box) -> None:
        (values, rewards), (left, top, right, bottom) = trace.T, box
        xs = np.linspace(left + 64, right - 14, TRACE_STEPS)[-len(trace) :]
        for x, reward in zip(xs[rewards != 0], rewards[rewards != 0], strict=True):
            pen.line((x, top + 6, x, bottom - 6), GAIN if reward > 0 else LOSS, 2)
        pen.text((left, bottom + 22), "Last 10 seconds; upright lines are rewards", MUTED, self._small, "ls")
        if np.isfinite(values).all():
            middle, span = (values.max() + values.min()) / 2, max(np.ptp(values), 0.05)
            ys = (top + bottom) / 2 - (values - middle) / span * (bottom - top - 28)
            for level, y in ((middle + span / 2, top + 14), (middle - span / 2, bottom - 14)):
                pen.text((left + 56, y), f"{level:.{2 if abs(level) < 10 else 0}f}", MUTED, self._small, "rm")
            pen.line(list(zip(xs, ys, strict=True)), BAR, 3, "curve")
            pen.circle((xs[-1], ys[-1]), 5, CHOSEN)
            pen.text((right, top - 12), f"{values[-1]:.2f}", CHOSEN, self._medium, "rs")


def _paste(image: Image.Image, pixels: np.ndarray, box: Box) -> None:
    """As large as fits, with every pixel left sharp."""
    height, width = pixels.shape[:2]
    zoom = min((box[2] - box[0]) / width, (box[3] - box[1]) / height)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    image.paste(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST), box[:2])
