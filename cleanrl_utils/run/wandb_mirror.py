"""`--track`: a mirror of the run in Weights & Biases."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from cleanrl_utils import VIDEOS
from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import script_code
from cleanrl_utils.system.console import first_line, say

try:
    import wandb
except ImportError:
    raise UsageError("--track needs wandb; run `pip install wandb`") from None


class WandbMirror:
    """One wandb run per training run, however often it is resumed."""

    def __init__(self, args: Any, config: dict[str, Any], sources: script_code.Sources) -> None:
        name, run_id = config["run_name"], config["wandb_id"]
        try:
            self.run = wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, name=name, id=run_id, resume="allow"
            )
        except (wandb.Error, ValueError) as error:
            raise UsageError(f"--track: {first_line(error)}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        self.run.config.update(config["args"], allow_val_change=True)
        self.run.define_metric("*", step_metric="global_step")
        self.run.define_metric("eval/episodic_return", step_metric="eval/episode")
        with tempfile.TemporaryDirectory() as folder:  # wandb walks the whole folder that it is given
            script_code.write(sources, Path(folder))
            self.run.log_code(folder, name=f"source-{run_id}")
        self._video_folders = {"videos": VIDEOS / name, "eval/videos": VIDEOS / f"{name}-eval"}
        self._sent = {path for folder in self._video_folders.values() for path in folder.glob("*.mp4")}
        self._step, self._has_failed = 0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._trying():
            self._send_new_videos()
        with self._trying():
            self.run.finish(exit_code=1 if error else 0)

    def log(self, scalars: dict[str, float], step: int) -> None:
        with self._trying():
            if "eval/episodic_return" in scalars:
                return self.run.log({**scalars, "eval/episode": step})
            self._step = step
            self.run.log({**scalars, "global_step": step})
            if "charts/SPS" in scalars:  # that is, not after every episode
                self._send_new_videos()

    def _send_new_videos(self) -> None:
        for tag, folder in self._video_folders.items():
            for path in sorted(set(folder.glob("*.mp4")) - self._sent):
                self._sent.add(path)
                self.run.log({tag: wandb.Video(str(path), format="mp4"), "global_step": self._step})

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its service can die in many ways, none of them worth a run
            if not self._has_failed:
                say(f"warning: wandb is missing a part of this run ({first_line(error)}); training goes on.")
            self._has_failed = True
