"""`--track`: a mirror of the run in Weights & Biases."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import layout, script_code
from cleanrl_utils.system.console import first_line, say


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
            script_code.write(script_code.collect(script, args.env_id, Path()), Path(folder))
            self.run.log_code(folder, name=f"source-{config['wandb_id']}")
        name = config["run_name"]
        self.video_folders = {"videos": layout.VIDEOS / name, "eval/videos": layout.VIDEOS / f"{name}-eval"}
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
