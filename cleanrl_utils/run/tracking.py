"""Where metrics go: TensorBoard, `episodes.csv` and, with `--track`, Weights & Biases."""

import contextlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cleanrl_utils import video
from cleanrl_utils.errors import UsageError
from cleanrl_utils.run._writers import Appender, EventWriter
from cleanrl_utils.storage import _episodes, _layout, _sources
from cleanrl_utils.system import markdown
from cleanrl_utils.system._console import first_line, say


class WandbMirror:
    """One wandb run per training run, however often it is resumed."""

    def __init__(self, args: Any, config: dict[str, Any], script: Path) -> None:
        try:
            import wandb
        except ImportError:
            raise UsageError("--track needs wandb; run `pip install wandb`") from None
        try:
            self.run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                name=config["run_name"],
                id=config["wandb_id"],
                resume="allow",
            )
        except (wandb.Error, ValueError) as error:
            raise UsageError(f"--track: {first_line(error)}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        self.run.config.update(config["args"], allow_val_change=True)
        self.run.define_metric("*", step_metric="global_step")
        self.run.define_metric("eval/episodic_return", step_metric="eval/episode")
        with tempfile.TemporaryDirectory() as folder:  # wandb walks the whole folder that it is given
            for name in _sources.collect(script):
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(script.parent / name, Path(folder, name))
            self.run.log_code(folder, name=f"source-{config['wandb_id']}")
        name = config["run_name"]
        self.video_folders = {"videos": video.folder_of(name), "eval/videos": video.folder_of(f"{name}-eval")}
        self.sent = {path for folder in self.video_folders.values() for path in folder.glob("*.mp4")}
        self._has_failed = False

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its service can die in many ways, none of them worth a run
            if not self._has_failed:
                say(f"warning: wandb is missing a part of this run ({first_line(error)}); training goes on.")
            self._has_failed = True

    def log(self, scalars: dict[str, float], step: int) -> None:
        with self._trying():
            self.run.log({**scalars, "eval/episode" if "eval/episodic_return" in scalars else "global_step": step})

    def send_new_videos(self, step: int) -> None:
        import wandb

        for tag, folder in self.video_folders.items():
            for path in sorted(set(folder.glob("*.mp4")) - self.sent):
                self.sent.add(path)
                with self._trying():
                    self.run.log({tag: wandb.Video(str(path), format="mp4"), "global_step": step})

    def _finish(self, step: int, failed: bool) -> None:
        self.send_new_videos(step)
        with self._trying():
            self.run.finish(exit_code=int(failed))


class Logs:
    """A run's logs. Those in `sizes` are cut back to their lengths at the checkpoint, so no step is logged twice.

    What is logged waits in memory until `flush`.
    """

    def __init__(
        self, folder: Path, sizes: dict[str, int], step: int, mirror: WandbMirror | None, events: str | None = None
    ) -> None:
        self.folder = folder
        self.mirror = mirror
        self._before_writing: Callable[[], None] = lambda: None
        self._earlier = [folder / name for name in sizes if (folder / name).exists()]
        for path in self._earlier:
            os.truncate(path, min(sizes[path.name], path.stat().st_size))
        events = events or f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{step}"
        self._events, self._episodes = Appender(folder / events), Appender(folder / _layout.EPISODES)
        self.writer = EventWriter(self._events, step + 1 if step else 0)
        if not self._episodes.path.stat().st_size:
            self._episodes.write(_episodes.HEADER.encode())

    def hyperparameters(self, flags: dict[str, Any], step: int) -> None:
        self.writer.add_text("hyperparameters", markdown.table(["param", "value"], flags.items()), step)

    def scalars(self, scalars: dict[str, float], step: int, at: float | None = None) -> None:
        self.writer.add_together(scalars, step, at or time.time())
        if self.mirror:
            self.mirror.log(scalars, step)

    def episode(self, step: int, score: float, length: int, wall_time: float, at: float | None = None) -> None:
        self._episodes.write(_episodes.line((step, score, length, wall_time)).encode())
        self.scalars({"charts/episodic_return": score, "charts/episodic_length": length}, step, at)

    def _move(self, folder: Path) -> None:
        self.folder, self._earlier = folder, [folder / path.name for path in self._earlier]
        for file in (self._events, self._episodes):
            file.path = folder / file.path.name

    def flush(self) -> None:
        self._before_writing()
        self._events.flush()
        self._episodes.flush()

    def sizes(self) -> dict[str, int]:
        """Flush, and give the length of each file."""
        self.flush()
        paths = (*self._earlier, self._events.path, self._episodes.path)
        return {path.name: path.stat().st_size for path in paths if path.exists()}

    def _secure(self) -> None:
        """Episodes are results, so a checkpoint must not get ahead of them."""
        self._before_writing()
        self._episodes.sync()

    def close(self) -> None:
        self.writer.close()
        self.flush()
