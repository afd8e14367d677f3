"""Where metrics go: TensorBoard, `episodes.csv` and, with `--track`, Weights & Biases."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from cleanrl_utils import video
from cleanrl_utils.errors import UsageError
from cleanrl_utils.system import markdown

EPISODES = "episodes.csv"
EVENTS = "events.out.tfevents.*"


def log_files(folder: Path) -> list[Path]:
    return [*folder.glob(EVENTS), *folder.glob(EPISODES)]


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
            cause = str(error).strip().splitlines()[0]
            raise UsageError(f"--track: {cause}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        self.run.config.update(config["args"], allow_val_change=True)
        self.run.define_metric("*", step_metric="global_step")
        self.run.define_metric("eval/episodic_return", step_metric="eval/episode")
        with tempfile.TemporaryDirectory() as folder:  # wandb walks the whole folder that it is given
            shutil.copy(script, folder)
            self.run.log_code(folder, name=f"source-{config['wandb_id']}")
        name = config["run_name"]
        self.video_folders = {"videos": video.folder_of(name), "eval/videos": video.folder_of(f"{name}-eval")}
        self.sent = {path for folder in self.video_folders.values() for path in folder.glob("*.mp4")}

    def log(self, scalars: dict[str, float], step: int) -> None:
        self.run.log({**scalars, "eval/episode" if "eval/episodic_return" in scalars else "global_step": step})

    def send_new_videos(self, step: int) -> None:
        import wandb

        for tag, folder in self.video_folders.items():
            for path in sorted(set(folder.glob("*.mp4")) - self.sent):
                self.run.log({tag: wandb.Video(str(path), format="mp4"), "global_step": step})
                self.sent.add(path)


class Logs:
    """A run's logs, cut back to `sizes`, their lengths at the checkpoint, so that no step is logged twice."""

    def __init__(self, folder: Path, sizes: dict[str, int], step: int, mirror: WandbMirror | None) -> None:
        self.folder = folder
        self.mirror = mirror
        for path in log_files(folder):
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # `purge_step` does the same inside a TensorBoard that has already read the longer files.
        self.writer = SummaryWriter(str(folder.absolute()), purge_step=step + 1 if step else None, flush_secs=5)
        self._episodes = (folder / EPISODES).open("a", buffering=1)
        if not self._episodes.tell():
            self._episodes.write("global_step,return,length,wall_time\n")

    def hyperparameters(self, flags: dict[str, Any], step: int) -> None:
        self.writer.add_text("hyperparameters", markdown.table(["param", "value"], flags.items()), step)

    def scalars(self, scalars: dict[str, float], step: int) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, step)
        if self.mirror:
            self.mirror.log(scalars, step)

    def episode(self, step: int, score: float, length: int, wall_time: float) -> None:
        self._episodes.write(f"{step},{round(score, 6)},{length},{wall_time:.3f}\n")
        self.scalars({"charts/episodic_return": score, "charts/episodic_length": length}, step)

    def sizes(self) -> dict[str, int]:
        """Flush, and give the length of each file."""
        self.writer.flush()
        return {path.name: path.stat().st_size for path in log_files(self.folder)}

    def close(self) -> None:
        with self._episodes:
            self.writer.close()
