"""Draws one frame of `--inspect`'s video."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIZE = (1280, 720)
TRACE_STEPS = 150
BACKGROUND, PANEL, TEXT, MUTED = "#11151c", "#1d2430", "#f2f4f8", "#9aa5b5"
BAR, CHOSEN, GAIN, LOSS = "#4c8ed9", "#ffb627", "#5fd08a", "#f2616b"
Box = tuple[int, int, int, int]  # left, top, right, bottom
INPUT, ACTIONS = (492, 130, 852, 510), (884, 130, 1240, 680)
TALL = (40, 130, 460, 680), (492, 560, 852, 680)  # the game and the trace of values, for Atari's screen
SQUARE = (40, 130, 424, 514), (40, 560, 852, 680)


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
