"""Episodes as mp4 files that a browser plays. Frames stream to ffmpeg, so memory stays flat."""

import contextlib
import itertools
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import layout

FPS = 15  # a step is 4 of Atari's 60 frames a second, and Procgen runs at 15
MIN_HEIGHT = 400
newest = layout.newest_video


def folder_of(run_name: str) -> Path:
    return layout.VIDEOS / run_name


def require_ffmpeg() -> None:
    try:
        import imageio_ffmpeg

        imageio_ffmpeg.get_ffmpeg_exe()
    except (ImportError, RuntimeError):
        raise UsageError("--capture-video needs ffmpeg; run `pip install imageio-ffmpeg`") from None


def zoom(frame: np.ndarray) -> int:
    """The smallest even factor that makes `frame` watchable. Even, so that H.264's half-size colour stays sharp."""
    return 2 * -(-MIN_HEIGHT // (2 * len(frame)))


def is_recorded(episode: int) -> bool:
    """Episodes 0, 1, 8, 27, ... and then every thousandth."""
    return round(episode ** (1 / 3)) ** 3 == episode if episode < 1000 else episode % 1000 == 0


class Recorder:
    """Writes occasional episodes to `folder`. A file gets its .mp4 name once it is complete."""

    def __init__(self, folder: Path, enlarge: bool = True, fps: float = FPS) -> None:
        self.folder, self._enlarge, self._fps = folder, enlarge, fps
        self.episode = 0
        self._encoder: Generator[None, Any, None] | None = None
        self._failed = False

    @property
    def recording(self) -> bool:
        return is_recorded(self.episode) and not self._failed

    def add(self, frame: Any) -> None:
        try:
            self._encoder = self._encoder or self._open(frame)
            self._encoder.send(np.ascontiguousarray(frame))
        except OSError as error:  # a video is not worth a run
            print(f"warning: video recording stopped: {str(error).splitlines()[0]}", file=sys.stderr)
            self._failed, self._encoder = True, None

    def _open(self, frame: np.ndarray) -> Generator[None, Any, None]:
        import imageio_ffmpeg

        self.folder.mkdir(parents=True, exist_ok=True)
        scale = f"scale=iw*{zoom(frame)}:ih*{zoom(frame)}:flags=neighbor" if self._enlarge else "null"
        encoder = imageio_ffmpeg.write_frames(
            str((self.folder / "recording.partial").absolute()),
            frame.shape[1::-1],
            fps=self._fps,
            quality=None,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=f"-vf {scale} -preset veryfast -threads 1 -movflags +faststart -f mp4".split(),
        )
        encoder.send(None)
        return encoder

    def end_episode(self) -> None:
        self.close()
        self.episode += 1

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()
            self._encoder = None
            suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))  # a resumed run counts from 0 again
            paths = (self.folder / f"episode-{self.episode}{suffix}.mp4" for suffix in suffixes)
            with contextlib.suppress(FileNotFoundError):  # ffmpeg failed, and has said why
                (self.folder / "recording.partial").rename(next(path for path in paths if not path.exists()))


class RecordVideo(gym.Wrapper):
    """Records one frame a step to `videos/{run_name}/`."""

    def __init__(self, env: gym.Env, run_name: str) -> None:
        super().__init__(env)
        self.recorder = Recorder(folder_of(run_name))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.recorder.recording:
            self.recorder.add(self.env.render())
        if terminated or truncated:
            self.recorder.end_episode()
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self.recorder.close()
        super().close()


class RecordFirstEnv(gym.vector.VectorWrapper):
    """Records the first environment of a pool to `videos/{run_name}/`; at most `episodes` of its episodes."""

    def __init__(self, env: gym.vector.VectorEnv, run_name: str, episodes: float = np.inf) -> None:
        super().__init__(env)
        self.recorder = Recorder(folder_of(run_name), fps=env.metadata.get("video_fps") or FPS)
        self.episodes = episodes

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self.recorder.recording and self.recorder.episode < self.episodes:
            frames: Any = self.env.render()
            self.recorder.add(frames[0])
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        if any("episode" in source and source["_episode"][0] for source in (infos, infos.get("final_info", {}))):
            self.recorder.end_episode()
        return obs, rewards, terminations, truncations, infos

    def close(self, **kwargs: Any) -> None:
        self.recorder.close()
        super().close(**kwargs)
