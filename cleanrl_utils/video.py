"""Episodes as mp4 files that a browser plays. Frames stream to ffmpeg, so memory stays flat."""

import contextlib
import math
from typing import Any

import gymnasium as gym
import numpy as np

from cleanrl_utils import VIDEOS
from cleanrl_utils.errors import UsageError
from cleanrl_utils.system.console import first_line, say

FPS = 15  # a step is 4 of Atari's 60 frames a second, and Procgen runs at 15
MIN_HEIGHT = 400


def require_ffmpeg() -> None:
    try:
        import imageio_ffmpeg

        imageio_ffmpeg.get_ffmpeg_exe()
    except (ImportError, RuntimeError):
        raise UsageError("--capture-video needs ffmpeg; run `pip install imageio-ffmpeg`") from None


def as_rgb(frame: Any) -> np.ndarray:
    """What an environment rendered, as (height, width, 3) of uint8. Floats are from 0 to 1, unless they exceed that."""
    pixels = np.atleast_3d(frame)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.dtype.kind in "fb" and pixels.max() <= 1.01:
        pixels = pixels * 255.0
    return np.ascontiguousarray(pixels if pixels.dtype == np.uint8 else pixels.round().clip(0, 255), np.uint8)


def rate(envs: Any) -> float:
    """Steps a second, at the environment's own speed."""
    return envs.metadata.get("video_fps") or FPS


def zoom(frame: np.ndarray) -> int:
    """The smallest even factor that makes `frame` watchable. Even, so that H.264's half-size colour stays sharp."""
    return 2 * math.ceil(MIN_HEIGHT / 2 / len(frame))


def is_recorded(episode: int) -> bool:
    """Episodes 0, 1, 8, 27 and so on, and then every thousandth."""
    return round(episode ** (1 / 3)) ** 3 == episode if episode < 1000 else episode % 1000 == 0


class Recorder:
    """Writes occasional episodes to `videos/{name}/`. A file gets its .mp4 name once it is complete."""

    def __init__(self, name: str, fps: float = FPS, enlarge: bool = True) -> None:
        self.episode = 0
        self.episodes = math.inf  # this episode and later ones are not recorded
        self._partial = VIDEOS.absolute() / name / "recording.partial"
        self._fps, self._enlarge = fps, enlarge
        self._encoder: Any = None

    @property
    def recording(self) -> bool:
        return self.episode < self.episodes and is_recorded(self.episode)

    def add(self, frame: Any) -> None:
        frame = as_rgb(frame)
        try:
            if not self._encoder:
                self._start(frame)
            self._encoder.send(frame)
        except OSError as error:  # a video is not worth a run
            say(f"warning: video recording stopped: {first_line(error)}")
            self.episodes, self._encoder = 0, None

    def _start(self, frame: np.ndarray) -> None:
        import imageio_ffmpeg

        self._partial.parent.mkdir(parents=True, exist_ok=True)
        factor = zoom(frame) if self._enlarge else 1
        options = f"-vf scale=iw*{factor}:-1:flags=neighbor -preset veryfast -threads 1 -movflags +faststart -f mp4"
        self._encoder = imageio_ffmpeg.write_frames(
            str(self._partial),
            frame.shape[1::-1],
            fps=self._fps,
            quality=None,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=options.split(),
        )
        next(self._encoder)

    def end_episode(self) -> None:
        if self._encoder:
            self._encoder.close()
            path, number = self._partial.with_name(f"episode-{self.episode}.mp4"), 1
            while path.exists():  # a resumed run counts its episodes from 0 again
                number += 1
                path = path.with_stem(f"episode-{self.episode}-{number}")
            with contextlib.suppress(FileNotFoundError):  # ffmpeg failed, and has said why
                self._partial.rename(path)
        self._encoder = None
        self.episode += 1


class RecordVideo(gym.Wrapper):
    """Records one environment, a frame a step."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.recorder = Recorder(name)

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(action)
        if self.recorder.recording:
            self.recorder.add(self.env.render())
        if terminated or truncated:
            self.recorder.end_episode()
        return result

    def close(self) -> None:
        self.recorder.end_episode()
        super().close()


class RecordFirstEnv(gym.vector.VectorWrapper):
    """Records the first environment of a vector environment, a frame a step."""

    def __init__(self, env: gym.vector.VectorEnv, name: str) -> None:
        super().__init__(env)
        self.recorder = Recorder(name, rate(env))

    def step(self, actions: Any) -> Any:
        if self.recorder.recording:
            self.recorder.add(self.env.render()[0])  # type: ignore[index]
        *_, infos = result = self.env.step(actions)
        if any("episode" in source and source["_episode"][0] for source in (infos, infos.get("final_info", {}))):
            self.recorder.end_episode()
        return result

    def close(self, **options: Any) -> None:
        self.recorder.end_episode()
        super().close(**options)
