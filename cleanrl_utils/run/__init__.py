"""One training run's bookkeeping: its folder, logs, checkpoints, stop signals and ending.

The script owns the loop and calls in. Under torchrun every rank makes the same calls, and rank 0 writes.
"""

import errno
import math
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import nn

from cleanrl_utils import config, distributed, seeding, video
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.envs import finished_episodes
from cleanrl_utils.errors import RunError, Stopped
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.run import tracking
from cleanrl_utils.run.progress import Progress, say
from cleanrl_utils.storage import checkpoint, models
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import files, signals

Envs = TypeVar("Envs")
Evaluate = Callable[[str | None], Evaluation]  # takes the name to record a video under, or None


class Run:
    """Use as `with Run(...) as run`. `count` holds `global_step` and the script's other `counters`."""

    def __init__(self, args: Any, algorithm: str, script: str, accelerator: Accelerator, counters: list[str]) -> None:
        args = replace(args, save_model=args.save_model or args.upload_model)
        self.args, self.algorithm, self.accelerator = args, algorithm, accelerator
        self.is_main = distributed.rank() == 0
        self.count = SimpleNamespace(**dict.fromkeys(["global_step", *counters], 0))
        self.logs: tracking.Logs | None = None
        self._folder = RunFolder(args, algorithm, Path(script).resolve())
        self._cleanup, self._games = ExitStack(), ExitStack()
        self._progress: Progress | None = None
        self._seconds: Counter[str] = Counter()  # by phase, over every start of this run
        self._episodes: list[tuple[int, float, int, float]] = []
        self._copy: dict[str, Any] | None = None
        self._evaluated_step = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(signals.deferred())
            stack.enter_context(distributed.connected(self.accelerator.device))
            stack.callback(self._folder.release)
            self.path, self.name, self.finished, self._state = distributed.on_main(self._claim)
            self._cleanup = stack.pop_all()
        if self._state:
            vars(self.count).update(self._state["counters"])
            self._seconds.update(self._state["seconds"])
            self._evaluated_step = self._state["evaluated_step"]
        self._saved_step = self.count.global_step if self._state else None
        if self.finished:
            self.say(f"{self.path} is already finished. A larger --total-timesteps extends it.")
            if self.args.upload_model:
                self.say(f"To upload it: python -m cleanrl_utils.huggingface {shlex.quote(str(self.path))}")
        seeding.seed_everything(self.args.seed)
        return self

    def _claim(self) -> tuple[Path, str, bool, dict[str, Any] | None]:
        args, folder = self.args, self._folder
        if args.capture_video:
            video.require_ffmpeg()
        folder.claim()
        if args.load_model and not folder.state and not folder.finished:
            models.require_made_for(models.read(args.load_model), self.algorithm, args.env_id)
        if args.upload_model and not folder.finished:
            from cleanrl_utils import huggingface

            huggingface.check_access(args.hf_entity)
        return folder.path, folder.name, folder.finished, folder.state

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            with self._cleanup, self._games:
                self._failed = error is not None
        except OSError as closing_error:
            error = error or closing_error
            if not _is_disk_full(error):
                raise
        if _is_disk_full(error):
            raise RunError(f"cannot write to {self.path}: {error}. {self._way_back()}") from None

    def say(self, message: str) -> None:
        if self.is_main:
            say(message)

    def env_seeds(self) -> list[int]:
        """Seeds for this rank's games. A resumed run gets new ones."""
        return distributed.share(seeding.derive(self.args.seed, self.args.num_envs, "training", self.count.global_step))

    @property
    def video_name(self) -> str | None:
        """The name to record training under, if this process should."""
        return self.name if self.args.capture_video and self.is_main else None

    def closing(self, envs: Envs) -> Envs:
        """Have `envs` closed when training ends."""
        closable: Any = envs
        return self._games.enter_context(closing(closable))

    def load_model(self, network: nn.Module) -> None:
        """Apply `--load-model`, unless a checkpoint is about to replace the weights."""
        if self.args.load_model and not self._state:
            models.load_into(network, models.read(self.args.load_model))

    def start(self, total_steps: int, **parts: Any) -> None:
        """Restore `parts` if there is a checkpoint, and open the logs. The first part is the agent's network.

        A part is a tensor, or has `state_dict` and `load_state_dict`.
        """
        self._parts = parts
        self._checkpoint = checkpoint.Checkpoint(self.path / "checkpoint")
        state, step = self._state, self.count.global_step
        if state:
            self._checkpoint.load(state, parts)
        if state and len(state["random"]) == distributed.size():
            seeding.set_states(state["random"][distributed.rank()], self.accelerator.device)
        elif state or distributed.size() > 1:  # the ranks began with the same weights, and must now draw apart
            seeding.seed_everything(
                seeding.derive(self.args.seed, distributed.size(), "rank", step)[distributed.rank()]
            )
        distributed.on_main(lambda: self._open_logs(state["log_sizes"] if state else {}))
        self._state = None
        if self.is_main:
            self._progress = self._cleanup.enter_context(closing(Progress(step, total_steps)))
        self._lap_began = self._saved_at = time.perf_counter()
        self._last_log = step, self._seconds.copy()

    def _open_logs(self, sizes: dict[str, int]) -> None:
        step, new_config, mirror = self.count.global_step, self._folder.new_config(str(self.accelerator)), None
        if self.args.track:
            mirror = tracking.WandbMirror(self.args, new_config, self._folder.script)
            self._cleanup.callback(lambda: mirror.run.finish(exit_code=int(self._failed)))
            self._cleanup.callback(lambda: mirror.send_new_videos(self.count.global_step))
        self._folder.begin(new_config, step)
        self.logs = self._cleanup.enter_context(closing(tracking.Logs(self.path, sizes, step, mirror)))
        self.logs.hyperparameters(new_config["args"], step)
        say(f"Device: {self.accelerator}")
        say(f"Run folder: {self.path}")
        say(f"Curves: tensorboard --logdir {shlex.quote(str(self.path))}")
        for note in self.accelerator.notes + self._folder.notes + [f"Resuming at step {step:,}."] * (step > 0):
            say(note)

    def lap(self, phase: str) -> None:
        """Count the time since the previous lap towards `phase`."""
        now = time.perf_counter()
        self._seconds[phase] += now - self._lap_began  # type: ignore[assignment]
        self._lap_began = now

    def log_episodes(self, infos: dict[str, Any]) -> None:
        """Record the episodes that a vector step finished."""
        step = self.count.global_step
        self._episodes += [(step, *episode, self._seconds.total()) for episode in finished_episodes(infos)]
        if distributed.size() == 1:
            self._write_episodes()

    def _write_episodes(self) -> None:
        episodes = [episode for episodes in distributed.gather(self._episodes) for episode in episodes]
        self._episodes = []
        if self.logs and self._progress:
            for episode in sorted(episodes, key=lambda episode: episode[0]):
                self.logs.episode(*episode)
                self._progress.returns.append(episode[1])

    def log(self, metrics: Mapping[str, float | torch.Tensor]) -> None:
        """Record `metrics`, the speed and where the time went. A loss that is not finite stops the run."""
        scalars = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in scalars.items():
            if tag.endswith("loss") and not math.isfinite(value):
                raise self._diverged(f"{tag} is {value}")
        self._write_episodes()
        step, (last_step, last_seconds) = self.count.global_step, self._last_log
        if step > last_step and (spent := self._seconds - last_seconds):
            scalars["charts/SPS"] = (step - last_step) / spent.total()
            scalars |= {f"time/{phase}": seconds / spent.total() for phase, seconds in spent.items()}
            self._last_log = step, self._seconds.copy()
        if self.logs:
            self.logs.scalars(scalars, step)
            if self.logs.mirror:
                self.logs.mirror.send_new_videos(step)

    def evaluate_if_due(self, evaluate: Evaluate) -> None:
        step, every = self.count.global_step, self.args.eval_every
        if self.logs and every and step // every > self._evaluated_step // every:
            try:
                evaluation = evaluate(None)
            except Stopped:  # `checkpoint` stops the run, with every rank, and the evaluation stays due
                return
            self._log_evaluation(evaluation)
            self.lap("evaluation")

    def _log_evaluation(self, evaluation: Evaluation) -> None:
        step = self.count.global_step
        say(f"Evaluation at step {step:,}: {evaluation}")
        scalars = {"eval/mean_return": evaluation.mean}
        if evaluation.held_out:
            scalars |= {
                "eval/train_levels_return": evaluation.mean,
                "eval/test_levels_return": evaluation.held_out.mean,
            }
        if self.logs and step > self._evaluated_step:
            self.logs.scalars(scalars, step)
        self._evaluated_step = step

    def checkpoint(self, keep_copy: bool = False) -> None:
        """Mark a point from which training can go on. Saves if a save is due, and stops if a signal came.

        With `keep_copy`, `stop_if_asked` may be called until the next such point, and saves this one.
        """
        minutes = self.args.checkpoint_minutes
        due = self.is_main and minutes > 0 and time.perf_counter() - self._saved_at >= minutes * 60
        self._copy = self._export() if keep_copy else None
        if due:
            self._save(self._copy or self._export())
        self.stop_if_asked()
        self.lap("other")

    def stop_if_asked(self) -> None:
        if self._progress:
            self._progress.update(self.count.global_step)
        number = signals.received()
        if distributed.size() > 1:
            number = int(distributed.concatenate(np.array([number])).max())
        if number:
            state = self._copy or self._export()
            distributed.on_main(lambda: self._save(state))
            self.say(f"Stopped. {self._way_back()}")
            raise Stopped(number)

    def _export(self) -> dict[str, Any]:
        self._write_episodes()
        return {
            "parts": checkpoint.export(self._parts),
            "counters": dict(vars(self.count)),
            "random": distributed.gather(seeding.get_states(self.accelerator.device)),
            "seconds": dict(self._seconds),
            "evaluated_step": self._evaluated_step,
            "log_sizes": self.logs.sizes() if self.logs else {},
        }

    def _save(self, state: dict[str, Any]) -> None:
        step = state["counters"]["global_step"]
        if step != self._saved_step:
            self._require_finite(state)
            self._checkpoint.save(state)
        self._saved_step, self._saved_at = step, time.perf_counter()

    def _require_finite(self, state: dict[str, Any]) -> None:
        for name, part in state["parts"].items():
            if not checkpoint.is_finite(part):
                raise self._diverged(f"{name} is no longer finite")

    def _diverged(self, symptom: str) -> RunError:
        kept = "" if self._saved_step is None else f" The checkpoint from step {self._saved_step:,} is kept."
        return RunError(f"training diverged by step {self.count.global_step:,}: {symptom}.{kept}")

    def _way_back(self) -> str:
        if self._saved_step is None:
            return "There is no checkpoint yet."
        resume = shlex.join(["--resume", str(self.path)])
        return f"The checkpoint is at step {self._saved_step:,}; continue with {resume}"

    def finish(self, evaluate: Evaluate) -> None:
        """Save the last checkpoint and the model, evaluate, write `summary.json` and upload."""
        state = self._export()
        self._games.close()
        if not self.logs or not self._progress:
            return
        self._progress.finish()
        args = self.args
        self._require_finite(state)
        model_path = models.path_in(self.path, args.exp_name)
        if args.save_model or model_path.exists():  # an extended run must not keep an outdated model
            network = next(iter(self._parts.values()))
            models.save(model_path, network, self.algorithm, config.learning_flags(config.plain_flags(args)))
            say(f"Model: {model_path}")
        self._save(state)
        evaluation = self._final_evaluation(evaluate, self.logs) if args.save_model or args.eval_every else None
        self.logs.writer.flush()
        summary = vars(self.count) | {
            "wall_time": self._seconds.total(),
            "seconds": dict(self._seconds),
            "evaluation": evaluation and evaluation.as_dict(),
        }
        files.write_json(self.path / "summary.json", summary)
        say(f"Finished {self.count.global_step:,} steps in {self._seconds.total():,.0f} s.")
        if args.upload_model:
            from cleanrl_utils import huggingface

            say(f"Uploaded: {huggingface.upload_run(self.path)}")

    def _final_evaluation(self, evaluate: Evaluate, logs: tracking.Logs) -> Evaluation:
        video_name = f"{self.name}-eval" if self.args.capture_video else None
        (self.path / "replay.mp4").unlink(missing_ok=True)
        try:
            evaluation = evaluate(video_name)
        except Stopped:
            say(f"Stopped before the final evaluation. {self._way_back()}")
            raise
        self._log_evaluation(evaluation)
        for episode, score in enumerate(evaluation.returns):
            logs.scalars({"eval/episodic_return": score}, episode)
        if video_name and (recorded := video.newest(video.folder_of(video_name))):
            shutil.copyfile(recorded, self.path / "replay.mp4")
        return evaluation


def _is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
